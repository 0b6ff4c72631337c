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
from rollgrad._tensorflow.loops import masked
from rollgrad._tracing.view import PolicyView, Snapshot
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
        unnormalized: The latest observations at the world's `unnormalized_depth`; else `()`.
    """

    states: Any
    observations: Any
    memory: tuple[Any, ...]
    stages: tuple[Tree, ...]
    totals: tuple[Any, ...]
    unnormalized: Any = ()


@dataclasses.dataclass(frozen=True)
class World:
    """Its functions take the `values` of each stage.

    They also return what each of the `onlookers` needs to see: its observations, its rewards and
    its totals, with `None` for any that it does not.

    Attributes:
        env: The environment.
        stages: Of the wrappers, innermost first.
        onlookers: The batch's own check for NaNs, and then the same stages.
        unnormalized_depth: As in a `Plan`.
    """

    env: NativeEnv
    stages: Sequence[GraphStage]
    onlookers: Sequence[GraphStage]
    unnormalized_depth: int | None = None

    @staticmethod
    def of(batch: BatchEnv, unnormalized_depth: int | None = None) -> "World":
        """For a batch that has no `obstacle`."""
        backend: Any = batch.batch_core.backend
        stages = [each.graph_stage() for each in watching.with_stages(batch)]
        check = GraphStage()
        check.on_nonfinite = batch.batch_core.on_nonfinite
        return World(backend.env, stages, [check, *stages], unnormalized_depth)

    @property
    def values(self) -> tuple[Tree, ...]:
        return tuple(each.values for each in self.stages)

    def first_lanes(self, memory: tuple[Any, ...], n_lanes: int) -> LaneStates:
        """Returns what an episode starts with, but for its states and observations."""
        one = tuple(each.first_state for each in self.stages), (np.zeros(1),) * len(self.stages)
        rest = trees.map_leaves(lambda leaf: np.repeat(leaf, n_lanes, 0), one)
        return LaneStates(None, None, memory, *rest)

    def first_tensors(self, policy: Snapshot, weights: Sequence[Any], n_lanes: int) -> LaneStates:
        """Returns the same inside a graph, with the policy's first state at these weights."""
        state = policy.traced.call(policy.view, PolicyView.first_state, weights, tf.zeros(n_lanes))
        memory = tuple(tf.ensure_shape(x, (n_lanes, *x.shape[1:])) for x in tf.nest.flatten(state))
        first = self.first_lanes(memory, n_lanes)
        return LaneStates(*trees.map_leaves(tf.convert_to_tensor, first))

    def start(self, values: Tree, first: LaneStates, states: tf.Tensor) -> tuple[LaneStates, Tree]:
        taken, stages = self._observe(values, states, first.stages)
        nothing = [None] * len(taken)
        return self._moved(first, states, taken, stages), self._seen(taken, nothing, nothing)

    def step(
        self, values: Tree, lanes: LaneStates, raw_actions: tf.Tensor, noise: tf.Tensor
    ) -> tuple[LaneStates, dict[str, Tree]]:
        """Returns the lanes with their memory as it was, and what the step gave, by name."""
        actions = graph_spaces.as_action(self.env.action_space, raw_actions)
        states, raw_rewards, terminated, infos = native.step(self.env, lanes.states, actions, noise)
        taken, stages = self._observe(values, states, lanes.stages)
        rewards, totals = [raw_rewards], []
        for stage, own, before in zip(self.stages, values, lanes.totals, strict=True):
            given, after = stage.reward(own, before, tf.cast(rewards[-1], tf.float64))
            rewards.append(given)
            totals.append(after)
        return self._moved(lanes, states, taken, stages)._replace(totals=tuple(totals)), {
            "raw_rewards": raw_rewards,
            "rewards": tf.cast(rewards[-1], tf.float32),
            "terminated": terminated,
            "seen": self._seen(taken, rewards, totals),
            "env_inputs": (lanes.states, actions, noise),
            "infos": infos,
        }

    def _moved(self, lanes: LaneStates, states: Any, taken: list[Any], stages: Tree) -> LaneStates:
        inner = () if self.unnormalized_depth is None else taken[self.unnormalized_depth]
        return LaneStates(states, taken[-1], lanes.memory, stages, lanes.totals, inner)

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


def where(flags: tf.Tensor, new: LaneStates, old: LaneStates) -> LaneStates:
    """Returns the new lanes where their flag is set, in the shapes and dtypes of the old."""

    def choose(yes: tf.Tensor, no: tf.Tensor) -> tf.Tensor:
        return masked(flags, tf.ensure_shape(tf.cast(yes, no.dtype), no.shape), no)

    return LaneStates(*trees.map_leaves(choose, new, old))


def obstacle(
    batch: BatchEnv, conversions: Conversions, use_action_masks: bool, *, with_rewards: bool = False
) -> str | None:
    """Says why a batch cannot be stepped inside a graph, if it cannot.

    With `with_rewards`, the graph must also give the rewards that are learned from.
    """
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
    if with_rewards and conversions.convert_rewards is not np.asarray:
        return "the EnvSpec converts rewards in Python; use wrappers.ScaleReward"
    return None
