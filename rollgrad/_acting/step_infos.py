"""Reads named entries of each step's `info` into columns of numbers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends.protocol import Infos


class StepInfoReader:
    """Holds each entry to the shape that it first had.

    Args:
        keys: Of the entries.
        first_slot: Where the slots that are read start in the whole batch.
    """

    def __init__(self, keys: Sequence[str], first_slot: int) -> None:
        self._keys, self._first_slot = keys, first_slot
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __call__(self, slots: np.ndarray, infos: Infos) -> dict[str, np.ndarray]:
        """Returns a new float32 array for each key, with a row for each slot."""
        return {key: self._column(key, slots, infos) for key in self._keys}

    def _column(self, key: str, slots: np.ndarray, infos: Infos) -> np.ndarray:
        values = [info.get(key) for info in infos]
        if (column := self._as_numbers(key, values)) is not None:
            return column
        row = next(row for row, x in enumerate(values) if self._as_numbers(key, [x]) is None)
        where = f"Environment {self._first_slot + slots[row]}"
        if key not in infos[row]:
            raise missing(where, key, infos[row])
        raise ValueError(
            f"{where}: info[{key!r}] is {values[row]!r:.80}, but each of step_infos must name "
            "numbers of one shape at every step. Correct it, or use keep_infos."
        )

    def _as_numbers(self, key: str, values: list[Any]) -> np.ndarray | None:
        try:
            column = np.array(values)
        except ValueError:  # They differ in shape.
            return None
        shape = column.shape[1:]
        fits = column.dtype.kind in "biuf" and self._shapes.setdefault(key, shape) == shape
        return column.astype(np.float32) if fits else None


def missing(where: str, key: str, present: Iterable[str]) -> ValueError:
    return ValueError(
        f"{where}: step_infos names {key!r}, but a step's info has only {list(present)}. Give that "
        "entry at every step, as 0 where nothing happened."
    )
