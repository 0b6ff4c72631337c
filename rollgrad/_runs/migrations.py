"""Older checkpoints as today's. Nothing else in the trainer knows of their versions.

| before version | a checkpoint |
|---|---|
| 5 | had its options in one flat table, and the learner's variables by their place |
| 4 | left the task and Gymnasium's statistics to `policy.keras` |
| 3 | belongs to a run whose value network has no memory |
| 2 | belongs to a run with the first image networks, and left the best policy to its own file |
"""

import collections
import contextlib
import dataclasses
import pathlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from rollgrad._batches.description import texts_of_origin
from rollgrad._files import array_files
from rollgrad._runs import options, run_dials, run_folder, run_state
from rollgrad._runs.blueprint import Blueprint
from rollgrad._runs.learner_choice import StraightLine
from rollgrad._support import checks, state
from rollgrad._support.trees import Arrays
from rollgrad.learners import Descent, MinibatchUpdate

if TYPE_CHECKING:
    from rollgrad._runs.checkpoints import Checkpoint

_OWNERS = ("value_network", "optimizer", "learner")
# Stands in a learner's state for its `own`, until `with_named_variables` has seen the learner.
_BY_PLACE = "by_place"
# What a built-in learner did before these were options.
_LATER_SETTINGS = {"whiten": True, "baseline": "leave_one_out", "target_kl": None}
_OLD_DEFAULTS = {"max_steps": 10_000}
_RATE_OF_OPTIMIZER = "rate of its optimizer"


def upgraded(arrays: Arrays, stored: Any, folder: pathlib.Path) -> tuple[Arrays, Any]:
    """Returns a checkpoint's arrays, and the JSON of its `history`, as they are written today."""
    around = (stored.get("description", stored).get("task") or {}).get("around", {})
    if held := around.pop("normaliser inside the policy", None):
        around["wrappers inside the policy"] = "none" if held == "none" else "Normalize"
    if "options" not in stored:
        return arrays, stored
    began_in = stored.get("started_in", 1)
    checks.check_choice("started_in", began_in, range(1, 5))
    task = stored.get("task")
    if task is None:
        task, statistics = _left_to_policy_file(folder)
        arrays = arrays | array_files.with_prefix("running_statistics", statistics)
    best, has_evaluated = folder / run_folder.BEST_POLICY, bool(stored["evaluations"])
    if "best_policy" not in arrays and has_evaluated and best.exists():
        arrays = arrays | {"best_policy": np.frombuffer(best.read_bytes(), np.uint8)}
    flat = dict(stored["options"])
    description = {
        "options": {name: x for name, x in flat.items() if name in {*options.TABLE, "seed"}},
        "learner": flat.get("learner") or options.ALGORITHMS[flat["algorithm"] or "reinforce"],
        "dials": {"policy": {}, "learner": _settings_in(flat)},
        "task": task,
        "networks": {
            "adapt_to_images": began_in > 1,
            "critic_may_remember": began_in > 2 or "value_network/0" not in arrays,
        },
    }
    return _as_tree(arrays), stored | {"description": description, "arrays": []}


def with_old_defaults(given: Mapping[str, Any], stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the options that resume a run, which keeps a default that has changed since."""
    kept: dict[str, Any] = {name: x for name, x in _OLD_DEFAULTS.items() if stored.get(name) == x}
    if all(given.get(name) is None for name in options.SIZES):
        # The default depends on the batch too, and PPO's was once of whole episodes.
        kept |= {name: stored.get(name) for name in options.SIZES}
    return {**given, **{name: x for name, x in kept.items() if given.get(name) is None}}


def with_named_variables(
    saved: "Checkpoint", live: run_state.LivePart, rehearse: Callable[[], None]
) -> "Checkpoint":
    """Does the part of an upgrade that needs the learner: it gives its variables their paths."""
    if _BY_PLACE not in saved.state["learner"]:
        return saved
    stored = state.flatten(saved.state["learner"][_BY_PLACE])
    stored.pop("none")
    if stored.keys() - _by_place(live).keys():
        rehearse()
    by_place, by_path = _by_place(live), live.learner_variables()
    for name in sorted(stored.keys() ^ by_place.keys()):
        raise ValueError(f"Its {name} is {'unknown' if name in stored else 'missing'}.")
    values = {id(variable): stored[name] for name, variable in by_place.items()}
    # What the file never held stays as the learner has made it.
    own = {path: values.get(id(each), np.asarray(each.numpy())) for path, each in by_path.items()}
    learner = {"own": {"variables": own}, "dials": saved.state["learner"]["dials"]}
    if state.has_own(live.learner):
        for name, variable in by_place.items():
            variable.assign(stored[name])
        learner["own"] = state.of(live.learner)
    settings = dict(saved.description.dials["learner"])
    rate = getattr(getattr(live.learner, "optimizer", None), "learning_rate", None)
    at_start = settings.pop(_RATE_OF_OPTIMIZER)
    settings |= {run_dials.name_of_rate(path): at_start for path, x in by_path.items() if x is rate}
    dials = saved.description.dials | {"learner": settings}
    return dataclasses.replace(
        saved,
        state=saved.state | {"learner": learner},
        description=dataclasses.replace(saved.description, dials=dials),
    )


def _settings_in(flat: dict[str, Any]) -> run_dials.Values:
    """Returns the learner's settings; only its rate, if the caller had made the learner."""
    found = {_RATE_OF_OPTIMIZER: flat["learning_rate"]}
    if flat.get("learner"):
        return found
    # The optimiser's name was stored even if a Keras optimiser took its place.
    others = {*options.TABLE, "seed", "learner", "optimizer"}
    found |= _LATER_SETTINGS | {n: x for n, x in flat.items() if n not in others and x is not None}
    for name in ("clip", "entropy_weight"):
        if f"final_{name}" in found:
            found[name] = run_dials.described(StraightLine(found[name], found.pop(f"final_{name}")))
    return found | {"loss_fn": None if flat["algorithm"] else "a function"}


def _as_tree(arrays: Arrays) -> Arrays:
    try:
        n_drawn, *generators = state.from_leaf(arrays["random"])
    except run_state.MALFORMED as error:
        raise ValueError(f"its random state is unreadable ({error})") from None
    by_place = {owner: array_files.under_prefix(owner, arrays) for owner in _OWNERS}
    wrappers: dict[str, Arrays] = collections.defaultdict(dict)
    for path, array in array_files.under_prefix("wrappers", arrays).items():
        depth, _, name = path.partition("/")
        wrappers[depth][name] = array
    no_dials = state.as_leaf({})
    tree = {
        "policy": {"dials": no_dials},
        # An empty branch would vanish.
        "learner": {_BY_PLACE: by_place | {"none": np.zeros(0)}, "dials": no_dials},
        "env": {
            "wrappers": wrappers,
            "statistics": array_files.under_prefix("running_statistics", arrays),
            "flag_names": arrays.get("flag_names"),
            "n_seeds_drawn": np.array(n_drawn),
        },
        "random": state.as_leaf(generators),
    }
    unchanged = ("policy/", "segments/", "best_policy")
    return state.flatten(tree) | {n: x for n, x in arrays.items() if n.startswith(unchanged)}


def _left_to_policy_file(folder: pathlib.Path) -> tuple[dict[str, Any], Arrays]:
    """Returns what that file knows of the task, and one slot's running statistics."""
    stored = Blueprint()
    with contextlib.suppress(ValueError):  # A run can go on without its policy's file.
        stored = Blueprint.read(folder / run_folder.POLICY) or stored
    known = [texts_of_origin(stored.origin)] if stored.origin else []
    task: dict[str, Any] = {"n_slots": None, "environments": known, "around": {}}
    return task, stored.environments.get("statistics", {})


def _by_place(live: run_state.LivePart) -> dict[str, Any]:
    """Returns the learner's variables under the names that they had before version 5."""
    learner = live.learner
    declared = list(getattr(learner, "variables", ()))
    found = {x: list(getattr(getattr(learner, x, None), "variables", ())) for x in _OWNERS[:2]}
    held = getattr(learner, "__dict__", {}).values()
    others = [v for each in held if isinstance(each, keras.Optimizer) for v in each.variables]
    listed = set(map(id, declared))
    for each in held:
        if isinstance(each, Descent | MinibatchUpdate):
            now = each.optimizer.variables
            others += now if listed.intersection(map(id, now)) else []
    known = {id(x) for group in (live.policy_variables.values(), *found.values()) for x in group}
    found["learner"] = list({id(x): x for x in (*declared, *others) if id(x) not in known}.values())
    return {f"{owner}/{i}": x for owner, group in found.items() for i, x in enumerate(group)}
