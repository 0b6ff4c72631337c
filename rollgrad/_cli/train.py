"""usage: rollgrad train --env=ID --out=FOLDER [--flags]

Trains a policy. The folder gets policy.keras, metrics.csv, learning_curve.png, checkpoint.npz and
settings.flags, which --flagfile reads back. To go on: rollgrad train --out=FOLDER --resume
"""

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from absl import flags
from gymnasium import spaces

from rollgrad._cli import auto_backend, own_policy
from rollgrad._runs import run_code, run_folder, settings_flags
from rollgrad._runs import settings as settings_module
from rollgrad._runs.learner_choice import LearnerClass
from rollgrad._runs.options import SIZES
from rollgrad._runs.settings import Settings
from rollgrad._support import extras
from rollgrad._support.recipes import Recipe
from rollgrad.batch_env import BatchEnv

# Between the seeds of the roles' first weights, so that no two runs of a study share one.
_APART = 1_000_003
_INHERITED = (
    *("atari", "frame_stack", "normalize_observations", "normalize_pixels", "policy_inputs"),
    *settings_module.OF_BUILT_IN_POLICY,
)


def define_flags(flag_values: flags.FlagValues) -> None:
    settings_flags.define(flag_values)
    flags.DEFINE_string("out", None, "The run's folder.", flag_values)
    flags.DEFINE_boolean("resume", False, "Go on from the checkpoint in --out.", flag_values)
    flags.DEFINE_boolean("overwrite", False, "Replace the run in --out.", flag_values)
    flags.DEFINE_boolean("progress", True, "Draw a progress bar.", flag_values)


def own_learners(flag_values: flags.FlagValues) -> list[LearnerClass]:
    given = settings_flags.given(flag_values)
    if flag_values.resume and flag_values.out:
        given = _saved(pathlib.Path(flag_values.out).expanduser(), given) | given
    return learners_named(given)


def learners_named(given: Mapping[str, Any]) -> list[LearnerClass]:
    """Imports the class that `--learner` names, if it is among these settings."""
    if not given.get("learner"):
        return []
    named = Settings(learner=given["learner"], imports=given.get("imports", ()))
    return [settings_module.learner_of(named)]


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    if arguments:
        raise ValueError(f"Unexpected argument {arguments[0]!r}. Write flags as --name=value.")
    if not flag_values.out:
        raise ValueError("Name a folder for the run, as in --out=runs/cartpole.")
    out = pathlib.Path(flag_values.out).expanduser()
    mode = {"resume": flag_values.resume, "overwrite": flag_values.overwrite}
    run_folder.check(out, **mode)
    given = settings_flags.given(flag_values)
    given = _resumed(out, given) if flag_values.resume else given
    rows = make_run(given, out, **mode, progress=flag_values.progress)
    last, returns = rows[-1], [row["mean_return"] for row in rows if row["n_episodes"]]
    outcome = f"Mean return {returns[-1]:.6g}" if returns else "No episode has ended"
    print(
        f"{outcome} after {last['iteration']} iterations and "
        f"{last['env_steps']:,} steps, in {last['wall_time']:.1f} s. The run is in {out}."
    )


def make_run(
    given: Mapping[str, Any], out: pathlib.Path, *, resume: bool, overwrite: bool, progress: bool
) -> list[dict[str, Any]]:
    """Trains with these settings, and returns the metrics."""
    with (
        prepared(given, out, resume=resume) as (settings, trainer),
        run_folder.claim(out, resume=resume, overwrite=overwrite) as claim,
    ):
        trainer.resume_from(claim.folder, as_flags=True)
        settings_flags.write(settings, claim.folder)
        return trainer.run(claim, (), progress).metrics


@contextlib.contextmanager
def prepared(
    given: Mapping[str, Any], out: pathlib.Path | None = None, *, resume: bool = False
) -> Iterator[tuple[Settings, Any]]:
    """Yields the full settings and the trainer, with all of it checked and no file written."""
    # The environments come before the learner, so that a wrong id need not wait for TensorFlow.
    if given.get("init_from") and not (resume and out and (out / run_folder.SETTINGS).exists()):
        named = {name: value for name, value in given.items() if value is not None}
        given = _inherited(given["init_from"]) | named
    settings = settings_module.as_given(given)
    if settings.tensorboard:
        extras.import_extra("tensorboard", "tensorboard")
    if settings.backend == "auto":
        given = {**given, "backend": auto_backend.choose(settings)}
        settings = settings_module.as_given(given)
    monitor_dir = out / run_folder.MONITOR if out and settings.monitor else None
    with settings_module.make_raw_env(settings, monitor_dir=monitor_dir) as raw_env:
        from rollgrad.training.trainer import Trainer

        settings = settings_module.resolve(given, raw_env.action_space)
        env = settings_module.add_normalizer(raw_env, settings)
        trainer = Trainer(
            env,
            make_policies(env, settings, out if resume else None),
            settings_module.keywords(settings),
            learner=settings.learner,
            seed=settings.seed,
            resumes=out if resume else None,
        )
        trainer.check_can_be_saved()
        chosen = {name: getattr(trainer.options, name) for name in (*SIZES, "group_size")}
        chosen["value_activation"] = trainer.value_activation
        yield dataclasses.replace(settings, **chosen), trainer


def make_policies(env: BatchEnv, settings: Settings, resumed: pathlib.Path | None) -> Any:
    """Returns one policy; or, for an environment with several roles, a dict with one for each."""
    if len(env.roles) < 2:
        return make_policy(env, settings, resumed)
    team = {}
    for index, role in enumerate(env.roles):
        source = settings.init_from and str(run_folder.source_of(settings.init_from, role))
        own = dataclasses.replace(settings, seed=settings.seed + index * _APART, init_from=source)
        team[role] = make_policy(
            env.of_role(role), own, resumed and run_folder.of_role(resumed, role)
        )
    return team


def make_policy(env: BatchEnv, settings: Settings, resumed: pathlib.Path | None = None) -> Any:
    import keras

    from rollgrad import policies

    keras.utils.set_random_seed(settings.seed % 2**32)
    if settings.init_from and not settings_module.names_a_policy(settings):
        from rollgrad._runs.warm_starts import WarmStart

        policy = WarmStart(settings.init_from, resumed).policy
        own_policy.check_inputs(policy, settings.policy_inputs)
        return policy
    if settings.policy:
        return own_policy.make(Recipe.parse(settings.policy), env, settings.policy_inputs)
    options: dict[str, Any] = {}
    if isinstance(env.action_space, spaces.Box) and not settings.fixed_std:
        options["per_dimension_std"] = True
    return policies.make_policy(
        env,
        inputs=settings.policy_inputs or None,
        hidden_sizes=settings_module.hidden_sizes(settings),
        activation=settings.activation,
        recurrent=settings.recurrent,
        init_std=settings.init_std or settings_module.STD,
        fixed_std=settings.fixed_std,
        squash=settings.squash,
        # Small first outputs start each choice about equally likely, and each mean near 0.
        layer_arguments={"kernel_initializer": keras.initializers.Orthogonal(0.01)},
        **options,
    )


def _inherited(init_from: str) -> dict[str, Any]:
    """Returns those settings of an earlier run that its policy depends on. They import nothing."""
    folder = pathlib.Path(init_from).expanduser()
    folder = folder if folder.is_dir() else folder.parent
    folder = folder.parent if folder.name == run_folder.SNAPSHOTS else folder
    saved = settings_flags.read(folder) if (folder / run_folder.SETTINGS).exists() else {}
    if not saved.get("fixed_std"):
        saved.pop("init_std", None)  # It was only where that policy began.
    return {name: saved[name] for name in _INHERITED if name in saved}


def _saved(out: pathlib.Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of any run in `out`, if it is safe to import what they name."""
    saved = settings_flags.read(out) if (out / run_folder.SETTINGS).exists() else {}
    run_code.check(out, run_code.modules_named(saved), allowed=run_code.modules_named(given))
    return saved


def _resumed(out: pathlib.Path, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's settings with those given. The trainer compares the learner's options."""
    if not (saved := _saved(out, given)):
        if "env" not in given:
            raise FileNotFoundError(f"{out} has no {run_folder.SETTINGS}, so no run to resume.")
        return given
    imports = {"imports": (*saved.get("imports", ()), *given.get("imports", ()))}
    saved = settings_flags.read(out, learners_named(saved | imports))
    try:
        before = settings_module.resolve(saved | imports)
    except ValueError as error:
        raise ValueError(f"{out / run_folder.SETTINGS}: {error}") from None
    after = settings_module.as_given({**vars(before), **given})
    for name in settings_module.differences(before, after):
        if not settings_module.TABLE[name].may_change:
            old, new = getattr(before, name), getattr(after, name)
            run_folder.refuse_to_resume(out, f"--{name}", old, new)
    if {"iterations", "total_steps"} & given.keys():
        saved |= {"iterations": None, "total_steps": None}
    if "backend" in given:
        saved["n_workers"] = None
    return saved | given | imports
