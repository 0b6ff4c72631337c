"""usage: rollgrad study --env=ID --out=FOLDER --seeds=N [--vary=FLAG=A,B]... [--flags]

Trains a run for each seed and each combination of the varied values, side by side, and compares
them. The runs go to FOLDER/<arm>/seed-<n>. The same command again does only what is missing, and
may have more seeds or values. The exit status is 1 if a run failed.

  rollgrad study --env=CartPole-v1 --seeds=10 --vary=baseline=none,leave_one_out --out=runs/study
"""

import functools
import pathlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from rollgrad._cli import train, varied_flags
from rollgrad._runs import run_folder, settings_flags
from rollgrad._runs.learner_choice import LearnerClass
from rollgrad._runs.options import SIZES
from rollgrad._runs.settings import STD
from rollgrad._runs.study_folder import StudyPlan
from rollgrad._support import checks


def define_flags(flag_values: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": flag_values}
    flags.DEFINE_string("out", None, "The study's folder.", **own)
    flags.DEFINE_integer("seeds", 10, "Runs in each arm, from --seed on.", **own)
    flags.DEFINE_multi_string(
        "vary",
        None,
        "FLAG=A,B,...: one of the flags below, and its values. Put a value with commas in brackets "
        "or quotes",
        **own,
    )
    flags.DEFINE_integer("jobs", None, "Runs at once; by default one for each core.", **own)
    flags.DEFINE_string("address", None, "Of a Ray cluster to run on, or auto.", **own)
    flags.DEFINE_boolean("resume", True, "A study always goes on from what is there.", **own)
    flags.DEFINE_boolean(
        "allow_changes", False, "Go on although a module of yours has been edited.", **own
    )
    flags.DEFINE_boolean("progress", True, "Draw a progress bar.", **own)
    settings_flags.define(flag_values)


def own_learners(flag_values: flags.FlagValues) -> list[LearnerClass]:
    return varied_flags.own_learners(flag_values.vary or (), settings_flags.given(flag_values))


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> int:
    if arguments:
        raise ValueError(f"Unexpected argument {arguments[0]!r}. Write flags as --name=value.")
    if not flag_values.out:
        raise ValueError("Name a folder for the study, as in --out=runs/study.")
    if not flag_values.resume:
        raise ValueError("A study replaces nothing. To start again, delete its folder.")
    shared = settings_flags.given(flag_values)
    first = shared.pop("seed", 0)
    vary = varied_flags.parse(flag_values.vary or (), shared)
    if both := [name for name in vary if name in shared]:  # As after --flagfile=settings.flags.
        warnings.warn(f"--vary replaces the given {', '.join(both)}.", stacklevel=1)
    from rollgrad import studies

    study = studies.run(
        _as_it_began(pathlib.Path(flag_values.out).expanduser(), {*shared, *vary}),
        flag_values.out,
        seeds=range(first, first + checks.check_count("seeds", flag_values.seeds)),
        vary=vary,
        settings={name: value for name, value in shared.items() if name not in vary},
        jobs=flag_values.jobs,
        address=flag_values.address,
        check=_check_arm,
        progress=flag_values.progress,
        allow_changes=flag_values.allow_changes,
    )
    print(study.compare())
    print(f"The runs are in {flag_values.out}.")
    return int(bool(study.failures))


def train_one(out: pathlib.Path, seed: int, resume: bool, **given: Any) -> None:
    """Makes one run of a study. Its name stands in each study.json, so it must stay."""
    settings = {**_on_one_core(given), "seed": seed}
    train.make_run(settings, out, resume=resume, overwrite=False, progress=False)


def _check_arm(**given: Any) -> None:
    with train.prepared(_on_one_core(given)):
        pass


def _on_one_core(given: dict[str, Any]) -> dict[str, Any]:
    """The other jobs have the other cores."""
    is_open = given.get("backend", "auto") == "auto" and given.get("scoring") != "workers"
    return given | {"backend": "serial"} if is_open else given


def _as_it_began(folder: pathlib.Path, named: set[str]) -> Callable[..., None]:
    """Returns `train_one`, with PPO's earlier defaults if the study's runs were made with those."""
    kept: dict[str, Any] = {}
    plan = StudyPlan.read(folder)
    for runs in plan.runs(folder).values() if plan else ():
        begun = (settings_flags.read(x) for x in runs if (x / run_folder.SETTINGS).exists())
        saved = next(begun, {})
        # A run with today's defaults always stores this one.
        if saved.get("algorithm") != "ppo" or "value_activation" in saved:
            continue
        if named.isdisjoint(SIZES) and "steps_per_iteration" in saved:
            kept["steps_per_iteration"] = saved["steps_per_iteration"]
        if "value_activation" not in named:
            kept["value_activation"] = "tanh"
        is_learned = not (saved.get("fixed_std") or saved.get("squash"))
        if "init_std" not in named and is_learned and saved.get("init_std") == STD:
            kept["init_std"] = STD

    @functools.wraps(train_one)
    def with_those(out: pathlib.Path, seed: int, resume: bool, **given: Any) -> None:
        train_one(out, seed, resume, **(kept if given.get("algorithm") == "ppo" else {}), **given)

    return with_those if kept else train_one
