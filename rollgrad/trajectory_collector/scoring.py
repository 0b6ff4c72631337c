"""Scores a record's steps: their log-probabilities and entropies, differentiably."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._core import forks, graphs, trees
from rollgrad._core.records import EpisodeBatch, Steps
from rollgrad._core.trees import Tree
from rollgrad._scoring.lanes import Spans
from rollgrad._scoring.rows import columns_of
from rollgrad.policies import distributions
from rollgrad.policies.view import PolicyView, Snapshot
from rollgrad.trajectory_collector import row_passes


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
    log_probs = distributions.log_prob(dist, actions, unsquashed=unsquashed)
    moments = map(tf.stop_gradient, distributions.normal_moments(dist, tf.shape(log_probs)[0]))
    return [log_probs, distributions.entropy(dist, log_probs), *moments], state


SCORING = row_passes.Pass("score", score_step, optional=(1,))


def score(policy: Snapshot, steps: Steps, spans: Spans) -> Scores:
    """Scores packed steps, under any tape that is open."""
    forks.TENSORFLOW.check()
    return Scores(*SCORING.over(policy, spans, steps.observations, columns_of(steps)))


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


def pad(batch: EpisodeBatch, rows: tf.Tensor) -> tf.Tensor:
    """Turns packed scores into `[T, N]`. NumPy does that many times faster than TensorFlow."""
    if not tf.executing_eagerly():
        return tf.scatter_nd(np.stack(batch.step_indices, axis=1), rows, batch.masks.shape)
    return _linear(rows, batch.pad, functools.partial(_pack, batch))


def _pack(batch: EpisodeBatch, padded: tf.Tensor) -> tf.Tensor:
    if not tf.executing_eagerly():
        return tf.gather_nd(padded, np.stack(batch.step_indices, axis=1))
    return _linear(padded, batch.pack, functools.partial(pad, batch))


def _linear(values: Any, in_numpy: Callable[..., Any], transposed: Callable[..., Any]) -> tf.Tensor:
    return graphs.with_gradient(
        [values],
        lambda inputs: [tf.constant(in_numpy(inputs[0].numpy()))],
        lambda _, upstream: [transposed(tf.convert_to_tensor(upstream[0]))],
    )[0]
