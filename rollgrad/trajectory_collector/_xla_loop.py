"""The compiled loop of the `xla` actor: policy, wrappers and environment, on lanes side by side."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces
from tensorflow.experimental import numpy as tnp

from rollgrad._core import trees
from rollgrad._core.trees import Tree
from rollgrad.native_envs import NativeEnv
from rollgrad.native_envs import group as native
from rollgrad.policies.features import Features
from rollgrad.trajectory_collector import _engines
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


class Inputs(NamedTuple):
    """Attributes:
    weights: The policy's values.
    values: Each wrapper's.
    first: What an episode starts with, but for its states and observations.
    lanes: Before the call.
    is_new: Where only the states count, since an episode starts.
    budgets: The most steps that each lane takes.
    """

    weights: list[Any]
    values: tuple[Tree, ...]
    first: Lanes
    lanes: Lanes
    is_new: Any
    budgets: Any
    action_noise: Any
    env_noise: Any


@dataclasses.dataclass(frozen=True)
class Loop:
    env: NativeEnv
    features: Features
    policy: _engines.Step
    stages: Sequence[GraphStage]

    def __call__(self, inputs: Inputs) -> tuple[Any, ...]:
        """Runs until each lane has terminated or spent its budget.

        Returns:
            The lanes; their numbers of steps; which have terminated; what the reporting stages saw
            at the resets; and `[ticks, lanes, ...]` logs of what `_step` gives.
        """
        first = inputs.first
        observations, stages, seen = self._observe(inputs, inputs.lanes.states, first.stages)
        fresh = first._replace(states=inputs.lanes.states, observations=observations, stages=stages)
        lanes = _where(inputs.is_new, fresh, inputs.lanes)
        noise = [tf.transpose(each, (1, 0, 2)) for each in (inputs.action_noise, inputs.env_noise)]

        def step(time: Any, lanes: Lanes) -> tuple[Lanes, tf.Tensor, Tree]:
            return self._step(inputs, lanes, *(tf.gather(each, time) for each in noise))

        def body(time: Any, lanes: Lanes, taken: Any, ended: Any, logs: list[Any]) -> Any:
            after, ends, row = step(time, lanes)
            live = is_live(taken, ended)
            logs = [log.write(time, x) for log, x in zip(logs, trees.leaves(row), strict=True)]
            counts = taken + tf.cast(live, tf.int32), ended | (live & ends)
            return time + 1, _where(live, after, lanes), *counts, logs

        def is_live(taken: tf.Tensor, ended: tf.Tensor) -> tf.Tensor:
            return (taken < inputs.budgets) & ~ended

        example, n_ticks = step(0, lanes)[2], noise[0].shape[0]  # The compiler drops this step.
        logs = [
            tf.TensorArray(x.dtype, n_ticks, element_shape=x.shape) for x in trees.leaves(example)
        ]
        _, lanes, taken, ended, logs = tf.while_loop(
            lambda _, __, taken, ended, ___: tf.reduce_any(is_live(taken, ended)),
            body,
            (0, lanes, tf.zeros_like(inputs.budgets), tf.zeros_like(inputs.is_new), logs),
        )
        return lanes, taken, ended, seen, trees.with_leaves(example, (log.stack() for log in logs))

    def _step(
        self, inputs: Inputs, lanes: Lanes, action_noise: tf.Tensor, env_noise: tf.Tensor
    ) -> tuple[Lanes, tf.Tensor, Tree]:
        (part,), n_lanes = self.policy.head.parts, lanes.states.shape[0]
        features = self.features.in_graph([lanes.observations])
        outputs = self.policy.graph.flat([*inputs.weights, features, *lanes.memory])
        parameters, memory = outputs[: part.n_parameters], outputs[part.n_parameters :]
        # A call's outputs lose what is known of their first axis.
        parameters = [tf.broadcast_to(each, (n_lanes, *each.shape[1:])) for each in parameters]
        draws = part.family.draw(tnp, part.of_family(parameters), action_noise)
        actions = _converted(self.env.action_space, part.values(tnp, parameters, draws)[-1])
        states, raw_rewards, ends = native.step(self.env, lanes.states, actions, env_noise)
        observations, stages, seen = self._observe(inputs, states, lanes.stages)
        rewards, totals = tf.cast(raw_rewards, tf.float64), []
        for stage, values, before in zip(self.stages, inputs.values, lanes.totals, strict=True):
            rewards, after = stage.reward(values, before, rewards)
            totals.append(after)
        row = {
            "observations": lanes.observations,
            "raw_rewards": raw_rewards,
            "rewards": tf.cast(rewards, tf.float32),
            "draws": draws,
            "parameters": tuple(parameters),
            "seen": seen,
            "totals": self._of_reporting(totals),
        }
        return Lanes(states, observations, tuple(memory), stages, tuple(totals)), ends, row

    def _observe(
        self, inputs: Inputs, states: tf.Tensor, before: Sequence[Tree]
    ) -> tuple[tf.Tensor, tuple[Tree, ...], tuple[Tree, ...]]:
        """Returns the observations, the stages' next states, and what the reporting ones took."""
        observations, after, seen = native.observe(self.env, states), [], []
        for stage, values, state in zip(self.stages, inputs.values, before, strict=True):
            seen.append(observations)
            observations, state = stage.observe(values, state, observations)
            after.append(state)
        return observations, tuple(after), self._of_reporting(seen)

    def _of_reporting(self, parts: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(x for x, stage in zip(parts, self.stages, strict=True) if stage.reports)


def _where(flags: tf.Tensor, new: Lanes, old: Lanes) -> Lanes:
    def choose(yes: tf.Tensor, no: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(flags, [-1] + [1] * (no.shape.rank - 1))
        return tf.where(rows, tf.ensure_shape(tf.cast(yes, no.dtype), no.shape), no)

    return Lanes(*trees.map_leaves(choose, new, old))


def _converted(space: Any, raw: tf.Tensor) -> tf.Tensor:
    raw = tf.reshape(raw, (-1, *space.shape))
    if isinstance(space, gym_spaces.Discrete):
        return tf.cast(raw, space.dtype) + int(space.start)
    low, high = (bound.astype(np.float32) for bound in (space.low, space.high))
    actions = tf.clip_by_value(tf.cast(raw, tf.float32), low, high)
    return tf.cast(actions if space.dtype.kind == "f" else tf.round(actions), space.dtype)
