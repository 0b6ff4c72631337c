"""Python's and NumPy's global generators, which environments use behind everyone's back.

Seeds that nobody names come from Python's, so that `keras.utils.set_random_seed` decides them. An
environment that calls `random.seed(42)` must not get to decide them too.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

# The state in which environments last left the generator, and a trace of the one that they found.
_left_behind: tuple[Any, int] | None = None


def draw_bits() -> int:
    """Returns new bits, even if an environment has rewound the generator."""
    _move_on()
    return random.getrandbits(96)


@contextlib.contextmanager
def lent_to_environments(*, episodes_end: bool = False) -> Iterator[None]:
    """Notes it if the block uses Python's generator.

    Args:
        episodes_end: No episode goes on after the block, so none counts on the state it left.
    """
    global _left_behind
    before = random.getstate()
    try:
        yield
    finally:
        if (after := random.getstate()) != before:
            is_chained = _left_behind is not None and _left_behind[0] == before
            earlier = _left_behind[1] if _left_behind and is_chained else 0
            _left_behind = after, hash((earlier, before[1]))
            if episodes_end:
                _move_on()


def _move_on() -> None:
    global _left_behind
    left, _left_behind = _left_behind, None
    if left is not None and left[0] == random.getstate():
        random.seed(hash((left[1], random.getrandbits(60))))


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value % 2**32)  # noqa: NPY002


def get_state() -> list[Any]:
    return [random.getstate(), np.random.get_state(legacy=False)]  # noqa: NPY002


def set_state(state: list[Any]) -> None:
    """Takes what `get_state` gave, also after a trip through JSON."""
    (version, words, spare), numpy_state = state
    random.setstate((version, tuple(words), spare))
    np.random.set_state(numpy_state)  # noqa: NPY002


@contextlib.contextmanager
def left_as_found() -> Iterator[None]:
    before = get_state()
    try:
        yield
    finally:
        set_state(before)
