"""A dataclass's fields as its table of options, with the help and the checks of each."""

import collections.abc
import dataclasses
import inspect
import math
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from rollgrad._support import checks

Schedule: TypeAlias = float | Callable[[float], float]
"""A number, or a function of `context.share_done` that gives one."""

PLAIN = (bool, int, float, str)
_SIZE_OF_STEPS = re.compile(r"(\w*_)?(learning_rate|lr)|max_gradient_norm")


def option(
    default: Any,
    help: str,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    choices: Sequence[str] = (),
    needs: Mapping[str, Any] | None = None,
    replaced_by: str | None = None,
    may_change: bool = False,
) -> Any:
    """Returns a dataclass field with a help text and checks.

    Args:
        default: The field's.
        help: What `--help` says of it.
        above: It must be larger than this.
        at_least: It must be this or larger.
        at_most: It must be this or smaller. A number must be finite, unless this is `math.inf`.
        choices: The texts that it may be.
        needs: The values that other fields must have for it to count.
        replaced_by: Another field. It does not count if that holds a function or another object.
        may_change: A run may be resumed with another value. A field that is named
            `learning_rate`, `lr` or `max_gradient_norm` always may.
    """
    rules: dict[str, Any] = {"above": above, "at_least": at_least, "at_most": at_most}
    rules |= {"choices": tuple(choices), "needs": needs or {}}
    rules |= {"replaced_by": replaced_by, "may_change": may_change}
    return dataclasses.field(default=default, metadata={"help": help, "rules": rules})


@dataclasses.dataclass(frozen=True)
class Option:
    """One field, with what its type and `option` say of it.

    Attributes:
        name: The field's.
        default: `dataclasses.MISSING` if it has none.
        kind: The plain type that its flag gives; `None` if only Python can give it.
        is_repeated: It holds a tuple of that type.
        takes_functions: It may be a function. If its kind is `float`, it is a `Schedule`.
        takes_objects: It may be any other object.
        is_checked: It was declared with `option`.
    """

    name: str
    default: Any
    kind: type | None
    is_repeated: bool = False
    takes_functions: bool = False
    takes_objects: bool = False
    is_checked: bool = False
    help: str = ""
    above: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    choices: tuple[str, ...] = ()
    needs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    replaced_by: str | None = None
    may_change: bool = False

    @property
    def is_schedule(self) -> bool:
        return self.kind is float and self.takes_functions

    def check(self, value: Any) -> Any:
        """Returns the value as a plain Python one, if it is allowed."""
        if not self.is_checked or value is self.default:
            return value
        if self.takes_functions and callable(value):
            return value
        if self.takes_objects and not (self.kind and isinstance(value, PLAIN)):
            return value
        if self.kind is None:
            raise TypeError(f"{self.name} must be a function, got {value!r}.")
        if not self.is_repeated:
            return self._check_one(value)
        if isinstance(value, str) or not isinstance(value, collections.abc.Iterable):
            raise TypeError(f"{self.name} must be a list, such as [{value!r}]; got {value!r}.")
        return tuple(map(self._check_one, value))

    def _check_one(self, value: Any) -> Any:
        name = self.name
        if self.kind is bool:
            checks.check_choice(name, value, (True, False))
            return bool(value)
        if self.choices:
            checks.check_choice(name, value, self.choices)
        if self.kind is str:
            if not isinstance(value, str):
                raise TypeError(f"{name} must be text, got {value!r}.")
            return value
        if self.kind is int:
            least: Any = -math.inf if self.at_least is None else self.at_least
            value = checks.check_count(name, value, minimum=least)
        elif hasattr(value, "__float__"):
            value = float(value)
        else:
            raise TypeError(f"{name} must be a number, got {value!r}.")
        is_allowed = (
            (math.isfinite(value) or value == self.at_most)
            and (self.above is None or value > self.above)
            and (self.at_least is None or value >= self.at_least)
            and (self.at_most is None or value <= self.at_most)
        )
        if not is_allowed:
            raise ValueError(f"{name} must {self._range()}, got {value}.")
        return value

    def _range(self) -> str:
        if self.at_least is not None and self.at_most not in (None, math.inf):
            return f"lie between {self.at_least:g} and {self.at_most:g}"
        bounds = {"above": self.above, "of at least": self.at_least, "of at most": self.at_most}
        words = [f" {how} {x:g}" for how, x in bounds.items() if x not in (None, math.inf)]
        return f"be a {'finite ' * (self.at_most != math.inf)}number{' and'.join(words)}"


def of(kind: Any) -> dict[str, Option]:
    """Returns the fields that a dataclass's constructor takes; none for any other class."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name: _read(kind, field) for field in fields if field.init}


def sizes_steps(name: str) -> bool:
    """Says whether a setting is named as a learning rate or as the limit of a gradient's norm."""
    return bool(_SIZE_OF_STEPS.fullmatch(name))


def check_all(table: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the given values, checked one by one and against each other."""
    checked = {name: table[name].check(value) for name, value in given.items()}
    values = {name: each.default for name, each in table.items()} | checked
    for name in checked:
        for other, needed in table[name].needs.items():
            if values[other] != needed and values[name] != table[name].default:
                raise ValueError(f"{name} needs {other}={needed!r}.".replace("'", '"'))
        replacement = table[name].replaced_by
        if replacement and not isinstance(values[replacement], (*PLAIN, types.NoneType)):
            raise ValueError(
                f"{name} does not apply to your own {replacement}. Leave it out, and set the "
                f"{name.replace('_', ' ')} there."
            )
    return checked


def _read(kind: type, field: dataclasses.Field[Any]) -> Option:
    default = field.default
    if field.default_factory is not dataclasses.MISSING and field.type in PLAIN:
        default = field.default_factory()
    # A subclass that only gives a field another default keeps its help and its checks.
    inherited = (vars(base).get("__dataclass_fields__", {}).get(field.name) for base in kind.mro())
    metadata: Any = next((x.metadata for x in inherited if x is not None and x.metadata), {})
    found: dict[str, Any] = {"kind": None, **metadata.get("rules", {})}
    hint = _type_of(kind, field)
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    for each in typing.get_args(hint) if is_union else (hint,):
        origin, parts = typing.get_origin(each), typing.get_args(each)
        if each in PLAIN:
            found["kind"] = max(found["kind"] or each, each, key=PLAIN.index)
        elif origin is typing.Literal and len({*map(type, parts)}) == 1:
            choices = parts if isinstance(parts[0], str) else ()
            found |= {"kind": type(parts[0]), "choices": choices}
        elif origin is tuple and parts[1:] == (...,) and parts[0] in PLAIN[1:]:
            found |= {"kind": parts[0], "is_repeated": True}
        elif (origin or each) is collections.abc.Callable:
            found["takes_functions"] = True
        elif each is not types.NoneType:
            found["takes_objects"] = True
    if hint is Any and type(default) in PLAIN:
        found["kind"] = type(default)
    found["may_change"] = found.get("may_change") or sizes_steps(field.name)
    text = metadata.get("help", "")
    return Option(field.name, default, is_checked="rules" in metadata, help=text, **found)


def _type_of(kind: type, field: dataclasses.Field[Any]) -> Any:
    """Reads a type that is written as text. One that only a type checker imports is `Any`."""
    owner = next(base for base in kind.mro() if field.name in inspect.get_annotations(base))
    alone = types.SimpleNamespace(__annotations__={field.name: field.type})
    names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return typing.get_type_hints(alone, names)[field.name]
    except (NameError, AttributeError, TypeError):
        return Any
