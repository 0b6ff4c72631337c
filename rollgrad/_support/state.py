"""The state of anything that lasts, as a value: a tree of arrays that can be kept and put back.

A thing with `get_state` and `set_state` says for itself what its state is. Any other has the
default one: its `variables`, and the variables, optimisers, numbers and arrays among its
attributes.
"""

import functools
import json
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._support.trees import Arrays

# Dicts with text keys, lists and tuples, with arrays as leaves.
State = Any

_MARKS: dict[type, str] = {list: "#", tuple: "@"}
_HOLD_NO_VARIABLES = (int, float, str, np.generic, np.ndarray)
MOMENTS = ("mean", "var", "count")


def of(thing: Any) -> State:
    """Returns a copy of the thing's state."""
    return _copied(thing.get_state()) if has_own(thing) else default_of(thing)


def default_of(thing: Any, variables: Arrays | None = None) -> State:
    """Returns the default state, even of a thing that has its own.

    Args:
        thing: Any object.
        variables: The values of `variables_of(thing)`, if the caller has read them by itself.
    """
    if variables is None:
        variables = {path: np.array(x.numpy()) for path, x in variables_of(thing).items()}
    found = {"variables": variables}
    for name, value in _plain_attributes(thing):
        found.setdefault(str(_kind_of(value)), {})[name] = np.array(value)
    return {kind: arrays for kind, arrays in found.items() if arrays}


def restore(thing: Any, state: State, *, without: Iterable[Any] = ()) -> None:
    """Puts back what `of` gave. The variables in `without` are no part of it.

    Raises:
        ValueError: If the state does not fit. A thing with the default state is then unchanged.
    """
    if not has_own(thing):
        restore_default(thing, state, without=without)
        return
    try:
        thing.set_state(_copied(state))
    except KeyError as error:
        raise ValueError(f"The state of a {type(thing).__name__} lacks {error}.") from None


def restore_default(thing: Any, state: State, *, without: Iterable[Any] = ()) -> None:
    """Puts back what `default_of` gave."""
    variables = variables_of(thing, without=without)
    try:
        _check_outline(state)
        _check_variables(variables, state.get("variables", {}))
        changes = list(_attribute_changes(thing, state))
    except ValueError as error:
        raise ValueError(f"The state does not fit this {type(thing).__name__}: {error}") from None
    for name, variable in variables.items():
        variable.assign(state["variables"][name])
    for owner, name, value in changes:
        vars(owner)[name] = value


def has_own(thing: Any) -> bool:
    """Says whether the thing's class has `get_state` and `set_state`."""
    # Ask the class, since a wrapper may forward unknown names to what it wraps.
    return all(callable(getattr(type(thing), name, None)) for name in ("get_state", "set_state"))


def variables_of(thing: Any, *, without: Iterable[Any] = ()) -> dict[str, Any]:
    """Returns each variable of the default state once, by a path such as `optimizer.3`."""
    seen = set(map(id, without))
    # Attributes come first: a list of an optimiser's variables may be older than most of them.
    attributes = {name: x for name, x in _attributes(thing).items() if name != "variables"}
    found: dict[str, Any] = {}

    def look_among(children: Iterable[tuple[Any, Any]], prefix: str) -> None:
        for key, child in children:
            if id(child) in seen or isinstance(child, _HOLD_NO_VARIABLES):
                continue
            if is_variable(child):
                seen.add(id(child))
                found[f"{prefix}{key}"] = child
            elif isinstance(child, dict):
                look_among(child.items(), f"{prefix}{key}.")
            else:
                held = child if isinstance(child, list | tuple) else _declared(child)
                look_among(enumerate(held), f"{prefix}{key}.")

    look_among([*sorted(attributes.items()), ("variables", _declared(thing))], "")
    return found


def flatten(state: State) -> Arrays:
    """Returns the arrays by their paths, as an `.npz` file holds them. Empty branches vanish."""
    return dict(_paths(state, ()))


def unflatten(arrays: Mapping[str, np.ndarray]) -> State:
    """The inverse of `flatten`."""
    root: dict[str, Any] = {}
    for path, array in arrays.items():
        *parents, last = path.split("/")
        branch = root
        for key in parents:
            branch = branch.setdefault(key, {})
            if not isinstance(branch, dict):
                break
        if not isinstance(branch, dict) or last in branch:
            raise ValueError(f"{path} clashes with another array's path.")
        branch[last] = array
    return _with_containers(root)


def as_leaf(value: Any) -> np.ndarray:
    """Returns a value as the bytes of its JSON, so that a state can hold it."""
    return np.frombuffer(json.dumps(value, default=np.ndarray.tolist).encode(), np.uint8)


def from_leaf(leaf: np.ndarray) -> Any:
    """The inverse of `as_leaf`."""
    return json.loads(leaf.tobytes())


def _copied(state: State) -> State:
    if isinstance(state, Mapping):
        return {key: _copied(child) for key, child in state.items()}
    if type(state) in _MARKS:
        return type(state)(map(_copied, state))
    return None if state is None else np.array(state)


def _paths(state: State, path: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(state, Mapping):
        for key, child in state.items():
            if not isinstance(key, str):
                raise TypeError(f"The keys of a state must be text, got {key!r}.")
            yield from _paths(child, (*path, urllib.parse.quote(key, safe=" '[]()")))
    elif type(state) in _MARKS:
        for index, child in enumerate(state):
            yield from _paths(child, (*path, f"{_MARKS[type(state)]}{index}"))
    elif state is not None:
        yield "/".join(path), state


def _with_containers(branch: Any) -> State:
    if not isinstance(branch, dict):
        return branch
    for kind, mark in _MARKS.items():
        keys = [f"{mark}{index}" for index in range(len(branch))]
        if keys and branch.keys() == set(keys):
            return kind(_with_containers(branch[key]) for key in keys)
    return {urllib.parse.unquote(key): _with_containers(child) for key, child in branch.items()}


def _attributes(thing: Any) -> dict[str, Any]:
    return getattr(thing, "__dict__", {})


def is_variable(value: Any) -> bool:
    return hasattr(type(value), "assign") and hasattr(type(value), "numpy")


def _declared(thing: Any) -> Sequence[Any]:
    declares = hasattr(type(thing), "variables") or "variables" in _attributes(thing)
    found = thing.variables if declares and not isinstance(thing, type) else ()
    return found if isinstance(found, Sequence) else ()


def _kind_of(value: Any) -> str | None:
    """Returns the branch of the default state that holds such a value, if any does."""
    if type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return "numbers"
    is_array = isinstance(value, np.generic | np.ndarray) and not isinstance(value, np.memmap)
    if is_array and value.dtype.kind in "biufc":
        return "arrays" if isinstance(value, np.ndarray) else "scalars"
    is_tensor = type(value).__name__ == "EagerTensor"
    return "tensors" if is_tensor and value.dtype.is_numeric else None


def _as_tensor(array: np.ndarray) -> Any:
    import tensorflow as tf  # Only a thing that held a tensor comes here.

    return tf.constant(array)


# By the branch: what turns an array back into the attribute that it was.
_READERS: dict[str, Callable[[np.ndarray], Any]] = {
    "numbers": np.ndarray.item,
    "scalars": lambda array: array[()],
    "arrays": np.array,
    "tensors": _as_tensor,
}


def are_moments(value: Any) -> bool:
    """Gymnasium's `RunningMeanStd`, and other libraries' copies of it, count as three arrays."""
    return not isinstance(value, type) and all(name in _attributes(value) for name in MOMENTS)


def _plain_attributes(thing: Any) -> Iterator[tuple[str, Any]]:
    for name, value in _attributes(thing).items():
        if _kind_of(value):
            yield name, value
        elif are_moments(value):
            moments = {f"{name}.{part}": getattr(value, part) for part in MOMENTS}
            yield from (each for each in moments.items() if _kind_of(each[1]))


def _check_outline(state: State) -> None:
    if not isinstance(state, Mapping):
        raise ValueError("it is no dict.")
    for kind, arrays in state.items():
        if kind not in ("variables", *_READERS) or not isinstance(arrays, Mapping):
            raise ValueError(f"it has the unknown part {kind}.")
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind in "SUMm":
                raise ValueError(f"its {name} is not numbers.")
            if kind in ("numbers", "scalars") and array.shape:
                raise ValueError(f"its {name} has the shape {array.shape}, but is one number.")


def _check_variables(variables: Mapping[str, Any], stored: Arrays) -> None:
    for name in sorted(variables.keys() ^ stored.keys()):
        raise ValueError(f"it {'has the unknown' if name in stored else 'lacks the'} {name}.")
    for name, variable in variables.items():
        found, needed = stored[name].shape, tuple(variable.shape)
        sizes = zip(found, needed, strict=False)
        if len(found) != len(needed) or any(size not in (None, n) for n, size in sizes):
            raise ValueError(f"its {name} has the shape {found}, and not {needed}.")


def _attribute_changes(thing: Any, state: State) -> Iterator[tuple[Any, str, Any]]:
    """Yields each object that is to get an attribute, with its name and its value."""
    for kind, as_it_was in _READERS.items():
        for path, array in state.get(kind, {}).items():
            holder, _, name = path.rpartition(".")
            owner = _attributes(thing).get(holder) if holder else thing
            if holder and not are_moments(owner):
                raise ValueError(f"it has the unknown {path}.")
            # An attribute may be missing, None or a list until its first use.
            present: Any = vars(owner).get(name, getattr(type(owner), name, None))
            is_unset = isinstance(present, list | tuple | functools.cached_property | None)
            if not (is_unset or _kind_of(present)):
                raise ValueError(f"its {path} is numbers, and not a {type(present).__name__}.")
            if holder and name != "count" and np.size(present) not in (1, array.size):
                raise ValueError(f"its {path} has {array.size} values, not {np.size(present)}.")
            if holder and not np.isfinite(array).all():
                raise ValueError(f"its {path} is not finite.")
            # An array that has not changed stays the object that it is, since others may share it.
            if kind != "arrays" or not _is_same_array(present, array):
                yield owner, name, as_it_was(array)


def _is_same_array(value: Any, array: np.ndarray) -> bool:
    is_alike = isinstance(value, np.ndarray) and value.dtype == array.dtype
    return is_alike and np.array_equal(value, array)
