"""From `train`'s arguments to the learner that they pick."""

import dataclasses
import numbers
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrad import learners
from rollgrad._core import hyperparameters, spaces
from rollgrad._core.files import PathLike
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.learners import added_losses, value_networks
from rollgrad.policies import JoinedCNN, PolicyLike, SmallCNN, variables
from rollgrad.policies.view import PolicyView
from rollgrad.training import run_folder
from rollgrad.training._checkpoints import Checkpoint
from rollgrad.wrappers import Normalize

_BY_NAME: dict[str | None, Any] = {
    None: learners.Reinforce,
    "reinforce": learners.Reinforce,
    "a2c": learners.A2C,
    "ppo": learners.PPO,
    "trpo": learners.TRPO,
}


def check_given(learner: Any, policy: PolicyLike, others: Mapping[str, Any]) -> None:
    if isinstance(learner, type) or not callable(getattr(learner, "update", None)):
        raise TypeError(
            "learner must be an object with update(batch, context) and variables, such as "
            f"learners.PPO(policy); got {learner!r}."
        )
    if given := [name for name, value in others.items() if value is not None]:
        raise ValueError(f"{given[0]} does not apply to learner=, which has its own settings.")
    if getattr(learner, "policy", policy) is not policy:
        raise ValueError("The learner was made for another policy than the one that would act.")


def check_needs_no_observations(learner: Any, policy: PolicyLike, spec: EnvSpec) -> None:
    """Fetching them in each iteration would be slower than scoring in the parent."""
    example = spaces.example(spec.observation_space, 1)
    if getattr(learner, "needs_observations", not getattr(learner, "needs_tape", False)):
        cause = f"{type(learner).__name__} needs them in the parent, to score them or for values"
    elif added_losses.are_added(PolicyView(policy).at(spec), example):
        cause = "the policy's layers add losses, which need them in the parent"
    else:
        return
    raise ValueError(
        f'scoring="workers" keeps the observations in the workers, but {cause}. Use '
        'scoring="parent"; or REINFORCE without a value network, a loss_fn, or a learner with '
        "needs_tape."
    )


def make(
    policy: PolicyLike,
    spec: EnvSpec,
    options: Mapping[str, Any],
    objects: Mapping[str, Any],
    seed: int,
    resumes: PathLike | None,
) -> Any:
    """`objects` are those settings of a learner that no flag can give, or `None`."""
    kind = _BY_NAME[options["algorithm"]]
    names = {field.name for field in dataclasses.fields(kind)}
    settings = {name: options[name] for name in names if options.get(name) is not None}
    for name in hyperparameters.SCHEDULED:
        if options[f"final_{name}"] is not None:
            settings[name] = _straight_line(options[name], options[f"final_{name}"])
    has_critic = kind is not learners.Reinforce or options["baseline"] == "value"
    if objects["value_network"] is not None and not has_critic:
        raise ValueError(
            'value_network needs algorithm="a2c", "ppo" or "trpo", or baseline="value".'
        )
    if objects["extra_loss"] is not None and "extra_loss" not in names:
        raise ValueError('extra_loss needs algorithm="ppo".')
    if objects["optimizer"] is not None:
        del settings["learning_rate"], settings["anneal"]
    settings |= {name: value for name, value in objects.items() if value is not None}
    began_in = _began_in(resumes)
    if has_critic and objects["value_network"] is None and began_in in (1, 2):
        settings["value_network"] = value_networks.make(
            spec, policy, seed, joins_images=began_in > 1, may_remember=False
        )
    if began_in == 1:
        _match_version_1((policy, settings.get("value_network")))
    return kind(policy, **settings)


def hand_on_discount(learner: Any, env: BatchEnv, *, is_named: bool, is_new: bool) -> None:
    """Has each `Normalize` scale rewards for the returns that the learner learns from.

    Args:
        learner: Its attribute `discount` counts, if it has one.
        env: The batch.
        is_named: Whether the caller of `train` gave a discount.
        is_new: Whether the run is about to begin.
    """
    discount = getattr(learner, "discount", None)
    if not isinstance(discount, numbers.Real) or getattr(learner, "loss_fn", None) is not None:
        return
    is_chosen = is_named or discount != getattr(type(learner), "discount", None)
    for wrapper in env.batch_wrappers:
        if isinstance(wrapper, Normalize):
            wrapper.follow_discount(float(discount), must_agree=is_chosen and is_new)


def _straight_line(first: float, last: float) -> learners.Schedule:
    return lambda share_done: first + share_done * (last - first)


def _began_in(folder: PathLike | None) -> int:
    """Returns the format version in which a stored run began, or 0 if there is none."""
    path = None if folder is None else pathlib.Path(folder, run_folder.CHECKPOINT)
    return Checkpoint.read(path).started_in if path and path.exists() else 0


def _match_version_1(models: Sequence[Any]) -> None:
    """Gives a run that began in format version 1 the image networks that it began with."""
    for model in models:
        for layer in variables.layers_in(model):
            if isinstance(getattr(layer, "network", None), JoinedCNN):
                layer.drop_network()
        for layer in variables.layers_in(model):
            if isinstance(layer, SmallCNN):
                layer.act_as_in_version_1()
