"""Finding episodes among packed rows: their steps, one after another, without padding."""

from typing import Any

import numpy as np

from rollgrad._core import trees
from rollgrad._core.trees import Tree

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


def discounted_sums(terms: np.ndarray, factor: float, lengths: np.ndarray) -> np.ndarray:
    """Solves `y[t] = terms[t] + factor * y[t + 1]` within each episode, in float32."""
    weights = np.full(len(terms), factor, np.float32)
    weights[np.cumsum(lengths) - 1] = 0
    return sum_backwards(terms.astype(np.float32), weights[:-1])


def sum_backwards(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Overwrites `terms` with `y[t] = terms[t] + weights[t] * y[t + 1]`. The last has no weight."""
    reach = 1
    while weights.any():  # Each pass doubles the steps that are summed.
        terms[:-reach] += weights * terms[reach:]
        weights, reach = weights[:-reach] * weights[reach:], 2 * reach
    return terms


def scatter(pieces: list[Tree], places: np.ndarray) -> Tree:
    """Puts the rows of the pieces, in turn, at `places`. It empties the list, to free them."""
    first = trees.leaves(pieces[0])
    result = trees.zeros_like_rows(pieces[0], len(places))
    if sum(leaf[:1].nbytes for leaf in first) * len(places) <= _FEW_BYTES:
        pieces[:] = [trees.concatenate(pieces)]
    end = len(places)
    while pieces:
        start = end - len(trees.leaves(pieces[-1])[0])
        trees.put(result, places[start:end], pieces.pop())
        end = start
    return result
