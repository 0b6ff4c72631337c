"""Summaries of `[T, N]` arrays, as plain numbers. Padding may hold anything.

Without `masks`, every step counts.

A standard error is that of the mean over episodes, and is 0 for a single episode. The agents of
one world count as one sample, and so do the episodes of one group. `worlds` and `groups` are by
default those that the collector's `masks` carry.
"""

from typing import Any

import numpy as np

from rollgrad._records.worlds import carried_by
from rollgrad._support import checks
from rollgrad._support.statistics import standard_error

__all__ = ["entropy_summaries", "get_trajectory_lengths", "return_summaries", "reward_summaries"]


def get_trajectory_lengths(masks: Any) -> np.ndarray:
    """Returns `[N]`, the number of steps that each episode took."""
    checks.check_time_major(masks=np.shape(masks))
    return np.count_nonzero(np.asarray(masks), axis=0)


def reward_summaries(
    rewards: Any, masks: Any = None, *, worlds: Any = None, groups: Any = None
) -> dict[str, float]:
    """Returns `mean_trajectory_reward`, `stderr_trajectory_reward` and `mean_step_reward`."""
    rewards, n_steps = _without_padding("rewards", rewards, masks)
    totals = rewards.sum(axis=0)
    return {
        "mean_trajectory_reward": float(totals.mean()),
        "stderr_trajectory_reward": standard_error(totals, carried_by(masks, worlds, groups).units),
        "mean_step_reward": float(totals.sum() / max(1, n_steps)),
    }


def return_summaries(
    returns: Any, masks: Any = None, *, worlds: Any = None, groups: Any = None
) -> dict[str, float]:
    """Returns `mean_trajectory_return` and `stderr_trajectory_return`, from the first step."""
    first = _without_padding("returns", returns, masks)[0][0]
    return {
        "mean_trajectory_return": float(first.mean()),
        "stderr_trajectory_return": standard_error(first, carried_by(masks, worlds, groups).units),
    }


def entropy_summaries(entropies: Any, masks: Any = None) -> dict[str, float]:
    """Returns `mean_trajectory_entropy`, of each episode's sum, and `mean_step_entropy`."""
    entropies, n_steps = _without_padding("entropies", entropies, masks)
    totals = entropies.sum(axis=0)
    return {
        "mean_trajectory_entropy": float(totals.mean()),
        "mean_step_entropy": float(totals.sum() / max(1, n_steps)),
    }


def _without_padding(name: str, values: Any, masks: Any) -> tuple[np.ndarray, int]:
    """Also returns the number of steps that were taken."""
    values = np.asarray(values, np.float64)
    live = np.ones(values.shape, bool) if masks is None else np.asarray(masks) != 0
    checks.check_time_major(**{name: values.shape, "masks": live.shape})
    return np.where(live, values, 0.0), int(live.sum())
