"""The compiled loop of the `xla` actor: policy, wrappers and environment, on lanes side by side."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from rollgrad._core import graph_spaces, trees
from rollgrad._core.trees import Tree
from rollgrad._scoring.features import Features
from rollgrad.trajectory_collector import _engines
from rollgrad.trajectory_collector._native_world import Lanes, World, where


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
    world: World
    features: Features
    policy: _engines.Step
    logs_inputs: bool  # Of the policy and the environment, for comparing with the eager ones.

    def __call__(self, inputs: Inputs) -> tuple[Any, ...]:
        """Runs until each lane has terminated or spent its budget.

        Returns:
            The lanes; their numbers of steps; which have terminated; what the reporting stages saw
            at the resets; and `[ticks, lanes, ...]` logs of what `_step` gives.
        """
        fresh, seen = self.world.start(inputs.values, inputs.first, inputs.lanes.states)
        lanes = where(inputs.is_new, fresh, inputs.lanes)
        noise = [tf.transpose(each, (1, 0, 2)) for each in (inputs.action_noise, inputs.env_noise)]

        def step(time: Any, lanes: Lanes) -> tuple[Lanes, tf.Tensor, Tree]:
            return self._step(inputs, lanes, *(tf.gather(each, time) for each in noise))

        def body(time: Any, lanes: Lanes, taken: Any, ended: Any, logs: list[Any]) -> Any:
            after, ends, row = step(time, lanes)
            live = is_live(taken, ended)
            logs = [log.write(time, x) for log, x in zip(logs, trees.leaves(row), strict=True)]
            counts = taken + tf.cast(live, tf.int32), ended | (live & ends)
            return time + 1, where(live, after, lanes), *counts, logs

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
        raw_actions = part.values(tnp, parameters, draws)[-1]
        after, moved = self.world.step(inputs.values, lanes, raw_actions, env_noise)
        row = {
            "observations": lanes.observations,
            "draws": draws,
            "parameters": tuple(parameters),
            **moved,
        }
        if self.logs_inputs:
            actions = graph_spaces.as_action(self.world.env.action_space, raw_actions)
            row |= {"memory": lanes.memory, "env_inputs": (lanes.states, actions, env_noise)}
        return after._replace(memory=tuple(memory)), row.pop("terminated"), row
