"""Checks and schedules of a learner's settings."""

import math
from typing import Any

from rollgrad._support import options
from rollgrad._support.options import Schedule
from rollgrad._tracing import protocols


def scheduled(setting: Schedule, share_done: float) -> float:
    """Returns a setting's value at this point of the run."""
    value = setting(share_done) if callable(setting) else setting
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"At {share_done:.3g} of the run a schedule gave {value!r}, not a number.")
    return float(value)


def check_settings(learner: Any) -> None:
    """Checks a dataclass's policy, and those of its fields that were declared with `option`."""
    table = options.of(type(learner))
    if "policy" in table and not protocols.capabilities_of(learner.policy).has_dist:
        raise TypeError("A learner needs a policy with get_dist(features); see policies.Policy.")
    values = {name: getattr(learner, name) for name in table}
    given = {
        name: value
        for name, value in values.items()
        if not (isinstance(value, options.PLAIN) and value == table[name].default)
    }
    for name, value in options.check_all(table, given).items():
        setattr(learner, name, value)
