"""A run's curve, from the logs of rollgrad, Stable-Baselines3 or RLlib. No TensorFlow."""

import contextlib
import json
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollgrad._files import array_files, files, text_files
from rollgrad._runs import metrics_file, run_folder, settings_flags
from rollgrad._runs.blueprint import Blueprint
from rollgrad._runs.metrics_file import NothingLoggedError, NoValuesError
from rollgrad.studies import _restarts

EVALUATIONS_VERSION = 1
_MAX_HEADER_BYTES = 2**20
_RLLIB_RETURNS = (
    *("env_runners/episode_return_mean", "env_runners/episode_reward_mean"),
    *("episode_reward_mean", "sampler_results/episode_reward_mean"),
)
# What Stable-Baselines3 calls each of our columns, and then what RLlib's releases do.
_OTHER_NAMES = {
    "env_steps": (
        *("time/total_timesteps", "num_env_steps_sampled_lifetime"),
        *("env_runners/num_env_steps_sampled_lifetime", "timesteps_total"),
    ),
    "mean_return": ("rollout/ep_rew_mean", *_RLLIB_RETURNS),
    "eval_return": ("eval/mean_reward", *(f"evaluation/{name}" for name in _RLLIB_RETURNS)),
    "mean_length": ("rollout/ep_len_mean", "env_runners/episode_len_mean", "episode_len_mean"),
    "wall_time": ("time/time_elapsed", "time_total_s"),
    "iteration": ("time/iterations", "training_iteration"),
}
_COUNTERS = {
    name: counter
    for counter in ("env_steps", "wall_time", "iteration")
    for name in (counter, *_OTHER_NAMES[counter])
}
_SB3_MARK = "time/total_timesteps"
_RLLIB_MARKS = {"training_iteration", *_OTHER_NAMES["env_steps"][1:]}
_PROGRESS = "progress.csv"


class Curve(NamedTuple):
    """Finite values, at places that rise.

    Attributes:
        places: Along the axis that was asked for.
        values: Of the metric.
        end: The place that the run reached, which may lie far beyond its last value.
        metric: What they are: a run with nothing but evaluations has no `mean_return`.
        by_episode: Whether each is a single episode's.
    """

    places: np.ndarray
    values: np.ndarray
    end: float
    metric: str
    by_episode: bool = False


_Reader = Callable[[Sequence[pathlib.Path], str, str], Curve]


def read(run: pathlib.Path, x: str, metric: str) -> Curve:
    """Reads the first of a folder's logs that has the metric, or the one file that `run` is."""
    errors = []
    for reader, paths in _logs_of(run):
        try:
            return reader(paths, x, metric)
        except NoValuesError as error:
            errors.append(error)
    raise max(errors, key=lambda error: isinstance(error, NothingLoggedError))


def folder_of(run: pathlib.Path) -> pathlib.Path:
    """Returns the folder of the run that a log, or the folder of its monitors, belongs to."""
    folder = run.parent if run.is_file() else run
    is_part = folder.name == run_folder.MONITOR and (folder.parent / run_folder.METRICS).exists()
    return folder.parent if is_part else folder


def is_named_as_log(path: pathlib.Path) -> bool:
    """Says whether a library gives this name to one of the several files of a run."""
    return _is_monitor(path) or path.name in (run_folder.METRICS, _PROGRESS, run_folder.EVALUATIONS)


def task_of(run: pathlib.Path) -> str | None:
    """Returns the id of a run's environment, if its files tell."""
    folder, found = folder_of(run), None
    if (folder / run_folder.SETTINGS).exists():
        found = settings_flags.read(folder).get("env")
    elif (folder / run_folder.POLICY).exists():
        origin = (Blueprint.read(folder / run_folder.POLICY) or Blueprint()).origin
        found = origin and origin.env_id
    elif (folder / "params.json").exists():
        found = text_files.read_json(folder / "params.json", 16 * 2**20, "settings").get("env")
    elif len(ids := _ids_in([run] if _is_monitor(run) else _monitors_in(folder))) == 1:
        (found,) = ids
    return found.rpartition(":")[2] if isinstance(found, str) and found != "None" else None


def _logs_of(run: pathlib.Path) -> list[tuple[_Reader, list[pathlib.Path]]]:
    if run.is_file():
        is_archive = run.suffix.lower() == ".npz"
        return [(_monitors if _is_monitor(run) else _evaluations if is_archive else _table, [run])]
    if (run / run_folder.METRICS).exists():
        return [(_table, [run / run_folder.METRICS])]
    logs: list[tuple[_Reader, list[pathlib.Path]]] = [
        (_table, list(run.glob(_PROGRESS))),
        (_monitors, _monitors_in(run)),
        (_evaluations, list(run.glob(run_folder.EVALUATIONS))),
    ]
    if found := [(reader, paths) for reader, paths in logs if paths]:
        return found
    raise FileNotFoundError(
        f"{run / run_folder.METRICS} does not exist, nor a progress.csv, monitor.csv or "
        "evaluations.npz beside it. Give the folder of one run, or a pattern for several."
    )


def _table(paths: Sequence[pathlib.Path], x: str, metric: str) -> Curve:
    (path,) = paths
    try:
        (places, values), header = metrics_file.read_with_header(path, [x, metric], _OTHER_NAMES)
    except NoValuesError:
        # The other libraries add a column only with its first value.
        if metric in _OTHER_NAMES and _is_of_library(path, x):
            raise NothingLoggedError(f"{path} has no values of {metric}.") from None
        raise
    values, places = values[np.isfinite(places)], places[np.isfinite(places)]
    counter = _COUNTERS.get(metrics_file.plain(x))
    places, values = _oldest_first([places, values])
    if counter and _SB3_MARK in header:
        places, values = _restarts.of_sb3(places, values, counter, "time/episodes" in header)
    elif counter and not _RLLIB_MARKS.isdisjoint(header):
        places, values = _restarts.without_given_up(places, values)
    may_repeat = (np.diff(places) >= 0).all() and (
        path.name == _PROGRESS or not {_SB3_MARK, *_RLLIB_MARKS}.isdisjoint(header)
    )
    places, values, end = _known(path, metric, places, values)
    is_last = np.append(np.diff(places) > 0, True)
    if not is_last.all() and not may_repeat:
        raise ValueError(f"{path} has two rows with {x} = {places[~is_last][0]:g}. Keep one.")
    return Curve(places[is_last], values[is_last], end, metric)


def _oldest_first(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Turns a table over if a spreadsheet has sorted it by its first column, newest first."""
    table = np.array(columns)
    return table[:, ::-1] if table.shape[1] > 2 and (np.diff(table[0]) < 0).all() else table


def _is_of_library(path: pathlib.Path, x: str) -> bool:
    with contextlib.suppress(NoValuesError):
        _, header = metrics_file.read_with_header(path, [x], _OTHER_NAMES)
        return not {_SB3_MARK, *_RLLIB_MARKS}.isdisjoint(header)
    return False


def _monitors(paths: Sequence[pathlib.Path], x: str, metric: str) -> Curve:
    """The episodes of all of a run's environments, in the order in which they ended."""
    if len(ids := _ids_in(paths)) > 1:
        raise ValueError(
            f"The monitor files in {paths[0].parent} are of {' and '.join(ids)}, so they are not "
            "one run's. Give each run a folder of its own."
        )
    if x not in ("env_steps", "wall_time", "t"):
        if len(paths) > 1:
            raise NoValuesError(f"{paths[0]} has no {x}. Align on env_steps or wall_time.")
        return _table(paths, x, {"mean_return": "r"}.get(metric, metric))
    names = {"mean_return": ["r"], "mean_length": ["l"]}
    starts = [_monitor_header(path).get("t_start", 0) for path in paths]
    tables, delays, errors = [], [], []
    for path, start in zip(paths, starts, strict=True):
        try:
            tables.append(
                table := _oldest_first(metrics_file.read(path, ["t", "l", metric], names))
            )
        except NoValuesError as error:  # An environment may not have ended an episode yet.
            errors.append(error)
            continue
        if not np.isfinite(table[:2]).all():
            raise ValueError(f"{path} has an episode without its time or length. Delete that line.")
        delays.append(start - min(starts))
    if not tables:
        raise errors[0]
    times = _restarts.on_one_clock([table[0] for table in tables], delays)
    order = np.argsort(times, kind="stable")
    _, lengths, values = np.concatenate(tables, axis=1)[:, order]
    places = np.cumsum(lengths) if x == "env_steps" else times[order]
    return Curve(*_known(paths[0], metric, places, values), metric, by_episode=True)


def _evaluations(paths: Sequence[pathlib.Path], x: str, metric: str) -> Curve:
    (path,) = paths
    arrays = array_files.read_foreign(path)
    if is_ours := str(arrays.get("format")) == "rollgrad evaluations":
        array_files.read(path, "evaluations", EVALUATIONS_VERSION)
    names = {"mean_return": "results", "eval_return": "results", "mean_length": "ep_lengths"}
    name = names.get(metric, metric)
    if x not in ("env_steps", "timesteps") or not {"timesteps", name} <= arrays.keys():
        raise NoValuesError(f"{path} has no {metric} against {x}: it has {', '.join(arrays)}.")
    steps, values = arrays["timesteps"], arrays[name]
    is_numeric = {steps.dtype.kind, values.dtype.kind} <= set("biuf")
    if not is_numeric or values.ndim != 2 or steps.shape != values.shape[:1] or not values.size:
        raise ValueError(f"{path} is damaged: {name} needs a row of numbers for each of timesteps.")
    means = np.ma.masked_where(np.isnan(values) & is_ours, values).mean(axis=1, dtype=float)
    places = _restarts.counted_on(steps.astype(float), steps[1:] <= steps[:-1])
    curve = _known(path, metric, places, means.filled(np.nan))
    return Curve(*curve, "eval_return" if name == "results" else metric)


def _known(
    path: files.PathLike, metric: str, places: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    known = np.isfinite(places) & np.isfinite(values)
    if not known.any():
        raise NothingLoggedError(f"{path} has no values of {metric}.")
    order = np.argsort(places[known], kind="stable")
    return places[known][order], values[known][order], places[np.isfinite(places)].max()


def _is_monitor(path: pathlib.Path) -> bool:
    return path.name.lower().endswith("monitor.csv") and path.is_file()


def _monitors_in(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(folder.glob("*monitor.csv")) or sorted(folder.glob(run_folder.MONITOR_FILES))


def _ids_in(monitors: Sequence[pathlib.Path]) -> list[str]:
    found = (_monitor_header(path).get("env_id") for path in monitors)
    return sorted({each for each in found if isinstance(each, str) and each != "None"})


def _monitor_header(path: pathlib.Path) -> dict[str, Any]:
    """Returns a monitor file's header, or nothing if a spreadsheet has spoilt it."""
    text = text_files.read(path, metrics_file.MAX_BYTES, "monitor")[:_MAX_HEADER_BYTES]
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError):
        header = json.loads("{" + text.partition("#{")[2].partition("\n")[0])
        return {**header, "t_start": float(header["t_start"])}
    return {}
