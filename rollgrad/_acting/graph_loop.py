"""The one compiled loop: the policy, the wrappers and a `NativeEnv`, on lanes side by side.

Its noise is an input. So it serves the `xla` actor, with NumPy's streams, and a collection inside
a user's `tf.function`, with TensorFlow's.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from rollgrad._acting import step_infos
from rollgrad._acting.world import LaneStates, World, where
from rollgrad._distributions import distributions
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs, loops
from rollgrad._tracing import layer_norms
from rollgrad._tracing.steps import Step
from rollgrad._tracing.view import PolicyView, Snapshot


class Queue(NamedTuple):
    """The episodes that each lane goes on to, in turn, when its present one ends.

    Attributes:
        states: `[lanes, depth, size]`, their first ones.
        counts: How many of those each lane has.
        steps_left: How many more steps each present episode may take.
        limit: How many a new one may.
    """

    states: Any
    counts: Any
    steps_left: Any
    limit: Any


class Inputs(NamedTuple):
    """What one run of the loop takes.

    Attributes:
        weights: The policy's values.
        values: Each wrapper's.
        first: What an episode starts with, but for its states and observations.
        lanes: Before the run. Where an episode starts, only the states count.
        is_new: Where one does; `None` for everywhere.
        budgets: The most steps that each lane takes; `None` for as many as there is noise for.
        action_noise: Like `env_noise`, for a step with a head; else `[ticks, 2]` seeds.
        env_noise: `[ticks, lanes, size]`. With a queue it is `[lanes, 1 + depth, steps, size]`, for
            the present episode and each that follows.
        queue: Without one, a lane stops when its episode ends.
    """

    weights: Sequence[Any]
    values: Tree
    first: LaneStates
    lanes: LaneStates
    is_new: Any
    budgets: Any
    action_noise: Any
    env_noise: Any
    queue: Queue | None = None


class Outputs(NamedTuple):
    """What one run of the loop gives.

    Attributes:
        lanes: After the run.
        taken: Each lane's number of steps.
        terminated: Whether its episode has reached a terminal state.
        seen: What the world's onlookers saw of the resets.
        logs: By name, `[ticks, lanes, ...]`, with anything after a lane's last step. With a queue,
            `"turns"` has the fields of `Turns`.
    """

    lanes: LaneStates
    taken: Any
    terminated: Any
    seen: Tree
    logs: dict[str, Tree]


class Turns(NamedTuple):
    """Where lanes went on to their next episodes, `[ticks, lanes, ...]`.

    Attributes:
        are_taken: Whether the lane did so after this tick. The others count only where it did.
        terminated: Whether the episode that ended had reached a terminal state.
        finals: Its last observation.
        seen: What the world's onlookers saw of the reset.
    """

    are_taken: Any
    terminated: Any
    finals: Any
    seen: Tree


class _Place(NamedTuple):
    """Where each lane stands in its queue, and the ticks at which that episode began and is cut."""

    turn: Any
    first_tick: Any
    last_tick: Any


@dataclasses.dataclass(frozen=True)
class GraphLoop:
    """Runs until each lane's last episode has ended, or its budget is spent.

    Attributes:
        world: The environment and its wrappers.
        policy: It must have a trace.
        step: Of the policy.
        extra_logs: Any of `"entropies"`, `"memory"`, `"next_memory"` and `"env_inputs"`.
        n_ticks: The most that one run takes.
        step_infos: Entries that the steps' infos must have. They are logged under `"infos"`.
        other_infos: Entries to log there if the infos have them; `None` for all.
    """

    world: World
    policy: Snapshot
    step: Step
    extra_logs: Collection[str]
    n_ticks: int
    step_infos: Collection[str] = ()
    other_infos: Collection[str] | None = ()

    def __call__(self, inputs: Inputs) -> Outputs:
        lanes, seen = self.world.start(inputs.values, inputs.first, inputs.lanes.states)
        if inputs.is_new is not None:
            lanes = where(inputs.is_new, lanes, inputs.lanes)
        queue, places = inputs.queue, dict[str, Tree]()
        none = tf.zeros(lanes.states.shape[0], tf.int32)
        place = None if queue is None else _Place(none, none, queue.steps_left)

        def with_distinct_logs(tick: Any, lanes: LaneStates, place: Any, live: Any) -> Any:
            """One tensor often stands under several names, and each log costs time at each tick."""
            after, ends, row = self._advance(inputs, lanes, *_noise_at(inputs, tick, place))
            if queue is not None:
                after, ends, place, row["turns"] = self._turn(
                    inputs, tick, after, ends, place, live
                )
            distinct = {id(each): each for each in (after.observations, *trees.leaves(row))}
            places.update(trees.map_leaves(lambda each: list(distinct).index(id(each)), row))
            return after, ends, place, list(distinct.values())[1:]

        terminated = tf.zeros_like(none, tf.bool)
        advance = graphs.Graph(with_distinct_logs, (none[0], lanes, place, terminated))

        def is_live(tick: tf.Tensor, terminated: tf.Tensor, place: Any) -> tf.Tensor:
            live = ~terminated if inputs.budgets is None else ~terminated & (tick < inputs.budgets)
            return live & (tick < place.last_tick) if place else live

        def body(tick: tf.Tensor, state: Any) -> tuple[Any, Tree]:
            lanes, taken, terminated, place = state
            live = is_live(tick, terminated, place)
            after, ends, place, row = advance(tick, lanes, place or None, live)
            counts = taken + tf.cast(live, tf.int32), terminated | (live & ends)
            return (where(live, after, lanes), *counts, place or ()), row

        (lanes, taken, terminated, _), logs = loops.logged(
            body,
            (lanes, none, terminated, place or ()),
            lambda tick, state: (tick < self.n_ticks) & tf.reduce_any(is_live(tick, *state[2:])),
            advance.nest(advance.outputs)[3],
            self.n_ticks,
        )
        # The observations with which each tick ends follow from the others, and so need no log.
        is_last = tf.range(1, self.n_ticks + 1)[:, None] >= taken
        later, finals = tf.roll(logs[places["observations"] - 1], -1, 0), lanes.observations
        logs = [loops.masked(~is_last, later, finals), *logs]
        return Outputs(lanes, taken, terminated, seen, trees.map_leaves(logs.__getitem__, places))

    def _turn(
        self, inputs: Inputs, tick: Any, after: LaneStates, ends: Any, place: _Place, live: Any
    ) -> tuple[LaneStates, tf.Tensor, _Place, tuple[Any, ...]]:
        """Starts the next episode in each lane whose episode has ended, if it has one."""
        queue: Any = inputs.queue
        is_taken = live & (ends | (tick + 1 >= place.last_tick)) & (place.turn < queue.counts)
        index = tf.minimum(place.turn, queue.states.shape[1] - 1)
        states = tf.gather(queue.states, index, batch_dims=1)
        fresh, seen = self.world.start(inputs.values, inputs.first, states)
        following = place.turn + 1, tick + 1, tick + 1 + queue.limit
        place = _Place(*(tf.where(is_taken, *pair) for pair in zip(following, place, strict=True)))
        turns = is_taken, ends, after.observations, seen
        return where(is_taken, fresh, after), ends & ~is_taken, place, turns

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
        row |= moved | {"observations": lanes.observations, "infos": self._wanted(moved["infos"])}
        if self.world.unnormalized_depth is not None:
            row["unnormalized_observations"] = lanes.unnormalized
        return after._replace(memory=memory), ends, row

    def _wanted(self, infos: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        for key in self.step_infos:
            if key not in infos:
                raise step_infos.missing(type(self.world.env).__name__, key, infos)
        wanted = infos if self.other_infos is None else {*self.step_infos, *self.other_infos}
        return {key: values for key, values in infos.items() if key in wanted}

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


def _noise_at(inputs: Inputs, tick: tf.Tensor, place: _Place | None) -> list[tf.Tensor]:
    """Returns that of the actions and that of the environment."""

    def row_of(noise: tf.Tensor) -> tf.Tensor:
        if place is None or noise.shape.rank == 2:
            return tf.gather(noise, tick)
        n_lanes, n_turns, n_steps, size = noise.shape
        if not size:
            return tf.zeros((n_lanes, 0))
        steps = tf.minimum(tick - place.first_tick, n_steps - 1)
        rows = (tf.range(n_lanes) * n_turns + place.turn) * n_steps + steps
        return tf.gather(tf.reshape(noise, (-1, size)), rows)

    return [row_of(inputs.action_noise), row_of(inputs.env_noise)]
