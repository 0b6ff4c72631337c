"""Parts of a record to take a step on."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._records import packing, records
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import scoring
from rollgrad._scoring.rows import Spans
from rollgrad._support import checks, trees
from rollgrad._tracing.view import PolicyView
from rollgrad.policies import PolicyLike


@dataclasses.dataclass(frozen=True, eq=False)
class Minibatch:
    """Some of a record's steps.

    Attributes:
        batch: The whole record.
        rows: An index into its packed arrays, as in `batch.packed.log_probs[minibatch.rows]`.
        columns: The episodes or fragments that the rows make up; `None` if they are loose steps.
    """

    batch: EpisodeBatch
    rows: Any
    columns: Any = None

    def __len__(self) -> int:
        return self.batch.n_steps if isinstance(self.rows, slice) else len(self.rows)

    def score(
        self, policy: PolicyLike, *, weights: Sequence[Any] | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a log-probability and an entropy for each row, under any tape that is open."""
        snapshot = PolicyView.through(policy, self.batch.spec).learning_from(self.batch, weights)
        spans = self.spans(Spans.of(self.batch), snapshot.view.capabilities.is_recurrent)
        return scoring.score(snapshot, self.batch.packed[self.rows], spans)[:2]

    def spans(self, of_batch: Spans, is_recurrent: bool) -> Spans:
        """Returns how the rows belong together, given how the whole record's do."""
        if self.columns is not None:
            return of_batch.select(self.columns)
        if is_recurrent:
            raise ValueError(
                "A recurrent network cannot score loose steps. Pass it to learners.minibatches."
            )
        return Spans.loose(self.rows)


def minibatches(
    batch: EpisodeBatch,
    *networks: Any,
    size: int | None = None,
    epochs: int = 1,
    generator: np.random.Generator | None = None,
) -> list[Minibatch]:
    """Returns `epochs` passes over a record, each step once in each, in random minibatches.

    Args:
        batch: The record.
        *networks: The policy, and any `Critic` or dict of them. If one is recurrent, the
            minibatches are made of whole columns that add up to about `size` steps. Those of one
            slot of a segment stay together, if there are enough slots.
        size: The most steps in each; all by default. They come out of nearly one size, since the
            whitened advantage of a lone last step would be 0.
        epochs: How many passes.
        generator: Such as `context.generator`.
    """
    batch, epochs = records.record_of(batch), checks.check_count("epochs", epochs)
    if size is None:
        return [Minibatch(batch, slice(None), slice(None))] * epochs
    count = math.ceil(batch.n_steps / checks.check_count("size", size))
    views = [PolicyView.through(each, batch.spec) for each in trees.leaves(networks)]
    by_column = any(each.capabilities.is_recurrent for each in views)
    generator, found = np.random.default_rng(generator), []
    least, n_longer = divmod(batch.n_steps, count)
    bounds = [index * least + min(index, n_longer) for index in range(count + 1)]
    by_slot = by_column and n_full_slots(batch) >= count
    units = np.unique(batch.slots, return_inverse=True)[1] if by_slot else np.arange(len(batch))
    for _ in range(epochs):
        if by_column:
            order = generator.permutation(units[-1] + 1)
            order = order[np.bincount(units, batch.lengths)[order] > 0]  # Some never get a turn.
            for chosen in np.array_split(order, min(count, len(order))):
                columns = np.flatnonzero(np.isin(units, chosen))
                found.append(Minibatch(batch, packing.select(batch.lengths, columns)[1], columns))
        else:
            order = generator.permutation(batch.n_steps)
            found += [Minibatch(batch, order[a:b]) for a, b in itertools.pairwise(bounds)]
    return found


def n_full_slots(batch: EpisodeBatch) -> int:
    """Returns the number of a segment's slots if each stepped at every tick, and otherwise 0."""
    if batch.n_ticks is None:
        return 0
    n_slots = 1 + np.count_nonzero(np.diff(batch.slots))
    return int(n_slots) if n_slots * batch.n_ticks == batch.n_steps else 0
