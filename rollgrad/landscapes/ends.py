"""The policies that a landscape runs through: objects, files or flat vectors of weights."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._files.files import PathLike
from rollgrad._runs import policy_files
from rollgrad._support import checks
from rollgrad.policies import PolicyLike

End = PolicyLike | PathLike | np.ndarray
_SAYS_NOTHING = ("policy", "best_policy", "snapshots")


def load(end: Any) -> Any:
    """Returns a policy, or a vector."""
    if isinstance(end, str | os.PathLike):
        path = pathlib.Path(end).expanduser()
        if path.suffix.lower() != ".npy":
            return policy_files.read(path / "policy.keras" if path.is_dir() else path)
        try:
            end = np.lib.format.open_memmap(path, "r")  # It allocates nothing that a header claims.
        except ValueError as error:
            raise ValueError(f"{path} cannot be read as an array of numbers: {error}") from None
    if hasattr(end, "trainable_variables") or callable(end):
        return end
    try:
        vector = np.array(end, np.float64)
    except (TypeError, ValueError):
        vector = np.zeros(())
    if vector.ndim != 1 or not np.isfinite(vector).all():
        raise ValueError(
            "Expected a policy, its file, or one vector of finite weights, as "
            f"param_utils.get_flat_params gives; got {end!r:.100}."
        )
    return vector


def names_of(ends: Sequence[Any], given: Sequence[str] | None) -> tuple[str, ...]:
    """Files are named by as few parts of their paths as tell them apart, and others by a letter."""
    if given is not None:
        checks.check_names("names", given)
        if len(given) != len(ends):
            raise ValueError(f"names must name each of the {len(ends)} policies; got {given}.")
        return tuple(given)
    parts = [
        _parts(end) if isinstance(end, str | os.PathLike) else [f"policy {letter}"]
        for end, letter in zip(ends, "ABC", strict=False)
    ]
    for count in range(1, max(map(len, parts)) + 1):
        names = tuple("/".join(each[-count:]) for each in parts)
        if len(set(names)) == len(set(map(tuple, parts))):
            break
    return names


def _parts(end: PathLike) -> list[str]:
    path = pathlib.Path(os.path.abspath(end))
    path = path if path.is_dir() else path.with_suffix("")
    kept = [part for part in path.parts[1:] if part not in _SAYS_NOTHING] or [path.name]
    return [*kept[:-1], kept[-1] + " (best)" * (path.name == "best_policy")]
