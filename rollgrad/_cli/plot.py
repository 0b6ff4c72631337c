"""usage: rollgrad plot [LABEL=]RUN... [--flags]

Draws learning curves. RUN is a study's folder, a run's folder or log, or a pattern in quotes for
several. Those of Stable-Baselines3 and RLlib are read too. A label gets one line, with a band:

  rollgrad plot "ppo=runs/ppo-*" "a2c=runs/a2c-*" --out=curves.png
"""

from collections.abc import Sequence
from typing import Any

from absl import flags

from rollgrad import training
from rollgrad._cli import labelled_runs

_OPTIONS = ("metric", "x", "confidence", "smooth", "title", "statistic")


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", "curves.png", "A .png, .svg, .pdf or .jpg file.", flag_values)
    flags.DEFINE_string("metric", "mean_return", "The column of metrics.csv to draw.", flag_values)
    flags.DEFINE_string("x", "env_steps", "The column to align the runs on.", flag_values)
    flags.DEFINE_float("confidence", 0.95, "The level of the bands.", flag_values=flag_values)
    flags.DEFINE_integer("smooth", 1, "Average each run over this many rows.", 1, None, flag_values)
    flags.DEFINE_string("title", None, "Above the plot.", flag_values)
    flags.DEFINE_enum(
        "statistic",
        "mean",
        ["mean", "iqm"],
        "Of a label's runs.",
        flag_values,
        case_sensitive=False,
    )


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    options: dict[str, Any] = {name: flag_values[name].value for name in _OPTIONS}
    training.plot_runs(labelled_runs.parse(arguments), flag_values.out, **options)
    print(flag_values.out)
