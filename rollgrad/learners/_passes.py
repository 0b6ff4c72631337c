"""The steps on all the minibatches of an update, as one loop to be traced."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from rollgrad._scoring import lanes, row_passes, scoring
from rollgrad._scoring.rows import Spans
from rollgrad._support import trees
from rollgrad._tensorflow import optimizers
from rollgrad._tracing import layer_norms
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.learners import added_losses
from rollgrad.learners._minibatches import Minibatch
from rollgrad.learners._sample_loss import Data, LossValue, SampleLoss, UpdateSetup, named, sum_of
from rollgrad.learners.descent import Descent


def step(descent: Descent, forward: Callable[[], LossValue], apply: Any) -> tuple[tf.Tensor, Any]:
    """Takes one step. Returns what it adds to the totals, and whether it was the last.

    The totals are of the loss, the gradient's norm, the steps that were taken, those that were
    tried, and the metrics.
    """
    with tf.GradientTape() as tape:
        loss, metrics, stop = forward()
    loss, gradients = descent.gradients(tape, loss)
    if stop is None:
        norm, stop = apply(gradients), False
    else:
        norm = tf.cond(stop, lambda: descent.norm(gradients), lambda: apply(gradients))
    first = [tf.cast(each, tf.float32) for each in (loss, norm, tf.logical_not(stop), 1)]
    return tf.concat([first, metrics], 0), stop


class SlotMemory(NamedTuple):
    """What a recurrent network needs of a segment, with a row for each slot.

    Attributes:
        starts: `[slots, ticks]`, where an episode starts.
        state: The leaves of the state before the first tick.
    """

    starts: Any
    state: tuple[Any, ...]

    @staticmethod
    def of(network: Snapshot, spans: Spans) -> "SlotMemory":
        laid, example = lanes.Lanes(spans, 1), tf.nest.flatten(network.traced.probe_arguments[1])
        n_slots = len(laid.starts[0])
        blank = tuple(np.zeros((n_slots, *x.shape[1:]), x.dtype.as_numpy_dtype) for x in example)
        return SlotMemory(laid.starts.T, laid.first_state(blank))


class PassInputs(NamedTuple):
    """What the passes over one record take.

    Attributes:
        data: Of all its steps.
        numbers: The sample's scalars.
        memories: Of the networks that are recurrent, by name.
        rows: Those of each minibatch, filled up to one length.
        sizes: How many of them count.
        count: How many of the minibatches to step on.
    """

    data: Data
    numbers: dict[str, Any]
    memories: dict[str, SlotMemory]
    rows: Any
    sizes: Any
    count: Any

    @staticmethod
    def of(
        setup: UpdateSetup, data: Data, numbers: Any, minibatches: Sequence[Minibatch], critic: Any
    ) -> "PassInputs":
        batch, memories = minibatches[0].batch, {}
        owners = _by_name(setup.policy and Spans.of, trees.map_leaves(lambda x: x.spans_of, critic))
        for name, network in _by_name(setup.policy, setup.critic).items():
            if network.view.capabilities.is_recurrent:
                memories[name] = SlotMemory.of(network, owners[name](batch))
        every_row = np.arange(batch.n_steps, dtype=np.int32)
        chosen = [every_row[each.rows] for each in minibatches]
        sizes = np.array(list(map(len, chosen)), np.int32)
        rows = np.zeros((len(sizes), sizes.max()), np.int32)
        for row, own in zip(rows, chosen, strict=True):
            row[: len(own)] = own
        data = data._replace(inputs=setup.features.inputs(data.inputs))
        return PassInputs(data, numbers, memories, rows, sizes, np.int32(len(sizes)))


@dataclasses.dataclass(frozen=True)
class Passes:
    """A function from `PassInputs` to the totals of `step`.

    Attributes:
        descent: Of the networks in `setup`.
        losses: They are added up.
        setup: Of the update.
        sizes: For XLA, those that a minibatch can have. With `None` it can have any.
    """

    descent: Descent
    losses: Sequence[SampleLoss]
    setup: UpdateSetup
    sizes: tuple[int, ...] | None

    def __call__(self, inputs: PassInputs) -> tf.Tensor:
        def step_on(index: tf.Tensor, size: Any) -> tuple[tf.Tensor, Any]:
            forward = functools.partial(self._loss, inputs, tf.gather(inputs.rows, index)[:size])
            return step(self.descent, forward, self._apply)

        def body(index: tf.Tensor, log: tf.TensorArray, _: Any) -> tuple[Any, ...]:
            size = tf.gather(inputs.sizes, index)
            steps = [functools.partial(step_on, index, each) for each in self.sizes or [size]]
            if len(steps) == 1:
                total, stop = steps[0]()
            else:
                total, stop = tf.switch_case(tf.argmax(size == self.sizes, 0, tf.int32), steps)
            return index + 1, log.write(index, total), stop

        log = tf.while_loop(
            lambda index, _, stop: (index < inputs.count) & ~stop,
            body,
            (0, tf.TensorArray(tf.float32, tf.size(inputs.sizes)), tf.constant(False)),
            parallel_iterations=1,
        )[1]
        return tf.reduce_sum(log.stack(), axis=0)

    def _apply(self, gradients: Sequence[Any]) -> tf.Tensor:
        with optimizers.asking_python(self.descent.optimizer):
            return self.descent.apply(gradients)

    def _loss(self, inputs: PassInputs, rows: tf.Tensor) -> LossValue:
        setup, scores = self.setup, dict[str, Any]()
        taken = Data(*trees.map_leaves(lambda each: tf.gather(each, rows), tuple(inputs.data)))
        networks = _by_name(setup.policy, setup.critic)
        with contextlib.ExitStack() as stack:
            for network in setup.networks if self.sizes else ():
                stack.enter_context(layer_norms.in_form(layer_norms.for_xla, network.view.policy))
            arguments = {}
            for name, network in networks.items():
                is_policy, memory = network is setup.policy, inputs.memories.get(name)
                features = (
                    setup.features.in_graph(taken.inputs) if is_policy else setup.for_critics(taken)
                )
                state = () if memory is None else _states_before(network, memory, rows, features)
                arguments[network] = features, state
            with added_losses.collecting(*(each.view.policy for each in setup.networks)) as added:
                if setup.policy is not None:
                    features, state = arguments[setup.policy]
                    scored = scoring.score_step(setup.policy.view, state, features, *taken.columns)
                    scores = named(scoring.guard_support(setup.policy, scored[0]))
                if setup.critic is not None:
                    scores["values"] = trees.map_leaves(
                        lambda x: x.view.step(arguments[x][0], None, arguments[x][1])[0],
                        setup.critic,
                    )
        values = [loss(setup, scores, taken, inputs.numbers) for loss in self.losses]
        return sum_of(values, added_losses.total(added))


def _by_name(of_policy: Any, of_critics: trees.Tree) -> dict[str, Any]:
    return dict(trees.named_leaves({"policy": of_policy, "critic": of_critics}))


def _states_before(
    network: Snapshot, memory: SlotMemory, rows: tf.Tensor, features: tf.Tensor
) -> Any:
    """Returns the state before each of the rows, which lie slot after slot, differentiably.

    The scan finds nothing else. So the rest takes all the rows at once, and a score that the loss
    ignores cannot turn `0 * inf` into NaN.
    """
    view, trace, values = network.view, network.traced, network.values()
    n_ticks = memory.starts.shape[1]
    slots = rows[::n_ticks] // n_ticks
    first = trace.call(view, PolicyView.first_state, values, slots)
    state = tf.nest.pack_sequence_as(first, [tf.gather(leaf, slots) for leaf in memory.state])
    by_slot = tf.reshape(features, (tf.size(slots), n_ticks, *features.shape[1:]))
    by_tick = (tnp.swapaxes(each, 0, 1) for each in (tf.gather(memory.starts, slots), by_slot))
    one_step = functools.partial(trace.call, view, row_passes.STATES.step, values)
    leaves = [
        tf.reshape(tnp.swapaxes(leaf, 0, 1), (tf.size(rows), *leaf.shape[2:]))
        for leaf in lanes.scan(one_step, first, state, *by_tick)[0]
    ]
    return tf.nest.pack_sequence_as(first, leaves)
