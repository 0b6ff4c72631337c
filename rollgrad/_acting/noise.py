"""Each episode's action noise, laid out so that a step reads one row."""

from typing import Any

import numpy as np

from rollgrad._distributions import heads

# An episode draws its noise in blocks of this many steps. Changing it changes seeded episodes.
BLOCK = 64


class EpisodeNoise:
    """The same numbers as in a `NoiseRing`, for one episode and any number of steps at a time."""

    def __init__(self, head: heads.Head, generator: np.random.Generator) -> None:
        self._head, self._generator = head, generator
        self._left: list[np.ndarray] = []

    def take(self, n_steps: int) -> np.ndarray:
        head, generator = self._head, self._generator
        if head.draws_in_one_piece:
            return head.draw_noise(generator, n_steps)
        missing = n_steps - sum(map(len, self._left))
        blocks = [head.draw_noise(generator, BLOCK) for _ in range(0, missing, BLOCK)]
        rows = np.concatenate([*self._left, *blocks])
        self._left = [rows[n_steps:]]
        return rows[:n_steps]


class NoiseRing:
    """A ring of `BLOCK` rows, one for each tick. An episode's blocks start where it did."""

    def __init__(self, head: heads.Head, n_slots: int) -> None:
        self.head = head
        self._ring = np.zeros((BLOCK, n_slots, head.noise_size), np.float32)
        self._position = 0
        self._starts = [0] * n_slots
        # For each row, the generators of the slots whose blocks start there.
        self._due: list[dict[int, Any]] = [{} for _ in range(BLOCK)]

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None:
        """With an `age`, the episode has taken that many steps already."""
        self._due[self._starts[slot]].pop(slot, None)
        self._starts[slot] = start = (self._position - age) % BLOCK
        self._due[start][slot] = generator
        for _ in range(0, age, BLOCK):
            self._ring[:, slot] = np.roll(self.head.draw_noise(generator, BLOCK), start, axis=0)

    def next_row(self, slots: np.ndarray) -> np.ndarray:
        """Returns this tick's noise, valid until the next call. Without episodes, it is zero."""
        ring, position = self._ring, self._position
        for slot, generator in self._due[position].items():
            block = self.head.draw_noise(generator, BLOCK)
            ring[position:, slot] = block[: BLOCK - position]
            if position:
                ring[:position, slot] = block[BLOCK - position :]
        self._position = (position + 1) % BLOCK
        row = ring[position]
        return row if len(slots) == len(row) else row.take(slots, 0)
