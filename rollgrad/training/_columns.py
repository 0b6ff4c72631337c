"""The values of a row of `metrics.csv`: of the episodes that ended, the learner and callbacks."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rollgrad._records.records import EpisodeBatch
from rollgrad._records.worlds import Labels
from rollgrad._runs import options
from rollgrad._runs.run_history import Row
from rollgrad._support.statistics import standard_error
from rollgrad.evaluation import Evaluation, final_infos
from rollgrad.trajectory_collector import PackedTrajectories

STEPS_OF_WORLD = "steps_per_world"


def of_policy(
    collected: PackedTrajectories, losses: Row, evaluation: Evaluation | None, flag_names: set[str]
) -> Row:
    """Returns all the columns of one policy."""
    batch = collected.batch
    return {
        **of_episodes(batch, evaluation),
        "entropy": float(np.sum(collected.entropies.numpy(), dtype=float)) / batch.n_steps,
        **losses,
        **of_infos(batch, evaluation, flag_names),
    }


def steps_of_world(collected: Iterable[PackedTrajectories]) -> float:
    """Returns how many steps to learn from the collection has for each of its worlds."""
    batches = [each.batch for each in collected]
    worlds = {world for batch in batches for world in batch.worlds.tolist()}
    return sum(batch.n_steps for batch in batches) / len(worlds) if worlds else 1.0


def of_episodes(batch: EpisodeBatch | None, evaluation: Evaluation | None) -> Row:
    """Returns the columns on the episodes that ended. Without any, their means are empty."""
    if batch is None:
        empty: Row = dict.fromkeys(("mean_return", "stderr_return", "mean_length"))
        return empty | {"eval_return": evaluation and evaluation.mean, "n_episodes": 0}
    ended = ~batch.cut
    returns, lengths = batch.episode_returns[ended], (batch.first_steps + batch.lengths)[ended]
    units = Labels(batch.worlds, batch.groups).units[ended]
    return {
        "mean_return": float(returns.mean()) if len(returns) else None,
        "stderr_return": standard_error(returns, units) if len(returns) else None,
        "eval_return": None if evaluation is None else evaluation.mean,
        "n_episodes": len(returns),
        "mean_length": _mean(lengths),
    }


def of_infos(batch: EpisodeBatch, evaluation: Evaluation | None, flag_names: set[str]) -> Row:
    row: Row = {}
    for name, values in final_infos.with_flags_filled(batch, flag_names).items():
        row[name] = _mean(values)
        row[f"eval_{name}"] = None if evaluation is None else _mean(evaluation.infos[name])
    return row


def of_learner(metrics: Any, batch: EpisodeBatch) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(
            'A learner\'s update must return a dict of numbers, such as {"loss": loss}; got '
            f"{metrics!r}."
        )
    taken = {*options.COLUMNS, *of_infos(batch, None, set())}
    for name, value in metrics.items():
        if not isinstance(name, str) or not name or name in taken:
            raise ValueError(
                f"The learner's metric {name!r} needs another name: a text that is none of "
                f"{', '.join(sorted(taken))}."
            )
        if _as_number(value) is None:
            raise TypeError(
                f"The learner's metric {name!r} is not a number, but {repr(value)[:80]}. Give one "
                "number, such as a mean, or leave it out of this iteration."
            )
    return {name: _as_number(value) for name, value in metrics.items()}


def of_callbacks(metrics: Mapping[Any, Any], row: Row, unfit_names: set[Any]) -> Row:
    """Returns what callbacks added to the row. It warns once of each name that gets no column."""
    added: Row = {}
    for name in [name for name in metrics if str(name) not in row]:
        number = _as_number(metrics[name])
        value = metrics[name] if number is None else number
        if isinstance(value, int | float | str | None) and name not in options.COLUMNS:
            added[str(name)] = value
        elif name not in unfit_names:
            unfit_names.add(name)
            warnings.warn(
                f"progress.metrics[{name!r}] gets no column: a column takes one number or "
                "text, under any name but format_version.",
                stacklevel=2,
            )
    return added


def _as_number(value: Any) -> Any:
    array = np.asarray(value) if hasattr(value, "__float__") else np.zeros(0)
    is_real = array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"
    return array.item() + 0 if array.size == 1 and is_real else None  # A flag counts as 0 or 1.


def _mean(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None
