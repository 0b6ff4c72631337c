"""The check for NaNs and infinities that every batch makes of its environments."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from rollgrad._batches.backends.protocol import Infos, Outcome, Stepper
from rollgrad._support import checks, trees
from rollgrad._support.errors import NonFiniteError
from rollgrad._support.trees import Tree


class FiniteCheck:
    """Raises, or reports once for each field, when a reward or an observation is not finite."""

    def __init__(
        self, inner: Stepper, mode: str, *, warn_at_once: bool = False, in_wrapper: bool = False
    ) -> None:
        self.inner, self.layout = inner, inner.layout
        self._mode, self._in_wrapper = mode, in_wrapper
        self._warn_at_once = warn_at_once
        # Live slots step together, so one count of ticks gives each one's step.
        self._n_ticks = 0
        self._first_ticks = np.zeros(inner.layout.n_slots, np.int64)
        self._messages: dict[str, str] = {}

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        observations, infos = self.inner.reset(slots, seeds, options)
        self._first_ticks[slots] = self._n_ticks
        self.check("observation", observations, slots)
        return observations, infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self.inner.step(slots, actions)
        self._n_ticks += 1
        observations = outcome.observations
        # The usual case, with no more calls than it needs.
        if (
            type(observations) is not np.ndarray
            or (observations.dtype.kind == "f" and 0 in np.isfinite(observations).tobytes())
            or 0 in np.isfinite(outcome.rewards).tobytes()
        ):
            self.check("observation", outcome.observations, slots)
            self.check("reward", outcome.rewards, slots)
        return outcome

    def report(self) -> list[str]:
        messages, self._messages = self._messages, {}
        return list(messages.values())

    def check(self, name: str, values: Tree, slots: np.ndarray) -> None:
        if type(values) is not np.ndarray:
            for path, leaf in trees.named_leaves(values, name):
                self.check(path, leaf, slots)
        elif values.dtype.kind == "f" and not checks.all_finite(values):
            first = np.argwhere(~np.isfinite(values))[0]
            self._complain(name, values[tuple(first)], slots[first[0]])

    def _complain(self, name: str, value: float, slot: int) -> None:
        step = self._n_ticks - self._first_ticks[slot]
        message = describe(self.layout.first_slot + slot, name, value, step)
        if self._mode == "raise":
            refuse(message, in_wrapper=self._in_wrapper)
        if self._mode == "ignore":
            return
        if self._warn_at_once:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            self._messages.setdefault(name, message)


def describe(slot: int, name: str, value: float, step: int) -> str:
    return (
        f"Environment {slot} gave a non-finite {name} ({value}) at "
        f"step {step}{'' if step else ', its reset'}."
    )


def refuse(message: str, *, in_wrapper: bool) -> NoReturn:
    cure = (
        'use CheckFinite(env, "warn")' if in_wrapper else 'make the batch with on_nonfinite="warn"'
    )
    raise NonFiniteError(f"{message} Fix it, or {cure}.")


def warn_of(reports: Sequence[Sequence[str] | None]) -> None:
    """Gives a warning for each message that the check reported in each shard."""
    for messages in reports:
        for message in messages or ():
            warnings.warn(message, RuntimeWarning, stacklevel=2)
