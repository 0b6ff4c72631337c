"""The plain values of a policy or a learner that both the caller and the run may set.

They are its settings, its optimisers' learning rates, and which layers and weights are frozen.
A resumed run gets them back as it left them, but for any that the caller has set otherwise.
"""

import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from rollgrad._runs.learner_choice import StraightLine, is_learner_class
from rollgrad._support import options, trees
from rollgrad._tracing.variables import layers_in
from rollgrad.learners import Critic

# By name: a number, a flag, a text, `None` or a list of those, as JSON holds them.
Values = dict[str, Any]

_PLAIN = (*options.PLAIN, types.NoneType)
# A constructor's parameters for what is no setting.
_GIVEN_BY_THE_RUN = ("spec", "env_spec", "env")
_HOLDERS, _MOST_LEVELS = (dict, types.SimpleNamespace), 3
_RATE = "learning rate"


class _Attribute(NamedTuple):
    """An attribute of `owner`, or a key if that is a dict."""

    owner: Any
    name: str
    may_change: bool

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name)
        return getattr(self.owner, self.name, None)

    def set(self, value: Any) -> None:
        if not isinstance(self.get(), (*_PLAIN, np.number)) or not isinstance(value, _PLAIN):
            return  # It is only described, as a function is.
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            object.__setattr__(self.owner, self.name, value)  # A dataclass may be frozen.


class Dials:
    """Reads and writes one owner's plain values by name. It finds the settings when made."""

    def __init__(
        self,
        settings: Mapping[str, _Attribute],
        layers: Sequence[Any],
        variables: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._settings, self._layers, self._variables = settings, layers, variables
        self._weights = {id(weight) for layer in layers for weight in layer.weights}

    @classmethod
    def of_policy(cls, policy: Any, variables: Mapping[str, Any]) -> "Dials":
        """Returns a policy's. Its settings are the numbers among its public attributes."""
        settings = {
            name: _Attribute(policy, name, may_change=True)
            for name, value in getattr(policy, "__dict__", {}).items()
            if type(value) in (bool, int, float) and name[0] != "_" and name != "built"
        }
        return cls(settings, layers_in(policy), lambda: variables)

    @classmethod
    def of_learner(
        cls, learner: Any, policy: Any, variables: Callable[[], Mapping[str, Any]]
    ) -> "Dials":
        """Returns a learner's. Its layers are those among its attributes and its critics'."""
        held = [each for each in getattr(learner, "__dict__", {}).values() if each is not policy]
        critics = trees.leaves(tuple(getattr(each, "critic", each) for each in held))
        layers = layers_in([*held, *(x.network for x in critics if isinstance(x, Critic))])
        return cls(dict(_settings_of(learner, "", _MOST_LEVELS)), layers, variables)

    def read(self, variables: Mapping[str, Any] | None = None) -> Values:
        """Returns the values. A caller that has the owner's `variables` spares their search."""
        return {name: value for name, value, _ in self._all(variables or self._variables())}

    def write(self, values: Values) -> None:
        for name, present, set_to in self._all(self._variables()):
            if name in values and not _are_equal(values[name], present):
                set_to(values[name])

    def fixed_among(self, turned: Values, at_start: Values) -> list[str]:
        """Returns those of the changed ones that a run may not be resumed with."""
        known = [name for name in turned if name in at_start]
        rates = [(at_start[name], turned[name]) for name in known if name.endswith(_RATE)]

        def is_a_rate(name: str) -> bool:
            """Says whether a setting, of any name, has changed just as an optimiser's rate has."""
            change = at_start[name], turned[name]
            are_numbers = all(isinstance(each, int | float) for each in change)
            return are_numbers and any(np.allclose(change, each, 1e-6, 0) for each in rates)

        fixed = [name for name, each in self._settings.items() if not each.may_change]
        return [name for name in fixed if name in known and not is_a_rate(name)]

    def _all(
        self, variables: Mapping[str, Any]
    ) -> Iterator[tuple[str, Any, Callable[[Any], object]]]:
        """Yields the name of each, its value, and what sets it."""
        for name, setting in self._settings.items():
            if (value := described(setting.get())) is not ...:
                yield name, value, setting.set
        # A layer hands its flag down, so the outer ones come first, and the weights last.
        for place, layer in enumerate(self._layers):
            yield _flag_of(layer, f"layer {place}")
        for path, each in variables.items():
            if id(each) in self._weights:
                yield _flag_of(each, f"variable {path}")
            elif (
                each.name == "learning_rate" and isinstance(each, keras.Variable) and not each.ndim
            ):
                yield name_of_rate(path), float(each.numpy()), each.assign


def turned(given: Values, at_start: Values, as_saved: Values) -> Values:
    """Returns those that are given neither as a stored run began nor as it left them."""
    return {
        name: value
        for name, value in given.items()
        if not any(name in each and _are_equal(each[name], value) for each in (at_start, as_saved))
    }


def name_of_rate(path: str) -> str:
    return f"{path}, a {_RATE}"


def described(value: Any) -> Any:
    """Returns what a setting is compared by, or `...` if nothing tells, as for a network."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray) and value.size <= 100:
        value = value.tolist()
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        is_plain = all(isinstance(each, _PLAIN) for each in value)
        return list(value) if is_plain and (value or isinstance(value, tuple)) else ...
    if isinstance(value, StraightLine):
        return f"{value.first!r} to {value.last!r}"
    if isinstance(value, keras.Optimizer):  # A learner replaces its name by it.
        return type(value).__name__.lower()
    return "a function" if callable(value) and not hasattr(value, "variables") else ...


def _settings_of(owner: Any, prefix: str, levels: int) -> Iterator[tuple[str, _Attribute]]:
    """Yields the owner's settings, also those in a dict, a dataclass or an inner learner."""
    table = options.of(type(owner))
    for name in owner if isinstance(owner, dict) else _names_of_settings(owner):
        if not isinstance(name, str) or name == "policy":
            continue
        may_change = table[name].may_change if name in table else options.sizes_steps(name)
        setting = _Attribute(owner, name, may_change)
        value = setting.get()
        holds_more = dataclasses.is_dataclass(value) or isinstance(value, _HOLDERS)
        if described(value) is not ...:
            yield prefix + name, setting
        elif levels and (holds_more or is_learner_class(type(value))):
            yield from _settings_of(value, f"{prefix}{name}.", levels - 1)


def _names_of_settings(owner: Any) -> list[str]:
    """Returns the attributes that keep its constructor's arguments, or all if that is unclear."""
    attributes = list(getattr(owner, "__dict__", ()))
    if not inspect.isfunction(type(owner).__init__):
        return attributes if isinstance(owner, types.SimpleNamespace) else []
    names = [
        next((each for each in (name, f"_{name}") if hasattr(owner, each)), None)
        for name in inspect.signature(type(owner)).parameters
        if name not in ("policy", *_GIVEN_BY_THE_RUN)
    ]
    return attributes if None in names else [name for name in names if name]


def _flag_of(owner: Any, name: str) -> tuple[str, bool, Callable[[Any], None]]:
    return f"{name} is trainable", owner.trainable, functools.partial(setattr, owner, "trainable")


def _are_equal(first: Any, second: Any) -> bool:
    return first == second or repr(first) == repr(second)  # A NaN equals itself.
