"""How one seed becomes the random streams of many episodes."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollgrad._support import bulk_generators, global_random

Seed = int | tuple[int, ...]

# Environments pass their seed to C code, where it must fit a signed 32-bit integer.
_RESET_SEED_BITS = 31
_AT_ONCE = 512


def as_tuple(seed: Seed | Sequence[int]) -> tuple[int, ...]:
    """Checks a seed and returns its integers."""
    parts: tuple[Any, ...] = tuple(seed) if isinstance(seed, tuple | list) else (seed,)
    if not parts or not all(isinstance(p, numbers.Integral) and int(p) >= 0 for p in parts):
        raise ValueError(f"seed must be a non-negative integer or a tuple of them, got {seed!r}.")
    return tuple(map(int, parts))


def entropy(seed: Seed) -> np.ndarray:
    """Encodes a seed so that no two differ only in trailing zeros, which NumPy would ignore."""
    words = []
    for part in as_tuple(seed):
        n_words = max(1, -(-part.bit_length() // 32))
        words += [n_words, *((part >> 32 * i) & 0xFFFFFFFF for i in range(n_words))]
    return np.array(words, np.uint32)


def start_episodes(
    seed: Seed, episodes: Sequence[int]
) -> Iterator[tuple[int, np.random.Generator]]:
    """Yields each episode's reset seed and the generator of its action noise.

    Both come from `SeedSequence(entropy(seed), spawn_key=(episode,))`.
    """
    words = entropy(seed)
    shift = 64 - _RESET_SEED_BITS
    for first in range(0, len(episodes), _AT_ONCE):
        keys = episodes[first : first + _AT_ONCE]
        rows = np.zeros((len(keys), max(len(words), bulk_generators.POOL_SIZE) + 1), np.uint32)
        rows[:, : len(words)], rows[:, -1] = words, keys
        streams = bulk_generators.from_entropy(rows)
        yield from [(bits.random_raw() >> shift, np.random.Generator(bits)) for bits in streams]


def reset_generators(seeds: Sequence[int]) -> list[np.random.Generator]:
    """Returns the generator that a Gymnasium environment makes of each 32-bit reset seed."""
    rows = np.zeros((len(seeds), bulk_generators.POOL_SIZE), np.uint32)
    rows[:, 0] = seeds
    return list(map(np.random.Generator, bulk_generators.from_entropy(rows)))


def reset_seeds(seed: Seed, episodes: Sequence[int]) -> list[int]:
    return [reset_seed for reset_seed, _ in start_episodes(seed, episodes)]


def collection_generator(seed: Seed, *path: int) -> np.random.Generator:
    """Returns a generator for noise that belongs to a collection and not to one episode."""
    # An episode's key has one word, so that one of two or more is no episode's.
    spawn_key = (0, *path) if path else ()
    return np.random.default_rng(np.random.SeedSequence(entropy(seed), spawn_key=spawn_key))


class SeedStream:
    """Gives a new seed for each call that names none."""

    # Keeps the stream apart from seeds such as (run, iteration) that a user may pass.
    _TAG = 0x9E3779B97F4A7C15

    def __init__(self, seed: Seed | None) -> None:
        self.root = None if seed is None else as_tuple(seed)
        self.n_drawn = 0

    def draw(self) -> Seed:
        if self.root is None:
            return global_random.draw_bits()
        self.n_drawn += 1
        return (*self.root, self._TAG, self.n_drawn)

    def resolve(self, seed: Seed | None) -> tuple[int, ...]:
        """Returns a seed's integers. For `None` it draws a short one, which a report can print."""
        return as_tuple(reset_seeds(self.draw(), [0])[0] if seed is None else seed)
