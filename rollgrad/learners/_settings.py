"""Checks and schedules of a learner's settings."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from rollgrad._core import hyperparameters
from rollgrad.policies import protocols

Schedule: TypeAlias = float | Callable[[float], float]
"""A number, or a function of `context.share_done` that gives one."""


def scheduled(setting: Schedule, share_done: float) -> float:
    """Returns a setting's value at this point of the run."""
    value = setting(share_done) if callable(setting) else setting
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"At {share_done:.3g} of the run a schedule gave {value!r}, not a number.")
    return float(value)


def check_settings(learner: Any) -> None:
    """Checks the fields of a dataclass that are named as the trainer's options, and its policy."""
    fields = {field.name: field for field in dataclasses.fields(learner)}
    if "policy" in fields and not protocols.capabilities_of(learner.policy).has_dist:
        raise TypeError("A learner needs a policy with get_dist(features); see policies.Policy.")
    for name, field in fields.items():
        if (value := getattr(learner, name)) is not field.default:
            setattr(learner, name, hyperparameters.check(name, value))
    if not isinstance(getattr(learner, "optimizer", ""), str):
        for name in {"learning_rate", "anneal"} & fields.keys():
            if getattr(learner, name) != fields[name].default:
                raise ValueError("With an optimizer of your own, set the learning rate there.")
