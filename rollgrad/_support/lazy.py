"""Exports that load at first use, for packages whose other files must load without TensorFlow."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def exports(package: str, files_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns the `__getattr__` of a package that takes each name from its file."""

    def load(name: str) -> Any:
        if name not in files_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(files_by_name[name], package), name)
        setattr(sys.modules[package], name, value)
        return value

    return load
