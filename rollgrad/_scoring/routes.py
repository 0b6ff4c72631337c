"""The ways for a step's graphs to go over all of a record's rows, a chunk at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from rollgrad._core.recomputing import Recomputing
from rollgrad._scoring.lanes import Lanes, Spans
from rollgrad._scoring.rows import Rows, even_slices, joined

# A scan of this many ticks or more is compiled, for windows of this length.
FEWEST_COMPILED, WINDOW = 40, 100


class Route(Protocol):
    """It can be pickled, and then has first derivatives only."""

    def __call__(self, values: Sequence[Any], rows: Rows, spans: Spans) -> list[tf.Tensor]:
        """Returns each output for all the packed rows, under any tape that is open."""


@dataclasses.dataclass(frozen=True)
class ByRow:
    """For rows that stand alone."""

    chunk: Recomputing
    most_rows: int
    may_pad: bool

    def __call__(
        self, values: Sequence[Any], rows: Rows, spans: Spans, states: Sequence[tf.Tensor] = ()
    ) -> list[tf.Tensor]:
        """Takes the leaves of each row's state, if there is one."""
        _keep_freed_memory()
        n_rows = int(spans.lengths.sum())
        sizes = chunk_sizes(spans.lengths, self.most_rows, self.may_pad)
        pieces, parts, start = [_split(each, sizes) for each in states], [], 0
        for index, size in enumerate(sizes):
            chunk: Any = slice(start, start := start + size)
            if start > n_rows:  # A real row is repeated, since a made-up one might give NaN.
                chunk = np.minimum(np.arange(start - size, start), n_rows - 1)
            n_passed = len(values) if index + 1 < len(sizes) else 0
            inputs = [*values, *(each[index] for each in pieces)]
            outputs = self.chunk(inputs, functools.partial(rows.flat, chunk), n_passed)
            end = len(outputs) - n_passed
            parts.append(outputs[: end - len(states)])
            values = outputs[end:]
        whole = map(joined, zip(*parts, strict=True))
        return [each if start == n_rows else each[:n_rows] for each in whole]


@dataclasses.dataclass(frozen=True)
class InWindows:
    """For a recurrent policy: episodes side by side, and a window of ticks at a time."""

    first_state: Recomputing
    window: Recomputing
    most_rows: int

    def __call__(self, values: Sequence[Any], rows: Rows, spans: Spans) -> list[tf.Tensor]:
        lanes = Lanes(spans, min(n_lanes(spans.lengths), self.most_rows))
        width = max(1, self.most_rows // lanes.rows.shape[1])
        return self.scan(values, rows, lanes, width)

    def scan(self, values: Sequence[Any], rows: Rows, lanes: Lanes, width: int) -> list[tf.Tensor]:
        """Calls the windows in turn, each with the state that the last left."""
        _keep_freed_memory()
        initial = self.first_state(values, lambda: [lanes.starts[0]])
        shared, state, parts = [*values, *initial], lanes.first_state(initial), []

        def data(ticks: slice) -> list[Any]:
            return [lanes.starts[ticks], *rows.flat(lanes.rows[ticks])]

        windows = even_slices(len(lanes.rows), width)
        for ticks in windows:
            n_passed = 0 if ticks is windows[-1] else len(shared)
            outputs = self.window([*shared, *state], functools.partial(data, ticks), n_passed)
            end = len(outputs) - n_passed
            parts.append(outputs[: end - len(state)])
            state, shared = outputs[end - len(state) : end], outputs[end:]
        return [lanes.pack(joined(each)) for each in zip(*parts, strict=True)]


@dataclasses.dataclass(frozen=True)
class StatesFirst:
    """For long episodes: a compiled scan finds each row's state, and the rest needs no loop."""

    states: InWindows
    rest: ByRow

    def __call__(self, values: Sequence[Any], rows: Rows, spans: Spans) -> list[tf.Tensor]:
        most_lanes = min(2 * n_lanes(spans.lengths), self.states.most_rows // WINDOW)
        # Powers of 4, so that few shapes are compiled.
        lanes = Lanes(spans, 4 ** ((most_lanes.bit_length() - 1) // 2), WINDOW)
        states = self.states.scan(values, rows.without_columns(), lanes, WINDOW)
        return self.rest(values, rows, spans, states)


def chunk_sizes(lengths: np.ndarray, most: int, may_pad: bool = True) -> list[int]:
    """Returns sizes that cover the rows, and overshoot by less than an eighth of the last.

    They come from a small set, since oneDNN keeps a kernel for each shape that it meets, up to some
    300 MB of them. Episodes that all run to a time limit have one shape as they are.
    """
    n_rows = int(lengths.sum())
    is_exact = not may_pad or (len(lengths) > 1 and lengths.min() == lengths.max())

    def rounded(size: int) -> int:
        unit = 1 if is_exact else 1 << max(0, size.bit_length() - 4)
        return min(most, -(-size // unit) * unit)

    size = rounded(even_slices(n_rows, most)[0].stop)
    return [rounded(min(size, n_rows - start)) for start in range(0, n_rows, size)]


def is_long(spans: Spans) -> bool:
    return bool(spans.lengths.max() >= FEWEST_COMPILED)


def n_lanes(lengths: np.ndarray) -> int:
    """A lane is then about as long as the longest episode, so that there are few ticks."""
    return min(len(lengths), 2 * int(lengths.sum()) // int(lengths.max()))


def _split(states: tf.Tensor, sizes: Sequence[int]) -> list[tf.Tensor]:
    if n_more := sum(sizes) - len(states):
        last = tf.stop_gradient(states)[-1:]
        states = tf.concat([states, tf.repeat(last, n_more, 0)], 0)
    return [states] if len(sizes) == 1 else tf.split(states, sizes)


@functools.cache
def _keep_freed_memory() -> None:
    """Once glibc has seen a block this large freed, it keeps a chunk's memory for the next chunk.

    Otherwise a third of the time goes into page faults. No page of the block is ever touched.
    """
    np.empty(31 * 2**20, np.uint8)
