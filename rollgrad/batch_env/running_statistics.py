"""The running statistics of Gymnasium's wrappers, such as `NormalizeObservation`, as a state."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from rollgrad._core.array_files import Arrays
from rollgrad.batch_env.backends import attributes
from rollgrad.batch_env.core import Core

# Other libraries' wrappers have these too, in classes of their own.
_USUAL_NAMES = ("obs_rms", "return_rms")


def get_state(core: Core) -> Arrays:
    """Returns arrays with a row for each slot that has them."""
    rows = collections.defaultdict(list)
    for of_slot in core.apply(None, _read):
        for name, values in of_slot.items():
            rows[name].append(values)
    return {name: np.stack(np.broadcast_arrays(*each)) for name, each in rows.items()}


def set_state(core: Core, state: Arrays) -> None:
    """Takes what `get_state` gave. In a larger batch, the rows repeat."""
    n_used = collections.Counter[str]()
    for slot, present in enumerate(core.apply(None, _read)):
        names = present.keys() & state.keys()
        values = {name: state[name][n_used[name] % len(state[name])] for name in names}
        n_used.update(names)
        core.apply(slot, functools.partial(_write, values))


def check_state(state: Arrays, present: Arrays) -> None:
    """Raises unless the state could be that of the batch which gave `present`."""
    for name in state.keys() & present.keys():
        values = state[name]
        is_sound = values.ndim and values.size and values.dtype.kind in "if"
        if not (is_sound and values[0].size == present[name][0].size and np.isfinite(values).all()):
            raise ValueError(f"The running statistic {name} does not fit the environments.")


def _read(env: Any) -> Arrays:
    return {key: np.array(getattr(owner, name)) for key, owner, name in _places(env)}


def _write(values: Arrays, env: Any) -> None:
    for key, owner, name in _places(env):
        if key in values:
            # A NumPy float64 count would widen float32 means, as a Python number does not.
            setattr(owner, name, values[key].item() if name == "count" else values[key].copy())


def _places(env: Any) -> Iterator[tuple[str, Any, str]]:
    """Yields each array's key, the object that holds it, and its name there."""
    n_seen = collections.Counter[str]()
    for layer in list(attributes.layers(env))[::-1]:
        for name, value in list(getattr(layer, "__dict__", {}).items()):
            is_usual = name in _USUAL_NAMES and hasattr(value, "var") and hasattr(value, "count")
            if is_usual or isinstance(value, RunningMeanStd):
                prefix = f"{name}/{n_seen[name]}"
                n_seen[name] += 1
                yield from ((f"{prefix}/{x}", value, x) for x in ("mean", "var", "count"))
                if name == "return_rms" and "discounted_reward" in vars(layer):
                    yield f"{prefix}/sum", layer, "discounted_reward"
