"""A sample of the rows that a rollout visits, on which a fast form is held to the eager one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._support import trees

# The arguments of one function, as arrays with the same number of rows.
Visited = tuple[np.ndarray, ...]

# The sizes of a sample. Scored steps need few, since they also pass the drift check on all rows.
FEW, MANY = 128, 1024
# Large rows, such as images, are sampled more thinly, so that they take about this much room.
_MOST_BYTES, _FEWEST_ROWS = 2**22, 16


class Visits:
    """Keeps a uniform sample of at most `size` rows, however many it is shown.

    It samples at random, since an even stride could meet the same step of every episode.
    """

    def __init__(self, size: int) -> None:
        self._size, self._generator = size, np.random.default_rng(0)
        # Each row draws a rank, and those with the lowest stay.
        self._ranks = np.zeros(0)
        self._parts: list[Sequence[Any]] = []
        self._n_new_bytes = 0

    def note(self, first: np.ndarray, *others: Any) -> None:
        """Takes one tick's rows. Nobody may write to them afterwards."""
        self._parts.append((first, *others))
        self._n_new_bytes += first.nbytes
        if self._n_new_bytes > _MOST_BYTES or len(self._parts) > 1024:
            self.sample()

    def sample(self, share: float = 1.0) -> Visited:
        """Returns the rows that are kept; `()` if it was shown none.

        Args:
            share: Its part of a collection that many run. It keeps twice that part of the sample,
                since their episodes differ in length. So more workers send no more rows in all.
        """
        if not self._parts:
            return ()
        rows = tuple(map(np.concatenate, zip(*self._parts, strict=True)))
        drawn = self._generator.random(len(rows[0]) - len(self._ranks))
        ranks = np.concatenate([self._ranks, drawn])
        size = math.ceil(_size_for(rows, self._size) * min(1, 2 * share))
        kept = np.sort(ranks.argsort()[:size])
        self._ranks, self._n_new_bytes = ranks[kept], 0
        self._parts = [rows := trees.take(rows, kept)]
        return rows


def spread_over(rows: trees.Tree, size: int) -> trees.Tree:
    """Returns such a sample of rows that are all at hand."""
    leaves = trees.leaves(rows)
    n_rows, size = len(leaves[0]), _size_for(leaves, size)
    if n_rows <= size:
        return rows
    return trees.take(rows, np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False)))


def _size_for(leaves: Sequence[np.ndarray], size: int) -> int:
    row_bytes = max(1, sum(leaf[:1].nbytes for leaf in leaves))
    return min(size, max(_FEWEST_ROWS, _MOST_BYTES // row_bytes))
