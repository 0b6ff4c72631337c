"""`Settings` and a learner's fields as absl flags, and as the flag file in a run's folder."""

import dataclasses
import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from rollgrad._files.files import PathLike
from rollgrad._runs import flag_files, learner_choice, run_folder, settings
from rollgrad._runs.learner_choice import LearnerClass
from rollgrad._support.options import Option

_PARSERS: dict[Any, Any] = {
    int: flags.IntegerParser,
    float: flags.FloatParser,
    str: flags.ArgumentParser,
}
# No field can be named `import`.
_FLAG_NAMES = {"imports": "import"}


def define(flag_values: flags.FlagValues) -> None:
    """Defines a flag for each of the trainer's settings."""
    for each in settings.TABLE.values():
        _define(each, flag_values)


def define_for_learners(flag_values: flags.FlagValues, own: Sequence[LearnerClass] = ()) -> None:
    """Adds a flag for each plain field of the user's learners, and of the built-in ones."""
    for learner in own:
        learner.check_names({*flag_values, *settings.TABLE, "flagfile", "help"})
    by_name: dict[str, dict[str, Option]] = {}
    learners = (*own, *learner_choice.built_in().values())
    for learner in learners:
        for name, each in learner.table.items():
            if each.kind is not None:
                by_name.setdefault(name, {})[learner.label] = each
    for by_learner in by_name.values():
        first, default = next(iter(by_learner.values())), None
        defaults = {
            label: each.default
            for label, each in by_learner.items()
            if each.default not in (None, dataclasses.MISSING)
        }
        listed = ", ".join(f"{label} {value}" for label, value in defaults.items())
        remark = f"Defaults: {listed}." if listed else f"For {', '.join(by_learner)}."
        if first.kind is bool and [*defaults.values()] == [first.default] * len(learners):
            default, remark = first.default, ""  # A switch that they all have.
        others = [f"For {x}: {y.help}" for x, y in by_learner.items() if y.help != first.help]
        text = " ".join([first.help, *others, remark]).strip()
        _define(dataclasses.replace(first, default=default, help=text), flag_values)


def given(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Returns the settings that were named, on the command line or in a flag file."""
    settings_by_flag = {flag: name for name, flag in _FLAG_NAMES.items()}
    defined = sorted(flag.name for flag in flag_values.get_flags_for_module(__name__))
    named = {name: flag_values[name].value for name in defined if flag_values[name].present}
    return {
        settings_by_flag.get(flag, flag): tuple(value) if isinstance(value, list) else value
        for flag, value in named.items()
    }


def write(resolved: settings.Settings, folder: PathLike) -> None:
    own = {name: getattr(resolved, name) for name in settings.TABLE}
    values = {"env": resolved.env, **own, **resolved.learner_options}
    named = {_FLAG_NAMES.get(name, name): x for name, x in values.items() if x is not None}
    flag_files.write(pathlib.Path(folder, run_folder.SETTINGS), named)


def read(folder: PathLike, learners: Sequence[LearnerClass] | None = None) -> dict[str, Any]:
    """Returns the settings that are saved with a run. It imports nothing that they name.

    Args:
        folder: The run's.
        learners: The user's own that the run may have. With `None`, the options of its learner
            are not checked, and are taken for what they look like; that needs no TensorFlow.
    """
    flag_values = flags.FlagValues()
    define(flag_values)
    if learners is not None:
        define_for_learners(flag_values, learners)
    path = pathlib.Path(folder, run_folder.SETTINGS)
    arguments = flag_files.expand(["rollgrad", f"--flagfile={path}"])
    others = flag_files.parse(arguments, flag_values, known_only=learners is None)
    return dict(map(_as_it_looks, others)) | given(flag_values)


def _as_it_looks(argument: str) -> tuple[str, Any]:
    name, has_value, text = argument.removeprefix("--").partition("=")
    try:
        return name, json.loads(text.replace("inf", "Infinity")) if has_value else True
    except (ValueError, RecursionError):
        return name, text


def _define(each: Option, flag_values: flags.FlagValues) -> None:
    name, text = _FLAG_NAMES.get(each.name, each.name), each.help
    where: Mapping[str, Any] = {"flag_values": flag_values, "module_name": __name__}
    if each.kind is bool:
        flags.DEFINE_boolean(name, each.default, text, **where)
    elif each.is_repeated:
        parser = _PARSERS[each.kind]()
        flags.DEFINE_multi(parser, flags.ArgumentSerializer(), name, None, text, **where)
    elif each.choices:
        is_ambiguous = len({*map(str.lower, each.choices)}) < len(each.choices)
        flags.DEFINE_enum(name, None, each.choices, text, case_sensitive=is_ambiguous, **where)
    else:
        flags.DEFINE(_PARSERS[each.kind](), name, each.default, text, **where)
