"""The files of a run, and the right to write them. No TensorFlow."""

import contextlib
import os
import pathlib
import shutil
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any, NoReturn

from rollgrad._files import files
from rollgrad._files.files import PathLike
from rollgrad._runs import study_folder

SETTINGS = "settings.flags"
METRICS = "metrics.csv"
CHECKPOINT = "checkpoint.npz"
HISTORY = "history.jsonl"
POLICY = "policy.keras"
BEST_POLICY = "best_policy.keras"
REFERENCE = "reference_policy.keras"
EVALUATIONS = "evaluations.npz"
STATISTICS = "statistics.npz"
CURVE = "learning_curve.png"
MONITOR = "monitor"
SNAPSHOTS = "snapshots"
TENSORBOARD = "tensorboard"
EVENTS = f"{TENSORBOARD}/events.out.tfevents.*"
_SNAPSHOT_FILES = f"{SNAPSHOTS}/iteration-*.keras"

ROLES = "roles"
_OF_POLICY = (POLICY, BEST_POLICY, REFERENCE, STATISTICS, _SNAPSHOT_FILES)

_RESULTS = (
    *(METRICS, HISTORY, *_OF_POLICY, EVALUATIONS, CURVE, EVENTS),
    *(f"{ROLES}/*/{name}" for name in _OF_POLICY),
)
MONITOR_FILES = f"{MONITOR}/*.monitor.csv"
_ALL = (CHECKPOINT, SETTINGS, *_RESULTS, MONITOR_FILES, study_folder.STATUS)
VIDEOS = "videos"
EXPORTS = {"onnx": "policy.onnx", "saved_model": "saved_model", "litert": "policy.tflite"}
# What the commands make of a run's policy, and so goes with it.
_DERIVED = (*EXPORTS.values(), f"{VIDEOS}/episode-*.mp4", f"{VIDEOS}/episode-*.gif")
_DERIVED += tuple(f"{ROLES}/*/{name}" for name in EXPORTS.values())
_WAITING = ".next-run"


def of_role(folder: PathLike, role: str) -> pathlib.Path:
    """Returns the folder of a role's policy files; for the empty name, the run's own."""
    name = urllib.parse.quote(role, safe=" ").replace(".", "%2E")
    return pathlib.Path(folder, ROLES, name) if role else pathlib.Path(folder)


def find_roles(folder: PathLike) -> dict[str, pathlib.Path]:
    """Returns the folders of the roles that have a saved policy; none for a run of one policy."""
    found = sorted(pathlib.Path(folder).glob(f"{ROLES}/*/{POLICY}"))
    return {urllib.parse.unquote(path.parent.name): path.parent for path in found}


def source_of(source: PathLike, role: str) -> PathLike:
    """Returns what a role takes of an `init_from`: its own folder, if that is a run with roles."""
    expanded = pathlib.Path(source).expanduser()
    return of_role(expanded, role) if role and find_roles(expanded) else source


def snapshot_path(folder: PathLike, iteration: int) -> pathlib.Path:
    return pathlib.Path(folder, SNAPSHOTS, f"iteration-{iteration}.keras")


def find_snapshots(folder: PathLike) -> dict[int, pathlib.Path]:
    """Returns the policy files that `snapshot_every` has kept, by iteration, in order.

    Args:
        folder: The `out` of a run.
    """
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"{folder} does not exist. Give the folder of a training run.")
    found = {
        each.stem.removeprefix("iteration-"): each
        for each in pathlib.Path(folder).glob(_SNAPSHOT_FILES)
    }
    return dict(sorted((int(text), path) for text, path in found.items() if text.isdecimal()))


def policy_path(folder: PathLike, *, best: bool, snapshot: int | None) -> pathlib.Path:
    """Returns the file of a run's last policy, its best one or a snapshot, if that is there."""
    if best and snapshot is not None:
        raise ValueError("Choose one of best and snapshot.")
    path, cure = pathlib.Path(folder, POLICY), "Give the folder of a training run"
    if best:
        path, cure = pathlib.Path(folder, BEST_POLICY), "Train with --eval_every to keep one"
    elif snapshot is not None:
        path, kept = snapshot_path(folder, snapshot), ", ".join(map(str, find_snapshots(folder)))
        cure = f"There are {kept}" if kept else "Train with --snapshot_every to keep some"
    if roles := not path.is_file() and find_roles(folder):
        raise ValueError(
            f"{folder} has a policy for each of the roles {', '.join(roles)}. Name one of those in "
            f"{pathlib.Path(folder, ROLES)}."
        )
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. {cure}.")
    return path


def check(out: PathLike, *, resume: bool, overwrite: bool) -> None:
    """Raises if starting a run in `out` would lose anything unasked."""
    folder = pathlib.Path(out)
    if resume and overwrite:
        raise ValueError("Choose one of resume and overwrite.")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but a run needs a folder.")
    if (folder / study_folder.PLAN).exists() and not (folder / CHECKPOINT).exists():
        raise FileExistsError(
            f"{folder} holds a study. Choose another folder, or go on with rollgrad study."
        )
    if overwrite or (resume and (folder / CHECKPOINT).exists()):
        return
    # A run writes its checkpoint before any result, so one killed earlier has nothing to lose.
    found = _find(folder, *_RESULTS, *(() if resume else (CHECKPOINT, SETTINGS)))
    if found and resume:
        raise FileNotFoundError(
            f"{folder} holds {found[0].name} but no {CHECKPOINT}, so it cannot be resumed. "
            "Choose another folder, or start again with --overwrite (overwrite=True)."
        )
    if found:
        raise FileExistsError(
            f"{folder} already holds a run. Choose another folder, go on with --resume "
            "(resume=True), or replace it with --overwrite (overwrite=True)."
        )


def refuse_to_resume(folder: PathLike, name: str, before: Any, now: Any) -> NoReturn:
    """Raises for a setting that a run must keep, but that has been given another value."""
    raise ValueError(
        f"The run in {folder} has {name}={before}, so it cannot be resumed with {name}={now}. "
        "Start a new run for other settings."
    )


class Claim:
    """The right to write a run. One that replaces another is written beside it at first.

    Attributes:
        home: The run's folder.
        folder: Where its files go for now.
    """

    def __init__(self, home: pathlib.Path, old_files: list[pathlib.Path]) -> None:
        self.home, self._old_files = home, old_files
        self.folder = home / _WAITING if old_files else home

    @property
    def is_waiting(self) -> bool:
        """Whether the run has yet to take the place of the one that it replaces."""
        return self.folder != self.home

    def replace_old_run(self) -> None:
        """Moves the new run's files home. After an interruption, it may be called again."""
        while self._old_files:
            files.remove(self._old_files[-1])
            self._old_files.pop()
        for path in _find(self.folder, *_ALL):
            target = self.home / path.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        self.folder = self.home
        shutil.rmtree(self.home / _WAITING, ignore_errors=True)


@contextlib.contextmanager
def claim(out: PathLike, *, resume: bool, overwrite: bool) -> Iterator[Claim]:
    """Holds the folder, which no other run can claim meanwhile. Only a run's own files go."""
    check(out, resume=resume, overwrite=overwrite)
    folder = pathlib.Path(out).absolute()  # A callback may change the working directory.
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, f"Another run is training in {folder}."):
        check(folder, resume=resume, overwrite=overwrite)
        for path in _find(folder, ".*.partial-*", f"{SNAPSHOTS}/.*.partial-*"):
            files.remove(path)
        shutil.rmtree(folder / _WAITING, ignore_errors=True)
        old_files = _find(folder, *_ALL) if overwrite else []
        held = Claim(folder, old_files and old_files + _find(folder, *_DERIVED))
        try:
            held.folder.mkdir(exist_ok=True)
            yield held
        finally:
            shutil.rmtree(folder / _WAITING, ignore_errors=True)


def _find(folder: pathlib.Path, *patterns: str) -> list[pathlib.Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


@contextlib.contextmanager
def locked(folder: pathlib.Path, if_taken: str) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"{if_taken} Wait for it, or choose another folder.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)
