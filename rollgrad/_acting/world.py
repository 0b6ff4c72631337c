"""A `NativeEnv` inside its batch's wrappers, as pure TensorFlow functions of lanes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._batches import watching
from rollgrad._spaces import graph_spaces
from rollgrad._spaces.conversions import Conversions
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad.batch_env import BatchEnv
from rollgrad.native_envs import NativeEnv
from rollgrad.native_envs import calls as native
from rollgrad.native_envs.group import NativeGroup
from rollgrad.wrappers import GraphStage


class LaneStates(NamedTuple):
    """Where each lane's episode stands.

    Attributes:
        states: The environment's.
        observations: The latest, as the wrappers gave them.
        memory: The leaves of the policy's state.
        stages: The state of each wrapper's `observe`.
        totals: That of each wrapper's `reward`.
    """

    states: Any
    observations: Any
    memory: tuple[Any, ...]
    stages: tuple[Tree, ...]
    totals: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class World:
    """Its functions take the `values` of each stage.

    They also return what each of the `onlookers` needs to see: its observations, its rewards and
    its totals, with `None` for any that it does not.

    Attributes:
        env: The environment.
        stages: Of the wrappers, innermost first.
        onlookers: The batch's own check for NaNs, and then the same stages.
    """

    env: NativeEnv
    stages: Sequence[GraphStage]
    onlookers: Sequence[GraphStage]

    @staticmethod
    def of(batch: BatchEnv) -> "World":
        """For a batch that has no `obstacle`."""
        backend: Any = batch.batch_core.backend
        stages = [each.graph_stage() for each in watching.with_stages(batch)]
        check = GraphStage()
        check.on_nonfinite = batch.batch_core.on_nonfinite
        return World(backend.env, stages, [check, *stages])

    @property
    def values(self) -> tuple[Tree, ...]:
        return tuple(each.values for each in self.stages)

    def first_lanes(self, memory: tuple[Any, ...], n_lanes: int) -> LaneStates:
        """Returns what an episode starts with, but for its states and observations."""
        one = tuple(each.first_state for each in self.stages), (np.zeros(1),) * len(self.stages)
        rest = trees.map_leaves(lambda leaf: np.repeat(leaf, n_lanes, 0), one)
        return LaneStates(None, None, memory, *rest)

    def start(self, values: Tree, first: LaneStates, states: tf.Tensor) -> tuple[LaneStates, Tree]:
        taken, stages = self._observe(values, states, first.stages)
        nothing = [None] * len(taken)
        lanes = first._replace(states=states, observations=taken[-1], stages=stages)
        return lanes, self._seen(taken, nothing, nothing)

    def step(
        self, values: Tree, lanes: LaneStates, raw_actions: tf.Tensor, noise: tf.Tensor
    ) -> tuple[LaneStates, dict[str, Tree]]:
        """Returns the lanes with their memory as it was, and what the step gave, by name."""
        actions = graph_spaces.as_action(self.env.action_space, raw_actions)
        states, raw_rewards, terminated = native.step(self.env, lanes.states, actions, noise)
        taken, stages = self._observe(values, states, lanes.stages)
        rewards, totals = [raw_rewards], []
        for stage, own, before in zip(self.stages, values, lanes.totals, strict=True):
            given, after = stage.reward(own, before, tf.cast(rewards[-1], tf.float64))
            rewards.append(given)
            totals.append(after)
        return LaneStates(states, taken[-1], lanes.memory, stages, tuple(totals)), {
            "raw_rewards": raw_rewards,
            "rewards": tf.cast(rewards[-1], tf.float32),
            "terminated": terminated,
            "seen": self._seen(taken, rewards, totals),
            "env_inputs": (lanes.states, actions, noise),
        }

    def _observe(self, values: Tree, states: tf.Tensor, before: Tree) -> tuple[list[Any], Tree]:
        """Returns the observations before each stage and after the last, and the stages' states."""
        taken, after = [native.observe(self.env, states)], []
        for stage, own, state in zip(self.stages, values, before, strict=True):
            observations, state = stage.observe(own, state, taken[-1])
            taken.append(observations)
            after.append(state)
        return taken, tuple(after)

    def _seen(self, observations: list[Any], rewards: list[Any], totals: list[Any]) -> Tree:
        inputs = zip(observations, rewards, totals, strict=False)
        seen = []
        for stage, (observed, paid, total) in zip(
            self.onlookers, [(observations[0], rewards[0], None), *inputs], strict=False
        ):
            checks = stage.on_nonfinite != "ignore"
            seen.append(
                (
                    observed if checks or stage.reports else None,
                    paid if checks else None,
                    total if stage.reports else None,
                )
            )
        return tuple(seen)


def obstacle(batch: BatchEnv, conversions: Conversions, use_action_masks: bool) -> str | None:
    """Says why a batch cannot be stepped inside a graph, if it cannot."""
    if not isinstance(batch.batch_core.backend, NativeGroup):
        return 'the batch was not made with backend="tensorflow"'
    for wrapper in watching.with_stages(batch):
        if not wrapper.graph_stage():
            return f"the wrapper {type(wrapper).__name__} has no graph_stage"
    if not isinstance(space := batch.observation_space, gym_spaces.Box | gym_spaces.Discrete):
        return f"the wrappers' observations are in {space}, and not in a Box or a Discrete"
    if not conversions.follow_from_spaces:
        return "the EnvSpec has conversions of its own"
    if use_action_masks and batch.batch_core.has_mask_method:
        return "the environment's action_masks() is Python code"
    return None
