"""usage: rollgrad compare [LABEL=]RUN... [--flags]

Prints the interquartile mean, mean and median of each label's runs, with intervals. RUN is a
study's folder, a run's folder or log, or a pattern in quotes for several. Those of
Stable-Baselines3 and RLlib are read too.

  rollgrad compare runs/study --out=table.tex --out=scores.pdf
  rollgrad compare "ours=runs/ppo-*" "SB3=logs/ppo-*"
"""

from collections.abc import Sequence
from typing import Any

from absl import flags

from rollgrad._cli import labelled_runs
from rollgrad.studies import run_search

_OPTIONS = ("metric", "x", "last", "failed_score", "confidence", "n_resamples", "seed")


def define_flags(flag_values: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": flag_values}
    flags.DEFINE_multi_string(
        "out",
        None,
        "Save the table as .md, .tex or .csv, the figure as .png, .svg or .pdf, or all as .html",
        **own,
    )
    flags.DEFINE_string("profiles", None, "Save the performance profiles in the same way.", **own)
    flags.DEFINE_string(
        "metric", None, "The column that scores a run: eval_return, or else mean_return.", **own
    )
    flags.DEFINE_string("x", "env_steps", "The column that counts a run's steps.", **own)
    flags.DEFINE_float("last", 0.1, "Average it over this last share of the steps.", 0, 1, **own)
    flags.DEFINE_multi_string(
        "normalize", None, "TASK=LOW,HIGH: the scores that count as 0 and 1", **own
    )
    flags.DEFINE_float("failed_score", None, "Count a failed or unfinished run as this.", **own)
    flags.DEFINE_float("confidence", 0.95, "The level of the intervals.", **own)
    flags.DEFINE_integer("n_resamples", 10_000, "Of the bootstrap.", **own)
    flags.DEFINE_integer("seed", 0, "Decides the resamples.", 0, **own)


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    from rollgrad import studies
    from rollgrad._reports import reports

    outs = flag_values.out or []
    for path in filter(None, [*outs, flag_values.profiles]):
        reports.check_file_name(path)
    options: dict[str, Any] = {name: flag_values[name].value for name in _OPTIONS}
    is_one_study = len(arguments) == 1 and run_search.arms_of(arguments[0])
    comparison = studies.compare(
        arguments[0] if is_one_study else labelled_runs.parse(arguments),
        normalize=flag_values.normalize and dict(map(_range_of_task, flag_values.normalize)),
        **options,
    )
    print(comparison)
    for path in outs:
        comparison.save(path)
    if flag_values.profiles:
        comparison.profiles().save(flag_values.profiles)


def _range_of_task(text: str) -> tuple[str, tuple[float, float]]:
    task, _, ends = text.rpartition("=")
    try:
        low, high = map(float, ends.split(","))
    except ValueError:
        raise ValueError(f"--normalize={text} should be like CartPole-v1=20,500.") from None
    return task.strip(), (low, high)
