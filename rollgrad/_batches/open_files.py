"""The files that an environment is writing. This runs where the environment lives."""

import collections
import contextlib
import gc
import io
import logging
import os
import stat
import types
from typing import Any

import numpy as np

_MOST_OBJECTS = 20_000
# From these, all of the program can be reached.
_SHARED = (type, types.ModuleType, types.FrameType, types.GeneratorType, logging.Manager)


def first_being_written(env: Any) -> str | None:
    """Returns the name of a file that the environment, or an object in it, has open for writing."""
    waiting, seen = collections.deque([env]), {id(env)}
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            break
        value = waiting.popleft()
        if name := _name_if_written(value):
            return name
        for part in _parts_of(value):
            if id(part) not in seen and (gc.is_tracked(part) or type(part) is np.memmap):
                seen.add(id(part))
                waiting.append(part)
    return None


def _parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, _SHARED):
        return []
    if kind is types.FunctionType:
        return list(value.__closure__ or ())
    if issubclass(kind, logging.Logger):  # Those of its parents, and the root's, are the program's.
        return [] if value.parent is None else list(value.handlers)
    return gc.get_referents(value)


def _name_if_written(value: Any) -> str | None:
    if type(value) is np.memmap:
        return str(value.filename) if value.mode in ("w+", "r+") else None
    # Standard streams, pipes and anonymous files have a number or a label for a name.
    if type(value) is io.FileIO and not value.closed and value.writable():
        with contextlib.suppress(OSError):
            status = os.fstat(value.fileno())
            is_named = not isinstance(value.name, int) and value.fileno() > 2
            if is_named and stat.S_ISREG(status.st_mode) and status.st_nlink:
                return os.fsdecode(value.name)
    return None
