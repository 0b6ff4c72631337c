"""Logs whose counters go back, because their run was continued or restored."""

from collections.abc import Sequence

import numpy as np

# A count that goes back to within this many of its longest strides has begun again from 0.
_STRIDES_FROM_ZERO = 1.5
# A clock that goes back by a smaller share has only been adjusted.
_JITTER = 0.01


def counted_on(places: np.ndarray, restarts: np.ndarray) -> np.ndarray:
    """Returns `[N]` places that go on counting. `[N - 1]` flags mark each last row of a count."""
    return places + np.cumsum(np.append(0, np.where(restarts, places[:-1], 0)))[: len(places)]


def without_given_up(places: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drops the rows that a run left behind when it went back to a checkpoint."""
    is_kept = places <= np.minimum.accumulate(places[::-1])[::-1]
    return places[is_kept], values[is_kept]


def of_sb3(
    places: np.ndarray, values: np.ndarray, counter: str, is_by_episode: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Joins the calls of Stable-Baselines3's `learn`, each of which counts from 0 by default.

    Args:
        places: Of the rows, in the file's order.
        values: NaN in a row without the metric.
        counter: What the places count: `env_steps`, `wall_time` or `iteration`.
        is_by_episode: Whether rows come when episodes end, and so at uneven or equal steps.
    """
    strides = np.diff(places, prepend=0)
    restarts = strides[1:] < 0
    if counter == "env_steps" and not is_by_episode:
        restarts &= places[1:] <= _STRIDES_FROM_ZERO * strides.max(initial=0)
        # A call that is one row long shows only in a second value at the same step.
        has_value = False
        for row, value in enumerate(values):
            if row and strides[row] == 0 and has_value and np.isfinite(value):
                restarts[row - 1] = True
            has_value = np.isfinite(value) or (has_value and strides[row] == 0)
    return without_given_up(counted_on(places, restarts), values)


def on_one_clock(times: Sequence[np.ndarray], delays: Sequence[float]) -> np.ndarray:
    """Returns the times of all of a run's monitors, whose clocks restart when they are added to.

    Args:
        times: Each monitor's, in its file's order.
        delays: How long after the first one each began.
    """
    parts = np.concatenate([np.cumsum(np.append(0, x[1:] < (1 - _JITTER) * x[:-1])) for x in times])
    joined = np.concatenate([each + delay for each, delay in zip(times, delays, strict=True)])
    lengths = np.zeros(parts.max() + 1)
    np.maximum.at(lengths, parts, joined)
    return joined + (np.cumsum(lengths) - lengths)[parts]
