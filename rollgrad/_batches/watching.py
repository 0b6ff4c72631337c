"""Telling the batch wrappers that watch episodes of those that have ended."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollgrad._batches.backends.protocol import Infos, Outcome, Stepper
from rollgrad._support import checks, trees
from rollgrad._support.trees import Tree


class EndedEpisode(NamedTuple):
    """An episode that has terminated or been truncated.

    Attributes:
        slot: Where it ran in the batch.
        raw_return: The sum of its raw rewards.
        length: Its number of steps.
        time: When it ended, as `time.time()` gives it.
        info: The `info_keywords` of its last `info`, with `None` for any that this lacks.
    """

    slot: int
    raw_return: float
    length: int
    time: float
    info: dict[str, Any]


def with_stages(env: Any) -> list[Any]:
    """Returns a batch's wrappers that have a stage, innermost first."""
    return [wrapper for wrapper in env.batch_wrappers[::-1] if wrapper.has_stage]


def behind_stages(env: Any, depth: int) -> Any:
    """Returns the batch that has so many of those, and lies just inside the next."""
    return with_stages(env)[depth].env


def keywords_of(env: Any) -> tuple[str, ...] | None:
    """Returns the entries of last infos that a batch's wrappers want; `None` if none watches."""
    watchers = [wrapper for wrapper in env.batch_wrappers if wrapper.watches_episodes]
    keys = [checks.check_names("info_keywords", each.info_keywords) for each in watchers]
    return sum(keys, ()) if watchers else None


def tell(wrappers: Sequence[Any], episodes: Sequence[EndedEpisode]) -> None:
    """Gives the episodes to each wrapper that watches, in the order in which they ended."""
    episodes = sorted(episodes, key=lambda episode: episode.time)
    for wrapper in wrappers[::-1]:
        if episodes and wrapper.watches_episodes:
            keys = wrapper.info_keywords
            own = [x._replace(info={key: x.info[key] for key in keys}) for x in episodes]
            wrapper.episodes_ended(own)


class Watching:
    """Goes around all the stages of a batch that is stepped by hand, and tells of each end."""

    def __init__(self, inner: Stepper, env: Any) -> None:
        self._inner, self.layout = inner, inner.layout
        self._wrappers, self._keywords = env.batch_wrappers, keywords_of(env) or ()
        self._returns = np.zeros(inner.layout.n_slots)
        self._lengths = np.zeros(inner.layout.n_slots, np.int64)

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        self._returns[slots] = self._lengths[slots] = 0
        return self._inner.reset(slots, seeds, options)

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self._inner.step(slots, actions)
        self._returns[slots] += outcome.raw_rewards
        self._lengths[slots] += 1
        ended = []
        for row in np.flatnonzero(outcome.terminated | outcome.truncated).tolist():
            slot, info = int(slots[row]), entries_of(outcome.infos[row], self._keywords)
            numbers = float(self._returns[slot]), int(self._lengths[slot])
            ended.append(EndedEpisode(slot, *numbers, time.time(), info))
        tell(self._wrappers, ended)
        return outcome


def entries_of(info: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Returns copies of these entries, with `None` for any that the info lacks."""
    return trees.snapshot({key: info.get(key) for key in keys})
