"""Which worker holds which rows of a record."""

from collections.abc import Mapping

import numpy as np

from rollgrad._support import trees
from rollgrad._support.trees import Tree


class Placement:
    """A worker's rows come in its own order. It may have more than the record has taken.

    Args:
        workers: Of each column.
        lengths: The rows of each column.

    Attributes:
        workers: Those that hold any.
    """

    def __init__(self, workers: np.ndarray, lengths: np.ndarray) -> None:
        firsts = np.flatnonzero(np.diff(workers, prepend=-1))
        sizes = np.add.reduceat(lengths, firsts).tolist()
        # Each run of one worker's columns: the worker, the rows there, and those in the record.
        self._runs: list[tuple[int, slice, slice]] = []
        taken, start = dict[int, int](), 0
        for worker, size in zip(workers[firsts].tolist(), sizes, strict=True):
            before = taken.get(worker, 0)
            self._runs.append((worker, slice(before, before + size), slice(start, start + size)))
            taken[worker], start = before + size, start + size
        self.workers = list(taken)

    def join(self, parts: Mapping[int, Tree]) -> Tree:
        return trees.concatenate([trees.take(parts[worker], own) for worker, own, _ in self._runs])

    def split(self, whole: Tree) -> dict[int, Tree]:
        pieces: dict[int, list[Tree]] = {worker: [] for worker in self.workers}
        for worker, _, rows in self._runs:
            pieces[worker].append(trees.take(whole, rows))
        return {
            worker: own[0] if len(own) == 1 else trees.concatenate(own)
            for worker, own in pieces.items()
        }
