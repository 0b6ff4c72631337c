"""Scores a record's steps: their log-probabilities and entropies, differentiably."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rollgrad._distributions import distributions, supports
from rollgrad._records.records import EpisodeBatch, Steps
from rollgrad._scoring import row_passes
from rollgrad._scoring.rows import Spans, columns_of
from rollgrad._support import forks, trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs
from rollgrad._tracing import variables
from rollgrad._tracing.view import PolicyView, Snapshot


class Scores(NamedTuple):
    """A row for each packed step.

    Attributes:
        log_probs: On the tape.
        entropies: On the tape.
        means: `[n_steps, size]`, of the action's Normal parts, before any squashing. A constant.
        stds: Likewise.
    """

    log_probs: tf.Tensor
    entropies: tf.Tensor
    means: tf.Tensor
    stds: tf.Tensor


def score_step(
    view: PolicyView, state: Any, features: tf.Tensor, actions: Tree, masks: Any, unsquashed: Tree
) -> tuple[list[tf.Tensor], Any]:
    """Returns the fields of `Scores`, and the next state."""
    dist, state = view.step(features, masks, state)
    # A graph is guarded as a whole, by `guard_support`.
    of_actions = distributions.score if tf.executing_eagerly() else distributions.log_prob
    log_probs = of_actions(dist, actions, unsquashed=unsquashed)
    moments = map(tf.stop_gradient, distributions.normal_moments(dist, tf.shape(log_probs)[0]))
    return [log_probs, distributions.entropy(dist, log_probs), *moments], state


SCORING = row_passes.Pass("score", score_step, optional=(1,))


def score(policy: Snapshot, steps: Steps, spans: Spans) -> Scores:
    """Scores packed steps, under any tape that is open."""
    forks.TENSORFLOW.check()
    scores = SCORING.over(policy, spans, steps.observations, columns_of(steps))
    return Scores(*guard_support(policy, scores))


def guard_support(policy: Snapshot, scores: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns a traced policy's scores, whose gradient raises if its weights move its support.

    Args:
        policy: As it scored.
        scores: The log-probabilities, the entropies and any other fields of `Scores`.
    """
    if policy.trace is None:
        return list(scores)
    indices, n_guarded = policy.derive("support", lambda: _what_moves_the_support(policy))
    sources = policy.traced.sources
    learned = [index for index in indices if getattr(sources[index], "trainable", True)]
    if not learned:
        return list(scores)
    values = policy.values()
    named = [sources[index] for index in learned if hasattr(sources[index], "trainable")]
    names = f" ({', '.join(variables.names(named, policy.view.policy))})" if named else ""
    movers = [values[index] for index in learned]
    guarded = [supports.refusing(each, movers, names) for each in scores[:n_guarded]]
    return [*guarded, *scores[n_guarded:]]


def _what_moves_the_support(policy: Snapshot) -> tuple[list[int], int]:
    """Returns the indices of those sources, and how many of the scores come of a score function."""
    trace, found = policy.traced, []

    def movers(view: PolicyView, features: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        dist, state = view.step(features, None, view.first_state(features))
        tensors = supports.movers_of(dist)
        # A weight may reach a bound by way of each part of the state in turn.
        for _ in tf.nest.flatten(state) if tensors else ():
            dist, state = view.step(features, None, state)
            tensors += supports.movers_of(dist)
        return tensors, dist

    def note(values: list[tf.Tensor], features: tf.Tensor) -> list[Any]:
        tensors, dist = trace.call(policy.view, movers, values, features)
        real = {index: each for index, each in enumerate(values) if each.dtype.is_floating}
        gradients = tf.gradients(tensors, list(real.values())) if tensors and real else ()
        indices = [i for i, each in zip(real, gradients, strict=False) if each is not None]
        is_estimate = bool(indices) and distributions.exact_entropies(dist) is None
        found.append((indices, 1 + is_estimate))
        return []

    specs = [tf.TensorSpec(each.shape, each.dtype) for each in trace.sources]
    with tf.init_scope():
        graphs.Graph(note, (specs, graphs.any_rows(trace.probe_arguments[0])))
    return found[-1]


def distributions_of(policy: Snapshot, batch: EpisodeBatch, most_rows: int) -> Iterator[Any]:
    """Yields a distribution for each run of `most_rows` steps of the record."""
    view, steps, leaves = policy.view, batch.packed, []
    if view.capabilities.is_recurrent:
        leaves = row_passes.STATES.over(policy, Spans.of(batch), steps.observations)
    for start in range(0, batch.n_steps, most_rows):
        rows = slice(start, start + most_rows)
        state = tf.nest.pack_sequence_as(view.initial_state(1), [leaf[rows] for leaf in leaves])
        observations, masks = trees.take((steps.observations, steps.action_masks), rows)
        with policy.in_place():
            dist, _ = view.step(view.features(batch.spec, observations), masks, state)
        yield dist
