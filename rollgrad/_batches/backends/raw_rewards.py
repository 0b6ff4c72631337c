"""Rewards from before Gymnasium's `NormalizeReward`, whose own only measure the wrapper's age."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends import attributes


class Meter:
    """Adds up the rewards that go into a `NormalizeReward`, which keeps no note of them."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self.total: Any = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(*args, **kwargs)
        self.total = self.total + np.asarray(result[1], np.float64)
        return result

    @staticmethod
    def start_on(env: Any) -> "Meter":
        """Returns the meter around this environment's `step`, at 0."""
        if not isinstance(env.step, Meter):
            env.step = Meter(env.step)
        env.step.total = 0.0
        return env.step


def start_meters(unscaled: Sequence[Any], slots: np.ndarray) -> list[Meter | None]:
    """Takes what `inside_normalizer` gave for each slot of a group."""
    return [None if unscaled[slot] is None else Meter.start_on(unscaled[slot]) for slot in slots]


def read_meters(meters: Sequence[Meter | None], rewards: np.ndarray) -> np.ndarray:
    """Returns the raw rewards of a step. Where there is no meter, `rewards` are raw."""
    pairs = zip(meters, rewards, strict=True)
    return np.array([given if meter is None else np.sum(meter.total) for meter, given in pairs])


def inside_normalizer(env: Any) -> Any:
    """Returns what the innermost `NormalizeReward` wraps, or `None` if there is none."""
    found = None
    for layer in attributes.layers(env):
        # By name, since the vector wrapper and the old gym's are other classes.
        if any(kind.__name__ == "NormalizeReward" for kind in type(layer).__mro__):
            found = getattr(layer, "env", None)
    return found
