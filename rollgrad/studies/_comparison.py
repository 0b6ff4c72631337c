"""Several labels' runs, side by side."""

import functools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._files.files import PathLike
from rollgrad._reports import figures, tables
from rollgrad._reports.reports import Report
from rollgrad._support import checks, statistics
from rollgrad.studies import _estimates, _scores
from rollgrad.studies._estimates import Bootstrap, Estimate
from rollgrad.studies._profiles import Profiles

# docs/how-to/studies.md has the coverage that this rests on.
TRUSTED_RUNS = 10
_N_THRESHOLDS = 101
_LONGEST_TICK = 28
_MOST_RESAMPLES_OF_PROFILES = 2000

ByTask = dict[Any, np.ndarray]


def compare(
    runs: Mapping[str, Any] | PathLike,
    *,
    metric: str | None = None,
    x: str = "env_steps",
    last: float = 0.1,
    normalize: Mapping[Any, tuple[float, float]] | None = None,
    failed_score: float | None = None,
    confidence: float = 0.95,
    n_resamples: int = 10_000,
    seed: int = 0,
) -> "Comparison":
    """Compares groups of runs, by the statistics of Agarwal et al. (2021).

    Its intervals are stratified bootstraps, widened by Student's t for the number of runs.

    Args:
        runs: A study's folder; or for each label, folders or logs of runs, a pattern for them, an
            array of scores as `[runs]` or `[runs, tasks]`, or a dict of any of those by task.
            A folder's task is its environment's id. A score of NaN stands for a failed run.
        metric: The column that scores a run. By default it is what a study's function returned,
            or else `eval_return` if all runs have it, or else `mean_return`.
        x: The column that counts a run's steps.
        last: A score is the metric's mean over this last share of the run's steps. A run without a
            value there has no score.
        normalize: For each task, the scores that are to count as 0 and as 1.
        failed_score: What a failed or unfinished run counts as, after any normalising. By default
            it is left out, and the table says so.
        confidence: The level of the intervals.
        n_resamples: Of the bootstrap.
        seed: Decides the resamples.
    """
    bootstrap = Bootstrap(
        statistics.check_confidence(confidence),
        checks.check_count("n_resamples", n_resamples, minimum=100),
        checks.check_count("seed", seed, minimum=0),
    )
    if failed_score is not None and not math.isfinite(failed_score):
        raise ValueError(f"failed_score must be a finite number, got {failed_score}.")
    found = _scores.gather(runs, x, metric, checks.check_fraction("last", last))
    scores, notes = found.by_label, found.notes
    n_tasks = _check_same_tasks(scores)
    if normalize is not None:
        scores = {label: _normalized(each, normalize) for label, each in scores.items()}
        notes.append("Scores are normalised for each task.")
    elif n_tasks > 1:
        notes.append(f"The scores of {n_tasks} tasks are pooled as they are, not normalised.")
    return Comparison(scores, bootstrap, notes, failed_score)


class Comparison(Report):
    """What `compare` returns. Its plot shows each label's runs and interquartile mean.

    Attributes:
        mean: By label, an `Estimate` of the mean over tasks of the mean over runs.
        median: The same for the median over tasks; with one task, over its runs.
        iqm: The same for the interquartile mean of all runs on all tasks.
        scores: By label and task, the scores that count.
        n_missing: By label, how many runs failed, are unfinished or have no score.
        confidence: The level of the intervals.
    """

    def __init__(
        self,
        scores: Mapping[str, ByTask],
        bootstrap: Bootstrap,
        notes: Sequence[str],
        failed_score: float | None,
    ) -> None:
        self._bootstrap, self._given_notes, self._failed_score = bootstrap, notes, failed_score
        self.confidence = bootstrap.confidence
        self._given = scores
        joined = {label: np.concatenate(list(each.values())) for label, each in scores.items()}
        self._n_given = {label: len(each) for label, each in joined.items()}
        self.n_missing = {label: int(np.isnan(each).sum()) for label, each in joined.items()}
        self.scores = {
            label: {task: _counted(each[task], failed_score) for task in sorted(each, key=str)}
            for label, each in scores.items()
        }
        self.mean, self.median, self.iqm = (
            {label: self._estimate(statistic, label) for label in scores}
            for statistic in (_estimates.mean, _estimates.median, _estimates.iqm)
        )

    def probability_of_improvement(self, a: str, b: str) -> Estimate:
        """Returns the chance that a run of `a` beats one of `b` on the same task. A tie is half."""
        for label in (a, b):
            checks.check_choice("A label", str(label), self.scores)
        ours, theirs = self._tasks_of(str(a)), self._tasks_of(str(b))
        if not (ours and theirs):
            return Estimate(math.nan)
        n_pairs = list(map(min, map(len, ours), map(len, theirs)))
        statistic = _estimates.probability_of_improvement
        return Estimate(*self._bootstrap.of_share(statistic, [*ours, *theirs], n_pairs))

    def profiles(self, thresholds: Any = None) -> Profiles:
        """Returns the performance profiles: a report with a table and a plot of its own.

        A run that is lacking is above no score, unless `failed_score` gives it one.

        Args:
            thresholds: Rising scores. By default 101 that span those of the runs.
        """
        if thresholds is None:
            pooled = np.concatenate([x for tasks in self.scores.values() for x in tasks.values()])
            pooled = pooled if pooled.size else np.zeros(1)
            margin = 0.02 * (np.ptp(pooled) or 1)
            thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, _N_THRESHOLDS)
        thresholds = np.asarray(thresholds, np.float64)
        is_rising = thresholds.ndim == 1 and (np.diff(thresholds, prepend=-np.inf) > 0).all()
        if not is_rising or not 0 < thresholds.size <= 1000:
            raise ValueError(f"thresholds must be 1 to 1,000 rising numbers, got {thresholds}.")
        n_resamples = min(self._bootstrap.n_resamples, _MOST_RESAMPLES_OF_PROFILES)
        bootstrap = Bootstrap(self.confidence, n_resamples, self._bootstrap.seed)
        statistic = functools.partial(_estimates.shares_above, np.arange(len(thresholds)))
        lacking, found = -math.inf if self._failed_score is None else self._failed_score, {}
        for label, its in self._given.items():
            # Each run stands as the number of thresholds below it, which is finite.
            tasks = [thresholds.searchsorted(_counted(its[t], lacking)) for t in self.scores[label]]
            found[label] = bootstrap.of_share(statistic, tasks, list(map(len, tasks)))
        shares, intervals = ({k: v[part] for k, v in found.items()} for part in (0, slice(1, 3)))
        meaning = "is above no score" if lacking == -math.inf else f"counts as {lacking:g}"
        notes = [
            f"{label} lacks {n} of its {self._n_given[label]} runs, and each {meaning}."
            for label, n in self.n_missing.items()
            if n
        ]
        return Profiles(thresholds, shares, intervals, self.confidence, self.n_missing, notes)

    def to_csv(self) -> str:
        """Returns a row for each label, with each number in a column of its own."""
        names = ("iqm", "mean", "median", "probability_over_first")
        ends = [f"{name}{end}" for name in names for end in ("", "_low", "_high")]
        rows: list[list[Any]] = [["label", "runs", "missing", *ends, "enough_runs"]]
        for label, estimates in self._rows.items():
            numbers = [float(x) for each in estimates for x in (each, *each.interval)]
            counts = self._n_given[label], self.n_missing[label]
            cells = [None if math.isnan(x) else x for x in numbers]
            rows.append([label, *counts, *cells, int(self._fewest(label) >= TRUSTED_RUNS)])
        return tables.as_csv(rows)

    def _tasks_of(self, label: str) -> list[np.ndarray]:
        """Returns nothing if a task has no score: the others would stand for another mix."""
        return list(self.scores[label].values()) if self._fewest(label) else []

    def _fewest(self, label: str) -> int:
        return min(map(len, self.scores[label].values()))

    def _estimate(self, statistic: Callable[..., Any], label: str) -> Estimate:
        tasks = self._tasks_of(label)
        return Estimate(*self._bootstrap(statistic, tasks)) if tasks else Estimate(math.nan)

    @functools.cached_property
    def _rows(self) -> dict[str, list[Estimate]]:
        first, *others = self.scores
        chances = {label: self.probability_of_improvement(label, first) for label in others}
        columns = self.iqm, self.mean, self.median, {first: Estimate(math.nan), **chances}
        return {label: [column[label] for column in columns] for label in self.scores}

    def _title(self) -> str:
        return f"Scores, with {100 * self.confidence:g}% bootstrap intervals"

    def _table(self) -> Sequence[Sequence[str]]:
        rows = [["", "runs", "interquartile mean", "mean", "median", "chance to beat the first"]]
        for label, estimates in self._rows.items():
            n, missing = self._n_given[label], self.n_missing[label]
            rows.append([label, f"{n - missing} of {n}" if missing else f"{n}"])
            rows[-1] += map(repr, estimates)
        rows[1][-1] = ""
        return rows if len(self.scores) > 1 else [row[:-1] for row in rows]

    def _notes(self) -> Sequence[str]:
        notes = list(self._given_notes)
        if any(self.n_missing.values()):
            notes.append(
                "The figures leave out the runs that are lacking, which may flatter their labels."
                if self._failed_score is None
                else f"Each run that is lacking counts as {self._failed_score:g}."
            )
        if any(len(set(map(len, each.values()))) > 1 for each in self.scores.values()):
            notes.append("A task with more runs weighs more in the interquartile mean.")
        if few := [label for label in self.scores if 0 < self._fewest(label) < TRUSTED_RUNS]:
            whose = "" if len(few) == len(self.scores) else f" of {', '.join(few)}"
            notes.append(
                f"Too few seeds to be sure of the intervals{whose}: fewer than {TRUSTED_RUNS} runs "
                "of a task may miss a rare outcome, and one run has no interval."
            )
        return notes

    def _figures(self) -> Sequence[Any]:
        return [self.plot(), self.profiles().plot()]

    def _draw(self, ax: Any, label: str | None) -> None:
        is_used = bool(ax.collections)
        names = [each.get_text() for each in ax.get_yticklabels()] if is_used else []
        for name, estimate in self.iqm.items():
            row, scores = len(names), np.concatenate(list(self.scores[name].values()))
            (dots,) = ax.plot(scores, np.full(len(scores), row + 0.25), ".", alpha=0.6)
            ax.hlines(row, *estimate.interval, dots.get_color(), linewidth=12, alpha=0.5)
            ax.plot(float(estimate), row, "|", color="black", markersize=14)
            lacking = f" ({self.n_missing[name]} missing)" * bool(self.n_missing[name])
            names.append(textwrap.fill(figures.named(label, name) + lacking, _LONGEST_TICK))
        ax.set_yticks(range(len(names)), names, parse_math=False)
        meaning = f"bars: interquartile mean, {100 * self.confidence:g}% interval"
        ax.set(ylim=(len(names) - 0.4, -0.5), xlabel=f"score (dots: runs)\n{meaning}")
        ax.grid(axis="x", alpha=0.3)


def _check_same_tasks(scores: Mapping[str, ByTask]) -> int:
    """Returns their number. Labels of one task each may differ in it, or not know it."""
    (first, tasks), *others = scores.items()
    for label, its in others:
        if its.keys() != tasks.keys() and max(len(its), len(tasks)) > 1:
            raise ValueError(
                f"{first!r} has the tasks {list(tasks)}, but {label!r} has {list(its)}. Give each "
                "label the same ones; in Python, name them with {label: {task: runs}}."
            )
    return len(tasks)


def _normalized(scores: ByTask, ranges: Mapping[Any, tuple[float, float]]) -> ByTask:
    normalized = {}
    for task, values in scores.items():
        ends = np.asarray(ranges.get(task, ()), np.float64)
        if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] == ends[1]:
            raise ValueError(
                f"normalize needs two different numbers for the task {task!r}, got "
                f"{ranges.get(task)}. The tasks are {list(scores)}."
            )
        normalized[task] = (values - ends[0]) / (ends[1] - ends[0])
    return normalized


def _counted(scores: np.ndarray, failed_score: float | None) -> np.ndarray:
    is_missing = np.isnan(scores)
    return (
        scores[~is_missing] if failed_score is None else np.where(is_missing, failed_score, scores)
    )
