"""Learning curves: runs aligned on one axis, with confidence bands. No TensorFlow."""

import contextlib
import pathlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollgrad._files.files import PathLike
from rollgrad._runs import study_folder
from rollgrad._support import checks, statistics
from rollgrad.studies import run_logs, run_search
from rollgrad.studies.run_logs import Curve
from rollgrad.studies.run_search import Runs

STATISTICS = {"mean": "mean", "iqm": "IQM"}
_MAX_POINTS = 1000
_N_RESAMPLES = 2000
_GROUPS_OF_EPISODES = 100
_AXIS_NAMES = {
    "env_steps": "environment steps",
    "wall_time": "wall time (s)",
    "mean_return": "return",
    "eval_return": "return in evaluation",
}


class _Band(NamedTuple):
    """A statistic of some runs along `x`, and its confidence interval."""

    x: np.ndarray
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n_runs: int
    n_given: int
    metric: str


def plot_runs(
    runs: Mapping[str, Runs] | Runs,
    path: PathLike | None = None,
    *,
    metric: str = "mean_return",
    x: str = "env_steps",
    confidence: float = 0.95,
    smooth: int = 1,
    title: str | None = None,
    statistic: str = "mean",
    ax: Any = None,
    label: str | None = None,
) -> Any:
    """Draws a curve for each label, with a confidence band across its runs.

    A label's runs are interpolated to common values of `x`, over the range that all of them cover.
    Nothing is extrapolated. Failed or unfinished runs are left out, with a warning.

    Args:
        runs: For each label, the folders or logs of its runs, or patterns for them. Or the runs of
            one label, or a study's folder.
        path: A `.png`, `.svg`, `.pdf` or `.jpg` file to write.
        metric: The column of `metrics.csv` to draw. Rows where it is empty are left out.
        x: The column to align on.
        confidence: The level of the bands.
        smooth: First replace each row of a run by the mean of this many rows up to it.
        title: Above the plot.
        statistic: `"mean"`, with Student's band; or `"iqm"`, the interquartile mean, with the
            interval of `studies.compare`.
        ax: Matplotlib axes to draw on, in place of a new figure.
        label: Of runs that have none; otherwise it goes before each of theirs.

    Returns:
        A Matplotlib `Figure`.
    """
    from rollgrad._reports import figures  # Takes a second, which `rollgrad --help` need not pay.

    groups: Mapping[str, Runs]
    groups = runs if isinstance(runs, Mapping) else run_search.arms_of(runs) or {"": runs}
    if not groups or runs is None:
        raise ValueError(f'runs must be a dict such as {{"ppo": [folder, ...]}}, got {runs!r}.')
    statistics.check_confidence(confidence)
    checks.check_count("smooth", smooth)
    checks.check_choice("statistic", statistic, STATISTICS)
    if path is not None:
        figures.check_file_name(path)
    bands = {}
    for key, its_runs in groups.items():
        name = figures.named(label, str(key)) if key != "" else label or ""
        paths = run_search.find(name, its_runs)
        if curves := [_smoothed(each, smooth) for each in _curves_of(name, paths, x, metric)]:
            bands[name] = _align(name, curves, len(paths), statistic, confidence)
    if not bands:
        raise ValueError(f"None of these runs has logged {metric} yet.")
    ax = figures.axes_or_new(ax)
    _draw(ax, bands, x, f"{STATISTICS[statistic]} of {{}}, {100 * confidence:g}% band", title)
    if path is not None:
        figures.save(ax.figure, path)
    return ax.figure


def _curves_of(label: str, paths: Sequence[pathlib.Path], x: str, metric: str) -> list[Curve]:
    finished = [p for p in paths if run_search.outcome_of(p).status == study_folder.FINISHED]
    curves = []
    for path in finished:
        with contextlib.suppress(run_logs.NothingLoggedError):
            curves.append(run_logs.read(path, x, metric))
    for path in () if finished else paths:  # Someone wants to see how far they have come.
        with contextlib.suppress(FileNotFoundError, run_logs.NoValuesError):
            curves.append(run_logs.read(path, x, metric))
    if len(curves) < len(paths):
        warnings.warn(
            f"{len(paths) - len(curves)} of the {len(paths)} runs of {label!r} failed, are "
            f"unfinished or have no {metric}, and are not drawn.",
            stacklevel=3,
        )
    return curves


def _smoothed(curve: Curve, smooth: int) -> Curve:
    places, values = curve.places, curve.values
    if curve.by_episode and len(places) > _GROUPS_OF_EPISODES:
        edges = np.linspace(places[0], places[-1], _GROUPS_OF_EPISODES, endpoint=False)
        starts = np.unique(np.searchsorted(places, edges))
        ends = np.append(starts[1:], len(places))
        places, values = places[ends - 1], np.add.reduceat(values, starts) / (ends - starts)
    counts = np.minimum(np.arange(len(values)) + 1, smooth)
    means = np.convolve(values, np.ones(counts[-1]))[: len(values)] / counts
    return curve._replace(places=places, values=means)


def _align(
    label: str, curves: Sequence[Curve], n_given: int, statistic: str, confidence: float
) -> _Band:
    places = [curve.places for curve in curves]
    start, end = max(x[0] for x in places), min(x[-1] for x in places)
    if start > end:
        raise ValueError(
            f"The runs of {label!r} share no range: one ends at {end:g}, and another starts at "
            f"{start:g}. Give them labels of their own."
        )
    grid = np.unique(np.concatenate([x[(x >= start) & (x <= end)] for x in places]))
    if len(curves) > 1 and len(grid) > _MAX_POINTS:
        grid = np.linspace(start, end, _MAX_POINTS)
    values = np.stack([np.interp(grid, curve.places, curve.values) for curve in curves], axis=1)
    n_runs, centre = len(curves), values.mean(axis=1)
    if n_runs == 1:
        low = high = centre
    elif statistic == "iqm":
        centre = statistics.interquartile_mean(values)
        low, high = statistics.bootstrap_interval(
            statistics.interquartile_mean,
            [np.sort(values)],
            confidence=confidence,
            n_resamples=_N_RESAMPLES,
            seed=0,
        )
    else:
        from scipy import special

        stderr = values.std(axis=1, ddof=1) / np.sqrt(n_runs)
        reach = special.stdtrit(n_runs - 1, (1 + confidence) / 2) * stderr
        low, high = centre - reach, centre + reach
    metric = " or ".join(sorted({_axis_name(curve.metric) for curve in curves}))
    return _Band(grid, centre, low, high, n_runs, n_given, metric)


def _draw(ax: Any, bands: Mapping[str, _Band], x: str, meaning: str, title: str | None) -> None:
    from matplotlib import ticker

    from rollgrad._reports import figures

    counts = {count for band in bands.values() for count in (band.n_runs, band.n_given)}
    metrics = list(dict.fromkeys(band.metric for band in bands.values()))
    shares_count = len(counts) == 1 and not ax.lines  # Earlier curves may have other counts.
    entries = []
    for label, band in bands.items():
        (line,) = ax.plot(band.x, band.centre, marker="o" if len(band.x) == 1 else None)
        if band.n_runs > 1:
            ax.fill_between(band.x, band.low, band.high, color=line.get_color(), alpha=0.2, lw=0)
        remarks = [band.metric] * (len(metrics) > 1)
        if band.n_runs < band.n_given:
            remarks.append(f"{band.n_runs} of {band.n_given} runs")
        elif len(counts) > 1:
            remarks.append(f"{band.n_runs} run{'s' * (band.n_runs > 1)}")
        if text := (f"{label} ({', '.join(remarks)})" if remarks else label).lstrip():
            entries.append((line, text))
    ylabel = metrics[0] if len(metrics) == 1 else "return"
    if max(band.n_runs for band in bands.values()) > 1:
        ylabel += "\n" + meaning.format(f"{max(counts)} runs" if shares_count else "the runs")
    elif ax.collections:  # An earlier band keeps its explanation.
        ylabel = ax.get_ylabel()
    figures.set_texts(ax, xlabel=_axis_name(x), ylabel=ylabel)
    if title is not None:
        figures.set_texts(ax, title=title)
    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.grid(alpha=0.3)
    figures.add_legend(ax, entries)


def _axis_name(column: str) -> str:
    return _AXIS_NAMES.get(column, column.replace("_", " "))
