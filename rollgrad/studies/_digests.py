"""Tells whether a study's function and settings are still what they were, in any process."""

import argparse
import contextlib
import dis
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from rollgrad.studies import _sources
from rollgrad.studies._job import JobPickler

# What says nothing of a class's work, or is added to it only when something asks.
_INCIDENTAL = re.compile(
    r"_abc_impl|__(dict|weakref|doc|module|firstlineno|slotnames|annotat\w+|dataclass_\w+)__"
)


class ValueDigest:
    """Stands for a value, and for all the user's own code that it leads to.

    What a job gets by value, such as a notebook's function, counts as it is in this process. What
    a job imports counts as it is in its file, which may be newer than this process's copy.

    Args:
        value: Anything that can be sent to a job.
        is_module: The value is the name of a module, or a list of them.
    """

    def __init__(self, value: Any, *, is_module: bool = False) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}
        self._words: set[str] = set()
        self._modules = {*map(str, np.ravel(value))} if is_module else set()
        self._of_value = self._of(value)

    @property
    def reads_files(self) -> bool:
        return bool(_sources.reached(self._modules, self._words))

    def now(self) -> str:
        """Reads the source files again."""
        return _hashed([self._of_value, *_sources.reached(self._modules, self._words)])

    def _of(self, value: Any) -> str:
        if isinstance(value, np.generic | os.PathLike):
            value = value.tolist() if isinstance(value, np.generic) else os.fspath(value)
        if type(value) is str and (named := _sources.RECIPE.match(value)):
            self._modules.add(named[1])
            self._words.update(_sources.words_in(value))
        if type(value) in (bool, int, float, complex, str, bytes, type(None)):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"  # Held, so that no other gets its id.
            self._seen[id(value)] = value, _hashed(self._parts(value))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[str]:
        if type(value) in (list, tuple):
            return ["list", *map(self._of, value)]
        if type(value) in (dict, set, frozenset):
            items = value.items() if isinstance(value, dict) else value
            return [type(value).__name__, *sorted(map(self._of, items))]
        if isinstance(value, types.ModuleType):
            return self._imported(value.__name__, "")
        if isinstance(value, type | types.FunctionType) and _is_imported(value):
            return self._imported(value.__module__, value.__qualname__)
        if isinstance(value, types.FunctionType):
            return [self._of(self._of_function(value))]
        if isinstance(value, type):
            own = {name: x for name, x in vars(value).items() if not _INCIDENTAL.fullmatch(name)}
            return [self._of([value.__name__, value.__bases__, own])]
        with contextlib.suppress(Exception):  # Then its class is all that can be known of it.
            if isinstance(held := _held_by(value), str):
                return self._imported(getattr(value, "__module__", None) or "builtins", held)
            return [self._of(held)]
        return [self._of(type(value))]

    def _imported(self, module: str, name: str) -> list[str]:
        self._modules.add(module)
        self._words.update(_sources.words_in(name or module))
        # A library may move a name between its private modules.
        return [module.partition(".")[0], name or module]

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        code, read = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has not been given a value yet.
                read[name] = cell.cell_contents
        defaults = function.__defaults__, function.__kwdefaults__
        if not _sources.is_own(code.co_filename):
            return [function.__qualname__, defaults, read]
        steps = list(_steps_of(code))
        names = {argument for _, argument in steps if isinstance(argument, str)}
        self._words |= names
        for use, name in steps:
            if use == "IMPORT_NAME":
                self._modules |= {name, *(f"{name}.{each}" for each in names)}
            elif use in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                read[name] = function.__globals__[name]
        for name, each in read.items():
            if isinstance(each, argparse.Namespace):  # It may hold the number of seeds too.
                read[name] = {key: x for key, x in vars(each).items() if key in names} or each
        return [steps, defaults, read]


def _steps_of(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Yields the instructions, those of inner functions too. They hold no comment or docstring."""
    yield "parameters", code.co_varnames
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            yield from _steps_of(step.argval)
        else:
            yield step.opname, step.argval


def _is_imported(value: Any) -> bool:
    """Says whether a job finds a function or a class by its name, as cloudpickle decides it."""
    module = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    found = functools.reduce(
        lambda x, n: getattr(x, n, None), value.__qualname__.split("."), module
    )
    return found is value or (isinstance(value, type) and value.__module__ == "builtins")


def _held_by(value: Any) -> Any:
    """Returns what an object is made from, or its name if it is one of a module's."""
    if name := JobPickler.names.get(id(value)):
        return [name]
    if isinstance(value, gym.Space):  # It gets a generator when it is first sampled.
        return [type(value), vars(value) | {"_np_random": None}]
    if hasattr(value, "__dlpack__") and not (array := np.asarray(value)).dtype.hasobject:
        return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest()]
    is_of_keras = hasattr(value, "variables") or type(value).__module__.startswith("keras.")
    if is_of_keras and hasattr(value, "get_config"):
        # A pickle would have the date in it, or a seed that an initialiser drew for itself.
        weights = [np.asarray(each) for each in getattr(value, "variables", ())]
        # In older releases of Keras, a loss's config lacks the arguments of its function.
        attributes = () if hasattr(value, "variables") else vars(value).values()
        arguments = [each for each in attributes if type(each) is dict]
        return [type(value), _without_names(value.get_config()), weights, *arguments]
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _without_names(config: Any) -> Any:
    """Keras numbers each new layer, in its name."""
    if isinstance(config, dict):
        return {k: _without_names(x) for k, x in config.items() if k != "shared_object_id"}
    if isinstance(config, list | tuple):
        return list(map(_without_names, config))
    return re.sub(r"_\d+$", "", config) if isinstance(config, str) else config


def _hashed(parts: list[str]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
