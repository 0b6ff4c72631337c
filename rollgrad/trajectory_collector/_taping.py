"""Per-step taping: the slow way to a gradient, and the reference for the fast ones."""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._core.records import EpisodeBatch
from rollgrad._core.trees import Tree
from rollgrad._core.visits import Rows
from rollgrad._rollout.actors import HeadActor, Paused
from rollgrad.policies import distributions


class TapedActor:
    """Wraps an eager actor, and keeps each step's log-probabilities and entropies on the tape."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def begin(self, n_slots: int) -> None:
        self._inner.begin(n_slots)
        self._columns = np.arange(n_slots)
        self._n_started, self._is_by_slot = 0, False
        self._places: list[np.ndarray] = []
        self._scores: list[Any] = []

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None:
        self._inner.start_episode(slot, generator, age)
        if not self._is_by_slot:
            self._columns[slot] = self._n_started
            self._n_started += 1

    def carry_on(self, paused: Paused) -> bool:
        self._is_by_slot = True  # As the rows of segments are.
        return self._inner.carry_on(paused)

    def pause(self) -> Paused:
        return self._inner.pause()

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        self._inner.set_live(slots, ages)
        self._live_columns = self._columns[slots]

    def act(self, observations: Tree, masks: np.ndarray | None) -> Tree:
        inner: Any = self._inner
        actions = inner.act(observations, masks)
        if isinstance(self._inner, HeadActor):
            dist, taken = distributions.with_action_masks(inner.engine.dist, masks), inner.latest()
            raw, unsquashed = taken["actions"], taken["unsquashed_actions"]
            log_probs = distributions.score(dist, raw, unsquashed=unsquashed)
            self._scores.append((log_probs, distributions.entropy(dist, log_probs)))
        else:
            self._scores.append(inner.scores)
        self._places.append(self._live_columns)
        return actions

    def finish(self) -> dict[str, Tree]:
        return self._inner.finish()

    def visited(self, share: float) -> Rows:
        return ()  # It runs the policy itself.

    def packed_scores(self, batch: EpisodeBatch) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the log-probabilities and entropies of the steps in `batch`."""
        # The last world may have more agents than the caller asked episodes of.
        rows = np.argsort(np.concatenate(self._places), kind="stable")[: batch.n_steps, None]
        log_probs, entropies = (
            tf.gather_nd(tf.concat(each, 0), rows) for each in zip(*self._scores, strict=True)
        )
        return log_probs, entropies
