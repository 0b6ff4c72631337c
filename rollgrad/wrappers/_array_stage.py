"""Runs a `GraphStage` that is written for NumPy too, so that it needs no twin."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends.protocol import Infos, Outcome, Stepper
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._stage import Stage


class ArrayStage(Stage):
    """Keeps each slot's state and total, and puts resets and steps through `formulas`."""

    keeps_totals = True

    def __init__(self, inner: Stepper, formulas: GraphStage) -> None:
        super().__init__(inner)
        self._formulas = formulas
        self._state = trees.zeros_like_rows(formulas.first_state, inner.layout.n_slots)
        self._has_state = bool(trees.leaves(self._state))
        self.totals = np.zeros(inner.layout.n_slots)

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        observations, infos = self.inner.reset(slots, seeds, options)
        for leaf in (self.totals, *trees.leaves(self._state)):
            leaf[slots] = 0
        self._see(slots, observations, None, np.zeros(0))
        return self._observe(slots, observations), infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self.inner.step(slots, actions)
        formulas, before = self._formulas, self.totals[slots]
        rewards, totals = formulas.reward(formulas.values, before, outcome.rewards)
        self.totals[slots] = totals
        self._see(slots, outcome.observations, outcome.rewards, totals)
        if self._formulas is not formulas:
            rewards, _ = self._formulas.reward(self._formulas.values, before, outcome.rewards)
        return Outcome(self._observe(slots, outcome.observations), rewards, *outcome[2:])

    def get_state(self) -> Tree:
        return trees.copy(self._state)

    def set_state(self, state: Tree) -> None:
        self._state = trees.copy(state)

    def _see(self, slots: np.ndarray, observations: Tree, rewards: Any, totals: np.ndarray) -> None:
        """Lets a subclass note a step, and replace the formulas for it. A reset has no rewards."""

    def _observe(self, slots: np.ndarray, observations: Tree) -> Tree:
        formulas = self._formulas
        if not self._has_state:
            return formulas.observe(formulas.values, self._state, observations)[0]
        before = trees.take(self._state, slots)
        observations, after = formulas.observe(formulas.values, before, observations)
        trees.put(self._state, slots, after)
        return observations
