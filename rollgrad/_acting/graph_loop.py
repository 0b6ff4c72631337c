"""The one compiled loop: the policy, the wrappers and a `NativeEnv`, on lanes side by side.

Its noise is an input. So it serves the `xla` actor, with NumPy's streams, and a collection inside
a user's `tf.function`, with TensorFlow's.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from rollgrad._acting.world import LaneStates, World
from rollgrad._distributions import distributions
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs, loops
from rollgrad._tracing import layer_norms
from rollgrad._tracing.steps import Step
from rollgrad._tracing.view import PolicyView, Snapshot


class Inputs(NamedTuple):
    """What one run of the loop takes.

    Attributes:
        weights: The policy's values.
        values: Each wrapper's.
        first: What an episode starts with, but for its states and observations.
        lanes: Before the run. Where an episode starts, only the states count.
        is_new: Where one does; `None` for everywhere.
        budgets: The most steps that each lane takes.
        action_noise: `[ticks, lanes, size]` for a step with a head; else `[ticks, 2]` seeds.
        env_noise: `[ticks, lanes, size]`.
    """

    weights: Sequence[Any]
    values: Tree
    first: LaneStates
    lanes: LaneStates
    is_new: Any
    budgets: Any
    action_noise: Any
    env_noise: Any


class Outputs(NamedTuple):
    """What one run of the loop gives.

    Attributes:
        lanes: After the run.
        taken: Each lane's number of steps.
        terminated: Whether its episode has reached a terminal state.
        seen: What the world's onlookers saw of the resets.
        logs: By name, `[ticks, lanes, ...]`, with anything after a lane's last step.
    """

    lanes: LaneStates
    taken: Any
    terminated: Any
    seen: Tree
    logs: dict[str, Tree]


@dataclasses.dataclass(frozen=True)
class GraphLoop:
    """Runs until each lane's episode has terminated, or its budget is spent.

    Attributes:
        world: The environment and its wrappers.
        policy: It must have a trace.
        step: Of the policy.
        extra_logs: Any of `"entropies"`, `"memory"`, `"next_memory"` and `"env_inputs"`.
    """

    world: World
    policy: Snapshot
    step: Step
    extra_logs: Collection[str]

    def __call__(self, inputs: Inputs) -> Outputs:
        lanes, seen = self.world.start(inputs.values, inputs.first, inputs.lanes.states)
        if inputs.is_new is not None:
            lanes = _where(inputs.is_new, lanes, inputs.lanes)
        noise = inputs.action_noise, inputs.env_noise
        advance = graphs.Graph(
            lambda *arguments: self._advance(inputs, *arguments), (lanes, *(x[0] for x in noise))
        )

        def body(tick: tf.Tensor, state: Any) -> tuple[Any, Tree]:
            lanes, live, taken, terminated = state
            after, ends, row = advance(lanes, *(tf.gather(each, tick) for each in noise))
            goes_on = live & ~ends & (tick + 1 < inputs.budgets)
            counts = taken + tf.cast(live, tf.int32), terminated | (live & ends)
            return (_where(live, after, lanes), goes_on, *counts), row

        none = tf.zeros(lanes.states.shape[0], tf.int32)
        (lanes, _, taken, terminated), logs = loops.logged(
            body,
            (lanes, none < inputs.budgets, none, none > 0),
            lambda _, state: tf.reduce_any(state[1]),
            advance.nest(advance.outputs)[2],
            inputs.env_noise.shape[0],
        )
        return Outputs(lanes, taken, terminated, seen, logs)

    def _advance(
        self, inputs: Inputs, lanes: LaneStates, action_noise: tf.Tensor, env_noise: tf.Tensor
    ) -> tuple[LaneStates, tf.Tensor, dict[str, Tree]]:
        raw_actions, row, memory = self.policy.traced.call(
            self.policy.view, self._choose, inputs.weights, lanes, action_noise
        )
        after, moved = self.world.step(inputs.values, lanes, raw_actions, env_noise)
        ends = moved.pop("terminated")
        extras = {
            "env_inputs": moved.pop("env_inputs"),
            "memory": lanes.memory,
            "next_memory": memory,
        }
        row |= {name: each for name, each in extras.items() if name in self.extra_logs}
        return (
            after._replace(memory=memory),
            ends,
            {"observations": lanes.observations, **row, **moved},
        )

    def _choose(self, view: PolicyView, lanes: LaneStates, noise: tf.Tensor) -> tuple[Any, ...]:
        """Returns the raw actions, what to log of them, and the policy's next state."""
        features = view.features_of(self.policy.spec).in_graph([lanes.observations])
        with layer_norms.in_form(layer_norms.for_xla, view.policy):
            dist, memory = self.step.dist_of(view, features, lanes.memory)
        memory = tuple(map(tf.ensure_shape, memory, (leaf.shape for leaf in lanes.memory)))
        if self.step.head is None:
            row = self.step.outputs_of(view, dist, None, noise[None])
            if "entropies" in self.extra_logs:
                row["entropies"] = distributions.entropy(dist, row["log_probs"])
            return row["actions"], row, memory
        (part,), n_lanes = self.step.head.parts, noise.shape[0]
        parameters = tuple(
            tf.broadcast_to(each, (n_lanes, *each.shape[1:]))
            for each in self.step.outputs_of(view, dist)
        )
        draws = part.family.draw(tnp, part.of_family(parameters), noise)
        row = {"parameters": parameters, "draws": draws}
        return part.values(tnp, parameters, draws)[-1], row, memory


def _where(flags: tf.Tensor, new: LaneStates, old: LaneStates) -> LaneStates:
    def choose(yes: tf.Tensor, no: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(flags, [-1] + [1] * (no.shape.rank - 1))
        return tf.where(rows, tf.ensure_shape(tf.cast(yes, no.dtype), no.shape), no)

    return LaneStates(*trees.map_leaves(choose, new, old))
