"""A record's rows as a step's graph takes them, a chunk at a time."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rollgrad._core import graphs, trees
from rollgrad._core.records import Steps
from rollgrad._core.trees import Tree
from rollgrad._scoring.features import Features


class Rows:
    def __init__(self, features: Features, observations: Tree, columns: Tree) -> None:
        self.features, self._observations, self._columns = features, observations, columns
        self.example = self[:1]
        self.key = features.key, graphs.form_of(self.example)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        """Takes a slice, or indices of any shape."""
        columns = trees.take(self._columns, index)
        if isinstance(index, slice):
            return self.features.inputs(trees.take(self._observations, index)), columns
        inputs = self.features.inputs(trees.take(self._observations, index.ravel()))
        return tuple(each.reshape(*index.shape, *each.shape[1:]) for each in inputs), columns

    def without_columns(self) -> "Rows":
        return Rows(self.features, self._observations, ())

    def flat(self, index: Any) -> list[Any]:
        return graphs.present(self[index])


def columns_of(steps: Steps) -> tuple[Tree, ...]:
    """Returns what scoring takes of a step, besides its observation."""
    return trees.with_text_keys((steps.actions, steps.action_masks, steps.unsquashed_actions))


def joined(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return parts[0] if len(parts) == 1 else tf.concat(parts, 0)


def even_slices(total: int, most: int) -> list[slice]:
    size = math.ceil(total / math.ceil(total / most))
    return [slice(start, start + size) for start in range(0, total, size)]
