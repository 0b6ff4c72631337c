"""Many NumPy generators at once, each equal to the one that its `SeedSequence` would give.

`SeedSequence` takes 20 microseconds for each, which is more than a compiled episode takes. Its
hash is fixed by NumPy's promise of stable streams, so here it runs on all the seeds together.
"""

import functools
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

POOL_SIZE = 4
_SHIFT = np.uint32(16)


def from_entropy(words: np.ndarray) -> list[np.random.PCG64]:
    """Returns `PCG64(SeedSequence(row))` for each row of uint32 words; it has 4 or more."""
    words = words.T
    keys = _powers(0x43B0D7E5, 0x931E8875, POOL_SIZE * len(words))
    pool, used = _hash(words[:POOL_SIZE], keys[: POOL_SIZE + 1]), POOL_SIZE
    for source in range(len(words)):
        # Each word of the pool is mixed into the others, and then each further word into all.
        targets = [index for index in range(POOL_SIZE) if index != source]
        word = pool[source] if source < POOL_SIZE else words[source]
        hashed = _hash(word, keys[used : used + len(targets) + 1])
        mixed = np.uint32(0xCA01F9DD) * pool[targets] - np.uint32(0x4973F715) * hashed
        pool[targets], used = mixed ^ (mixed >> _SHIFT), used + len(targets)
    states = _hash(np.concatenate([pool, pool]), _powers(0x8B51F9DD, 0x58F38DED, 2 * POOL_SIZE))
    states = states.T.astype("<u4", order="C").view("<u8").astype(np.uint64)
    return [np.random.PCG64(_Hashed(state)) for state in states]  # type: ignore[arg-type]


class _Hashed(ISeedSequence):
    def __init__(self, state: np.ndarray) -> None:
        self._state = state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return self._state


def _hash(words: np.ndarray, keys: np.ndarray) -> np.ndarray:
    products = (words ^ keys[:-1]) * keys[1:]
    return products ^ (products >> _SHIFT)


@functools.cache
def _powers(first: int, factor: int, count: int) -> np.ndarray:
    """Returns the column `first * factor**i` for `i` in 0..count, in 32 bits."""
    return np.array([[first * factor**power % 2**32] for power in range(count + 1)], np.uint32)
