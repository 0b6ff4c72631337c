"""The state of a whole batch as one tree of arrays: a checkpoint's `env`.

| branch | holds |
|---|---|
| `wrappers` | each batch wrapper's state, by its depth from the outside |
| `layers` | the state of the environments' own wrappers, with a row for each slot |
| `settings` | what has been set from outside, as JSON |
| `flag_names`, `n_seeds_drawn` | as in the batch's core |
| `statistics` | in place of `layers`: only running statistics, which fit other wrappers too |
"""

import collections
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends import attributes, member_state
from rollgrad._batches.batch import BatchEnv
from rollgrad._batches.changes import Changes, Setting
from rollgrad._batches.core import Core
from rollgrad._spaces import json_values
from rollgrad._support import checks, state
from rollgrad._support.state import State
from rollgrad._support.trees import Arrays

# What a tree of another form leads to.
_MALFORMED = (LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def of(env: BatchEnv) -> State:
    """Returns a copy of all that lasts in a batch and its wrappers, but for open episodes."""
    core = env.batch_core
    changes = core.changes()
    tree = {
        "wrappers": {str(depth): state.of(each) for depth, each in enumerate(env.batch_wrappers)},
        "n_seeds_drawn": np.array(core.seeds.n_drawn),
        **settings_as_state(changes.settings, len(env)),
    }
    if any(changes.layers):
        tree["layers"] = _stacked(changes.layers)
    if core.flag_names:
        tree["flag_names"] = np.array(sorted(core.flag_names))
    return tree


def restore(env: BatchEnv, tree: State) -> None:
    """Puts back what `of` gave, in a batch that was made in the same way.

    In a larger batch the slots repeat. A setting that the tree lacks stays as it is.

    Raises:
        ValueError: If the tree does not fit, or needs a value that it could not hold.
    """
    core = env.batch_core
    try:
        wrappers = dict(tree.get("wrappers", {}))
        states = [wrappers.pop(str(depth), {}) for depth in range(len(env.batch_wrappers))]
        if wrappers:
            raise ValueError(f"It has more batch wrappers than this batch's {len(states)}.")
        n_drawn = np.asarray(tree.get("n_seeds_drawn", core.seeds.n_drawn)).item()
        checks.check_count("The count of seeds", n_drawn, minimum=0)
        changes = _changes_in(tree, core)
        for wrapper, its_state in zip(env.batch_wrappers, states, strict=True):
            state.restore(wrapper, its_state)
        core.catch_up(changes)
        write_statistics(core, tree.get("statistics", {}))
    except _MALFORMED as error:
        raise ValueError(f"The batch's state does not fit it: {error!r}") from None
    core.seeds.n_drawn = n_drawn
    core.flag_names.clear()
    core.flag_names.update(map(str, np.ravel(tree.get("flag_names", ()))))


def read_statistics(core: Core, indices: Any = None) -> Arrays:
    """Returns the environments' running statistics, with a row for each slot that has them."""
    rows = collections.defaultdict(list)
    for of_slot in core.apply(indices, member_state.read_statistics):
        for name, values in of_slot.items():
            rows[name].append(values)
    return {name: np.stack(np.broadcast_arrays(*each)) for name, each in rows.items()}


def write_statistics(core: Core, statistics: Arrays) -> None:
    """Puts back what `read_statistics` gave. In a larger batch, the rows repeat."""
    if not statistics:
        return
    if not all(each.ndim and len(each) for each in statistics.values()):
        raise ValueError("The running statistics need a row for each slot.")
    n_used = collections.Counter[str]()
    for slot, present in enumerate(core.apply(None, member_state.read_statistics)):
        names = present.keys() & statistics.keys()
        rows = {name: statistics[name][n_used[name] % len(statistics[name])] for name in names}
        n_used.update(names)
        core.apply(slot, functools.partial(member_state.write_statistics, rows))


def settings_as_state(settings: Sequence[Setting], n_slots: int) -> State:
    """Returns the branch `settings`, if there are any."""
    if not settings:
        return {}
    listed = [vars(each) | {"value": json_values.dump(each.value)} for each in settings]
    return {"settings": state.as_leaf({"n_slots": n_slots, "settings": listed})}


def settings_in(tree: State, n_slots: int) -> list[Setting]:
    """The inverse of `settings_as_state`, for a batch of any size. A missing value is `...`."""
    if "settings" not in tree:
        return []
    stored, found = state.from_leaf(tree["settings"]), []
    n_stored = checks.check_count("n_slots", stored["n_slots"])
    for each in stored["settings"]:
        slots = np.flatnonzero(np.isin(np.arange(n_slots) % n_stored, each["slots"]))
        layer = None if each["layer"] is None else str(each["layer"])
        value = json_values.load(each["value"])
        found.append(Setting(str(each["name"]), tuple(slots.tolist()), layer, value))
    return [each for each in found if each.slots]


def _changes_in(tree: State, core: Core) -> Changes:
    n_slots = core.layout.n_slots
    changes, present, stored = Changes(), core.changes().settings, settings_in(tree, n_slots)
    for setting in stored if _as_compared(present) != _as_compared(stored) else ():
        if setting.value is not ...:
            if setting.layer is None:
                check = functools.partial(attributes.check_settable, name=setting.name)
                core.apply(setting.slots, check)
            changes.add(setting)
        elif given := [each for each in present if each.name == setting.name]:
            for each in given:
                changes.add(each)
        else:
            raise ValueError(
                f"The environments' {setting.name} was set to a value that no file can hold. Call "
                f"set_attr({setting.name!r}, value) on the new batch first."
            )
    changes.set_layers(_unstacked(tree.get("layers", ()), n_slots))
    return changes


def _as_compared(settings: Sequence[Setting]) -> str:
    return json.dumps([(x.name, x.slots, x.layer, json_values.dump(x.value)) for x in settings])


def _stacked(by_slot: Sequence[State]) -> list[State]:
    """Joins the slots whose states have one outline, so that a file has few arrays."""
    rows = list(map(state.flatten, by_slot))
    alike: dict[Any, list[int]] = collections.defaultdict(list)
    for slot, row in enumerate(rows):
        alike[tuple((path, each.shape, each.dtype) for path, each in row.items())].append(slot)
    groups = []
    for outline, slots in alike.items():
        arrays = {path: np.stack([rows[slot][path] for slot in slots]) for path, *_ in outline}
        groups.append({"slots": np.array(slots), "rows": state.unflatten(arrays)})
    return groups


def _unstacked(groups: Sequence[Mapping[str, Any]], n_slots: int) -> list[State]:
    by_slot = {}
    for group in groups:
        arrays = state.flatten(group.get("rows", {}))
        for row, slot in enumerate(group["slots"].tolist()):
            by_slot[slot] = state.unflatten({path: x[row, ...] for path, x in arrays.items()})
    return [by_slot[slot % len(by_slot)] for slot in range(n_slots)] if by_slot else []
