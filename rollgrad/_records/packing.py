"""Finding episodes among packed rows: their steps, one after another, without padding."""

from typing import Any

import numpy as np

from rollgrad._support import trees
from rollgrad._support.trees import Tree

# Up to here, a second copy costs less than a loop over the pieces.
_FEW_BYTES = 2**24


def first_rows(lengths: np.ndarray) -> np.ndarray:
    """Returns the row at which each episode starts."""
    return np.cumsum(lengths) - lengths


def step_indices(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the time and the episode of each row."""
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    return np.arange(len(episodes)) - np.repeat(first_rows(lengths), lengths), episodes


def select(lengths: np.ndarray, indices: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the episodes that an integer, a slice, a list or a mask picks, and their rows."""
    chosen = np.atleast_1d(np.arange(len(lengths))[indices])
    if chosen.ndim != 1 or not len(chosen):
        raise IndexError(f"Select one or more episodes along one axis; got {indices!r}.")
    times, episodes = step_indices(lengths[chosen])
    return chosen, first_rows(lengths)[chosen][episodes] + times


def stable_order(keys: np.ndarray) -> np.ndarray | None:
    """Returns the order that sorts whole numbers from 0 up; `None` if they are in it."""
    if not (keys[1:] < keys[:-1]).any():
        return None
    # NumPy sorts numbers of up to 16 bits in linear time.
    return keys.astype(np.min_scalar_type(keys.max())).argsort(kind="stable")


def joined_in_order(pieces: list[Tree], order: np.ndarray | None, n_rows: int) -> Tree:
    """Returns the pieces' rows in that order. It empties the list, to free them as it goes."""
    if not pieces or not (first := trees.leaves(pieces[0])):
        return pieces.pop() if pieces else None
    if len(pieces) == 1 or sum(leaf[:1].nbytes for leaf in first) * n_rows <= _FEW_BYTES:
        whole = pieces[0] if len(pieces) == 1 else trees.concatenate(pieces)
        pieces.clear()
        return whole if order is None else trees.map_leaves(lambda x: x.take(order, 0), whole)
    places, end = np.arange(n_rows), n_rows
    if order is not None:
        places[order] = np.arange(n_rows)
    result = trees.zeros_like_rows(pieces[0], end)
    while pieces:
        start = end - len(trees.leaves(pieces[-1])[0])
        trees.put(result, places[start:end], pieces.pop())
        end = start
    return result
