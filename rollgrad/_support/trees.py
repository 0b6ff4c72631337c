"""Nests of dicts and tuples with arrays as leaves: the batched form of any space."""

import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

Tree = Any
Arrays = dict[str, np.ndarray]

_CONTAINERS = (dict, list, tuple, np.ndarray)


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to matching leaves. `None` stays `None`."""
    if isinstance(tree, dict):
        return {
            key: map_leaves(function, child, *(other[key] for other in others))
            for key, child in tree.items()
        }
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def named_leaves(tree: Tree, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its path, as in `name['arm'][0]`."""
    if isinstance(tree, dict | tuple):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from named_leaves(child, f"{name}[{key!r}]")
    elif tree is not None:
        yield name, tree


def leaves(tree: Tree) -> list[Any]:
    return [leaf for _, leaf in named_leaves(tree)]


def with_leaves(tree: Tree, values: Iterable[Any]) -> Tree:
    """The inverse of `leaves`: returns `values` in the structure of `tree`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def take(tree: Tree, index: Any) -> Tree:
    """Indexes the first axis of every leaf."""
    if type(tree) is np.ndarray:
        return tree[index]
    return map_leaves(lambda leaf: leaf[index], tree)


def put(tree: Tree, index: Any, values: Tree) -> None:
    """Writes `values` into the first axis of every leaf."""
    if type(tree) is np.ndarray:
        tree[index] = values
    else:
        map_leaves(lambda leaf, value: leaf.__setitem__(index, value), tree, values)


def copy(tree: Tree) -> Tree:
    if type(tree) is np.ndarray:
        return tree.copy()
    return map_leaves(np.array, tree)


def concatenate(parts: Sequence[Tree]) -> Tree:
    if type(parts[0]) is np.ndarray:
        return np.concatenate(parts)
    return map_leaves(lambda *arrays: np.concatenate(arrays), *parts)


def zeros_like_rows(tree: Tree, n_rows: int) -> Tree:
    """Returns `n_rows` rows of zeros, each shaped like a row of `tree`."""
    if type(tree) is np.ndarray:
        return np.zeros((n_rows, *tree.shape[1:]), tree.dtype)
    return map_leaves(lambda leaf: np.zeros((n_rows, *leaf.shape[1:]), leaf.dtype), tree)


def rows(tree: Tree) -> Any:
    """Splits a batch into a sequence of single values."""
    if type(tree) is np.ndarray:
        return tree
    return [take(tree, row) for row in range(len(leaves(tree)[0]))]


def snapshot(value: Any) -> Any:
    """Copies the containers and arrays of an `info`, which an environment may go on to reuse."""
    if isinstance(value, dict):
        return {k: snapshot(v) if isinstance(v, _CONTAINERS) else v for k, v in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return value


def with_text_keys(tree: Tree) -> Tree:
    """Returns the nest with `str(key)` for each key, since TensorFlow's nests take no others."""
    if isinstance(tree, dict):
        return dict(zip(_text_keys(tree), map(with_text_keys, tree.values()), strict=True))
    return tuple(map(with_text_keys, tree)) if isinstance(tree, tuple) else tree


def with_keys_of(model: Tree, tree: Tree) -> Tree:
    """Undoes `with_text_keys` where `tree` fits `model`, and leaves the rest as it is."""
    if isinstance(model, dict) and isinstance(tree, dict):
        keys = dict(zip(_text_keys(model), model, strict=True))
        own = {key if key in model else keys.get(key, key): child for key, child in tree.items()}
        return {key: with_keys_of(model.get(key), child) for key, child in own.items()}
    if isinstance(model, tuple) and isinstance(tree, tuple) and len(model) == len(tree):
        return tuple(map(with_keys_of, model, tree))
    return tree


def _text_keys(keys: Collection[Any]) -> list[str]:
    taken = {key for key in keys if isinstance(key, str)}
    texts = []
    for key in keys:
        text = key if isinstance(key, str) else str(plain_key(key))
        while text in taken and not isinstance(key, str):
            text += "_"
        taken.add(text)
        texts.append(text)
    return texts


def plain_key(key: Any) -> Any:
    """Returns the built-in value that a key equals, such as 3 for a NumPy or an enum's 3."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    if isinstance(key, np.generic):
        return key.item()
    return key.value if isinstance(key, enum.Enum) and key == key.value else key
