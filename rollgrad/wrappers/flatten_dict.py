"""Dict observations as vectors, for `make_batch_env(flatten_dict_observations=True)`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._batches.backends.protocol import Infos, Outcome, StageFactory
from rollgrad._batches.batch import BatchEnv
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._stage import Stage


class FlattenDict(BatchWrapper):
    """Gymnasium's `FlattenObservation` for a batch, so that it works on every backend."""

    def __init__(self, env: BatchEnv) -> None:
        super().__init__(env, gym_spaces.flatten_space(env.observation_space))

    def stage_factory(self) -> StageFactory:
        return _Flattening

    def graph_stage(self) -> GraphStage:
        return _FlatteningInGraph(self.env.observation_space, self.observation_space.dtype)


class _FlatteningInGraph(GraphStage):
    def __init__(self, space: Any, dtype: Any) -> None:
        self._space, self._dtype = space, dtype

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        from rollgrad._spaces import graph_spaces

        return graph_spaces.flatten(self._space, trees.leaves(observations), self._dtype), state


class _Flattening(Stage):
    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        observations, infos = self.inner.reset(slots, seeds, options)
        return self._flatten(observations), infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self.inner.step(slots, actions)
        return outcome._replace(observations=self._flatten(outcome.observations))

    def _flatten(self, observations: Tree) -> np.ndarray:
        space = self.inner.layout.observation_space
        rows = [gym_spaces.flatten(space, row) for row in trees.rows(observations)]
        return np.array(rows, self.layout.observation_space.dtype)
