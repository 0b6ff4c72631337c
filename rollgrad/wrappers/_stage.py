"""The part of a batch wrapper that runs beside the environments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends.protocol import Infos, Outcome, Stepper
from rollgrad._support.trees import Tree


class Stage:
    """Passes a group's resets and steps through. A subclass changes what it needs.

    `slots` are the places that take part in a call. They ascend, and count from the group's
    start. Each array has a row for each of them, and must not be changed in place.

    Attributes:
        inner: What it wraps: the next stage, or the environments.
        layout: The group's `n_slots`, its spaces, and its `first_slot` in the whole batch.
        keeps_totals: Declares an array `totals`, with a running sum of rewards for each slot. Open
            episodes keep it, since a replay's rewards may differ.
    """

    keeps_totals = False

    def __init__(self, inner: Stepper) -> None:
        self.inner = inner
        self.layout = inner.layout

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        """Starts episodes, and returns their first observations and infos."""
        return self.inner.reset(slots, seeds, options)

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        """Steps live episodes."""
        return self.inner.step(slots, actions)

    def report(self) -> Any:
        """Returns, for the wrapper's `absorb`, what it has seen since its last report."""
        return None

    def get_state(self) -> Tree:
        """Returns what it carries through episodes, as arrays with a row for each slot.

        After a resumption or a lost worker, the open episodes of segments are replayed through new
        stages. This is for what that would not bring back exactly, because a wrapper inside this
        one has changed since.
        """
        return ()

    def set_state(self, state: Tree) -> None:
        """Takes what `get_state` gave, after the replay."""
