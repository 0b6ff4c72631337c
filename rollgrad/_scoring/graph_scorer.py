"""Scores `[T, N]` steps in a graph. The backward pass takes a few ticks at a time."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rollgrad._scoring import drift, graph_context, scoring
from rollgrad._scoring.tensor_batch import TensorBatch, merged
from rollgrad._tensorflow import graphs, loops, tapes
from rollgrad._tensorflow.loops import masked
from rollgrad._tracing import layer_norms
from rollgrad._tracing.view import PolicyView, Snapshot

# Up to here, a small network's intermediate values stay in the processor's cache.
_CHUNK_ROWS = 1600
_CURE = "Collect once outside tf.function, where the error says more."


class Scored(NamedTuple):
    """`[T, N, ...]` each, with anything in the padding.

    Attributes:
        log_probs: Constants.
        entropies: Constants.
        memory: The leaves of a recurrent policy's state before each step.
    """

    log_probs: tf.Tensor
    entropies: tf.Tensor
    memory: Sequence[tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Runs `scoring.score_step` over a record of tensors, as one operation on the tape.

    Attributes:
        policy: It must have a trace.
        batch: What it scores.
        tolerance: Of the drift from the scores that were handed out.
        jit_compile: Whether to use XLA.
    """

    policy: Snapshot
    batch: TensorBatch
    tolerance: float
    jit_compile: bool

    def on_tape(self, weights: Sequence[tf.Tensor], known: Scored | None) -> list[tf.Tensor]:
        """Returns log-probabilities and entropies that are differentiable by the weights."""
        scored = known or graph_context.constants_of(
            lambda: self._forward(weights, _CHUNK_ROWS), jit_compile=self.jit_compile
        )
        scores = tapes.with_gradient(
            weights,
            lambda _: [masked(self.batch.masks > 0, each) for each in scored[:2]],
            lambda weights, upstream: self._backward(weights, upstream, scored),
        )
        return scoring.guard_support(self.policy, scores)

    def _backward(self, weights: Sequence[Any], upstream: Sequence[Any], scored: Scored) -> Any:
        # An entropy that the loss ignores costs nothing, and cannot turn `0 * inf` into NaN.
        of_entropies = tf.get_static_value(upstream[1])
        n_used = 1 if of_entropies is not None and not of_entropies.any() else 2
        used = [masked(self.batch.masks > 0, tf.convert_to_tensor(x)) for x in upstream[:n_used]]
        found, rules = graph_context.constants_of(
            lambda: self._product(weights, used, scored), jit_compile=self.jit_compile
        )
        reached = [index for index, each in enumerate(found) if each is not None]

        def second_order(inputs: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
            # Copies, since these are partial derivatives and one input may come of another.
            inputs = list(map(tf.identity, inputs))
            weights, used = inputs[:-n_used], inputs[-n_used:]
            scores = self._forward(weights, math.inf)[:n_used]
            gradients = tf.gradients(scores, [weights[index] for index in reached], list(used))
            return tf.gradients(list(map(tf.convert_to_tensor, gradients)), inputs, list(upstream))

        gradients = graph_context.checked(graphs.present(found), rules, self.batch.alarm)
        return graphs.like(
            found, tapes.with_gradient([*weights, *used], lambda _: gradients, second_order)
        )

    def _forward(self, weights: Sequence[Any], most_rows: float) -> Scored:
        """Returns the scores. Their gradient is the ordinary one, which holds all activations."""
        n_ticks, size = self.batch.masks.shape
        width = self._ticks_in_chunk(most_rows)
        n_chunks, first = -(-n_ticks // width), self._first_state(weights)

        def chunk(index: Any, state: list[Any]) -> tuple[list[Any], list[Any]]:
            scores, after = self._score(weights, state, *self._times(index, width))
            return after, [*scores[:2], *state]

        if n_chunks == 1:
            stacked = chunk(0, first)[1]
        else:
            example, end = [*[tf.zeros(width * size)] * 2, *first], self._n_live_chunks(width)
            _, stacked = loops.logged(
                chunk, first, lambda index, _: index < end, example, n_chunks, differentiable=True
            )
        shapes = [(), (), *(leaf.shape[1:] for leaf in first)]
        log_probs, entropies, *memory = (
            tf.reshape(each, (n_chunks * width, size, *shape))[:n_ticks]
            for each, shape in zip(stacked, shapes, strict=True)
        )
        return Scored(log_probs, entropies, memory)

    def _product(
        self, weights: Sequence[Any], upstream: Sequence[Any], scored: Scored
    ) -> tuple[list[Any], dict[str, tf.Tensor]]:
        """Returns each weight's gradient or `None`, and the rules that make it unbiased."""
        width, reached = self._ticks_in_chunk(_CHUNK_ROWS), set[int]()

        def added(totals: list[Any], gradients: Sequence[Any]) -> list[Any]:
            reached.update(index for index, each in enumerate(gradients) if each is not None)
            return [
                total if each is None else total + tf.convert_to_tensor(each)
                for total, each in zip(totals, gradients, strict=True)
            ]

        def body(index: Any, totals: list[Any], of_state: list[Any], signs: Any) -> Any:
            times, live = self._times(index, width)
            own = list(map(tf.identity, weights))
            state = [merged(tf.gather(leaf, times)) for leaf in scored.memory]
            with layer_norms.in_form(layer_norms.for_xla, self.policy.view.policy):
                scores, after = self._score(own, state, times, live)
            of_scores = [merged(masked(live, tf.gather(each, times))) for each in upstream]
            found = _gradients(
                [*scores[: len(upstream)], *after], own + state, of_scores + of_state
            )
            of_state = [
                tf.zeros_like(leaf) if each is None else tf.convert_to_tensor(each)
                for leaf, each in zip(state, found[len(own) :], strict=True)
            ]
            handed_out = merged(tf.gather(scored.log_probs, times))
            signs = self._noting(signs, scoring.Scores(*scores), handed_out, merged(live))
            return index - 1, added(totals, found[: len(own)]), of_state, signs

        own = list(map(tf.identity, weights))
        first = self._first_state(own)
        _, totals, of_state, (agrees, largest, narrowness) = tf.while_loop(
            lambda index, *_: index >= 0,
            body,
            (
                self._n_live_chunks(width) - 1,
                list(map(tf.zeros_like, weights)),
                list(map(tf.zeros_like, first)),
                (True, *[tf.zeros(self.batch.spec.total_sampled_act_dim)] * 2),
            ),
        )
        totals = added(totals, _gradients(first, own, of_state))
        n_steps = tf.cast(tf.maximum(self.batch.n_steps, 1), tf.float32)
        is_biased = drift.bias_of_rounding(largest, narrowness / n_steps) > drift.MOST_BIAS
        return [each if index in reached else None for index, each in enumerate(totals)], {
            "The policy scores its actions otherwise than it did when it took them, so the "
            f"gradient would be biased. {_CURE}": agrees,
            "The policy's standard deviation (std) is too small for float32 beside its actions, "
            f"so the gradient would be biased. {_CURE}": ~tf.reduce_any(is_biased),
        }

    def _noting(self, signs: Any, scores: scoring.Scores, expected: Any, live: Any) -> Any:
        """Gathers what `drift` looks at: agreement, the largest means, and the sum of 1/std**2."""
        agrees, largest, narrowness = signs
        means, stds = tf.abs(scores.means), scores.stds
        allowed = drift.allowance(expected, self.tolerance)
        allowed += tf.reduce_sum(drift.allowance_of_normals(means, stds), axis=1)
        agrees &= tf.reduce_all((tf.abs(scores.log_probs - expected) <= allowed) | ~live)
        if means.shape[1]:
            largest = tf.maximum(largest, tf.reduce_max(means, axis=0))
            narrowness += tf.reduce_sum(tf.where(live[:, None], 1 / tf.square(stds), 0.0), axis=0)
        return agrees, largest, narrowness

    def _score(
        self, weights: Sequence[Any], state: list[Any], times: tf.Tensor, live: tf.Tensor
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the fields of `Scores` for these ticks' rows, and the next state's leaves."""
        batch, view, trace = self.batch, self.policy.view, self.policy.traced
        # An episode's first step stands in for its padding, whose zeros may have no probability.
        observations, actions, unsquashed = (
            None if each is None else merged(masked(live, tf.gather(each, times), each[:1]))
            for each in (batch.observations, batch.actions, batch.unsquashed_actions)
        )
        features = view.features_of(batch.spec).in_graph([observations])
        nested = tf.nest.pack_sequence_as(trace.probe_arguments[1], state)
        scores, after = trace.call(
            view, scoring.score_step, weights, nested, features, actions, None, unsquashed
        )
        pairs = zip(tf.nest.flatten(after), state, strict=True)
        return scores, [tf.ensure_shape(new, old.shape) for new, old in pairs]

    def _first_state(self, weights: Sequence[Any]) -> list[tf.Tensor]:
        size, view = len(self.batch), self.policy.view
        first = self.policy.traced.call(view, PolicyView.first_state, weights, tf.zeros(size))
        return [tf.ensure_shape(x, (size, *x.shape[1:])) for x in tf.nest.flatten(first)]

    def _times(self, index: Any, width: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a chunk's ticks, and `[width, N]` flags of the steps that were taken in them."""
        times = index * width + tf.range(width)
        last = self.batch.masks.shape[0] - 1
        return tf.minimum(times, last), times[:, None] < self.batch.lengths

    def _ticks_in_chunk(self, most_rows: float) -> int:
        if self.policy.view.capabilities.is_recurrent:
            return 1
        n_ticks, size = self.batch.masks.shape
        return math.ceil(n_ticks / math.ceil(n_ticks / max(1, min(most_rows / size, n_ticks) // 1)))

    def _n_live_chunks(self, width: int) -> tf.Tensor:
        return (tf.reduce_max(self.batch.lengths) + width - 1) // width


def _gradients(outputs: Sequence[Any], inputs: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
    """Returns the inputs' gradients. The lists may be empty, or hold whole numbers."""
    real = [pair for pair in zip(outputs, upstream, strict=True) if pair[0].dtype.is_floating]
    if not real:
        return [None] * len(inputs)
    outputs, upstream = map(list, zip(*real, strict=True))
    found = tf.gradients(outputs, list(inputs), upstream)
    return [each if x.dtype.is_floating else None for x, each in zip(inputs, found, strict=True)]
