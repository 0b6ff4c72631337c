"""The steps by hand that a new worker must repeat, to stand where a dead one stood."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollgrad._batches.backends import routing
from rollgrad._batches.backends.protocol import Group, Layout
from rollgrad._spaces import spaces
from rollgrad._support import trees


class Journal:
    """One worker's resets and steps in the episodes in progress, if it `keeps_steps`."""

    def __init__(self, layout: Layout, keeps_steps: bool) -> None:
        self._keeps_steps = keeps_steps
        self._calls: collections.deque[tuple[int, routing.Call]] = collections.deque()
        self._n_calls = 0
        self._last_reset = np.full(layout.n_slots, np.inf)
        n_rows = layout.n_slots if keeps_steps else 0
        self._observations = spaces.zeros(layout.observation_space, n_rows)

    def record(self, call: routing.Call, answer: Any) -> None:
        function = call[0]
        if function in (routing.visit_group, routing.apply_in_group):
            return
        if function not in (routing.reset_group, routing.step_group):
            self.forget_episodes()
        elif self._keeps_steps:
            trees.put(self._observations, call[1], answer[0])
            self._calls.append((self._n_calls, call))
            if function is routing.reset_group:
                self._last_reset[call[1]] = self._n_calls
                while self._calls[0][0] < self._last_reset.min():
                    self._calls.popleft()
            self._n_calls += 1

    def forget_episodes(self) -> None:
        self._calls.clear()
        self._last_reset[:] = np.inf

    def replay_call(self, first: list[routing.Call], next_call: routing.Call) -> routing.Call:
        """Returns a call that makes the `first` calls, and then the steps that `next_call` needs.

        Its answer says whether the episodes repeated.
        """
        needed = np.isfinite(self._last_reset)
        if next_call[0] is routing.reset_group:
            needed[next_call[1]] = False
        elif next_call[0] not in (routing.step_group, routing.apply_in_group, routing.visit_group):
            needed[:] = False
        calls = [*first, *self._episode_calls(needed)]
        return _replay, calls, np.flatnonzero(needed), self._observations

    def _episode_calls(self, needed: np.ndarray) -> Iterator[routing.Call]:
        for number, (function, slots, values, *options) in self._calls:
            rows = np.flatnonzero(needed[slots] & (self._last_reset[slots] <= number))
            if len(rows):
                is_reset = function is routing.reset_group
                values = [values[row] for row in rows] if is_reset else trees.take(values, rows)
                yield function, slots[rows], values, *options


def _replay(group: Group, calls: list[routing.Call], slots: np.ndarray, expected: Any) -> bool:
    found = trees.copy(expected)
    for function, *arguments in calls:
        answer = function(group, *arguments)
        if function is not routing.apply_in_group:
            trees.put(found, arguments[0], answer[0])
    pairs = zip(trees.leaves(found), trees.leaves(expected), strict=True)
    return all(np.array_equal(ours[slots], theirs[slots], equal_nan=True) for ours, theirs in pairs)
