"""The stages of `Normalize`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._core import spaces, trees
from rollgrad._core.trees import Tree
from rollgrad.batch_env.backends.protocol import Infos, Outcome, Stepper
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._stage import Stage
from rollgrad.wrappers._statistics import Statistics, merged

# A stage folds its samples into summaries after this many steps or numbers, to bound its memory.
_STEPS_PER_FOLD = 256
_NUMBERS_PER_FOLD = 2**22


class CollectionStage(Stage):
    """Normalises with fixed statistics, and reports summaries of what it saw."""

    def __init__(self, inner: Stepper, statistics: Statistics) -> None:
        super().__init__(inner)
        self._statistics = statistics
        self._sums = np.zeros(inner.layout.n_slots)
        self._samples: list[tuple[Tree, np.ndarray]] = []
        self._seen: Tree = None
        size = len(self._sums) * spaces.flat_size(inner.layout.observation_space)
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
        seen, self._seen = self._seen, None
        return seen

    def _see(self, slots: np.ndarray, observations: Tree, rewards: Any) -> Statistics:
        """Notes the samples of a reset or a step, and returns the statistics to apply to them."""
        self._samples.append(self._sample(slots, observations, rewards))
        if len(self._samples) == self._steps_per_fold:
            self._fold()
        return self._statistics

    def _sample(
        self, slots: np.ndarray, observations: Tree, rewards: Any
    ) -> tuple[Tree, np.ndarray]:
        if rewards is None:
            return observations, np.zeros(0)
        self._sums[slots] = sums = self._statistics.rules.discount * self._sums[slots] + rewards
        return observations, sums

    def _fold(self) -> None:
        if self._samples:
            seen = self._statistics.summarize(self._samples)
            self._seen = seen if self._seen is None else merged(self._seen, seen)
            self._samples.clear()


class SteppingStage(CollectionStage):
    """Updates its wrapper at each step."""

    def __init__(
        self, inner: Stepper, statistics: Statistics, tell_wrapper: Callable[..., Statistics]
    ) -> None:
        super().__init__(inner, statistics)
        self._tell_wrapper = tell_wrapper

    def _see(self, slots: np.ndarray, observations: Tree, rewards: Any) -> Statistics:
        seen = self._statistics.summarize([self._sample(slots, observations, rewards)])
        self._statistics = self._tell_wrapper(slots, observations, rewards, seen)
        return self._statistics


class InGraph(GraphStage):
    """Is `CollectionStage` in TensorFlow."""

    reports = True

    def __init__(self, statistics: Statistics, is_frozen: bool) -> None:
        self._statistics, self.is_frozen = statistics, is_frozen
        rules, scale = statistics.rules, statistics.scale
        values = {
            "observations": trees.map_leaves(
                lambda each: np.array([each.mean, scale(each)]), statistics.observations
            ),
            "ranges": trees.map_leaves(
                lambda each: np.array([each.low, each.gain, np.full(each.low.shape, each.top)]),
                statistics.stretching,
            ),
            "returns": statistics.returns
            and np.array([statistics.reward_scale, rules.reward_limit, rules.discount]),
        }
        self.values = trees.with_text_keys(values)

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        import tensorflow as tf

        limit = self._statistics.observation_limit

        def normalize(raw: Any, moments: Any, pixels: Any) -> Any:
            if pixels is not None:
                stretched = (tf.cast(raw, tf.float64) - pixels[0]) * pixels[1]
                return tf.cast(tf.minimum(tf.maximum(stretched, 0.0), pixels[2]), raw.dtype)
            if moments is None:
                return raw
            scaled = (tf.cast(raw, tf.float64) - moments[0]) * moments[1]
            return tf.cast(tf.clip_by_value(scaled, -limit, limit), tf.float32)

        parts = (trees.with_keys_of(observations, values[x]) for x in ("observations", "ranges"))
        return trees.map_leaves(normalize, observations, *parts), state

    def reward(self, values: Tree, totals: Any, rewards: Any) -> tuple[Any, Any]:
        import tensorflow as tf

        if values["returns"] is None:
            return rewards, totals
        scale, limit, discount = (values["returns"][index] for index in range(3))
        return tf.clip_by_value(rewards * scale, -limit, limit), discount * totals + rewards

    def report(self, observations: Tree, totals: np.ndarray) -> Tree:
        return self._statistics.summarize([(observations, totals)])
