"""Observations that hold the latest few frames."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._core import checks, spaces, trees
from rollgrad._core.trees import Tree
from rollgrad.batch_env import BatchEnv
from rollgrad.batch_env.backends.protocol import Infos, Outcome, StageFactory, Stepper
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._stage import Stage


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
        return functools.partial(_Stacking, space=self.observation_space, n_frames=self.n_frames)

    def graph_stage(self) -> GraphStage:
        return _StackingInGraph(self.observation_space, self.n_frames)


class _StackingInGraph(GraphStage):
    def __init__(self, space: spaces.Space, n_frames: int) -> None:
        self.first_state, self._n_frames = spaces.zeros(space, 1), n_frames

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        import tensorflow as tf

        def push(stacks: Any, frames: Any) -> Any:
            size = stacks.shape[1:].num_elements()
            older = tf.reshape(stacks, (-1, size))[:, size // self._n_frames :]
            joined = tf.concat([older, tf.reshape(frames, (-1, size // self._n_frames))], axis=1)
            return tf.reshape(joined, (-1, *stacks.shape[1:]))

        stacks = trees.map_leaves(push, state, observations)
        return stacks, stacks


class _Stacking(Stage):
    def __init__(self, inner: Stepper, space: spaces.Space, n_frames: int) -> None:
        super().__init__(inner)
        self._n_frames = n_frames
        self._stacks = spaces.zeros(space, inner.layout.n_slots)

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        observations, infos = self.inner.reset(slots, seeds, options)
        for stacks in trees.leaves(self._stacks):
            stacks[slots] = 0
        return self._push(slots, observations), infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self.inner.step(slots, actions)
        return outcome._replace(observations=self._push(slots, outcome.observations))

    def get_state(self) -> Tree:
        return trees.copy(self._stacks)

    def set_state(self, state: Tree) -> None:
        self._stacks = trees.copy(state)

    def _push(self, slots: np.ndarray, observations: Tree) -> Tree:
        def push(stacks: np.ndarray, frames: np.ndarray) -> np.ndarray:
            older = stacks.reshape(len(stacks), self._n_frames, -1)[slots, 1:]
            joined = np.concatenate([older, frames.reshape(len(slots), 1, -1)], axis=1)
            stacks[slots] = result = joined.reshape(len(slots), *stacks.shape[1:])
            return result

        return trees.map_leaves(push, self._stacks, observations)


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
