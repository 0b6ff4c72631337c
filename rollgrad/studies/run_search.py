"""From folders, files and patterns to the runs that they name. No TensorFlow."""

import glob
import os
import pathlib
from collections.abc import Iterable

from rollgrad._files.files import PathLike
from rollgrad._runs import study_folder
from rollgrad._runs.study_folder import RunOutcome, StudyPlan

Runs = PathLike | Iterable[PathLike]


def matches(pattern: PathLike) -> list[pathlib.Path]:
    """Returns the paths that a pattern names. A name that exists stands for itself."""
    text = os.path.expanduser(pattern)
    found = [text] if os.path.exists(text) else sorted(glob.glob(text, recursive=True))
    return list(map(pathlib.Path, found))


def find(label: str, runs: Runs) -> list[pathlib.Path]:
    """Returns a label's runs, with those that its study has planned and not yet made."""
    paths: list[pathlib.Path] = []
    for pattern in [runs] if isinstance(runs, str | os.PathLike) else runs:
        found = matches(pattern) or [pathlib.Path(pattern)]
        if not found[0].exists() and found[0] not in _seeds_of_arm(found[0].parent):
            raise FileNotFoundError(
                f"{pattern} does not exist, and matches nothing. Give the folder of a training run."
            )
        for path in found:
            paths += _runs_in(path)
    if not paths:
        raise ValueError(f"The label {label!r} has no runs.")
    whole = {path.resolve() for path in paths}
    if len(whole) < len(paths) or any(path.is_file() and path.parent in whole for path in whole):
        raise ValueError(f"The label {label!r} names a run twice, which would narrow its interval.")
    return paths


def arms_of(folder: object) -> dict[str, list[pathlib.Path]]:
    """Returns the runs of each arm, if this is a study's folder; otherwise nothing."""
    if not isinstance(folder, str | os.PathLike):
        return {}
    path = pathlib.Path(folder).expanduser()
    plan = StudyPlan.read(path)
    return {} if plan is None else plan.runs(path)


def outcome_of(run: pathlib.Path) -> RunOutcome:
    """Returns how a run ended. One that no study knows of is taken to be finished."""
    if not run.exists():
        return RunOutcome()
    return RunOutcome.read(run if run.is_dir() else run.parent) or RunOutcome(study_folder.FINISHED)


def _runs_in(path: pathlib.Path) -> list[pathlib.Path]:
    arms = arms_of(path)
    if len(arms) > 1:
        raise ValueError(
            f"{path} is a study of {len(arms)} arms, which one label would mix. Give it without a "
            f"label, or name an arm, such as {path / next(iter(arms))}."
        )
    return next(iter(arms.values()), None) or _seeds_of_arm(path) or [path]


def _seeds_of_arm(path: pathlib.Path) -> list[pathlib.Path]:
    whole = path.resolve()
    return [path / run.name for run in arms_of(whole.parent).get(whole.name, ())]
