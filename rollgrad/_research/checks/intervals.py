"""Confidence bounds on the mean of independent vectors."""

import numpy as np
from scipy import stats

FALSE_ALARM_RATE = 0.01
# With fewer samples, a skewed gradient is too far from Normal for the bounds to hold.
MIN_SAMPLES = 20
_FLOAT32_ROUNDING = 1e-5


def joint_half_widths(samples: np.ndarray, error_rate: float) -> np.ndarray:
    """Returns `[P]` margins that hold the true means of all `[B, P]` columns at once.

    They are Student's intervals with Bonferroni's correction, plus a margin for skew.
    """
    n_samples, n_columns = samples.shape
    quantile = stats.t.isf(error_rate / (2 * n_columns), n_samples - 1)
    standard_errors = samples.std(axis=0, ddof=1) / np.sqrt(n_samples)
    return quantile * standard_errors + _margin_for_rare_events(samples)


def largest_error_along_a_line(samples: np.ndarray, error_rate: float) -> float:
    """Returns how far the mean may fall short along any one direction chosen in advance.

    Along the true bias, this bounds how much longer that is than the measured one.
    """
    n_samples = len(samples)
    widest_std = np.linalg.norm(samples - samples.mean(axis=0), 2) / np.sqrt(n_samples - 1)
    margin = stats.t.isf(error_rate, n_samples - 1) * widest_std / np.sqrt(n_samples)
    return float(margin + _margin_for_rare_events(samples))


def _margin_for_rare_events(samples: np.ndarray) -> float:
    # A column that is seldom nonzero may show no variance at all. So each is allowed the shift
    # that one more sample would cause, were it as extreme as the most extreme of any column.
    most_extreme = np.abs(samples - samples.mean(axis=0)).max()
    return most_extreme / len(samples) + _FLOAT32_ROUNDING * np.abs(samples).max()
