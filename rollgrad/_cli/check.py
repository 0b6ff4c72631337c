"""usage: rollgrad check [RUN] [--flags]

Checks a loss: REINFORCE with the given options, or your own with --loss=module:function.

  rollgrad check --baseline=leave_one_out    against the exact gradient of a small task
  rollgrad check --env=CartPole-v1           autodiff, padding, score and flow, with a new policy
  rollgrad check runs/cartpole               the same, with the run's policy
  rollgrad check runs/cartpole --noise       signal to noise against batch size

The exit status is 1 unless the estimator is consistent, or all the checks pass.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from absl import flags

from rollgrad._cli import own_policy, run_flags
from rollgrad._runs import settings
from rollgrad._support.errors import message_of
from rollgrad._support.recipes import Recipe

_TASKS = {
    "delayed_reward": "delayed_reward_mdp",
    "random_mdp": "random_mdp",
    "linear_quadratic": "LinearQuadratic",
    "clipped_bandit": "ClippedBandit",
}
_OBJECTIVE_FLAGS = ("baseline", "whiten", "time_discount", "entropy_weight", "reduction")
_TASK_FLAGS = ("task", "n_batches", "tolerance")
_N_ENVS = 8


def define_flags(flag_values: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": flag_values}
    flags.DEFINE_string("loss", None, "module:function, of what the collector returns.", **own)
    flags.DEFINE_float("discount", 1.0, "Of the return.", 0, 1, **own)
    flags.DEFINE_enum("baseline", "none", ["none", "mean", "leave_one_out"], "REINFORCE's.", **own)
    flags.DEFINE_boolean("whiten", False, "Whiten REINFORCE's weights.", **own)
    flags.DEFINE_boolean("time_discount", True, "Weigh step t by discount**t.", **own)
    flags.DEFINE_float("entropy_weight", 0.0, "Of REINFORCE's entropy bonus.", **own)
    flags.DEFINE_enum("reduction", "mean", ["mean", "sum", "step_mean"], "REINFORCE's.", **own)
    flags.DEFINE_enum("task", "delayed_reward", list(_TASKS), "With an exact gradient.", **own)
    flags.DEFINE_integer("n_batches", None, "For a task; by default until a verdict.", 2, **own)
    flags.DEFINE_float("tolerance", 0.1, "For a task: the relative bias allowed.", **own)
    flags.DEFINE_string("env", None, "A Gymnasium id, in place of a task or the run's own.", **own)
    run_flags.define_own_classes(
        flag_values, "module:Class(arguments) of a new policy; with a run, where its class is."
    )
    flags.DEFINE_integer("max_steps", None, "Where its episodes are truncated.", 1, **own)
    flags.DEFINE_boolean("use_action_masks", None, "By default as the run did, or true.", **own)
    flags.DEFINE_boolean("noise", False, "Measure signal to noise there instead.", **own)
    flags.DEFINE_float("wanted_cosine", 0.9, "With --noise: find the batch size for it.", **own)
    flags.DEFINE_integer("n_trajectories", None, "In a batch; with --noise, for a size.", 1, **own)
    flags.DEFINE_integer("seed", 0, "Decides the episodes.", 0, **own)
    flags.DEFINE_string("out", None, "Save the report as .html, .png, .svg or .pdf.", **own)


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> int:
    on_a_task = not arguments and flag_values.env is None
    _check_combination(flag_values, arguments, on_a_task)
    from rollgrad._reports import reports

    run_flags.import_modules(flag_values)
    if flag_values.out is not None:
        reports.check_file_name(flag_values.out)
    report = _check_on_task(flag_values) if on_a_task else _check_on_env(flag_values, arguments)
    print(report)
    if flag_values.out is not None:
        report.save(flag_values.out)
    return 0 if flag_values.noise or report.passed else 1


def _check_combination(values: flags.FlagValues, arguments: Sequence[str], on_a_task: bool) -> None:
    def refuse(names: Iterable[str], reason: str) -> None:
        for name in names:
            if values[name].value != values[name].default:
                raise ValueError(f"--{name} {reason}.")

    if len(arguments) > 1:
        raise ValueError(f"Give the folder of at most one run; got {arguments}.")
    if values.loss is not None:
        refuse(_OBJECTIVE_FLAGS, "is an option of REINFORCE, which --loss replaces")
    if not values.noise:
        refuse(["wanted_cosine"], "needs --noise")
    if on_a_task:
        refuse(
            ["noise", "max_steps", "wrapper", "use_action_masks"], "needs a run's folder or --env"
        )
    else:
        refuse(_TASK_FLAGS, "needs an exact gradient: leave out --env and the run")


def _check_on_task(values: flags.FlagValues) -> Any:
    loss_fn = _loss(values)
    from rollgrad import gradient_checks

    task = getattr(gradient_checks, _TASKS[values.task])()
    return gradient_checks.check_estimator(
        loss_fn,
        task=task,
        policy=_new_policy(task, values) if values.policy else None,
        progress=sys.stderr.isatty(),
        **_given(values, "discount", "n_trajectories", "n_batches", "tolerance", "seed"),
    )


def _check_on_env(values: flags.FlagValues, arguments: Sequence[str]) -> Any:
    options = _given(values, "n_trajectories", "max_steps", "use_action_masks", "seed")
    with contextlib.ExitStack() as stack:
        if arguments:
            saved = stack.enter_context(run_flags.load(values, arguments))
            env, policy = saved.env, saved.policy
            options["use_action_masks"] = run_flags.uses_masks(values, saved)
            if values.noise:
                options["max_steps"] = run_flags.max_steps(values, saved)
        else:
            named = {"env": values.env, "n_envs": _N_ENVS, "wrapper": values.wrapper or ()}
            here = settings.as_given({**named, "backend": "serial"})
            env = stack.enter_context(settings.make_raw_env(here))
            policy = _new_policy(env, values)
        loss_fn = _loss(values)
        from rollgrad import gradient_checks

        if not values.noise:
            return gradient_checks.check_policy(env, policy, loss_fn, **options)
        options.update(wanted_cosine=values.wanted_cosine, progress=sys.stderr.isatty())
        return gradient_checks.measure_signal_to_noise(env, policy, loss_fn, **options)


def _new_policy(env: Any, values: flags.FlagValues) -> Any:
    import keras

    from rollgrad import policies

    keras.utils.set_random_seed(values.seed % 2**32)
    if values.policy:
        return own_policy.make(Recipe.parse(values.policy), env)
    return policies.make_policy(env, hidden_sizes=(64, 64))


def _loss(values: flags.FlagValues) -> Any:
    if values.loss is not None:
        return _import_function(values.loss)
    from rollgrad import gradient_checks

    options = _given(values, *_OBJECTIVE_FLAGS)
    options["time_discount"] = values.discount if values.time_discount else None
    return gradient_checks.reinforce_loss(values.discount, **options)


def _import_function(name: str) -> Any:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"--loss={name} cannot be imported: {message_of(error)}") from None
    if not callable(function):
        raise ValueError(f"--loss must name a function, as in my_module:my_loss; got {name}.")
    return function


def _given(values: flags.FlagValues, *names: str) -> dict[str, Any]:
    return {name: values[name].value for name in names if values[name].value is not None}
