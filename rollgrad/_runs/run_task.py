"""The task that a run began on, which it may not be resumed without."""

import pathlib
from typing import Any

from rollgrad._batches import description
from rollgrad._runs import run_folder
from rollgrad._runs.blueprint import Blueprint
from rollgrad._support import value_texts
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.policies import PolicyLike

# `n_slots`; `environments`, a description for each kind of them; and one of all `around` them.
Task = dict[str, Any]


def describe(env: BatchEnv, policy: PolicyLike, spec: EnvSpec) -> Task:
    wrappers = env.batch_wrappers[::-1]
    around: description.Texts = {
        "batch wrappers": ", ".join(type(each).__name__ for each in wrappers) or "none",
        "env_spec": type(spec).__name__,
    }
    names = [type(each).__name__ for each in wrappers]
    for index, (name, wrapper) in enumerate(zip(names, wrappers, strict=True)):
        around[f"{name}{'+' * names[:index].count(name)}'s argument"] = wrapper.batch_arguments
    # The checkpoint has only the weights, so a policy must come with the same normaliser.
    held = getattr(getattr(policy, "env_interface", None), "normalizations", ())
    around["normaliser inside the policy"] = value_texts.text_of(held) if held else "none"
    return {"n_slots": len(env), "environments": env.batch_core.texts(), "around": around}


def of_policy_file(folder: pathlib.Path) -> Task:
    """Returns what is known of a run whose checkpoint holds no task."""
    path = folder / run_folder.POLICY
    try:
        stored = Blueprint.read(path)
    except ValueError:  # The checkpoint is the truth, and the policy is written again from it.
        stored = None
    known = [description.texts_of_origin(stored.origin)] if stored and stored.origin else []
    return {"n_slots": None, "environments": known, "around": {}}


def as_read(stored: Any) -> Task:
    """Returns a task that came from JSON, or raises if it has another form."""
    environments, around = list(map(dict, stored["environments"])), dict(stored["around"])
    return {"n_slots": stored["n_slots"], "environments": environments, "around": around}


def check_same(folder: pathlib.Path, before: Task, now: Task) -> None:
    kinds = before["environments"], now["environments"]
    pairs = [*zip(*kinds, strict=False), (before["around"], now["around"])]
    if before["n_slots"] == now["n_slots"]:
        old, new = ({"number of different environments": len(each)} for each in kinds)
        pairs.append((old, new))
    for old, new in pairs:
        for name, was, is_now in description.differences(old, new):
            raise ValueError(
                f"The run in {folder} cannot be resumed with another {name}: it has {was}, and "
                f"this call has {is_now}. Start a new run for another task."
            )
