"""The check that a loss ignores the padding."""

import dataclasses

import numpy as np
import tensorflow as tf

from rollgrad import trajectory_collector
from rollgrad._records.constants import Constant
from rollgrad._records.records import EpisodeBatch
from rollgrad._tracing import variables
from rollgrad.gradient_checks._checks.findings import CheckReport, Finding, ratio
from rollgrad.gradient_checks._gradients import flatten, sampling
from rollgrad.learners import reinforce_loss
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import Trajectories, trajectories

_TOLERANCE = 1e-3
_COUNTS_PADDING = (
    "The loss depends on how much padding there is, and so on the batch's longest episode. "
    "Take means and variances over the masks, as rl_utils.masked_mean does."
)
_READS_PADDING = (
    "The loss reads the values in the padding, so it is right only while they are zeros. "
    "Pass masks to each function of it."
)


def check_padding(
    policy: PolicyLike, batch: EpisodeBatch | Trajectories, loss_fn: sampling.LossFn | None = None
) -> CheckReport:
    """Checks that the gradient stays the same with more padding, and with other values in it.

    Args:
        policy: One with `get_dist`, or a recurrent one.
        batch: The episodes.
        loss_fn: Takes what the collector returns and gives a scalar; plain REINFORCE by default.
    """
    chosen = reinforce_loss() if loss_fn is None else loss_fn
    batch = trajectory_collector.score_trajectories(policy, batch).batch

    def gradient(episodes: EpisodeBatch, *, soiled: bool = False) -> np.ndarray:
        with tf.GradientTape() as tape:
            result = trajectory_collector.score_trajectories(policy, episodes)
            loss = sampling.scalar_loss(chosen, _soil(result) if soiled else result)
        own = variables.trainable(policy)
        return np.asarray(flatten.flatten_gradients(tape.gradient(loss, own), own), np.float64)

    def compare(subject: str, before: np.ndarray, after: np.ndarray, advice: str) -> Finding:
        change = ratio(float(np.linalg.norm(after - before)), float(np.linalg.norm(before)))
        detail = f"the gradient changes by {change:.2%}"
        return Finding("padding", subject, change / _TOLERANCE, detail, advice)

    longer = _with_twice_the_rows(batch)
    plain, padded, soiled = gradient(batch), gradient(longer), gradient(longer, soiled=True)
    return CheckReport(
        (
            compare("its length", plain, padded, _COUNTS_PADDING),
            compare("its values", padded, soiled, _READS_PADDING),
        )
    )


def _with_twice_the_rows(batch: EpisodeBatch) -> EpisodeBatch:
    return dataclasses.replace(batch, n_rows=2 * int(batch.lengths.max()))


def _soil(result: Trajectories) -> Trajectories:
    """Fills the padding with values like the real ones. Those of the scores are on the tape."""
    padding = 1 - result.masks.numpy()
    junk = padding * np.random.default_rng(0).uniform(1, 2, padding.shape).astype(np.float32)
    log_probs, entropies = (
        scores + junk * tf.reduce_sum(scores, axis=0) / result.batch.lengths.astype(np.float32)
        for scores in (result.log_probs, result.entropies)
    )
    batch = _with_twice_the_rows(result.batch)
    rewards = result.rewards + junk * (np.abs(result.rewards).max() or 1)
    vars(batch)["rewards"] = rewards.view(Constant)
    soiled = trajectories.assemble(batch, log_probs, entropies)
    soiled.rewards[:] = rewards
    return soiled
