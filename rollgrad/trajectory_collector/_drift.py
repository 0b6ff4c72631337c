"""The checks that a policy scores its actions as it did when it took them."""

import numpy as np

from rollgrad._core import conversions, trees
from rollgrad._core.errors import WeightsError
from rollgrad._core.records import EpisodeBatch
from rollgrad.policies.view import Snapshot
from rollgrad.trajectory_collector.scoring import Scores

_TOLERANCE = 1e-3
# How far two float32 evaluations of one network may differ, times a sample's likely z-score.
ROUNDING_OF_MEAN = 2e-5
# A standard deviation below this share of its mean turns that rounding into drift.
_NARROW = 1e-4
# The rounding of a mean, as a share of the largest; and the mean square of that in standard
# deviations, which is how far it moves the expected score of a log-std from 0.
TWO_ROUNDINGS, MOST_BIAS = 2.4e-7, 0.05
_CURE = "If training led there, lower the learning rate; otherwise raise drift_tolerance."


class DriftError(RuntimeError):
    """A policy gave other log-probabilities when scoring than when acting."""


class RoundingError(DriftError, WeightsError):
    """Drift that comes of weights which float32 cannot follow."""


def tolerance_of(policy: Snapshot, given: float | None) -> float:
    return max(_TOLERANCE, 2.5 * policy.rounding) if given is None else given


def check(policy: Snapshot, batch: EpisodeBatch, scores: Scores, tolerance: float | None) -> None:
    """Raises if a log-probability moved by more than `tolerance * (1 + |log-probability|)`."""
    acted, rescored = batch.packed.log_probs, scores.log_probs.numpy()
    excess = np.abs(rescored - acted) - tolerance_of(policy, tolerance) * (1 + np.abs(acted))
    if (excess <= 0).all():
        return
    # A narrow Normal magnifies the rounding of its mean.
    means, stds = np.abs(scores.means.numpy()), scores.stds.numpy()
    with np.errstate(all="ignore"):
        excess -= (ROUNDING_OF_MEAN * (1 + means + stds) / stds).sum(axis=1)
    if (excess <= 0).all():
        return
    row = int(np.argmax(excess))
    cause = None
    if policy.view.capabilities.in_numpy and policy.view.capabilities.is_pure:
        cause = "The policy's outputs are so large that float32 rounds them visibly"
    if np.any(stds[row] < _NARROW * (1 + means[row])):
        cause = _too_narrow(means[row], stds[row])
    if cause is not None:
        observation = trees.take(batch.packed.observations, [row])
        conversions.check_not_to_blame(
            "An observation", policy.view.features(batch.spec, observation)
        )
        raise RoundingError(f"{cause}, so the gradient would be biased. {_CURE}")
    time, episode = (indices[row] for indices in batch.step_indices)
    raise DriftError(
        f"At step {time} of episode {episode} the policy acted with log-probability "
        f"{acted[row]:.6g} but scores it {rescored[row]:.6g}, so the gradient would be biased. "
        "The policy is random or stateful (dropout or batch statistics forced on, a stateful "
        "layer), lets one row of a batch affect another, or changed while it acted. If this is "
        "only rounding, raise drift_tolerance."
    )


def unfit_for_gradient(scores: Scores) -> RoundingError | None:
    """Returns the error for a gradient through Normals so narrow that rounding biases the score."""
    stds = scores.stds.numpy()
    if not stds.size:
        return None
    means = np.abs(scores.means.numpy())
    if stds.min() > _NARROW * means.max():
        return None
    with np.errstate(all="ignore"):
        biases = np.square(TWO_ROUNDINGS * means.max(axis=0) / stds).mean(axis=0)
    if not (biases > MOST_BIAS).any():
        return None
    worst = np.nanargmax(biases)
    return RoundingError(
        f"{_too_narrow(means[:, worst], stds[:, worst])}, so the gradient would be biased. Give it "
        "a floor, such as 1e-4 of the actions' size, or lower the learning rate if training did it."
    )


def _too_narrow(means: np.ndarray, stds: np.ndarray) -> str:
    return (
        f"The policy's standard deviation (std), {stds.min():.2g}, is too small for float32 to "
        f"score actions of size {means.max():.2g}"
    )
