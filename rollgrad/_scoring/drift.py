"""Finds where a policy scores its actions otherwise than it did when it took them."""

from typing import Any, NamedTuple

import numpy as np

from rollgrad._core import trees
from rollgrad._core.records import EpisodeBatch
from rollgrad._core.trees import Tree

# How far two float32 evaluations of one network may differ, times a sample's likely z-score.
_ROUNDING_OF_MEAN = 2e-5
# A standard deviation below this share of its mean turns that rounding into drift.
NARROW = 1e-4
# The rounding of a mean, as a share of the largest.
_TWO_ROUNDINGS = 2.4e-7
MOST_BIAS = 0.05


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
    if stds.min() > NARROW * means.max():
        return None
    with np.errstate(all="ignore"):
        biases = bias_of_rounding(means.max(axis=0), np.mean(stds.astype(float) ** -2, axis=0))
    if not (biases > MOST_BIAS).any():
        return None
    worst = np.nanargmax(biases)
    return Narrowness(means[:, worst].max(), stds[:, worst].min())
