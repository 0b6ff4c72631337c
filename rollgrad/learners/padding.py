"""Work on packed rows that takes little padding or none, however unequal the episodes are."""

from typing import NamedTuple

import numpy as np

from rollgrad._records import packing

# Up to this many places, one block is quicker than several.
_FEW_PLACES = 2**18


class Block(NamedTuple):
    """A stretch of time, with the episodes that reach it side by side.

    Attributes:
        rows: `[T, N]`, the packed row at each place; any row in the padding.
        live: `[T, N]`, the masks.
        episodes: `[N]`, the episode of each column.
    """

    rows: np.ndarray
    live: np.ndarray
    episodes: np.ndarray


def is_small(lengths: np.ndarray) -> bool:
    """Says whether one block of all the episodes takes memory in step with their steps."""
    return int(lengths.max()) * len(lengths) <= max(_FEW_PLACES, 4 * int(lengths.sum()))


def by_time(lengths: np.ndarray) -> list[Block]:
    """Returns stretches of time, each with all the episodes that reach it."""
    starts = [0, *(2**power for power in range(int(lengths.max() - 1).bit_length()))]
    return [
        _block(lengths, np.flatnonzero(lengths > start), start, end)
        for start, end in zip(starts, [*starts[1:], lengths.max()], strict=True)
    ]


def _block(lengths: np.ndarray, episodes: np.ndarray, start: int, end: int) -> Block:
    times = np.arange(start, end)[:, None]
    live = times < lengths[episodes]
    return Block((packing.first_rows(lengths)[episodes] + times) * live, live, episodes)
