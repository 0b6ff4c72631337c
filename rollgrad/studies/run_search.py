"""From folders, files and patterns to the runs that they name. No TensorFlow."""

import collections
import contextlib
import functools
import glob
import os
import pathlib
from collections.abc import Iterable

from rollgrad._files import array_files
from rollgrad._files.files import PathLike
from rollgrad._runs import run_folder, study_folder
from rollgrad._runs.study_folder import RunOutcome, StudyPlan
from rollgrad._support import state
from rollgrad.studies import run_logs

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
        if not found[0].exists() and found[0].name not in _runs_of_arm(found[0].parent):
            raise FileNotFoundError(
                f"{pattern} does not exist, and matches nothing. Give the folder of a training run."
            )
        for path in found:
            paths += _runs_in(path)
    if not paths:
        raise ValueError(f"The label {label!r} has no runs.")
    _check_apart(label, paths)
    return paths


def arms_of(folder: object) -> dict[str, list[pathlib.Path]]:
    """Returns the runs of each arm, if this is a study's folder; otherwise nothing."""
    if not isinstance(folder, str | os.PathLike):
        return {}
    path = pathlib.Path(folder).expanduser()
    plan = StudyPlan.read(path)
    return {} if plan is None else plan.runs(path)


def outcome_of(run: pathlib.Path) -> RunOutcome:
    """Returns how a run ended. One whose files do not tell is taken to be finished."""
    if not run.exists():
        return RunOutcome()
    folder = run_logs.folder_of(run)
    return (
        RunOutcome.read(folder)
        or RunOutcome.read(folder, study_folder.STATUS)
        or RunOutcome(study_folder.UNFINISHED if _fell_short(folder) else study_folder.FINISHED)
    )


def _fell_short(folder: pathlib.Path) -> bool:
    """Judges the run of a release that wrote no status, by the goals in its checkpoint."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        arrays = array_files.read_foreign(folder / run_folder.CHECKPOINT)
        stored = state.from_leaf(arrays["history"])
        options = stored.get("description", stored)["options"]
        last = stored["metrics"][-1] if stored["metrics"] else {}
        score = "eval_return" if options.get("eval_every") else "mean_return"
        goals = {"iterations": "iteration", "total_steps": "env_steps", "stop_at_return": score}
        pairs = ((last.get(column), options.get(goal)) for goal, column in goals.items())
        return not any(None not in pair and pair[0] >= pair[1] for pair in pairs)
    return False


def _check_apart(label: str, paths: list[pathlib.Path]) -> None:
    whole = {path.resolve() for path in paths}
    homes = {path: run_logs.folder_of(path) for path in whole}
    if len(whole) < len(paths) or any(path != home in whole for path, home in homes.items()):
        raise ValueError(f"The label {label!r} names a run twice, which would narrow its interval.")
    logs = collections.Counter(homes[path] for path in whole if run_logs.is_named_as_log(path))
    for folder, count in logs.most_common(1):
        if count > 1:
            raise ValueError(
                f"The label {label!r} names {count} logs in {folder}, which are those of one run. "
                "Name the folder instead; or if they are several runs, give each its own folder."
            )


def _runs_in(path: pathlib.Path) -> list[pathlib.Path]:
    arms = arms_of(path)
    if len(arms) > 1:
        raise ValueError(
            f"{path} is a study of {len(arms)} arms, which one label would mix. Give it without a "
            f"label, or name an arm, such as {path / next(iter(arms))}."
        )
    return next(iter(arms.values()), None) or [path / name for name in _runs_of_arm(path)] or [path]


def _runs_of_arm(path: pathlib.Path) -> dict[str, None]:
    """Returns the names of the runs that are planned in a folder, if it is an arm of a study."""
    whole = path.resolve()
    if not (plan := whole.parent / study_folder.PLAN).is_file():
        return {}
    stat = plan.stat()
    return _planned(whole.parent, stat.st_ino, stat.st_mtime_ns, stat.st_size).get(whole.name, {})


@functools.lru_cache(4)
def _planned(study: pathlib.Path, *_stamp: int) -> dict[str, dict[str, None]]:
    """Each of a study's runs asks for this, so its file is read only when it has changed."""
    return {arm: dict.fromkeys(run.name for run in runs) for arm, runs in arms_of(study).items()}
