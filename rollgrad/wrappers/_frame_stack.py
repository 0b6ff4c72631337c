"""Observations that hold the latest few frames."""

import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._batches.backends.protocol import StageFactory
from rollgrad._batches.batch import BatchEnv
from rollgrad._spaces import spaces
from rollgrad._support import arithmetic, checks, trees
from rollgrad._support.trees import Tree
from rollgrad.wrappers._array_stage import ArrayStage
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._graph_stage import GraphStage


class FrameStack(BatchWrapper):
    """Gives an episode's latest `n_frames` observations, oldest first, with zeros before its start.

    Images gain a first axis: `[H, W]` becomes `[n_frames, H, W]`. Other arrays are joined end to
    end: `[4]` becomes `[4 * n_frames]`. Each part of a Dict or Tuple is stacked by itself.

    Args:
        env: A batch whose observations are made of Box and MultiBinary spaces.
        n_frames: How many to stack.
    """

    def __init__(self, env: BatchEnv, n_frames: int) -> None:
        super().__init__(env)
        self.n_frames = checks.check_count("n_frames", n_frames)
        tree = spaces.as_tree(env.observation_space)
        stacked = trees.map_leaves(lambda leaf: _stacked_space(leaf, n_frames), tree)
        super().__init__(env, spaces.from_tree(stacked))

    def stage_factory(self) -> StageFactory:
        stacking = _Stacking(self.observation_space, self.n_frames)
        return functools.partial(ArrayStage, formulas=stacking)

    def graph_stage(self) -> GraphStage:
        return _Stacking(self.observation_space, self.n_frames)


class _Stacking(GraphStage):
    takes_arrays = True

    def __init__(self, space: spaces.Space, n_frames: int) -> None:
        self.first_state, self._n_frames = spaces.zeros(space, 1), n_frames

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        stacks = trees.map_leaves(self._push, state, observations)
        return stacks, stacks

    def _push(self, stacks: Any, frames: Any) -> Any:
        shape = stacks.shape[1:]
        size = math.prod(shape) // self._n_frames
        older = arithmetic.reshape_rows(stacks, [size * self._n_frames])[:, size:]
        newest = arithmetic.reshape_rows(frames, [size])
        return arithmetic.reshape_rows(arithmetic.join_columns([older, newest]), shape)


def _stacked_space(leaf: Any, n_frames: int) -> gym_spaces.Box:
    if not isinstance(leaf, gym_spaces.Box | gym_spaces.MultiBinary):
        raise ValueError(
            f"FrameStack fills the frames before an episode's start with zeros, which in {leaf} "
            "would be a choice like any other. Make choices one-hot first, with "
            "make_batch_env(..., wrappers=[gym.wrappers.FlattenObservation])."
        )
    join = np.stack if spaces.is_image(leaf) or not leaf.shape else np.concatenate
    low, high = (join([np.full(leaf.shape, b, leaf.dtype)] * n_frames) for b in spaces.bounds(leaf))
    zeros = np.zeros_like(low)
    return gym_spaces.Box(np.minimum(low, zeros), np.maximum(high, zeros), dtype=low.dtype.type)
