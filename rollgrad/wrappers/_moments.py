"""Means and variances that can be merged."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Moments:
    """The mean and the variance of `count` samples. Without any, they are 0 and 1.

    Attributes:
        count: The number of samples.
        mean: float64, shaped like one sample.
        variance: The mean squared distance from `mean`.
    """

    count: int
    mean: np.ndarray
    variance: np.ndarray

    @staticmethod
    def empty(shape: Sequence[int]) -> "Moments":
        """Returns the moments of no samples."""
        return Moments(0, np.zeros(shape), np.ones(shape))

    @staticmethod
    def of(samples: np.ndarray) -> "Moments":
        """Returns the moments of the rows. One with a NaN or an infinity is left out."""
        samples = np.asarray(samples, np.float64)
        if not (is_finite := np.isfinite(samples)).all():
            samples = samples[is_finite.all(axis=tuple(range(1, samples.ndim)))]
        if not (count := len(samples)):
            return Moments.empty(samples.shape[1:])
        # On short rows, einsum is several times faster than mean and var.
        mean = np.einsum("i...->...", samples) / count
        centred = samples - mean
        return Moments(count, mean, np.einsum("i...,i...->...", centred, centred) / count)

    def merge(self, other: "Moments") -> "Moments":
        """Returns the moments of both sets of samples together."""
        if not (self.count and other.count):
            return self if self.count else other
        count = self.count + other.count
        share, shift = other.count / count, other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        return Moments(count, self.mean + share * shift, within + share * (1 - share) * shift**2)
