"""The one way over all of a record's rows: a scan over lanes, chunks of rows, or both in turn."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._scoring.lanes import Lanes
from rollgrad._scoring.rows import Rows, Spans, even_slices, joined

# A scan of this many ticks or more is compiled, for windows of this length.
FEWEST_COMPILED, WINDOW = 40, 100
# Past this many rows in a chunk, the processor's caches lose.
_MOST_ROWS = 8192

# Is called as a `Recomputing` is: with inputs, what makes the data, and how many inputs to pass on.
Operation = Callable[..., list[tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Route:
    """Runs a step over a record. It can be pickled, and then has first derivatives only.

    A policy without a state needs `by_row` alone, and one with a state `window`. With both, the
    windows are compiled and find only each row's state, so that the rest needs no loop.

    Attributes:
        most_rows: How many rows one call may take.
        by_row: The step, for rows that stand alone.
        may_pad: Its chunks may be filled up with rows.
        window: The step, over some ticks of lanes.
        first_state: The state at an episode's start, for the windows.
    """

    most_rows: int
    by_row: Operation | None = None
    may_pad: bool = False
    window: Operation | None = None
    first_state: Operation | None = None

    def __call__(self, values: Sequence[Any], rows: Rows, spans: Spans) -> list[tf.Tensor]:
        """Returns each output for all the packed rows, under any tape that is open."""
        _keep_freed_memory()
        if self.window is None:
            return self._over_rows(values, rows, spans, ())
        if self.by_row is None:
            lanes = Lanes(spans, min(n_lanes(spans.lengths), self.most_rows))
            width = max(1, self.most_rows // lanes.rows.shape[1])
            return self._over_lanes(values, rows, lanes, width)
        most_lanes = min(2 * n_lanes(spans.lengths), self.most_rows // WINDOW)
        # Powers of 4, so that few shapes are compiled.
        lanes = Lanes(spans, 4 ** ((most_lanes.bit_length() - 1) // 2), WINDOW)
        states = self._over_lanes(values, rows.without_columns(), lanes, WINDOW)
        return self._over_rows(values, rows, spans, states)

    def _over_lanes(self, values: Any, rows: Rows, lanes: Lanes, width: int) -> list[tf.Tensor]:
        """Calls the windows in turn, each with the state that the last left."""
        assert self.window is not None and self.first_state is not None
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

    def _over_rows(self, values: Any, rows: Rows, spans: Spans, states: Any) -> list[tf.Tensor]:
        """Takes the leaves of each row's state, if there is one."""
        assert self.by_row is not None
        n_rows = int(spans.lengths.sum())
        sizes = chunk_sizes(spans.lengths, min(_MOST_ROWS, self.most_rows), self.may_pad)
        pieces, parts, start = [_split(each, sizes) for each in states], [], 0
        for index, size in enumerate(sizes):
            chunk: Any = slice(start, start := start + size)
            if start > n_rows:  # A real row is repeated, since a made-up one might give NaN.
                chunk = np.minimum(np.arange(start - size, start), n_rows - 1)
            n_passed = len(values) if index + 1 < len(sizes) else 0
            inputs = [*values, *(each[index] for each in pieces)]
            outputs = self.by_row(inputs, functools.partial(rows.flat, chunk), n_passed)
            end = len(outputs) - n_passed
            parts.append(outputs[: end - len(states)])
            values = outputs[end:]
        whole = map(joined, zip(*parts, strict=True))
        return [each if start == n_rows else each[:n_rows] for each in whole]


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
