"""Rewards times a constant."""

import functools
from typing import Any

import numpy as np

from rollgrad._batches.backends.protocol import StageFactory
from rollgrad._batches.batch import BatchEnv
from rollgrad._support import checks
from rollgrad._support.trees import Tree
from rollgrad.wrappers._array_stage import ArrayStage
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._graph_stage import GraphStage


class ScaleReward(BatchWrapper):
    """Multiplies rewards. Monitors, evaluation and a record's `raw_rewards` keep the raw ones.

    Args:
        env: The batch.
        reward_scale: A number above 0.
    """

    keeps_observations = True

    def __init__(self, env: BatchEnv, reward_scale: float) -> None:
        super().__init__(env)
        self._reward_scale = checks.check_positive("reward_scale", reward_scale)

    @property
    def reward_scale(self) -> float:
        """What rewards are multiplied by."""
        return self._reward_scale

    def stage_factory(self) -> StageFactory:
        return functools.partial(ArrayStage, formulas=_Scaling(self._reward_scale))

    def graph_stage(self) -> GraphStage:
        return _Scaling(self._reward_scale)


class _Scaling(GraphStage):
    def __init__(self, scale: float) -> None:
        self.values = np.array(scale)

    def reward(self, values: Tree, totals: Any, rewards: Any) -> tuple[Any, Any]:
        return rewards * values, totals
