"""Arguments of the form `[LABEL=]RUNS`."""

import pathlib
from collections.abc import Sequence

from rollgrad.studies import run_search


def parse(arguments: Sequence[str]) -> dict[str, list[pathlib.Path]]:
    """Returns each label's folders or files. A study without a label gives one for each arm."""
    if not arguments:
        raise ValueError('Name a study\'s folder, or some runs, as in "ppo=runs/ppo-*".')
    runs: dict[str, list[pathlib.Path]] = {}
    for argument in arguments:
        arms = run_search.arms_of(argument)
        # Two studies may have arms of the same name.
        prefix = f"{argument}: " if arms and len(arguments) > 1 else ""
        for label, paths in (arms or _split(argument)).items():
            runs.setdefault(prefix + label, []).extend(paths)
    return runs


def _split(argument: str) -> dict[str, list[pathlib.Path]]:
    # A label and a folder may each hold an equals sign, so every split is tried.
    splits = [(argument[:i], argument[i + 1 :]) for i, c in enumerate(argument) if c == "="]
    for label, pattern in [(argument, argument), *splits]:
        if paths := run_search.matches(pattern):
            return {label: paths}
    raise FileNotFoundError(f"No run's folder matches {pattern!r}.")
