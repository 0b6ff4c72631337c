"""The statistics of Agarwal et al. (2021). Each takes one array for each task, with runs last."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from rollgrad._support import statistics


class Estimate(float):
    """A number that also has a confidence interval.

    Attributes:
        low: The interval's lower end; NaN if there are too few runs for one.
        high: Its upper end.
    """

    low: float
    high: float

    def __new__(cls, value: float, low: float = math.nan, high: float = math.nan) -> Self:
        estimate = super().__new__(cls, value)
        estimate.low, estimate.high = float(low), float(high)
        return estimate

    @property
    def interval(self) -> tuple[float, float]:
        """The interval's ends, as `(low, high)`."""
        return self.low, self.high

    def __repr__(self) -> str:
        if math.isnan(self):
            return "none"
        width = self.high - self.low
        if not width > 0:
            return f"{self:.4g}" if math.isnan(width) else f"{self:.4g} (no spread)"
        # Two digits of the width are all that a few runs can tell.
        digits = max(0, 2 - math.ceil(math.log10(width)))
        return "{:z.{n}f} ({:z.{n}f} to {:z.{n}f})".format(self, *self.interval, n=digits)


@dataclasses.dataclass(frozen=True)
class Bootstrap:
    """Resamples the runs of each task by themselves."""

    confidence: float
    n_resamples: int
    seed: int

    def __call__(self, statistic: Callable[..., Any], tasks: Sequence[np.ndarray]) -> np.ndarray:
        """Returns `[3, ...]`: the statistic, and the ends of its interval."""
        ordered = list(map(np.sort, tasks))  # So that the order of the runs makes no difference.
        interval = statistics.bootstrap_interval(statistic, ordered, **dataclasses.asdict(self))
        return np.array([statistic(*ordered), *interval])

    def of_share(
        self, statistic: Callable[..., Any], tasks: Sequence[np.ndarray], n_trials: Sequence[int]
    ) -> np.ndarray:
        """Does the same for a mean over tasks of shares, each of so many independent trials.

        No resample shows an outcome that no run had. So the interval also allows for as large a
        share of such outcomes as all the trials could have missed: Clopper and Pearson's bound.
        """
        share, low, high = self(statistic, tasks)
        n_in_effect = len(n_trials) ** 2 / sum(1 / n for n in n_trials)
        seen = ((1 - self.confidence) / 2) ** (1 / n_in_effect)
        low, high = np.minimum(low, seen * share), np.maximum(high, 1 - seen * (1 - share))
        return np.clip([share, low, high], 0, 1)


def mean(*tasks: np.ndarray) -> Any:
    return np.mean([each.mean(axis=-1) for each in tasks], axis=0)


def median(*tasks: np.ndarray) -> Any:
    """Returns the median of the tasks' means; for a single task, that of its runs."""
    if len(tasks) == 1:
        return np.median(tasks[0], axis=-1)
    return np.median([each.mean(axis=-1) for each in tasks], axis=0)


def iqm(*tasks: np.ndarray) -> Any:
    return statistics.interquartile_mean(np.concatenate(tasks, axis=-1))


def probability_of_improvement(*tasks: np.ndarray) -> Any:
    """Returns how often a run of one side beats one of the other. A tie counts a half.

    The arguments are one side's tasks, and then the other's.
    """
    from scipy import stats

    shares, half = [], len(tasks) // 2
    for ours, theirs in zip(tasks[:half], tasks[half:], strict=True):
        n, m = ours.shape[-1], theirs.shape[-1]
        ranks = stats.rankdata(np.concatenate([ours, theirs], axis=-1), axis=-1)
        shares.append((ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m))
    return np.mean(shares, axis=0)


def shares_above(thresholds: np.ndarray, *tasks: np.ndarray) -> Any:
    """Returns `[thresholds, ...]`. Each task counts the same."""
    return sum(np.less.outer(thresholds, each).mean(axis=-1) for each in tasks) / len(tasks)
