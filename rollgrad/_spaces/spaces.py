"""Which spaces are supported, and how their values are batched and checked."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollgrad._support import trees
from rollgrad._support.errors import NonFiniteError
from rollgrad._support.trees import Tree

Space = spaces.Space[Any]
MAX_NESTING = 32
MAX_STORED_SIZE = 2**25  # An 8-megapixel colour image fits.

_LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def check_supported(space: Any, name: str, depth: int = 0) -> None:
    """Raises unless `space` is built from the six supported kinds."""
    if depth > MAX_NESTING:
        raise ValueError(f"{name} nests more than {MAX_NESTING} levels deep. Flatten it.")
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space.spaces):
        for key, child in children(space):
            check_supported(child, f"{name}[{key!r}]", depth + 1)
    elif not isinstance(space, _LEAF_TYPES):
        cure = (
            " To leave a part of the observation out, name the others to Gymnasium's "
            "FilterObservation: --wrapper=\"gymnasium.wrappers:FilterObservation(['image'])\"."
        )
        raise ValueError(
            f"{name} is {space!r}, which is not supported. Wrap the environment so that it uses "
            "Box, Discrete, MultiDiscrete, MultiBinary, or a non-empty Dict or Tuple of these."
            + cure
            * (depth == 1 and "observation" in name)
        )


def check_size(shape: Sequence[int]) -> None:
    """Raises if a file claims values of a shape that no environment has."""
    if math.prod(shape) > MAX_STORED_SIZE:
        raise ValueError(
            f"it claims values of shape {tuple(shape)}; the limit is {MAX_STORED_SIZE:,} numbers."
        )


def children(space: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the keys and parts of a Dict or Tuple space."""
    return iter(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def as_tree(space: Space) -> Tree:
    """Returns the nest of leaf spaces that has the structure of a batch of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: as_tree(child) for key, child in children(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(as_tree(child) for _, child in children(space))
    return space


def from_tree(tree: Tree) -> Space:
    """The inverse of `as_tree`."""
    if isinstance(tree, dict):
        return spaces.Dict([(key, from_tree(child)) for key, child in tree.items()])
    if isinstance(tree, tuple):
        return spaces.Tuple([from_tree(child) for child in tree])
    return tree


class Narrowed(spaces.Dict):
    """Some keys of a Dict. Values may have others too, which are ignored."""


def narrowed(space: Space, keys: Collection[Any] | None) -> Space:
    """Returns a Dict's parts under these keys, in its order; for `None`, the space itself."""
    if keys is None:
        return space
    if not isinstance(space, spaces.Dict):
        raise ValueError(
            f"The policy's inputs name the keys {list(keys)}, but the observations are in {space}, "
            "and not in a Dict. Leave inputs out, or any wrapper that flattens them."
        )
    if unknown := [key for key in keys if key not in space.spaces]:
        raise ValueError(
            f"The policy's inputs name {unknown[0]!r}, but the observations have only the keys "
            f"{list(space.spaces)}. Correct the name."
        )
    return Narrowed([(key, part) for key, part in children(space) if key in keys])


def zeros(space: Space, n_rows: int) -> Tree:
    return trees.map_leaves(
        lambda leaf: np.zeros((n_rows, *leaf.shape), leaf.dtype), as_tree(space)
    )


def bounds(leaf: Any) -> tuple[Any, Any]:
    """Returns the least and the greatest value of a leaf space."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.MultiBinary):
        return 0, 1
    sizes = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return leaf.start, leaf.start + (sizes - 1)


def example(space: Space, n_rows: int) -> Tree:
    """Returns a batch of valid values, without drawing from the space's generator."""
    return trees.map_leaves(
        lambda leaf, rows: np.clip(rows, *bounds(leaf)).astype(leaf.dtype),
        as_tree(space),
        zeros(space, n_rows),
    )


def varied(space: Space, n_rows: int) -> Tree:
    """Returns valid values that differ from each other, and are the same at each call."""
    generator = np.random.default_rng(0)

    def values(leaf: Any) -> np.ndarray:
        shape = (n_rows, *leaf.shape)
        low, high = (np.clip(bound + np.zeros(()), -1e15, 1e15) for bound in bounds(leaf))
        centre = np.clip(0.0, low, high)
        reach = 1e3 if leaf.dtype.kind != "f" else np.where(high - low > 1e3, 2.0, 1e3)
        low, high = np.maximum(low, centre - reach), np.minimum(high, centre + reach)
        drawn = generator.uniform(low, high, shape)
        drawn = drawn if leaf.dtype.kind == "f" else np.rint(drawn)
        return np.clip(drawn.astype(leaf.dtype), *bounds(leaf)).astype(leaf.dtype)

    return trees.map_leaves(values, as_tree(space))


def is_image(space: Space) -> bool:
    """Says whether values keep their axes: a Box with 3 or more, or with 2 of uint8."""
    return isinstance(space, spaces.Box) and len(space.shape) >= 3 - (space.dtype == np.uint8)


def top_of_pixels(space: Any) -> float | None:
    """Returns the brightest value of an image whose scale is known; otherwise `None`."""
    if not is_image(space):
        return None
    low, high = (np.unique(bound).tolist() for bound in (space.low, space.high))
    is_known = space.dtype == np.uint8 or (low, high) in (([0], [1]), ([-1], [1]), ([0], [255]))
    return float(max(1, *high)) if is_known else None


def choice_sizes(leaf: Any) -> tuple[int, ...]:
    """Returns the number of choices in each part of a Discrete or MultiDiscrete space."""
    return tuple(map(int, np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)))


def flat_size(space: Space) -> int:
    """Returns the length of a value as a vector, with choices one-hot."""
    return sum(
        sum(choice_sizes(leaf))
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        else math.prod(leaf.shape)
        for leaf in trees.leaves(as_tree(space))
    )


Writer = Callable[[Tree, int, Any], None]


def make_writer(space: Any, name: str) -> Writer:
    """Returns `write(batch, row, value)`, which copies a value in and never broadcasts it."""
    if isinstance(space, _LEAF_TYPES):
        return _leaf_writer(space, name)
    parts = [(key, make_writer(child, f"{name}[{key!r}]")) for key, child in children(space)]
    keys = [key for key, _ in parts]

    def write(batch: Tree, row: int, value: Any) -> None:
        _check_container(space, keys, value, name)
        for key, write_part in parts:
            write_part(batch[key], row, value[key])

    return write


def _check_container(space: Space, keys: list[Any], value: Any, name: str) -> None:
    if isinstance(space, spaces.Dict):
        fits = set(keys).issubset if isinstance(space, Narrowed) else set(keys).__eq__
        if not isinstance(value, Mapping) or not fits(set(value)):
            found = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(f"{name} must be a dict with the keys {keys}, got {found}.")
    elif not isinstance(value, Sequence | np.ndarray) or len(value) != len(keys):
        raise ValueError(f"{name} must be a tuple of {len(keys)} parts, got {value!r}.")


def _leaf_writer(space: Any, name: str) -> Writer:
    shape, dtype = space.shape, space.dtype
    holds_fractions = dtype.kind == "f"

    def write(batch: Tree, row: int, value: Any) -> None:
        if type(value) is not np.ndarray:
            try:
                value = np.asarray(value)
            except ValueError:
                raise ValueError(
                    f"{name} is of uneven shape, and not {shape}: {value!r}."
                ) from None
        if value.shape != shape:
            raise ValueError(f"{name} has shape {value.shape}, but its space has shape {shape}.")
        if value.dtype == dtype:
            batch[row] = value
        elif value.dtype.kind not in "biuf" and not all(map(_is_number, value.flat)):
            raise ValueError(f"{name} must hold numbers, got {value!r}.")
        elif holds_fractions:
            batch[row] = narrow(value, dtype, name)
        else:
            batch[row] = cast_exactly(value, dtype, name)

    return write


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str | bytes)


def narrow(values: np.ndarray, dtype: Any, name: str) -> np.ndarray:
    """Casts to a float dtype, in which no finite value may turn infinite."""
    try:
        with np.errstate(over="raise"):
            return values.astype(dtype, copy=False)
    except FloatingPointError:
        raise NonFiniteError(
            f"{name} holds {values.flat[np.nanargmax(np.abs(values))]:g}, which is too large for "
            f"{np.dtype(dtype)}. Scale it down in the environment."
        ) from None


def cast_exactly(values: np.ndarray, dtype: np.dtype[Any], name: str) -> np.ndarray:
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    if dtype.kind != "f" and (cast != values).any():
        raise ValueError(
            f"{name} holds {values[cast != values].flat[0]}, which its space's dtype, {dtype}, "
            "cannot hold exactly. Give whole numbers in range, or use a float Box."
        )
    return cast


def as_batch(space: Any, values: Any, name: str) -> Tree:
    """Reads values with any leading axes, given as a nest of arrays or as a list of values."""
    if isinstance(space, _LEAF_TYPES):
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise ValueError(f"{name} are of uneven shapes; each must be {space.shape}.") from error
        if array.shape[array.ndim - len(space.shape or ()) :] != space.shape:
            raise ValueError(
                f"{name} have shape {array.shape}, but the last axes must be the space's shape, "
                f"{space.shape}."
            )
        return array
    keys = [key for key, _ in children(space)]
    if isinstance(values, list | np.ndarray):
        for value in values:
            _check_container(space, keys, value, f"Each of the {name}")
        values = {key: [value[key] for value in values] for key in keys}
    else:
        _check_container(space, keys, values, name)
    parts = {key: as_batch(part, values[key], f"{name}[{key!r}]") for key, part in children(space)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def conform(space: Space, batch: Tree, rows: np.ndarray) -> Tree:
    """Returns a copy of some rows of another library's batch, in the space's order and dtypes."""
    if type(batch) is np.ndarray and batch.shape[1:] == space.shape:
        return batch.take(rows, axis=0).astype(space.dtype, copy=False)
    return trees.map_leaves(
        lambda leaf, values: values.take(rows, axis=0).astype(leaf.dtype, copy=False),
        as_tree(space),
        as_batch(space, batch, "observations"),
    )


def check_actions(
    space: Space, actions: Any, n_slots: int, live: np.ndarray, box_bounds: bool = True
) -> Tree:
    """Returns the `live` slots' actions in the space's dtypes, if all of them are valid."""
    batch = as_batch(space, actions, "actions")
    names = iter(name for name, _ in trees.named_leaves(batch, "actions"))

    def check(leaf: Any, values: np.ndarray) -> np.ndarray:
        name = next(names)
        if values.shape != (n_slots, *leaf.shape) or values.dtype.kind not in "biuf":
            raise ValueError(
                f"Expected one action for each of {n_slots} environments: numbers of shape "
                f"{(n_slots, *leaf.shape)}. Got {name} of shape {values.shape} ({values.dtype})."
            )
        values = cast_exactly(values[live], leaf.dtype, name)
        valid = np.isfinite(values)
        if box_bounds or not isinstance(leaf, spaces.Box):
            low, high = bounds(leaf)
            valid &= (values >= low) & (values <= high)
        if not valid.all():
            row = np.argwhere(~valid)[0][0]
            raise ValueError(
                f"{name} gives environment {live[row]} the action {values[row]}, which is outside "
                f"{leaf}. Clip it first; EnvSpec.convert_act_tf_to_gym does so."
            )
        return values

    return trees.map_leaves(check, as_tree(space), batch)


def check_declared(space: Space, observations: Tree) -> None:
    """Raises unless a batch's wrappers give observations of the form that they declare."""
    declared = {name: (s.shape, s.dtype) for name, s in trees.named_leaves(as_tree(space))}
    given = {name: (a.shape[1:], a.dtype) for name, a in trees.named_leaves(observations)}
    if given != declared:
        found = ", ".join(
            f"{name} {dtype} {shape}".strip() for name, (shape, dtype) in given.items()
        )
        raise ValueError(
            f"A batch wrapper gives observations of {found}, but its space is {space}. Cast them, "
            "or pass their space to BatchWrapper.__init__."
        )
