"""A record whose larger columns are in the workers, and are fetched when they are first read."""

import dataclasses
import functools
from typing import Any, Protocol

from rollgrad._records import records
from rollgrad._records.records import EpisodeBatch, Steps
from rollgrad._support.trees import Tree

# The parent needs these for a loss. Every other column of the steps stays where it was made.
_STEPS_AT_HAND = ("rewards", "raw_rewards", "infos", "step_infos", "ticks", "world_states")
_EPISODES_AWAY = ("final_observations", "first_states")
_STEPS_AWAY = tuple(name for name in Steps.column_names() if name not in _STEPS_AT_HAND)


class Source(Protocol):
    """Whatever holds the columns."""

    def fetch(self, name: str, of_steps: bool) -> Tree:
        """Returns a column of the steps, or of the episodes."""

    def sample(self, name: str, n_rows: int) -> Tree:
        """Returns at most so many rows of a column of the steps."""


def _fetching(base: type, names: tuple[str, ...]) -> type:
    """Returns a subclass whose instances ask their `source` for these columns, once."""

    def column(name: str) -> Any:
        return functools.cached_property(
            lambda self: records.read_only(self.source.fetch(name, base is Steps))
        )

    shown = {"__repr__": lambda self: f"Steps({len(self.rewards)} rows)"} if base is Steps else {}
    return type(base.__name__, (base,), {name: column(name) for name in names} | shown)


_RemoteSteps = _fetching(Steps, _STEPS_AWAY)
_RemoteBatch = _fetching(EpisodeBatch, _EPISODES_AWAY)


def stripped(batch: EpisodeBatch) -> EpisodeBatch:
    """Returns the record without the columns that stay in a worker."""
    of_steps: dict[str, Any] = dict.fromkeys(_STEPS_AWAY)
    of_episodes: dict[str, Any] = dict.fromkeys(_EPISODES_AWAY, ())
    steps = dataclasses.replace(batch.packed, **of_steps)
    return dataclasses.replace(batch, packed=steps, **of_episodes)


def completed(batch: EpisodeBatch, source: Source) -> EpisodeBatch:
    """Undoes `stripped`."""

    def remote(kind: type, table: Any, away: tuple[str, ...]) -> Any:
        made: Any = object.__new__(kind)
        vars(made).update({k: v for k, v in vars(table).items() if k not in away}, source=source)
        return made

    steps = remote(_RemoteSteps, batch.packed, _STEPS_AWAY)
    return remote(_RemoteBatch, dataclasses.replace(batch, packed=steps), _EPISODES_AWAY)


def at_hand(steps: Steps, name: str, n_rows: int) -> Tree:
    """Returns a column's rows; if they are in the workers, at most so many of them."""
    own = vars(steps)
    return own[name] if name in own else own["source"].sample(name, n_rows)
