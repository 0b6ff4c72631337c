"""From the settings to vary to a study's arms, and their place in what a folder holds."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import pathlib
import urllib.parse
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._runs import study_folder
from rollgrad._runs.study_folder import RunOutcome, StudyPlan
from rollgrad.studies._digests import ValueDigest

MAX_RUNS = 10_000
_LONGEST_NAME = 120
_VALUE = "the value "
GO_ON = "--allow_changes (allow_changes=True)"


@dataclasses.dataclass(frozen=True)
class Arm:
    """One combination of the varied settings' values.

    Attributes:
        name: Of its folder.
        labels: How each varied setting's value is written.
        values: The values themselves.
    """

    name: str
    labels: dict[str, str]
    values: dict[str, Any]


def combine(vary: Mapping[str, Any], n_seeds: int) -> list[Arm]:
    """Returns an arm for each combination of values."""
    if not isinstance(vary, Mapping):
        raise TypeError(f'vary must be a dict such as {{"width": [32, 64]}}, got {vary!r}.')
    choices = [_labelled(name, values).items() for name, values in vary.items()]
    if (n_runs := n_seeds * math.prod(map(len, choices))) > MAX_RUNS:
        raise ValueError(f"That is {n_runs:,} runs, but the limit is {MAX_RUNS:,}. Vary less.")
    arms = []
    for chosen in itertools.product(*choices):
        labels, values = (
            {n: pair[i] for n, pair in zip(vary, chosen, strict=True)} for i in (0, 1)
        )
        arms.append(Arm(_folder_name(labels), labels, values))
    if len({arm.name.lower() for arm in arms}) < len(arms):
        raise ValueError("Two arms would share a folder where letter case counts for nothing.")
    return arms


def digests_of(
    function: Callable[..., Any], settings: Mapping[str, Any], arms: Sequence[Arm]
) -> dict[str, ValueDigest]:
    """Returns those of the function, each shared setting and each varied value, by their names."""
    parts = {f"the setting {name}": (name, value) for name, value in settings.items()}
    for arm in arms:
        parts |= {_name_of_value(n, arm.labels[n]): (n, x) for n, x in arm.values.items()}
    # The command's --import comes as the setting `imports`.
    digests = {
        part: ValueDigest(x, is_module=name == "imports") for part, (name, x) in parts.items()
    }
    return {"the function": ValueDigest(function), **digests}


def check_unchanged(folder: pathlib.Path, plan: StudyPlan, digests: Mapping[str, str]) -> None:
    """Raises if a part has changed that a finished run was made with."""
    changed = {part for part, now in digests.items() if plan.digests.get(part, now) != now}
    shared = {part for part in changed if not part.startswith(_VALUE)}
    found: set[str] = set()
    for arm, runs in plan.runs(folder).items() if changed else ():
        outcomes = filter(None, map(RunOutcome.read, runs))
        if any(each.status == study_folder.FINISHED for each in outcomes):
            found |= shared | (changed & {_name_of_value(*x) for x in plan.arms[arm].items()})
    if found:
        raise FileExistsError(
            f"{folder} holds another study: since its runs were made, there is a change in "
            f"{' and in '.join(sorted(found))}, or in your code or values behind that. Choose "
            "another folder, or give a new value a label of its own. If the change makes no "
            f"difference to a run, go on anyway with {GO_ON}."
        )


def plan_for(
    folder: pathlib.Path,
    function: Callable[..., Any],
    settings: Mapping[str, Any],
    arms: Sequence[Arm],
    seeds: Sequence[int],
) -> tuple[StudyPlan, list[Arm]]:
    """Returns the folder's plan with these runs added, and the arms by their names there."""
    name, shared = _described(function), json.loads(json.dumps(settings, default=_described))
    plan = StudyPlan.read(folder) or StudyPlan(name, shared, {}, {}, {})
    if not plan.arms and folder.exists():
        _check_unused(folder)
    first = next(iter(plan.arms.values()), arms[0].labels)
    compared = [
        ("makes its runs with", plan.function, name),
        ("varies", sorted(first), sorted(arms[0].labels)),
        *((f"has {n} =", plan.settings.get(n), shared.get(n)) for n in {**plan.settings, **shared}),
    ]
    for subject, before, now in compared:
        if json.dumps(before, sort_keys=True) != json.dumps(now, sort_keys=True):
            raise FileExistsError(
                f"{folder} holds another study: it {subject} {before!r}, not {now!r}. Choose "
                "another folder. A study takes only more seeds, and more values of what it varies."
            )
    arms = [
        dataclasses.replace(arm, name=_folder_name({n: arm.labels[n] for n in first}))
        for arm in arms
    ]
    for arm in arms:
        plan.arms.setdefault(arm.name, arm.labels)
        plan.seeds[arm.name] = sorted({*plan.seeds.get(arm.name, ()), *seeds})
    return plan, arms


def _name_of_value(name: str, label: str) -> str:
    return f"{_VALUE}{name}={label}"


def _check_unused(folder: pathlib.Path) -> None:
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, but a study needs a folder.")
    if found := [path.name for path in folder.iterdir() if not path.name.startswith(".")]:
        raise FileExistsError(
            f"{folder} holds {min(found)} but no {study_folder.PLAN}, so it is not a study's. "
            "Choose a new or an empty folder."
        )


def _labelled(name: str, values: Any) -> dict[str, Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"vary[{name!r}] must be a list of values, or a dict of them by label.")
    pairs = list(
        values.items() if isinstance(values, Mapping) else ((_label(v), v) for v in values)
    )
    labelled = {str(label): value for label, value in pairs}
    if not pairs or len(labelled) < len(pairs):
        raise ValueError(
            f"{name} needs values that all differ, got {[label for label, _ in pairs]}. To tell "
            "objects apart, give a dict of them by label."
        )
    return labelled


def _label(value: Any) -> str:
    if isinstance(value, str | np.generic):
        return str(value)
    if isinstance(value, list | tuple):
        return ",".join(map(_label, value))
    return str(_described(value)) if callable(value) else json.dumps(value, default=_described)


def _described(value: Any) -> Any:
    """Returns a stand-in for what JSON cannot hold, which is the same in each process."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, pathlib.PurePath):
        return str(value)
    if isinstance(value, functools.partial):
        arguments = json.dumps([value.args, value.keywords], default=_described, sort_keys=True)
        return f"{_described(value.func)} with {arguments}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return json.dumps(vars(value), default=_described)
    return getattr(value, "__name__", type(value).__name__)


def _folder_name(labels: Mapping[str, str]) -> str:
    name = urllib.parse.quote(",".join(f"{n}={label}" for n, label in labels.items()), safe="=,+")
    if len(name) > _LONGEST_NAME:
        return f"{name[: _LONGEST_NAME - 13]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name or "all"
