"""Each episode's action noise, laid out so that a step reads one row."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rollgrad._distributions import heads

# An episode draws its noise in blocks of this many steps. Changing it changes seeded episodes.
BLOCK = 64


class EpisodeNoise:
    """One episode's rows of noise, for any number of steps at a time.

    Args:
        draw: Returns the next rows, given how many.
        block: It must be asked for this many at a time, if not for any number.
    """

    def __init__(self, draw: Callable[[int], np.ndarray], block: int | None = None) -> None:
        self._draw, self._block = draw, block
        self._ahead: Any = ()

    @staticmethod
    def of_actions(head: heads.Head, generator: np.random.Generator) -> "EpisodeNoise":
        """Returns the same numbers as a `NoiseRing` has."""
        block = None if head.draws_in_one_piece else BLOCK
        return EpisodeNoise(functools.partial(head.draw_noise, generator), block)

    def look_at(self, n_steps: int) -> np.ndarray:
        """Returns the next rows, and keeps them."""
        if (missing := n_steps - len(self._ahead)) > 0:
            size = self._block or missing
            parts = [self._draw(size) for _ in range(0, missing, size)]
            parts = [self._ahead, *parts] if len(self._ahead) else parts
            self._ahead = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self._ahead[:n_steps]

    def use_up(self, n_steps: int) -> None:
        self.look_at(n_steps)
        self._ahead = self._ahead[n_steps:]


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


class NoiseByTurn:
    """Has the numbers of a `NoiseRing`, for slots that do not all act at each tick."""

    def __init__(self, head: heads.Head, n_slots: int) -> None:
        self.head = head
        self._blocks = np.zeros((n_slots, BLOCK, head.noise_size), np.float32)
        self._positions = np.zeros(n_slots, np.intp)
        self._generators: dict[int, np.random.Generator] = {}

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None:
        self._generators[slot], self._positions[slot] = generator, age % BLOCK
        for _ in range(0, age, BLOCK):
            self._blocks[slot] = self.head.draw_noise(generator, BLOCK)

    def next_row(self, slots: np.ndarray) -> np.ndarray:
        positions = self._positions[slots]
        for slot in slots[positions == 0].tolist() if self._generators else ():
            self._blocks[slot] = self.head.draw_noise(self._generators[slot], BLOCK)
        self._positions[slots] = (positions + 1) % BLOCK
        return self._blocks[slots, positions]
