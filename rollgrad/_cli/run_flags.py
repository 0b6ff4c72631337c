"""The flags of the commands that play a saved run's policy."""

import contextlib
from collections.abc import Sequence
from typing import Any

from absl import flags

from rollgrad._batches.backends import time_limits
from rollgrad._cli import own_policy
from rollgrad._runs import saved_runs, settings
from rollgrad._support import recipes
from rollgrad._support.recipes import Recipe


def define(flag_values: flags.FlagValues, *, n_episodes: int) -> None:
    flags.DEFINE_integer("n_episodes", n_episodes, "How many to run.", 1, None, flag_values)
    flags.DEFINE_integer("seed", 0, "Decides the episodes.", 0, None, flag_values)
    flags.DEFINE_integer("max_steps", None, "By default the run's own.", 1, None, flag_values)
    flags.DEFINE_boolean("deterministic", True, "Take the most likely action.", flag_values)
    flags.DEFINE_string("actor", "auto", settings.TABLE["actor"].help, flag_values)
    define_source(flag_values)


def define_source(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_boolean("best", False, "Use best_policy.keras, not the last.", flag_values)
    flags.DEFINE_integer("snapshot", None, "Use that of this iteration.", 0, None, flag_values)
    flags.DEFINE_string("env", None, "A Gymnasium id, in place of the run's own.", flag_values)
    flags.DEFINE_boolean("use_action_masks", None, "By default as the run did.", flag_values)
    define_own_classes(flag_values, "module:Class, where the class of the run's policy is.")


def define_own_classes(flag_values: flags.FlagValues, policy_help: str) -> None:
    flags.DEFINE_string("policy", None, policy_help, flag_values)
    flags.DEFINE_multi_string(
        "wrapper",
        None,
        "module:Class, or module:Class(arguments). It replaces the run's wrapper of that name, or "
        "is added.",
        flag_values,
    )
    flags.DEFINE_multi_string("import", None, settings.IMPORT_HELP, flag_values)


def import_modules(flag_values: flags.FlagValues) -> None:
    for module in flag_values["import"].value or ():
        recipes.import_module(module)


def load(
    flag_values: flags.FlagValues,
    arguments: Sequence[str],
    *,
    takes_roles: bool = False,
    **options: Any,
) -> saved_runs.SavedRun:
    if len(arguments) != 1:
        raise ValueError(f"Give the folder of one run, such as runs/cartpole; got {arguments}.")
    import_modules(flag_values)
    recipe = Recipe.parse(flag_values.policy) if flag_values.policy else None
    chosen: dict[str, Any] = {
        name: flag_values[name].value for name in ("best", "snapshot") if name in flag_values
    }
    saved = saved_runs.load_run(
        arguments[0],
        env=flag_values.env,
        wrappers=flag_values.wrapper or (),
        custom_objects=None if recipe is None else {recipe.name: own_policy.find(recipe)},
        **chosen | options,
    )
    with contextlib.ExitStack() as on_error:
        on_error.enter_context(saved)
        if isinstance(saved.policy, dict) and not takes_roles:
            raise ValueError(f"{arguments[0]} has a policy for each role, but this needs just one.")
        if recipe is not None:
            for policy in by_role(saved.policy).values():
                own_policy.check_is(policy, recipe)
        on_error.pop_all()
    return saved


def by_role(value: Any) -> dict[str, Any]:
    """Returns what a run has for each role; without roles, under the empty name."""
    return value if isinstance(value, dict) else {"": value}


def episode_options(flag_values: flags.FlagValues, saved: saved_runs.SavedRun) -> dict[str, Any]:
    return {
        "n_episodes": flag_values.n_episodes,
        "seed": flag_values.seed,
        "max_steps": max_steps(flag_values, saved),
        "deterministic": flag_values.deterministic,
        "actor": flag_values.actor,
        "use_action_masks": uses_masks(flag_values, saved),
    }


def max_steps(flag_values: flags.FlagValues, saved: saved_runs.SavedRun) -> int:
    return flag_values.max_steps or saved.settings.max_steps or time_limits.FOR_RUNS


def uses_masks(flag_values: flags.FlagValues, saved: saved_runs.SavedRun) -> bool:
    given = flag_values.use_action_masks
    return saved.settings.use_action_masks if given is None else given
