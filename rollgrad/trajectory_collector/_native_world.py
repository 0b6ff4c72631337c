"""A `NativeEnv` inside its batch's wrappers, as pure TensorFlow functions of lanes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._core import graph_spaces, trees
from rollgrad._core.conversions import Conversions
from rollgrad._core.trees import Tree
from rollgrad.batch_env import BatchEnv
from rollgrad.native_envs import NativeEnv
from rollgrad.native_envs import calls as native
from rollgrad.native_envs.group import NativeGroup
from rollgrad.wrappers import GraphStage


class Lanes(NamedTuple):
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
    """Its functions take the `values` of each stage. The stages are innermost first."""

    env: NativeEnv
    stages: Sequence[GraphStage]

    @staticmethod
    def of(batch: BatchEnv) -> "World":
        """For a batch that has no `obstacle`."""
        group: Any = batch.batch_core.backend
        stages: list[Any] = [each.graph_stage() for each in batch.batch_wrappers[::-1]]
        return World(group.env, stages)

    @property
    def values(self) -> tuple[Tree, ...]:
        return tuple(each.values for each in self.stages)

    def first_lanes(self, memory: tuple[Any, ...], n_lanes: int) -> Lanes:
        """Returns what an episode starts with, but for its states and observations."""
        one = tuple(each.first_state for each in self.stages), (np.zeros(1),) * len(self.stages)
        return Lanes(None, None, memory, *trees.map_leaves(lambda x: np.repeat(x, n_lanes, 0), one))

    def start(
        self, values: Sequence[Tree], first: Lanes, states: tf.Tensor
    ) -> tuple[Lanes, tuple[Tree, ...]]:
        """Also returns what the reporting stages saw."""
        observations, stages, seen = self._observe(values, states, first.stages)
        return first._replace(states=states, observations=observations, stages=stages), seen

    def step(
        self, values: Sequence[Tree], lanes: Lanes, raw_actions: tf.Tensor, noise: tf.Tensor
    ) -> tuple[Lanes, dict[str, Tree]]:
        """Returns the lanes with their memory as it was, and what the step gave, by name."""
        actions = graph_spaces.as_action(self.env.action_space, raw_actions)
        states, raw_rewards, terminated = native.step(self.env, lanes.states, actions, noise)
        observations, stages, seen = self._observe(values, states, lanes.stages)
        rewards, totals = tf.cast(raw_rewards, tf.float64), []
        for stage, own, before in zip(self.stages, values, lanes.totals, strict=True):
            rewards, after = stage.reward(own, before, rewards)
            totals.append(after)
        return Lanes(states, observations, lanes.memory, stages, tuple(totals)), {
            "raw_rewards": raw_rewards,
            "rewards": tf.cast(rewards, tf.float32),
            "terminated": terminated,
            "seen": seen,
            "totals": self._of_reporting(totals),
        }

    def hand_in(self, batch: BatchEnv, seen: Tree, totals: Tree, *, learn: bool) -> None:
        """Gives the wrappers their reports, of all the rows that `start` and `step` gave."""
        samples = zip(seen, totals, strict=True)
        for wrapper, stage in zip(batch.batch_wrappers[::-1], self.stages, strict=True):
            wrapper.absorb([stage.report(*next(samples)) if stage.reports else None], learn=learn)

    def _observe(
        self, values: Sequence[Tree], states: tf.Tensor, before: Sequence[Tree]
    ) -> tuple[tf.Tensor, tuple[Tree, ...], tuple[Tree, ...]]:
        """Returns the observations, the stages' next states, and what the reporting ones took."""
        observations, after, seen = native.observe(self.env, states), [], []
        for stage, own, state in zip(self.stages, values, before, strict=True):
            seen.append(observations)
            observations, state = stage.observe(own, state, observations)
            after.append(state)
        return observations, tuple(after), self._of_reporting(seen)

    def _of_reporting(self, parts: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(x for x, stage in zip(parts, self.stages, strict=True) if stage.reports)


def obstacle(batch: BatchEnv, conversions: Conversions, keeps_infos: bool) -> str | None:
    """Says what a batch needs, and lacks, to be stepped inside a graph."""
    if not isinstance(batch.batch_core.backend, NativeGroup):
        return 'backend="tensorflow"'
    for wrapper in batch.batch_wrappers:
        if not wrapper.graph_stage():
            return f"batch wrappers that have a graph_stage, which {type(wrapper).__name__} has not"
    for space in (batch.observation_space, batch.action_space):
        if not isinstance(space, gym_spaces.Box | gym_spaces.Discrete):
            return f"Box or Discrete spaces, not {space}"
    if not conversions.follow_from_spaces:
        return "an EnvSpec without conversions of its own"
    return "no keep_infos or info_keywords" if keeps_infos else None


def where(flags: tf.Tensor, new: Lanes, old: Lanes) -> Lanes:
    def choose(yes: tf.Tensor, no: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(flags, [-1] + [1] * (no.shape.rank - 1))
        return tf.where(rows, tf.ensure_shape(tf.cast(yes, no.dtype), no.shape), no)

    return Lanes(*trees.map_leaves(choose, new, old))
