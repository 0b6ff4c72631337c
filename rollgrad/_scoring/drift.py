"""Finds, and refuses, a policy that scores its actions otherwise than when it took them."""

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from rollgrad._records.records import EpisodeBatch
from rollgrad._spaces import conversions
from rollgrad._support import trees
from rollgrad._support.errors import WeightsError
from rollgrad._support.trees import Tree

if TYPE_CHECKING:  # A worker finds drift, and loads no Keras.
    from rollgrad._tracing.view import Snapshot

# How far two float32 evaluations of one network may differ, times a sample's likely z-score.
_ROUNDING_OF_MEAN = 2e-5
# A standard deviation below this share of its mean turns that rounding into drift.
_NARROW = 1e-4
# The rounding of a mean, as a share of the largest.
_TWO_ROUNDINGS = 2.4e-7
MOST_BIAS = 0.05
_TOLERANCE = 1e-3
_CURE = "If training led there, lower the learning rate; otherwise raise drift_tolerance."


class DriftError(RuntimeError):
    """A policy gave other log-probabilities when scoring than when acting."""


class RoundingError(DriftError, WeightsError):
    """Drift that comes of weights which float32 cannot follow."""


class Drift(NamedTuple):
    """The worst step, with its two log-probabilities and the sizes of its Normals."""

    time: int
    column: int
    acted: float
    scored: float
    means: np.ndarray
    stds: np.ndarray
    observation: Tree


class Narrowness(NamedTuple):
    """Of the dimension in which rounding biases the score the most."""

    largest_mean: float
    least_std: float


def allowance(acted: Any, tolerance: float) -> Any:
    """Returns how far a log-probability may move. This and the next two take arrays or tensors."""
    return tolerance * (1 + abs(acted))


def allowance_of_normals(means: Any, stds: Any) -> Any:
    """Returns what each dimension adds to that, since a narrow Normal magnifies its rounding."""
    return _ROUNDING_OF_MEAN * (1 + abs(means) + stds) / stds


def bias_of_rounding(largest_means: Any, mean_precisions: Any) -> Any:
    """Returns how far rounding moves the expected score of a log-std, given the mean 1/std**2."""
    return (_TWO_ROUNDINGS * largest_means) ** 2 * mean_precisions


def find(batch: EpisodeBatch, scores: Any, tolerance: float) -> Drift | None:
    """Looks for a log-probability that moved by more than `tolerance * (1 + its size)`."""
    acted, (scored, _, means, stds) = batch.packed.log_probs, scores
    scored = scored.numpy()
    excess = np.abs(scored - acted) - allowance(acted, tolerance)
    if (excess <= 0).all():
        return None
    means, stds = np.abs(means.numpy()), stds.numpy()
    with np.errstate(all="ignore"):
        excess -= allowance_of_normals(means, stds).sum(axis=1)
    if (excess <= 0).all():
        return None
    row = int(np.argmax(excess))
    time, column = (int(indices[row]) for indices in batch.step_indices)
    observation = trees.take(batch.packed.observations, [row])
    return Drift(time, column, acted[row], scored[row], means[row], stds[row], observation)


def find_narrowness(scores: Any) -> Narrowness | None:
    """Looks for Normals so narrow that rounding biases their gradient."""
    *_, means, stds = scores
    if not (stds := stds.numpy()).size:
        return None
    means = np.abs(means.numpy())
    if stds.min() > _NARROW * means.max():
        return None
    with np.errstate(all="ignore"):
        biases = bias_of_rounding(means.max(axis=0), np.mean(stds.astype(float) ** -2, axis=0))
    if not (biases > MOST_BIAS).any():
        return None
    worst = np.nanargmax(biases)
    return Narrowness(means[:, worst].max(), stds[:, worst].min())


def tolerance_of(policy: "Snapshot", given: float | None) -> float:
    return max(_TOLERANCE, 2.5 * policy.rounding) if given is None else given


def refuse(policy: "Snapshot", found: Drift) -> NoReturn:
    cause = None
    if policy.view.capabilities.in_numpy and policy.view.capabilities.is_pure:
        cause = "The policy's outputs are so large that float32 rounds them visibly"
    if np.any(found.stds < _NARROW * (1 + found.means)):
        cause = _too_narrow(found.means.max(), found.stds.min())
    if cause is not None:
        features = policy.view.features(policy.spec, found.observation)
        conversions.check_not_to_blame("An observation", features)
        raise RoundingError(f"{cause}, so the gradient would be biased. {_CURE}")
    raise DriftError(
        f"At step {found.time} of episode {found.column} the policy acted with log-probability "
        f"{found.acted:.6g} but scores it {found.scored:.6g}, so the gradient would be biased. "
        "The policy is random or stateful (dropout or batch statistics forced on, a stateful "
        "layer), lets one row of a batch affect another, or changed while it acted. If this is "
        "only rounding, raise drift_tolerance."
    )


def refuse_gradient(found: Narrowness) -> NoReturn:
    raise RoundingError(
        f"{_too_narrow(*found)}, so the gradient would be biased. Give it a floor, such as 1e-4 of "
        "the actions' size, or lower the learning rate if training did it."
    )


def _too_narrow(largest_mean: float, least_std: float) -> str:
    return (
        f"The policy's standard deviation (std), {least_std:.2g}, is too small for float32 to "
        f"score actions of size {largest_mean:.2g}"
    )
