"""Spaces as plain JSON values, for the files that store them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollgrad._spaces.spaces import MAX_NESTING, Space, check_size
from rollgrad._support import trees


def to_config(space: Any) -> dict[str, Any]:
    """Describes a supported space with dicts, lists, strings and numbers."""
    if isinstance(space, spaces.Dict):
        parts = [to_config(part) for part in space.spaces.values()]
        return {"kind": "dict", "keys": list(map(_write_key, space.spaces)), "parts": parts}
    if isinstance(space, spaces.Tuple):
        return {"kind": "tuple", "parts": [to_config(part) for part in space.spaces]}
    config = {"dtype": space.dtype.name, "shape": list(space.shape)}
    if isinstance(space, spaces.Box):
        return {"kind": "box", "low": _bound(space.low), "high": _bound(space.high), **config}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "multi_binary", "n": np.asarray(space.n).tolist()}
    kind, sizes = (
        ("discrete", space.n)
        if isinstance(space, spaces.Discrete)
        else ("multi_discrete", space.nvec)
    )
    return {"kind": kind, "n": sizes.tolist(), "start": space.start.tolist(), **config}


def from_config(config: dict[str, Any], depth: int = 0) -> Space:
    """The inverse of `to_config`."""
    if depth > MAX_NESTING:
        raise ValueError(f"The space nests more than {MAX_NESTING} levels deep.")
    kind = config["kind"]
    if kind in ("dict", "tuple"):
        parts = [from_config(part, depth + 1) for part in config["parts"]]
        if kind == "tuple":
            return spaces.Tuple(parts)
        return spaces.Dict(list(zip(map(_read_key, config["keys"]), parts, strict=True)))
    check_size(np.ravel(config["n" if kind == "multi_binary" else "shape"]).tolist())
    if kind == "multi_binary":
        return spaces.MultiBinary(config["n"])
    dtype = np.dtype(config["dtype"]).type
    if kind == "box":
        low, high = (
            np.broadcast_to(np.asarray(config[side], dtype), config["shape"])
            for side in ("low", "high")
        )
        return spaces.Box(low, high, dtype=dtype)
    if kind == "discrete":
        return spaces.Discrete(config["n"], start=config["start"], dtype=dtype)
    if kind == "multi_discrete":
        return spaces.MultiDiscrete(config["n"], start=config["start"], dtype=dtype)
    raise ValueError(f"Unknown kind of space: {kind!r}.")


def _write_key(key: Any) -> Any:
    key = trees.plain_key(key)
    if isinstance(key, tuple):
        return {"tuple": list(map(_write_key, key))}
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if not isinstance(key, str | int | float | None):
        raise ValueError(
            f"The Dict key {key!r} cannot be stored in a file. Use text, numbers, bytes or tuples "
            "of them; an enum must be an IntEnum or a StrEnum."
        )
    return key


def _read_key(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    is_tuple = "tuple" in stored
    return tuple(map(_read_key, stored["tuple"])) if is_tuple else bytes.fromhex(stored["bytes"])


def _bound(values: np.ndarray) -> Any:
    # An image's bounds are one number, not a hundred thousand.
    is_uniform = values.size and (values == values.flat[0]).all()
    return values.flat[0].item() if is_uniform else values.tolist()
