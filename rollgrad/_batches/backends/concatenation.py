"""Several backends side by side, as one."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from rollgrad._batches.backends import routing, serial
from rollgrad._batches.backends.protocol import Backend, Result, Stepper


class ConcatenatedBackend(routing.RoutedBackend):
    """The parts take turns; each one's own workers still run at the same time."""

    def __init__(self, parts: Sequence[Backend]) -> None:
        super().__init__([part.layout for part in parts])
        self._parts = parts

    def run(self, function: Callable[[Stepper], Result]) -> list[Result]:
        return [
            result
            for part, start in zip(self._parts, self._starts.tolist(), strict=False)
            for result in part.run(functools.partial(_run_shifted, function, start))
        ]

    def follow(self, changes: routing.CatchUp) -> None:
        for part, start in zip(self._parts, self._starts.tolist(), strict=False):
            if isinstance(part, routing.RoutedBackend):
                part.follow(functools.partial(_shifted, changes, start))

    def environment(self, slot: int) -> Any:
        index = int(self.groups_of(slot))
        return self._parts[index].environment(slot - int(self._starts[index]))

    def close(self) -> None:
        serial.close_all(self._parts)

    def _call_groups(self, calls: dict[int, routing.Call]) -> list[Any]:
        return [call[0](self._parts[index], *call[1:]) for index, call in calls.items()]


def _shifted(changes: routing.CatchUp, shift: int, first_slot: int, n_slots: int) -> Any:
    return changes(shift + first_slot, n_slots)


def _run_shifted(function: Callable[[Stepper], Result], shift: int, group: Stepper) -> Result:
    layout = dataclasses.replace(group.layout, first_slot=group.layout.first_slot + shift)
    shared = {name: getattr(group, name) for name in ("reset", "step", "apply", "kept")}
    return function(types.SimpleNamespace(layout=layout, **shared))
