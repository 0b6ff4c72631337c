"""All that has changed in a batch's environments since they were made.

A replacement worker, an evaluation batch, a resumed run and a loaded one each begin with new
environments, and catch up by the `calls` of these changes.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rollgrad._batches.backends import attributes, member_state
from rollgrad._support.state import State

# A function of one environment, and the slots to call it on.
Call = tuple[list[int], Callable[[Any], Any]]


@dataclasses.dataclass(frozen=True)
class Setting:
    """An attribute that has been set from outside the environments.

    Attributes:
        name: The attribute's.
        slots: Where it was set, in ascending order.
        layer: The layer that has it; `None` for whichever defines it, as in `set_attr`.
        value: It takes no part in comparisons, so that a later setting replaces an earlier one.
    """

    name: str
    slots: tuple[int, ...]
    layer: str | None = None
    value: Any = dataclasses.field(default=None, compare=False)

    def as_function(self) -> Callable[[Any], Any]:
        """Returns a function that sets it on one environment."""
        if self.layer is None:
            return functools.partial(attributes.set_attr, name=self.name, value=self.value)
        return functools.partial(member_state.assign, (self.layer, self.name), self.value)


class Changes:
    """The settings of a batch's environments, and the state of their wrappers.

    Attributes:
        layers: For each slot, what `member_state.read` last gave. It is empty if none has any.
    """

    def __init__(self) -> None:
        self.layers: Sequence[State] = ()
        # Oldest first, with whether each is newer than `layers`.
        self._settings: dict[Setting, bool] = {}

    @property
    def settings(self) -> list[Setting]:
        """The latest for each name and slots, oldest first."""
        return list(self._settings)

    def add(self, setting: Setting) -> None:
        self._settings.pop(setting, None)
        self._settings[setting] = True

    def set_layers(self, layers: Sequence[State]) -> None:
        self.layers, self._settings = layers, dict.fromkeys(self._settings, False)

    def update(self, other: "Changes") -> None:
        for setting in other.settings:
            self.add(setting)
        if other.layers:
            self.set_layers(other.layers)

    def add_differences(self, group: Any, before: Mapping[int, Any]) -> None:
        """Adds a setting for each attribute that has changed since its slot's `fingerprints`."""
        slots, slots_by_change = sorted(before), collections.defaultdict(list)
        after = group.apply(slots, member_state.fingerprints)
        for slot, (mark, new) in zip(slots, after, strict=True):
            old_mark, old = before[slot]
            if mark == old_mark:  # Otherwise someone has played there, and these are no settings.
                for change in new.items() - old.items():
                    slots_by_change[change].append(slot)
        for ((layer, name), value), slots in sorted(slots_by_change.items()):
            if value.is_whole:
                copy_it = functools.partial(member_state.copy_of, (layer, name))
                (value,) = group.apply(slots[:1], copy_it)
            self.add(Setting(name, tuple(slots), layer, value))

    def calls(self, first_slot: int, n_slots: int) -> Iterator[Call]:
        """Yields what brings this run of slots up to date. The calls count from its first slot."""

        def settings(are_newer: bool) -> Iterator[Call]:
            for setting, is_newer in self._settings.items():
                slots = [x - first_slot for x in setting.slots if 0 <= x - first_slot < n_slots]
                if slots and is_newer == are_newer:
                    yield slots, setting.as_function()

        yield from settings(are_newer=False)
        for slot, by_layer in enumerate(self.layers[first_slot : first_slot + n_slots]):
            if by_layer:
                yield [slot], functools.partial(member_state.write, by_layer)
        yield from settings(are_newer=True)
