"""Episodes side by side, for a policy whose state goes from each step to the next."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._records import packing, records
from rollgrad._scoring.rows import Spans
from rollgrad._support import trees
from rollgrad._tensorflow import loops


class Lanes:
    """Episodes laid end to end in lanes of about one length, so that little is padding.

    A fragment that is carried on starts a lane, and gives it its state. A whole segment has a lane
    for each slot, so its shape is the same in each call.

    Attributes:
        rows: `[T, lanes]`, the packed row at each place. Padding repeats an episode's first.
        starts: `[T, lanes]`, where an episode starts.
    """

    def __init__(self, spans: Spans, n_lanes: int, ticks_multiple: int = 1) -> None:
        lengths, n_rows = spans.lengths, int(spans.lengths.sum())
        if spans.slots is not None:
            lane_of = np.cumsum(np.diff(spans.slots, prepend=spans.slots[0]) > 0)
            n_lanes = int(lane_of[-1]) + 1
        elif spans.is_carried is None:
            lane_of = packing.first_rows(lengths) * n_lanes // n_rows
        else:
            lane_of = _breaking_lanes(lengths, spans.is_carried, n_rows / n_lanes)
            n_lanes = int(lane_of[-1]) + 1
            if ticks_multiple > 1:  # Then few shapes are wanted.
                n_lanes = 4 ** -(-(n_lanes - 1).bit_length() // 2)
        ticks, lanes = packing.step_indices(np.bincount(lane_of, lengths, n_lanes).astype(int))
        self.rows = np.zeros(
            ((ticks.max() // ticks_multiple + 1) * ticks_multiple, n_lanes), np.intp
        )
        self.starts = np.ones(self.rows.shape, bool)
        self.rows[ticks, lanes] = np.arange(n_rows)
        self.starts[ticks, lanes] = packing.step_indices(lengths)[0] == 0
        self._places, self._spans = ticks * n_lanes + lanes, spans
        if spans.is_carried is not None:
            self._carried_lanes = lane_of[spans.is_carried]
            self.starts[0, self._carried_lanes] = False

    def first_state(self, initial: Any) -> Any:
        """Returns the state before the first tick, given `initial_state` for all the lanes."""
        is_carried, states = self._spans.is_carried, self._spans.states
        if is_carried is None:
            return initial
        records.check_memory(states, tf.nest.flatten(initial))
        leaves = trees.zeros_like_rows(states, self.rows.shape[1])
        trees.put(leaves, self._carried_lanes, trees.take(states, is_carried))
        return tf.nest.pack_sequence_as(initial, list(map(tf.constant, leaves)))

    def pack(self, values: tf.Tensor) -> tf.Tensor:
        """Turns `[T, lanes, ...]` into packed rows."""
        shape = tf.concat([[self.rows.size], tf.shape(values)[2:]], 0)
        return tf.gather(tf.reshape(values, shape), self._places)


def _breaking_lanes(lengths: np.ndarray, is_carried: np.ndarray, share: float) -> np.ndarray:
    # Only fragments of other slots, or of whole episodes, can overfill a lane.
    lanes, lane, room, most = [], -1, 0.0, max(2 * share, 2 * lengths.max())
    for length, breaks in zip(lengths.tolist(), is_carried.tolist(), strict=True):
        if breaks or length > room:
            lane, room = lane + 1, most
        lanes.append(lane)
        room -= length
    return np.array(lanes)


def scan(
    step: Callable[..., Any], first: Any, state: Any, starts: tf.Tensor, data: Any
) -> tuple[list[tf.Tensor], Any]:
    """Returns the outputs of `step(state, data)` over `[T, lanes, ...]`, and the last state.

    Where `starts`, the state is `first` again.
    """

    def at(tick: Any, state: Any) -> tuple[Any, list[tf.Tensor]]:
        def fresh(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
            return tf.where(
                tf.reshape(tf.gather(starts, tick), [-1] + [1] * (old.ndim - 1)), new, old
            )

        row = tf.nest.map_structure(lambda x: x if x is None else tf.gather(x, tick), data)
        outputs, after = step(tf.nest.map_structure(fresh, first, state), row)
        after = tf.nest.map_structure(lambda x, y: tf.ensure_shape(x, y.shape), after, state)
        return after, outputs

    n_ticks = tf.shape(starts)[0]
    example = at(0, state)[1]  # This step only shows the shapes; a graph drops it.
    state, outputs = loops.logged(
        at, state, lambda tick, _: tick < n_ticks, example, n_ticks, differentiable=True
    )
    return outputs, state
