"""The files that say what a study is, and how each run ended. No TensorFlow."""

import dataclasses
import json
import pathlib
import sys
from typing import Any, Self

from rollgrad._files import files, text_files

PLAN_VERSION, OUTCOME_VERSION = 2, 1
PLAN = "study.json"
OUTCOME = "outcome.json"
# The trainer's own word on its run. A study's function may fail after it has trained.
STATUS = "rollgrad_status.json"
LOG = "log.txt"
MAX_BYTES = 16 * 2**20

FINISHED, FAILED, UNFINISHED = "finished", "failed", "unfinished"


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    """What a folder's study is.

    Attributes:
        function: The name of what makes a run.
        settings: What all runs share.
        arms: By the name of its folder, each arm's value of each varied setting.
        seeds: By the same name, all that were ever asked of the arm.
        digests: Of the function, each shared setting and each varied value; version 1 has none.
    """

    function: str
    settings: dict[str, Any]
    arms: dict[str, dict[str, Any]]
    seeds: dict[str, list[int]]
    digests: dict[str, str]

    @classmethod
    def read(cls, folder: pathlib.Path) -> Self | None:
        if (plan := _read(cls, folder / PLAN, PLAN_VERSION)) is None:
            return None
        is_sound = (
            all(isinstance(each, dict) for each in (plan.settings, plan.arms, plan.seeds))
            and isinstance(plan.digests, dict)
            and plan.arms
            and plan.arms.keys() == plan.seeds.keys()
            and all(isinstance(each, dict) for each in plan.arms.values())
            and all(pathlib.PurePath(name).name == name != ".." for name in plan.arms)
            and all(type(s) is list and set(map(type, s)) == {int} for s in plan.seeds.values())
        )
        if not is_sound:
            raise ValueError(
                f"{folder / PLAN} is damaged: its arms, seeds or digests are impossible."
            )
        return plan

    def write(self, folder: pathlib.Path) -> None:
        _write(self, folder / PLAN, PLAN_VERSION)

    def runs(self, folder: pathlib.Path) -> dict[str, list[pathlib.Path]]:
        return {
            arm: [folder_of_run(folder, arm, seed) for seed in self.seeds[arm]] for arm in self.arms
        }


@dataclasses.dataclass(frozen=True)
class RunOutcome:
    """How far a study, or the trainer, has come with one run.

    Attributes:
        status: `FINISHED`, `FAILED` or `UNFINISHED`.
        score: What the study's function returned, if that was a number.
        error: Why it failed.
    """

    status: str = UNFINISHED
    score: float | None = None
    error: str | None = None

    @classmethod
    def read(cls, folder: pathlib.Path, name: str = OUTCOME) -> Self | None:
        if (outcome := _read(cls, folder / name, OUTCOME_VERSION)) is None:
            return None
        has_score = outcome.score is None or (
            type(outcome.score) in (int, float) and abs(outcome.score) <= sys.float_info.max
        )
        if outcome.status not in (FINISHED, FAILED, UNFINISHED) or not has_score:
            raise ValueError(f"{folder / name} is damaged: its status or score is impossible.")
        return outcome

    def write(self, folder: pathlib.Path, name: str = OUTCOME) -> None:
        _write(self, folder / name, OUTCOME_VERSION)


def folder_of_run(folder: pathlib.Path, arm: str, seed: int) -> pathlib.Path:
    return folder / arm / f"seed-{seed}"


def _write(record: Any, path: pathlib.Path, version: int) -> None:
    stored = {"format_version": version, **dataclasses.asdict(record)}
    with files.atomic_path(path) as partial:
        partial.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")


def _read(kind: Any, path: pathlib.Path, version: int) -> Any:
    if not path.is_file():
        return None
    stored = text_files.read_json(path, MAX_BYTES, "study")
    names = [field.name for field in dataclasses.fields(kind)]
    if type(stored.get("format_version")) is not int:
        raise ValueError(f"{path} has no format_version, so it is not a rollgrad study's file.")
    files.check_version(path, stored["format_version"], version)
    if kind is StudyPlan and stored["format_version"] == 1:
        stored["digests"] = {}
    if missing := [name for name in names if name not in stored]:
        raise ValueError(f"{path} is damaged: it lacks {', '.join(missing)}.")
    return kind(*(stored[name] for name in names))
