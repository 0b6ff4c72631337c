"""`Settings` as absl flags, and as the flag file in a run's folder."""

import dataclasses
import pathlib
import typing
from typing import Any

from absl import flags

from rollgrad._core.files import PathLike
from rollgrad.training import flag_files, options, run_folder
from rollgrad.training.settings import Settings

_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
# The flag of each setting. No field can be named `import`.
_FLAGS = {field.name: field.name for field in dataclasses.fields(Settings)} | {"imports": "import"}


def define(flag_values: flags.FlagValues) -> None:
    """Defines a flag for each setting."""
    for field in dataclasses.fields(Settings):
        name, (kind, *_) = field.name, typing.get_args(field.type) or (field.type,)
        by_algorithm = [
            f"{key} {its[name]}"
            for key, its in options.DEFAULTS.items()
            if its.get(name) is not None
        ]
        text = field.metadata["help"]
        if by_algorithm:
            text += f" Defaults: {', '.join(by_algorithm)}."
        if field.default == ():
            flags.DEFINE_multi_string(_FLAGS[name], None, text, flag_values)
        elif choices := field.metadata["choices"]:
            flags.DEFINE_enum(name, None, choices, text, flag_values, case_sensitive=False)
        else:
            _DEFINERS[kind](name, field.default, text, flag_values=flag_values)


def given(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Returns the settings that were named, on the command line or in a flag file."""
    named = {name: flag_values[flag] for name, flag in _FLAGS.items() if flag_values[flag].present}
    return {
        name: tuple(flag.value) if isinstance(flag.value, list) else flag.value
        for name, flag in named.items()
    }


def write(settings: Settings, folder: PathLike) -> None:
    values = {"env": settings.env, **dataclasses.asdict(settings)}
    named = {_FLAGS[name]: value for name, value in values.items() if value is not None}
    flag_files.write(pathlib.Path(folder, run_folder.SETTINGS), named)


def read(folder: PathLike) -> dict[str, Any]:
    """Returns the settings that are saved with a run."""
    path = pathlib.Path(folder, run_folder.SETTINGS)
    flag_values = flags.FlagValues()
    define(flag_values)
    arguments = flag_files.expand([f"--flagfile={path}"], flag_values)
    flag_values(["rollgrad", *(each.text for each in arguments)])
    return given(flag_values)
