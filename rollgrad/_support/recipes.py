"""A class and its arguments as text: `module:Class(4, name="x")`. It is parsed, never run."""

import ast
import dataclasses
import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from rollgrad._support.errors import message_of

MAX_LENGTH = 100_000
_FORM = re.compile(r"(\w+(?:\.\w+)*):(\w+)\s*(\(.*\))?", re.DOTALL)
_UNPARSABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)  # The parser's.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Its arguments are Python literals. `...` stands for any that could not be written down."""

    module: str
    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            match = _FORM.fullmatch(text.strip()) if len(text) <= MAX_LENGTH else None
            call = match and ast.parse(f"f{match[3] or '()'}", mode="eval").body
            if match and isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
                kwargs = {each.arg or "": ast.literal_eval(each.value) for each in call.keywords}
                if "" not in kwargs and len(kwargs) == len(call.keywords):
                    return cls(match[1], match[2], tuple(map(ast.literal_eval, call.args)), kwargs)
        except _UNPARSABLE:
            pass
        raise ValueError(
            "Name a class as module:Class, or as module:Class(4, name='x') with plain numbers, "
            f"text, lists and dicts, in at most {MAX_LENGTH:,} characters; got {text[:100]!r}."
        )

    @classmethod
    def of(
        cls, kind: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Self:
        """Returns the recipe for `kind(*args, **kwargs)`."""
        whole = cls(kind.__module__, kind.__name__, tuple(args), dict(kwargs or {}))
        try:
            return cls.parse(str(whole))
        except _UNPARSABLE:
            return dataclasses.replace(whole, args=(...,), kwargs={})

    def __str__(self) -> str:
        named = (f"{name}={literal(value)}" for name, value in self.kwargs.items())
        arguments = ", ".join([*map(literal, self.args), *named])
        return f"{self.module}:{self.name}" + (arguments and f"({arguments})")

    @property
    def is_whole(self) -> bool:
        return ... not in self.args

    def find(self, *bases: type) -> Any:
        """Imports the class, which must extend one of `bases`, so that no file calls another."""
        found = getattr(import_module(self.module), self.name, None)
        found = found or imported_subclass(self.module, self.name, *bases)
        if found is None:
            cure = " Give the script's name to --import." * (self.module == "__main__")
            raise ValueError(f"The module {self.module} has no class {self.name}.{cure}")
        if not (isinstance(found, type) and issubclass(found, bases)):
            kinds = " or ".join(base.__name__ for base in bases)
            raise ValueError(f"{self.module}:{self.name} is not a subclass of {kinds}.")
        return found


def literal(value: Any) -> str:
    """Returns text that `ast.literal_eval` reads as `value`, or raises `TypeError`."""

    def node(value: Any) -> ast.expr:
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) is dict:
            return ast.Dict(list(map(node, value)), list(map(node, value.values())))
        if type(value) in (list, tuple):
            return (ast.List if type(value) is list else ast.Tuple)(list(map(node, value)))
        is_plain = type(value) in (bool, int, float, str, bytes) or value is None or value is ...
        if not is_plain or value != value:
            raise TypeError(f"{type(value).__name__} has no literal form")
        return ast.Constant(value)

    return ast.unparse(node(value))


def import_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"The module {name!r} cannot be imported: {message_of(error)}. Name it as an import "
            "statement would, and run the command in its folder or install it."
        ) from None


def imported_subclass(module: str, name: str, *bases: type) -> type | None:
    """Returns the latest class so named. A script's may since have been imported as a module."""
    named = [each for base in bases for each in _subclasses(base) if each.__name__ == name]
    found = [each for each in named if each.__module__ == module]
    if not found and module == "__main__" and len({each.__module__ for each in named}) == 1:
        found = named
    return found[-1] if found else None


def _subclasses(base: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(base):
        yield each
        yield from _subclasses(each)
