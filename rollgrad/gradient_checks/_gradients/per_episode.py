"""Each episode's own gradient."""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad import trajectory_collector
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import scoring
from rollgrad._scoring.rows import Spans
from rollgrad._support import trees
from rollgrad._tracing import variables
from rollgrad._tracing.view import PolicyView
from rollgrad.gradient_checks._gradients import flatten, sampling
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import Trajectories, trajectories


def per_episode_gradients(
    policy: PolicyLike, batch: EpisodeBatch | Trajectories, loss_fn: sampling.LossFn | None = None
) -> np.ndarray:
    """Returns `[N, P]`: the gradient that flows through each episode's scores.

    Each backward pass covers the steps of one episode alone, so the cost is linear in the steps.

    Args:
        policy: One with `get_dist`, or a recurrent one.
        batch: The episodes.
        loss_fn: Takes what the collector returns. If it gives `[N]` losses, each of its own
            episode's scores, the rows are their gradients. If it gives a scalar, the rows add up to
            its gradient. By default the rows are the scores, the gradients of `sum_t log_prob`.
    """
    scored = trajectory_collector.score_trajectories(policy, batch)
    batch, own = scored.batch, variables.trainable(policy)
    sampling.check_storable(len(batch), _size(policy))
    weights = batch.pack(_sensitivities(policy, scored, loss_fn))
    snapshot, spans = PolicyView.through(policy, batch.spec).learning_from(batch), Spans.of(batch)
    gradients = np.empty((len(batch), _size(policy)), np.float32)
    for episode, (first, length) in enumerate(zip(batch.first_rows, batch.lengths, strict=True)):
        rows = slice(first, first + length)
        upstream = trees.take(weights, rows)
        with tf.GradientTape() as tape:
            scores = scoring.score(snapshot, batch.packed[rows], spans.select([episode]))
        found = tape.gradient(scores[:2], own, trees.map_leaves(tf.constant, upstream))
        gradients[episode] = flatten.flatten_gradients(found, own)
    return gradients


def _size(policy: PolicyLike) -> int:
    return sum(int(np.prod(variable.shape)) for variable in variables.trainable(policy))


def _sensitivities(
    policy: PolicyLike, scored: Trajectories, loss_fn: sampling.LossFn | None
) -> tuple[Any, ...]:
    """Returns the loss's `[T, N]` derivatives by the log-probabilities and by the entropies."""
    if loss_fn is None:
        return scored.masks, np.zeros_like(scored.masks)
    scores = [scored.log_probs, scored.entropies]
    with tf.GradientTape() as tape:
        tape.watch(scores)
        loss = loss_fn(trajectories.assemble(scored.batch, scores[0], scores[1]))
    if np.shape(loss) != (len(scored.batch),):
        sampling.check_scalar(loss)
    found, direct = tape.gradient(loss, (scores, variables.trainable(policy)))
    if any(gradient is not None for gradient in direct):
        raise ValueError(
            "The loss reads the policy's variables other than through log_probs and entropies, "
            "and that part belongs to no episode. Leave it out here, and add it afterwards."
        )
    if all(gradient is None for gradient in found):
        raise ValueError(flatten.OFF_TAPE)
    return tuple(np.zeros_like(scored.masks) if each is None else each for each in found)
