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
        budgets: The most steps that each lane takes; `None` for as many as there is noise for.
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
        noise, places = (inputs.action_noise, inputs.env_noise), dict[str, Tree]()

        def with_distinct_logs(*arguments: Any) -> tuple[LaneStates, tf.Tensor, list[tf.Tensor]]:
            """One tensor often stands under several names, and each log costs time at each tick."""
            after, ends, row = self._advance(inputs, *arguments)
            distinct = {id(each): each for each in (after.observations, *trees.leaves(row))}
            places.update(trees.map_leaves(lambda each: list(distinct).index(id(each)), row))
            return after, ends, list(distinct.values())[1:]

        advance = graphs.Graph(with_distinct_logs, (lanes, *(each[0] for each in noise)))

        def is_live(tick: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
            return ~terminated if inputs.budgets is None else ~terminated & (tick < inputs.budgets)

        def body(tick: tf.Tensor, state: Any) -> tuple[Any, Tree]:
            lanes, taken, terminated = state
            after, ends, row = advance(lanes, *(tf.gather(each, tick) for each in noise))
            live = is_live(tick, terminated)
            counts = taken + tf.cast(live, tf.int32), terminated | (live & ends)
            return (_where(live, after, lanes), *counts), row

        n_ticks, none = inputs.env_noise.shape[0], tf.zeros(lanes.states.shape[0], tf.int32)
        (lanes, taken, terminated), logs = loops.logged(
            body,
            (lanes, none, tf.zeros_like(none, tf.bool)),
            lambda tick, state: (tick < n_ticks) & tf.reduce_any(is_live(tick, state[2])),
            advance.nest(advance.outputs)[2],
            n_ticks,
        )
        # Each step's next observations follow from the others, and so need no log.
        is_last = tf.range(1, n_ticks + 1)[:, None] >= taken
        later, finals = tf.roll(logs[places["observations"] - 1], -1, 0), lanes.observations
        logs = [tf.where(_widened(is_last, later), finals, later), *logs]
        return Outputs(lanes, taken, terminated, seen, trees.map_leaves(logs.__getitem__, places))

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
        row |= {"observations": lanes.observations, **moved}
        return after._replace(memory=memory), ends, row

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
        return tf.where(_widened(flags, no), tf.ensure_shape(tf.cast(yes, no.dtype), no.shape), no)

    return LaneStates(*trees.map_leaves(choose, new, old))


def _widened(flags: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns the flags with axes of size 1 at the end, so that they broadcast to the values."""
    return tf.reshape(flags, (*flags.shape, *[1] * (values.shape.rank - flags.shape.rank)))
