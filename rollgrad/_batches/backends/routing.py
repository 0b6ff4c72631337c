"""A backend made of several groups: splits each call among them and joins the answers."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends import protocol
from rollgrad._batches.backends.protocol import Group, Infos, Layout, Outcome, Result
from rollgrad._support import trees
from rollgrad._support.trees import Tree

# A function, and what it takes after the group.
Call = tuple[Any, ...]
# Takes a first slot and a count, and yields the arguments of `apply` that update new environments.
CatchUp = Callable[[int, int], Iterable[tuple[list[int], Callable[[Any], Any]]]]


class RoutedBackend:
    """A subclass says how calls reach its groups, in `_call_groups`."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._starts = np.cumsum([0] + [layout.n_slots for layout in layouts])
        protocol.check_same_spaces(
            {
                int(start): (layout.observation_space, layout.action_space)
                for start, layout in zip(self._starts, layouts, strict=False)
            }
        )
        sizes = {(layout.world_size, layout.reset_size) for layout in layouts}
        if len(sizes) > 1:
            raise ValueError(
                "The parts of a batch must have equally many agents in a world, and equally many "
                f"slots that reset together; got these pairs: {sorted(sizes)}. Make two batches."
            )
        if len({x.agents and x.agents.take_turns for x in layouts} - {None}) > 1:
            raise ValueError("Only some parts of the batch take turns. Make two batches.")
        self.layout = dataclasses.replace(
            layouts[0],
            n_slots=int(self._starts[-1]),
            takes_seeds=all(layout.takes_seeds for layout in layouts),
            seeds_each_slot=all(layout.seeds_each_slot for layout in layouts),
            has_raw_rewards=all(layout.has_raw_rewards for layout in layouts),
            members_declare_spaces=all(layout.members_declare_spaces for layout in layouts),
        )

    def _call_groups(self, calls: dict[int, Call]) -> list[Any]:
        """Makes each group's call, and returns the answers in the order of `calls`."""
        raise NotImplementedError

    def follow(self, changes: CatchUp) -> None:
        """Notes how to bring up to date the environments that replace lost ones."""
        raise NotImplementedError

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        calls = {
            index: (reset_group, local, seeds[rows], options)
            for index, rows, local in self._split(slots)
        }
        observations, infos = zip(*self._call_groups(calls), strict=True)
        return trees.concatenate(observations), list(itertools.chain(*infos))

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        calls = {
            index: (step_group, local, trees.take(actions, rows))
            for index, rows, local in self._split(slots)
        }
        observations, *columns, infos = zip(*self._call_groups(calls), strict=True)
        all_infos = list(itertools.chain(*infos))
        return Outcome._make(
            [trees.concatenate(observations), *map(np.concatenate, columns), all_infos]
        )

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        ordered = np.unique(np.array(slots, np.intp))
        calls = {
            index: (apply_in_group, local.tolist(), function)
            for index, _, local in self._split(ordered)
        }
        answers = itertools.chain(*self._call_groups(calls))
        by_slot = dict(zip(ordered.tolist(), answers, strict=True))
        return [by_slot[slot] for slot in slots]

    def groups_of(self, slots: Any) -> Any:
        return self._starts.searchsorted(slots, side="right") - 1

    def _split(self, slots: np.ndarray) -> list[tuple[int, slice, np.ndarray]]:
        """Returns, for each group concerned: its index, its rows, and its own names for them."""
        edges = slots.searchsorted(self._starts).tolist()
        return [
            (index, slice(start, end), slots[start:end] - self._starts[index])
            for index, (start, end) in enumerate(itertools.pairwise(edges))
            if start < end
        ]


def reset_group(group: Group, *arguments: Any) -> tuple[Tree, Infos]:
    return group.reset(*arguments)


def step_group(group: Group, slots: np.ndarray, actions: Tree) -> tuple[Any, ...]:
    return tuple(group.step(slots, actions))


def apply_in_group(group: Group, slots: list[int], function: Callable[[Any], Any]) -> list[Any]:
    return group.apply(slots, function)


def visit_group(group: Group, function: Callable[[Any], Result]) -> Result:
    """Returns `function(group)`, for a function that leaves the environments alone."""
    return function(group)
