"""usage: rollgrad evaluate RUN [--flags]

Measures the raw return of the policy in a run's folder. With --reward_threshold, the exit status
is 1 if the mean falls short of it.
"""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

from rollgrad._cli import run_flags


def define_flags(flag_values: flags.FlagValues) -> None:
    run_flags.define(flag_values, n_episodes=100)
    flags.DEFINE_float("reward_threshold", None, "The least mean return.", flag_values=flag_values)
    flags.DEFINE_string("backend", "serial", "Where the environments run.", flag_values)
    flags.DEFINE_integer("n_workers", None, "By default one for each core.", 1, None, flag_values)
    flags.DEFINE_list(
        "info_keywords",
        None,
        "Entries of each episode's last info; by default the run's.",
        flag_values,
    )
    flags.DEFINE_boolean("json", False, "Print JSON, with every episode.", flag_values)


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> int:
    threshold = flag_values.reward_threshold
    if threshold is not None and math.isnan(threshold):
        raise ValueError("reward_threshold must be a number, got NaN.")
    with run_flags.load(
        flag_values,
        arguments,
        takes_roles=True,
        backend=flag_values.backend,
        n_workers=flag_values.n_workers,
    ) as saved:
        from rollgrad import evaluation

        result = evaluation.evaluate_policy(
            saved.policy,
            saved.env,
            info_keywords=flag_values.info_keywords or saved.settings.info_keywords,
            **run_flags.episode_options(flag_values, saved),
        )
    results = run_flags.by_role(result)
    if flag_values.json:
        summaries = {role: _as_json(each) for role, each in results.items()}
        print(json.dumps(summaries.get("", summaries)))
    else:
        for role, each in results.items():
            print(f"{', '.join(filter(None, (saved.settings.env, role)))}: {each}")
    if threshold is not None and any(each.mean < threshold for each in results.values()):
        print(f"rollgrad evaluate: the mean return is below {threshold:g}.", file=sys.stderr)
        return 1
    return 0


def _as_json(result: Any) -> dict[str, Any]:
    interval = result.interval if math.isfinite(result.interval[0]) else None
    summary = {"mean": result.mean, "stderr": result.stderr, "interval": interval}
    episodes = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}
    infos = {
        name: [None if math.isnan(each) else each for each in values.tolist()]
        for name, values in result.infos.items()
    }
    return summary | episodes | ({"infos": infos} if infos else {})
