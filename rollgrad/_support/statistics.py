"""Statistics over episodes and over runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._support import checks

_NUMBERS_AT_ONCE = 2**22


def standard_error(values: Any, worlds: Any = None) -> float:
    """Returns the standard error of the mean of `[N]` values, clustered by world.

    It is 0 when there is only one independent value.
    """
    values = np.asarray(values, np.float64)
    deviations = values - values.mean()
    if worlds is not None:
        if np.shape(worlds) != values.shape:
            raise ValueError(f"worlds has shape {np.shape(worlds)}, but {values.shape} is needed.")
        deviations = np.bincount(np.unique(worlds, return_inverse=True)[1], deviations)
    n_worlds = len(deviations)
    if n_worlds < 2:
        return 0.0
    return float(np.sqrt(n_worlds / (n_worlds - 1) * np.sum(deviations**2)) / len(values))


def check_confidence(confidence: Any) -> float:
    if checks.check_fraction("confidence", confidence) in (0, 1):
        raise ValueError(f"confidence must lie strictly between 0 and 1, got {confidence}.")
    return float(confidence)


def interquartile_mean(values: np.ndarray, axis: int = -1) -> Any:
    """Returns the mean without the lowest and the highest quarter, each rounded down."""
    from scipy import stats  # Too slow to load for `rollgrad --help`.

    return stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_interval(
    statistic: Callable[..., Any],
    strata: Sequence[np.ndarray],
    *,
    confidence: float,
    n_resamples: int,
    seed: int,
) -> tuple[Any, Any]:
    """Returns the ends of the percentile interval; NaN if a stratum has only one run.

    Args:
        statistic: Takes the strata, and reduces their last axes. Its own axes come first.
        strata: Each has its runs along the last axis, and is resampled by itself.
        confidence: The interval's level.
        n_resamples: How often.
        seed: Decides the resamples.
    """
    from scipy import stats

    point = np.asarray(statistic(*strata))
    if min(each.shape[-1] for each in strata) < 2:
        return np.full((2, *point.shape), np.nan)  # type: ignore[return-value]
    cost = sum(each.shape[-1] for each in strata) * point.size
    return stats.bootstrap(
        strata,
        lambda *samples, axis: statistic(*samples),
        vectorized=True,
        axis=-1,
        method="percentile",
        confidence_level=confidence,
        n_resamples=n_resamples,
        batch=max(1, _NUMBERS_AT_ONCE // cost),
        random_state=np.random.default_rng(seed),
    ).confidence_interval
