"""Imports of optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Imports `module`, or says which of rollgrad's extras installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with rollgrad's {extra!r} extra. "
            f'In your clone of rollgrad, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
