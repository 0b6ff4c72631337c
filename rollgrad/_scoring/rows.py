"""A record's rows as a step's graph takes them, and how they belong together."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._records.records import EpisodeBatch, Steps
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs
from rollgrad._tracing.features import Features


class Spans(NamedTuple):
    """How packed rows belong together.

    Attributes:
        lengths: Of the episodes or fragments.
        is_carried: Which go on from an earlier call; `None` if none does.
        states: The leaves of a recurrent state before each.
        slots: For a whole segment, the slot of each fragment. A slot is then a lane.
    """

    lengths: np.ndarray
    is_carried: np.ndarray | None = None
    states: tuple[np.ndarray, ...] = ()
    slots: np.ndarray | None = None

    @staticmethod
    def of(batch: EpisodeBatch) -> "Spans":
        is_carried = batch.first_steps > 0
        slots = None if batch.n_ticks is None else batch.slots
        carried = is_carried if is_carried.any() else None
        return Spans(batch.lengths, carried, batch.first_states, slots)

    @staticmethod
    def loose(rows: Tree) -> "Spans":
        """For rows that need no state from each other."""
        return Spans(np.array([len(trees.leaves(rows)[0])]))

    def select(self, chosen: Any) -> "Spans":
        lengths, is_carried, states = trees.take(self[:3], chosen)
        return Spans(lengths, is_carried if np.any(is_carried) else None, states)


class Rows:
    """Observations and other columns, whose slices are what a step's graph takes."""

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
