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
    """Returns the ends of a confidence interval; NaN if a stratum has only one run.

    The percentile interval follows a skew, but is far too narrow for few runs. So this one also
    spans Student's interval with the bootstrap's standard error, which for a mean is the usual one.

    Args:
        statistic: Takes the strata, and reduces their last axes. Its own axes come first.
        strata: Each has its runs in rising order along the last axis, and is resampled by itself.
        confidence: The interval's level.
        n_resamples: How often.
        seed: Decides the resamples.
    """
    from scipy import special

    point = np.asarray(statistic(*strata))
    sizes = np.array([each.shape[-1] for each in strata])
    if sizes.min() < 2:
        return np.full((2, *point.shape), np.nan)  # type: ignore[return-value]
    generator, batches = np.random.default_rng(seed), []
    at_once = max(1, _NUMBERS_AT_ONCE // (sizes.sum() * point.size))
    for done in range(0, n_resamples, at_once):
        picks = [generator.integers(n, size=(min(at_once, n_resamples - done), n)) for n in sizes]
        drawn = [each[..., pick] for each, pick in zip(strata, picks, strict=True)]
        sums = sum(each.mean(axis=-1) for each in drawn)
        batches.append((statistic(*drawn), sums, [pick.mean(axis=1) for pick in picks]))
    values, sums, ranks = (np.concatenate(each, axis=-1) for each in zip(*batches, strict=True))
    deviations = values - values.mean(axis=-1, keepdims=True)
    # The variance of the sum of the strata's means is known, which takes out the resamples' luck.
    known = sum(each.var(axis=-1) / each.shape[-1] for each in strata)
    variance = deviations.var(axis=-1) * known / np.where(sums.var(axis=-1), sums.var(axis=-1), 1)
    # A stratum's share in it shows in how the statistic follows the ranks that were drawn there.
    ranks -= (sizes[:, None] - 1) / 2
    shares = (deviations @ ranks.T) ** 2 / np.sum(ranks**2, axis=-1)
    shares = np.where(shares.any(axis=-1, keepdims=True), shares, 1)
    shares /= shares.sum(axis=-1, keepdims=True)
    # Resampling n runs loses 1 / n of their variance. The degrees of freedom are Satterthwaite's.
    error = np.sqrt(variance * np.sum(shares * sizes / (sizes - 1), axis=-1))
    reach = error * special.stdtrit(1 / np.sum(shares**2 / (sizes - 1), -1), (1 + confidence) / 2)
    low, high = np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2], axis=-1)
    has_spread = np.ptp(values, axis=-1) > 0  # Rounding gives even equal scores a variance.
    wider = np.minimum(low, point - reach), np.maximum(high, point + reach)
    return np.where(has_spread, wider[0], low), np.where(has_spread, wider[1], high)
