"""A record whose larger fields are elsewhere, and are fetched when they are first read."""

import dataclasses
import functools
from typing import Any, Protocol

from rollgrad._core import records
from rollgrad._core.records import EpisodeBatch, Steps
from rollgrad._core.trees import Tree

OF_STEPS = ("observations", "actions", "log_probs", "action_masks", "unsquashed_actions")


class Source(Protocol):
    def fetch(self, name: str) -> Tree:
        """Returns a field of the steps, or the final observations."""

    def sample(self, name: str, n_rows: int) -> Tree:
        """Returns at most so many rows of a field of the steps."""


def _fetched(name: str) -> Any:
    return functools.cached_property(lambda self: self.source.fetch(name))


class _RemoteSteps(Steps):
    source: Source
    observations, actions, log_probs, action_masks, unsquashed_actions = map(_fetched, OF_STEPS)

    def __repr__(self) -> str:
        return f"Steps({len(self.rewards)} rows)"

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, tuple(records.fields_of(self).values())


class _RemoteBatch(EpisodeBatch):
    final_observations = _fetched("final_observations")

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeBatch, tuple(records.fields_of(self).values())


def stripped(batch: EpisodeBatch) -> EpisodeBatch:
    """Returns the record with `None` for those fields."""
    absent: dict[str, Any] = dict.fromkeys(OF_STEPS)
    steps = dataclasses.replace(batch.packed, **absent)
    return dataclasses.replace(batch, packed=steps, final_observations=None, first_states=())


def completed(batch: EpisodeBatch, source: Source) -> EpisodeBatch:
    """Undoes `stripped`."""
    steps, whole = object.__new__(_RemoteSteps), object.__new__(_RemoteBatch)
    vars(steps).update(rewards=batch.packed.rewards, raw_rewards=batch.packed.raw_rewards)
    vars(whole).update(records.fields_of(batch), packed=steps)
    del vars(whole)["final_observations"]
    vars(steps)["source"] = vars(whole)["source"] = source
    return whole


def at_hand(steps: Steps, name: str, n_rows: int) -> Tree:
    """Returns a field's rows; if they are elsewhere, at most so many of them."""
    is_remote = isinstance(steps, _RemoteSteps) and name not in vars(steps)
    return vars(steps)["source"].sample(name, n_rows) if is_remote else getattr(steps, name)
