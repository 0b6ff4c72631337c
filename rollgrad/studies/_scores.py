"""From runs or arrays to one score for each run, by task."""

import collections
import contextlib
import dataclasses
import math
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollgrad._runs import study_folder
from rollgrad.studies import run_logs, run_search
from rollgrad.studies.run_logs import Curve

MAX_SCORES = 20_000
_RETURNED = "what the study's function returned"
_MEANINGS = {"eval_return": "the return in evaluation", "mean_return": "the return in training"}
_UNEVEN_LENGTHS = 1.25
_MOST_NAMED = 3
# With last=0, a run's last value is its score only if it lies in this last share of the run.
_NEAR_THE_END = 0.1


@dataclasses.dataclass(frozen=True)
class ScoreTable:
    """The scores of the runs that are compared.

    Attributes:
        by_label: The scores of each task's runs, with NaN for a run that has none.
        notes: What a reader of the table must know of them.
    """

    by_label: dict[str, dict[Any, np.ndarray]]
    notes: list[str]


@dataclasses.dataclass(eq=False)
class _ScoredRun:
    task: Any
    path: pathlib.Path | None = None
    score: float = math.nan
    lack: str = "a score of NaN"


def gather(runs: Any, x: str, metric: str | None, last: float) -> ScoreTable:
    if not isinstance(runs, Mapping):
        runs = _labels_of_study(runs)
    if not runs or len(set(map(str, runs))) < len(runs):
        raise ValueError(f"runs needs one or more labels, each different; got {list(runs)}.")
    found = {str(label): _runs_of(str(label), each) for label, each in runs.items()}
    notes = _score([run for each in found.values() for run in each if run.path], x, metric, last)
    by_label = {}
    for label, its_runs in found.items():
        known = {run.task for run in its_runs if not math.isnan(run.score)}
        known = known or {run.task for run in its_runs} - {None}
        tasks = collections.defaultdict(list)
        for run in its_runs:
            # A run that never began has no files to tell its task.
            tasks[min(known) if run.task is None and len(known) == 1 else run.task].append(run)
        by_label[label] = {task: np.array([r.score for r in each]) for task, each in tasks.items()}
        if lacks := collections.Counter(r.lack for r in its_runs if math.isnan(r.score)):
            causes = [f"{lack} ({n})" for lack, n in lacks.most_common(_MOST_NAMED)]
            causes += ["other causes"] * (len(lacks) > _MOST_NAMED)
            notes.append(f"{label} lacks {lacks.total()} of its runs: {'; '.join(causes)}.")
    return ScoreTable(by_label, notes)


def _labels_of_study(folder: Any) -> dict[str, Any]:
    """Returns a study's runs by label and task. Arms that differ only in `env` share a label."""
    if not (arms := run_search.arms_of(folder)):
        raise ValueError(
            f'runs must be a dict such as {{"ppo": "runs/ppo-*"}}, or the folder of a study; got '
            f"{folder!r:.200}."
        )
    plan = study_folder.StudyPlan.read(pathlib.Path(folder).expanduser())
    assert plan is not None
    labels: dict[str, Any] = collections.defaultdict(dict)
    for arm, values in plan.arms.items():
        label = ", ".join(f"{name}={value}" for name, value in values.items() if name != "env")
        labels[label or "all"][values.get("env", plan.settings.get("env"))] = arms[arm]
    return labels


def _runs_of(label: str, given: Any, task: Any = None) -> list[_ScoredRun]:
    if isinstance(given, Mapping):
        runs = [run for name, each in given.items() for run in _runs_of(label, each, name)]
    elif _are_paths(given := list(given) if hasattr(given, "__next__") else given):
        paths = run_search.find(label, given)
        runs = [
            _ScoredRun(run_logs.task_of(path) if task is None else task, path) for path in paths
        ]
    else:
        scores = _as_array(label, given, max_axes=2 if task is None else 1)
        tasks = [task] if scores.shape[1] == 1 else range(scores.shape[1])
        runs = [_ScoredRun(t, score=x) for row in scores for t, x in zip(tasks, row, strict=True)]
    if not 0 < len(runs) <= MAX_SCORES:
        raise ValueError(f"{label!r} has {len(runs):,} runs, but needs 1 to {MAX_SCORES:,}.")
    return runs


def _are_paths(given: Any) -> bool:
    listed = given if isinstance(given, list | tuple | set) else [given]
    return all(isinstance(each, str | os.PathLike) for each in listed)


def _as_array(label: str, given: Any, max_axes: int) -> np.ndarray:
    try:
        scores = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        scores = np.zeros(())
    if not 1 <= scores.ndim <= max_axes or not 0 < scores.size <= MAX_SCORES:
        raise ValueError(
            f"{label!r} needs folders, a pattern, a dict of those by task, or 1 to {MAX_SCORES:,} "
            f"scores as [runs] or [runs, tasks]; got {given!r:.100}."
        )
    if np.isinf(scores).any():
        raise ValueError(f"{label!r} has an infinite score. Write NaN for a run that failed.")
    return scores.reshape(len(scores), -1)


def _score(runs: list[_ScoredRun], x: str, metric: str | None, last: float) -> list[str]:
    """Fills in each run's score or its lack, and returns notes on what the scores are."""
    finished: dict[_ScoredRun, pathlib.Path] = {}
    for run in runs:
        assert run.path is not None
        outcome = run_search.outcome_of(run.path)
        if outcome.status != study_folder.FINISHED:
            run.lack = f"failed with {outcome.error!s:.100}" if outcome.error else outcome.status
        else:
            finished[run] = run.path
            run.score = math.nan if outcome.score is None else outcome.score
    if metric is None and not any(math.isnan(run.score) for run in finished):
        return [f"A score is {_RETURNED}."] if finished else []
    extent = "steps" if x == "env_steps" else x
    name, curves = _curves(finished, x, metric, last)
    for run in finished:
        run.score = _mean_of_last(curves.get(run), last)
        run.lack = f"no {name} in the last {100 * (last or _NEAR_THE_END):g}% of its {extent}"
    return _notes_on({r: c for r, c in curves.items() if not math.isnan(r.score)}, last, extent)


def _mean_of_last(curve: Curve | None, last: float) -> float:
    if curve is None:
        return math.nan
    values = curve.values[curve.places >= curve.end - (last or _NEAR_THE_END) * abs(curve.end)]
    return float(values.mean() if last else values[-1]) if len(values) else math.nan


def _curves(
    paths: Mapping[_ScoredRun, pathlib.Path], x: str, metric: str | None, last: float
) -> tuple[str, dict[_ScoredRun, Curve]]:
    """Returns the metric, and the curves that there are of it.

    By default it is the return in evaluation, unless that in training gives more runs a score.
    """
    found: list[tuple[int, str, dict[_ScoredRun, Curve]]] = []
    for name in [metric] if metric else _MEANINGS:
        curves = {}
        try:
            for run, path in paths.items():
                with contextlib.suppress(run_logs.NothingLoggedError):
                    curves[run] = run_logs.read(path, x, name)
        except run_logs.NoValuesError:
            if metric or (name == "mean_return" and not found):
                raise
            continue
        n_scores = sum(not math.isnan(_mean_of_last(each, last)) for each in curves.values())
        if n_scores or name != "eval_return" or metric:
            found.append((n_scores, name, curves))
        if n_scores == len(paths):
            break
    return max(found, key=lambda each: each[0])[1:]


def _notes_on(curves: Mapping[_ScoredRun, Curve], last: float, extent: str) -> list[str]:
    if not curves:
        return []
    meanings = sorted({_MEANINGS.get(each.metric, each.metric) for each in curves.values()})
    span = f"as a mean over the last {100 * last:g}% of a run's {extent}"
    span = span if last else "at a run's end"
    notes = [f"A score is {' or '.join(meanings)}, {span}."]
    if len(meanings) > 1:
        notes.append("The runs share no one of those, so their scores may not be comparable.")
    lengths = collections.defaultdict(list)
    for run, curve in curves.items():
        lengths[run.task].append(curve.end)
    uneven = [each for each in lengths.values() if max(each) > _UNEVEN_LENGTHS * min(each)]
    if uneven:
        notes.append(f"The runs took from {min(uneven[0]):,.0f} to {max(uneven[0]):,.0f} {extent}.")
    return notes
