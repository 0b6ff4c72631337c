"""What a batch's environments were asked to be, as text that can be stored and compared.

It leaves out where they run, how many they are, and all that has happened to them since.
"""

import dataclasses
import dis
import enum
import functools
import inspect
import numbers
import os
import re
import sys
import types
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs import registration

from rollgrad.batch_env import _sources, origin
from rollgrad.batch_env.backends import attributes

# By the name of a part: its text, or a text for each of its arguments. What is unknown is absent.
Description = dict[str, Any]

_MOST_CHARACTERS, _MOST_LEVELS = 200, 8
_LIMIT = "max_episode_steps"
_NO_PART_OF_TASK = ("render_mode", "disable_env_checker")
_ADDED_BY_GYM = frozenset({"OrderEnforcing", "PassiveEnvChecker", "TimeLimit"})
# Another release of Python compiles the same function to other code.
_PYTHON = sys.implementation.cache_tag
_CODE = re.compile(rf"<code (?!{_PYTHON} )")


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments that the environments were made from, as `make_batch_env` names them."""

    env: Any
    env_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    max_episode_steps: int | None = None


def of_request(request: Request) -> Description:
    """Returns what the arguments tell. Where an environment tells the same part, that counts."""
    source, arguments = request.env, dict(request.env_kwargs)
    if request.max_episode_steps is not None:
        arguments[_LIMIT] = request.max_episode_steps
    while isinstance(source, functools.partial):
        by_place = {f"#{place}": each for place, each in enumerate(source.args, 1)}
        arguments = by_place | source.keywords | arguments
        source = source.func
    if isinstance(source, str | registration.EnvSpec):
        found = _of_id(source if isinstance(source, str) else source.id, arguments)
    elif isinstance(source, type):
        found = {"environment": source.__name__, "argument": _texts(arguments)}
    else:
        found = {"factory": text_of(source), "factory's argument": _texts(arguments)}
    for wrapper in request.wrappers:
        if isinstance(wrapper, functools.partial) and isinstance(wrapper.func, type):
            found[f"{wrapper.func.__name__}'s given argument"] = _texts(wrapper.keywords)
        elif isinstance(wrapper, type):
            found[f"{wrapper.__name__}'s given argument"] = {}
    makers = [each for each in request.wrappers if isinstance(each, types.FunctionType)]
    return found | ({"wrapping function": text_of(makers)} if makers else {})


def of_environment(env: Any, requested: Description) -> Description:
    """Adds what an environment tells of itself. It runs where that lives."""
    if isinstance(env, attributes.ReadOnlyMember):
        return requested
    *layers, innermost = attributes.layers(env)
    found = {"environment": type(innermost).__name__} | requested
    if isinstance(spec := getattr(innermost, "spec", None), registration.EnvSpec):
        found = {name: text for name, text in found.items() if not name.startswith("factory")}
        found |= _of_id(spec.id, {**spec.kwargs, _LIMIT: _limit_of(layers)})
    left_out = _ADDED_BY_GYM | origin.OBSERVERS
    wrappers = [each for each in layers[::-1] if type(each).__name__ not in left_out]
    names, are_recorded = [type(each).__name__ for each in wrappers], True
    for index, (name, wrapper) in enumerate(zip(names, wrappers, strict=True)):
        recorded = vars(wrapper).get("_saved_kwargs")
        parameters = list(inspect.signature(type(wrapper)).parameters)[1:]
        if recorded is not None and recorded.keys() <= set(parameters):
            found.pop(f"{name}'s given argument", None)
            found[f"{name}{'+' * names[:index].count(name)}'s argument"] = _texts(recorded)
        elif parameters:
            are_recorded = False
    idle = {f"{name}'s given argument" for name in origin.OBSERVERS}
    idle |= {"wrapping function"} if are_recorded else set()
    found = {name: text for name, text in found.items() if name not in idle}
    return {"wrappers": ", ".join(names) or "none", **found}


def of_origin(stored: origin.Origin) -> Description:
    """Returns as much as a policy's file tells."""
    found = _of_id(stored.env_id, stored.env_kwargs)
    if any(value is ... for value in stored.env_kwargs.values()):
        del found["argument"]
    names = [each.name for each in stored.wrappers if each.name not in _ADDED_BY_GYM]
    if any(each.name == "TimeLimit" for each in stored.wrappers):
        found.pop("argument", None)
    # A registration may bring wrappers of its own, which an origin leaves out.
    spec = gym.registry.get(found["environment"])
    own = [each.name for each in spec.additional_wrappers] if spec else []
    return found | {"wrappers": ", ".join([*own, *names]) or "none"}


def arguments_of(kind: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Returns, by name, those arguments of a wrapper that differ from their defaults."""
    signature = inspect.signature(kind.__init__)  # type: ignore[misc]
    try:
        given = signature.bind(None, *args, **kwargs).arguments
    except TypeError:  # The constructor is about to say why.
        return {}
    defaults = {name: text_of(each.default) for name, each in signature.parameters.items()}
    texts = _texts(dict(list(given.items())[2:]))
    return {name: text for name, text in texts.items() if text != defaults[name]}


def differences(before: Description, now: Description) -> Iterator[tuple[str, str, str]]:
    """Yields the name and the two values of each part that both know, and that differs."""
    for name in sorted(before.keys() & now.keys(), key=["environment", *now].index):
        old, new = before[name], now[name]
        if isinstance(old, dict) and isinstance(new, dict):
            for key in old | new:
                texts = (str(each.get(key, "its default")) for each in (old, new))
                yield from differences(*({f"{name} {key}": text} for text in texts))
        elif old != new and not _CODE.search(str(old)):
            yield name, str(old), str(new)


def text_of(value: Any, levels: int = _MOST_LEVELS) -> str:
    """Returns a short text that is the same for equal values, in any process."""
    text = _whole_text(value, levels) if levels else type(value).__name__
    if len(text) <= _MOST_CHARACTERS:
        return text
    digest = f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"
    return f"{text[:60]}... " + (f"<code {_PYTHON} {digest}>" if "<code " in text else digest)


def _whole_text(value: Any, levels: int) -> str:
    part = functools.partial(text_of, levels=levels - 1)
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MOST_CHARACTERS and not value.dtype.hasobject:
            return f"an array {value.shape} {zlib.crc32(value.tobytes()):08x}"
        return part(value.tolist())
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else repr(value)
    if isinstance(value, enum.Enum | numbers.Number | str | bytes | range | np.dtype | None):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, gym.Space):
        return str(value) if type(value).__module__.startswith("gymnasium") else part(type(value))
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{part(k)}: {part(v)}' for k, v in value.items()))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(part, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(part, value)))}}}"
    if isinstance(value, functools.partial):
        return f"{part(value.func)} with {part(value.args)} and {part(value.keywords)}"
    if isinstance(value, types.FunctionType):
        return _text_of_function(value)
    if isinstance(value, type | np.ufunc) or inspect.isroutine(value):
        return str(getattr(value, "__name__", "a function"))
    # Any other object may hold handles and ids, which differ from one process to the next.
    is_data = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    fields = {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if is_data or (isinstance(each, numbers.Number) and not name.startswith("_"))
    }
    return type(value).__name__ + (part(fields) if fields else "")


def _text_of_function(function: types.FunctionType) -> str:
    """A library's function is known by its name; any other by its code and the numbers it reads."""
    code = function.__code__
    if "site-packages" in code.co_filename or str(function.__module__).startswith("rollgrad."):
        return function.__name__
    uses = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    read = dict(zip(code.co_freevars, map(_content, function.__closure__ or ()), strict=True))
    read |= {name: function.__globals__.get(name) for use, name in uses if use == "LOAD_GLOBAL"}
    read |= {name: each.default for name, each in inspect.signature(function).parameters.items()}
    for use, name in uses:
        if use in ("STORE_GLOBAL", "STORE_DEREF"):  # Such as a count of its calls.
            read.pop(name, None)
    values = (f", {k}={text_of(v)}" for k, v in read.items() if isinstance(v, numbers.Number))
    return f"{function.__name__} <code {_PYTHON} {_digest(code):08x}>{''.join(values)}"


def _digest(code: types.CodeType) -> int:
    constants = [_digest(x) if isinstance(x, types.CodeType) else x for x in code.co_consts]
    return zlib.crc32(code.co_code + text_of([code.co_names, constants]).encode())


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It has not been given one yet.
        return None


def _of_id(env_id: str, arguments: Mapping[str, Any]) -> Description:
    """Gives one text for all the ways to ask for the same."""
    name = env_id.rpartition(":")[2]
    try:
        spec = _sources.registered(name)
    except gym.error.Error:  # One of EnvPool's own, or one that a worker has only been sent.
        spec = registration.EnvSpec(name)
    given = {_LIMIT: spec.max_episode_steps, **spec.kwargs, **arguments}
    if given[_LIMIT] in (None, -1):
        del given[_LIMIT]
    return {"environment": spec.id, "argument": _texts(given)}


def _limit_of(layers: Sequence[Any]) -> int | None:
    """Returns the time limit that they were made with, whatever has been set since."""
    limits = [
        vars(each)["_saved_kwargs"][_LIMIT]
        for each in layers
        if isinstance(each, gym.wrappers.TimeLimit) and vars(each)[f"_{_LIMIT}"] != sys.maxsize
    ]
    return min(limits, default=None)


def _texts(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {str(k): text_of(v) for k, v in arguments.items() if k not in _NO_PART_OF_TASK}
