"""Plain values as JSON that keeps their types: containers, arrays and spaces too."""

import base64
from typing import Any

import gymnasium as gym
import numpy as np

from rollgrad._spaces import space_config

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def dump(value: Any) -> Any:
    """Returns what `json.dumps` takes. A value with any other part is marked as missing."""
    try:
        return _dump(value)
    except (TypeError, ValueError, AttributeError, RecursionError):
        return {"missing": None}


def load(stored: Any) -> Any:
    """The inverse of `dump`, which gives `...` for a missing value."""
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "missing":
        return ...
    if kind == "dict":
        return {load(key): load(value) for key, value in content}
    if kind == "space":
        return space_config.from_config(content)
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    return _CONTAINERS[kind](map(load, content))


def _dump(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is dict:
        return {"dict": [[_dump(key), _dump(each)] for key, each in value.items()]}
    if type(value) in _CONTAINERS.values():
        return {type(value).__name__: list(map(_dump, value))}
    if isinstance(value, gym.Space):
        return {"space": space_config.to_config(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        content = value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()
        return {"array" if isinstance(value, np.ndarray) else "scalar": content}
    raise TypeError(f"A {type(value).__name__} is no plain value.")
