"""Checks of numbers, choices and shapes."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

# By the argument's name, so that each entry point has them. All are far above real use.
LIMITS = {
    **dict.fromkeys(("n_episodes", "n_trajectories", "eval_episodes"), 10**7),
    **dict.fromkeys(("steps_per_iteration", "n_steps", "segment_steps"), 10**9),
    **dict.fromkeys(("n_envs", "n_batches", "Each of batch_sizes", "n_features"), 10**6),
    **dict.fromkeys(("Each of hidden_sizes", "recurrent_size"), 10**5),
    **dict.fromkeys(("n_workers", "epochs", "n_frames", "frame_stack"), 10**4),
    **dict.fromkeys(("cg_iterations", "line_search_steps"), 10**4),
    **dict.fromkeys(("seeds", "jobs"), 10**4),
    "n_resamples": 10**6,
    "action_space_size": 2**24,
}


def check_count(name: str, value: Any, *, minimum: int = 1) -> int:
    """Returns `value` as an `int`, if it is a whole number from `minimum` to the name's limit."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if int(value) > LIMITS.get(name, math.inf):
        raise ValueError(f"{name} is {value:,}, but the limit is {LIMITS[name]:,}. Ask for less.")
    return int(value)


def check_fraction(name: str, value: Any) -> float:
    """Returns `value` as a `float`, if it lies in 0..1."""
    if not 0.0 <= _as_float(name, value) <= 1.0:
        raise ValueError(f"{name} must lie between 0 and 1, got {value}.")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    """Returns `value` as a `float`, if it is finite and above 0."""
    if not 0.0 < _as_float(name, value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_names(name: str, values: Any) -> tuple[str, ...]:
    """Returns a list of texts as a tuple, each once."""
    if isinstance(values, str) or not np.iterable(values) or set(map(type, values)) - {str}:
        raise TypeError(f'{name} must be a list of names, such as ["is_success"]; got {values!r}.')
    return tuple(dict.fromkeys(values))


def all_finite(values: np.ndarray) -> bool:
    """`np.isfinite(values).all()`, but quick enough to run at every step."""
    return 0 not in np.isfinite(values).tobytes()


def _as_float(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    return float(value)


# `None` stands for an unknown size.
Shape = Sequence[int | None]


def check_time_major(**shapes: Shape) -> None:
    """Raises unless all the shapes are one `[T, N]`."""
    found = [tuple(shape) for shape in shapes.values()]
    if any(len(shape) != 2 for shape in found) or any(
        len(set(sizes) - {None}) > 1 for sizes in zip(*found, strict=True)
    ):
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(
            f"Expected arrays of one shape, [time, episode], but got {listed}. "
            "Nothing is broadcast: squeeze a last axis of 1, or transpose [episode, time]."
        )


def check_per_episode(name: str, shape: Shape, time_major: Shape) -> None:
    """Raises unless `shape` is the `[N]` that goes with `time_major`."""
    if len(shape) != 1 or len({shape[0], time_major[1]} - {None}) > 1:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but arrays of shape {tuple(time_major)} need one "
            f"value for each episode: ({time_major[1]},)."
        )
