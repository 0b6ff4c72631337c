"""Any value as a short text that is the same in every process, to be stored and compared."""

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
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

_MOST_CHARACTERS, _MOST_LEVELS = 200, 8
_PYTHON = sys.implementation.cache_tag


def can_be_compared(text: str) -> bool:
    """Says whether a stored text is free of code that another release of Python compiled."""
    return not re.search(rf"<code (?!{_PYTHON} )", text)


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
