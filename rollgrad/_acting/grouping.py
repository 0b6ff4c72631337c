"""Which episodes of a collection share a start, and the reset options that each start gets."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends.protocol import Layout
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import checks, trees


@dataclasses.dataclass(frozen=True)
class Grouping:
    """Divides a collection's episodes, in order, among its starts.

    Attributes:
        group_size: How many worlds run from one start.
        world_size: The agents in each, which have an episode each.
        options: For each start, its reset options or `None`; or `None` for all.
    """

    group_size: int = 1
    world_size: int = 1
    options: Sequence[dict[str, Any] | None] | None = None

    @staticmethod
    def checked(
        layout: Layout,
        n_episodes: int,
        group_size: Any,
        options: Any,
        *,
        counts_worlds: bool = False,
    ) -> "Grouping":
        """Takes a collector's arguments, and raises unless they fit each other and the batch."""
        size = 1 if group_size is None else checks.check_count("group_size", group_size)
        grouping = Grouping(size, layout.world_size)
        if size > 1 and n_episodes % grouping.span:
            agents = f" times the {layout.world_size} agents of a world" * (layout.world_size > 1)
            unit = layout.world_size if counts_worlds else 1
            counted = f"{n_episodes // unit} worlds" if counts_worlds else f"{n_episodes} episodes"
            enough = (n_episodes // grouping.span + 1) * grouping.span // unit
            raise ValueError(
                f"{counted} are no multiple of group_size={size}{agents * (not counts_worlds)}. "
                f"Ask for {enough}, or change group_size."
            )
        if size > 1 and not (layout.takes_seeds and layout.seeds_each_slot):
            raise ValueError(
                "The episodes of a group share a reset seed, but this batch cannot give each "
                'episode its own. Use backend="serial" or "process".'
            )
        if options is None:
            return grouping
        if not isinstance(options, list | tuple) or not all(
            isinstance(each, Mapping | None) for each in options
        ):
            raise TypeError(f'options must be a list such as [{{"map": 3}}], got {options!r:.80}.')
        if len(options) != (n_starts := -(-n_episodes // grouping.span)):
            each = "group" if size > 1 else "world" if layout.world_size > 1 else "episode"
            raise ValueError(
                f"options has {len(options)} entries, but needs {n_starts}: one for each {each}."
            )
        if layout.reset_size > layout.world_size:
            raise ValueError(
                "This vector environment resets all its members with the same options, so episodes "
                'cannot have their own. Use backend="serial" or "process".'
            )
        return dataclasses.replace(grouping, options=[x if x is None else dict(x) for x in options])

    @property
    def span(self) -> int:
        """The number of episodes from one start."""
        return self.group_size * self.world_size

    def groups_of(self, worlds: np.ndarray) -> np.ndarray | None:
        """Returns the record's column, given that of its worlds."""
        return worlds // self.group_size if self.group_size > 1 else None

    def warn_unless_shared(self, batch: EpisodeBatch) -> None:
        """Warns if the episodes of a group began differently, where the record shows that."""
        if self.group_size == 1 or batch.packed.ticks is not None:  # A first turn may come late.
            return
        # Fetching observations from the workers would cost more than the check is worth.
        for leaf in trees.leaves(vars(batch.packed).get("observations")):
            firsts = leaf[batch.first_rows].reshape(
                -1, self.group_size, self.world_size, leaf[0].size
            )
            if not np.allclose(firsts, firsts[:, :1], 1e-4, 1e-6, equal_nan=True):
                warnings.warn(
                    "The episodes of a group have the same reset seed, but different first "
                    "observations, so comparing them may gain nothing. Have reset draw from "
                    "self.np_random after super().reset(seed=seed), and give all slots one task.",
                    stacklevel=4,
                )
                return

    def resets(self, episodes: np.ndarray, size: int) -> Iterator[tuple[slice, Any]]:
        """Yields runs of these episodes with their options, which the caller must copy.

        Without options there is one run. With them each has `size` episodes, all of one start.
        """
        if self.options is None:
            yield slice(None), None
            return
        for first in range(0, len(episodes), size):
            yield slice(first, first + size), self.options[episodes[first] // self.span]
