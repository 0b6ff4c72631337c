"""A recurrent critic's state where episodes were cut, from which their next fragments start."""

import weakref
from collections.abc import Sequence
from typing import Any

import cachetools
import numpy as np
import tensorflow as tf

from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring.rows import Spans
from rollgrad._support import trees

_CUTS_KEPT = 2**13


class CriticMemory:
    """A recurrent critic's state at each cut, found by the cut's slot, episode and age.

    Attributes:
        variables: For each leaf of the state, a row for each slot: the latest cuts. They are all
            that a run needs to go on.
    """

    def __init__(self, example: Sequence[tf.Tensor]) -> None:
        self.variables = [
            tf.Variable(leaf[:0], False, name="critic_memory", shape=(None, *leaf.shape[1:]))
            for leaf in example
        ]
        self._latest = self._read()
        self._cuts = cachetools.LRUCache[tuple[int, ...], list[np.ndarray]](_CUTS_KEPT)
        self._spans = weakref.WeakKeyDictionary[EpisodeBatch, Spans]()

    def spans_of(self, batch: EpisodeBatch) -> Spans:
        """Returns the record's columns, with the state before each that carries an episode on."""
        slots = None if batch.n_ticks is None else batch.slots
        if not self.variables or not batch.first_steps.any():
            return Spans(batch.lengths, slots=slots)
        if batch not in self._spans:
            self._follow_variables()
            is_carried = batch.first_steps > 0
            found = [self._start_at(cut) for cut in _cuts(batch, batch.first_steps, is_carried)]
            rows = np.maximum(np.cumsum(is_carried) - 1, 0)  # The other columns' do not count.
            states = tuple(np.stack(leaf)[rows] for leaf in zip(*found, strict=True))
            self._spans[batch] = Spans(batch.lengths, is_carried, states, slots)
        return self._spans[batch]

    def note(self, batch: EpisodeBatch, finals: Sequence[np.ndarray]) -> None:
        """Keeps, of the states after each column's last step, those where an episode was cut."""
        if not batch.cut.any():
            return
        self._follow_variables()
        at_cuts = [leaf[batch.cut] for leaf in finals]
        for row, cut in enumerate(_cuts(batch, batch.first_steps + batch.lengths, batch.cut)):
            self._cuts[cut] = [leaf[row] for leaf in at_cuts]
        for variable, before, leaf in zip(self.variables, self._latest, at_cuts, strict=True):
            by_slot = trees.zeros_like_rows(leaf, max(len(before), batch.slots.max() + 1))
            by_slot[: len(before)] = before
            by_slot[batch.slots[batch.cut]] = leaf
            variable.assign(by_slot)
        self._latest = self._read()

    def _start_at(self, cut: tuple[int, ...]) -> list[np.ndarray]:
        if cut not in self._cuts:
            slot = cut[0]
            if slot >= len(self._latest[0]):
                raise ValueError(
                    "This recurrent critic has not seen how these episodes began. Give it each "
                    "segment in turn, from the collector's first."
                )
            self._cuts[cut] = [leaf[slot] for leaf in self._latest]
        return self._cuts[cut]

    def _follow_variables(self) -> None:
        """Forgets the noted cuts if a checkpoint has since been put into the variables."""
        now = self._read()
        if not all(map(np.array_equal, now, self._latest)):
            self._latest = now
            self._cuts.clear()

    def _read(self) -> list[np.ndarray]:
        return [each.numpy() for each in self.variables]


def _cuts(batch: EpisodeBatch, ages: np.ndarray, chosen: np.ndarray) -> list[Any]:
    return list(zip(*(x[chosen].tolist() for x in (batch.slots, batch.worlds, ages)), strict=True))
