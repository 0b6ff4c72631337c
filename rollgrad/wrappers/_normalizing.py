"""The stages of `Normalize`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._core import trees
from rollgrad._core.trees import Tree
from rollgrad.batch_env.backends.protocol import Infos, Outcome, Stepper
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._moments import Moments
from rollgrad.wrappers._stage import Stage
from rollgrad.wrappers._statistics import Statistics

# A stage folds its samples into moments after this many steps or numbers, which bounds its memory.
_STEPS_PER_FOLD = 256
_NUMBERS_PER_FOLD = 2**22


class CollectionStage(Stage):
    """Normalises with fixed statistics, and reports the moments of what it saw."""

    def __init__(self, inner: Stepper, statistics: Statistics) -> None:
        super().__init__(inner)
        self._statistics = statistics
        self._sums = np.zeros(inner.layout.n_slots)
        self._samples: list[Tree] = []
        self._seen: Tree = _no_samples(statistics.moments)
        size = len(self._sums) * sum(moments.mean.size for moments in trees.leaves(self._seen))
        self._steps_per_fold = min(_STEPS_PER_FOLD, 1 + _NUMBERS_PER_FOLD // max(size, 1))

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        observations, infos = self.inner.reset(slots, seeds, options)
        self._sums[slots] = 0
        return self._see(slots, observations, None).normalize(observations), infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self.inner.step(slots, actions)
        return self._see(slots, outcome.observations, outcome.rewards).normalize_outcome(outcome)

    def report(self) -> Tree:
        self._fold()
        seen, self._seen = self._seen, _no_samples(self._seen)
        return seen

    def _see(self, slots: np.ndarray, observations: Tree, rewards: Any) -> Statistics:
        """Notes the samples of a reset or a step, and returns the statistics to apply to them."""
        self._samples.append(self._sample(slots, observations, rewards))
        if len(self._samples) == self._steps_per_fold:
            self._fold()
        return self._statistics

    def _sample(self, slots: np.ndarray, observations: Tree, rewards: Any) -> Tree:
        if rewards is None:
            return {"observations": observations, "returns": np.zeros(0)}
        self._sums[slots] = sums = self._statistics.discount * self._sums[slots] + rewards
        return {"observations": observations, "returns": sums}

    def _fold(self) -> None:
        if self._samples:
            self._seen = trees.map_leaves(
                lambda seen, *parts: seen.merge(Moments.of(np.concatenate(parts))),
                self._seen,
                *self._samples,
            )
            self._samples.clear()


class SteppingStage(CollectionStage):
    """Updates its wrapper at each step."""

    def __init__(
        self, inner: Stepper, statistics: Statistics, tell_wrapper: Callable[..., Statistics]
    ) -> None:
        super().__init__(inner, statistics)
        self._tell_wrapper = tell_wrapper

    def _see(self, slots: np.ndarray, observations: Tree, rewards: Any) -> Statistics:
        sample = self._sample(slots, observations, rewards)
        moments = trees.map_leaves(lambda _, rows: Moments.of(rows), self._seen, sample)
        return self._tell_wrapper(slots, observations, rewards, moments)


class InGraph(GraphStage):
    """Is `CollectionStage` in TensorFlow."""

    reports = True

    def __init__(self, statistics: Statistics, is_frozen: bool) -> None:
        self._statistics, self.is_frozen = statistics, is_frozen
        self.values = trees.with_text_keys(
            trees.map_leaves(
                lambda each: np.array([each.mean, statistics.scale(each)]), statistics.moments
            )
        )

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        import tensorflow as tf

        limit = self._statistics.observation_limit

        def normalize(raw: Any, moments: Any) -> Any:
            if moments is None:
                return raw
            scaled = (tf.cast(raw, tf.float64) - moments[0]) * moments[1]
            return tf.cast(tf.clip_by_value(scaled, -limit, limit), tf.float32)

        moments = trees.with_keys_of(observations, values["observations"])
        return trees.map_leaves(normalize, observations, moments), state

    def reward(self, values: Tree, totals: Any, rewards: Any) -> tuple[Any, Any]:
        import tensorflow as tf

        if values["returns"] is None:
            return rewards, totals
        limit = self._statistics.reward_limit
        scaled = tf.clip_by_value(rewards * values["returns"][1], -limit, limit)
        return scaled, self._statistics.discount * totals + rewards

    def report(self, observations: Tree, totals: np.ndarray) -> Tree:
        seen = {"observations": observations, "returns": totals}
        return trees.map_leaves(lambda _, rows: Moments.of(rows), self._statistics.moments, seen)


def _no_samples(moments: Tree) -> Tree:
    return trees.map_leaves(lambda each: Moments.empty(each.mean.shape), moments)
