"""Checks that a stored state of open episodes is whole, and fits a batch and a policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._acting import replay
from rollgrad._acting.open_episodes import OpenEpisodes
from rollgrad._spaces import spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import trees
from rollgrad._tracing.view import PolicyView
from rollgrad.batch_env import BatchEnv


def check(opened: OpenEpisodes, env: BatchEnv, views: Sequence[PolicyView], seen: Space) -> None:
    """Raises a `KeyError` with the name of a missing array, or a `ValueError`.

    `seen` is the space of the executor's observations.
    """
    state = opened.get_state()
    if not opened.standing:
        return
    count, flag = np.zeros(1, np.int64), np.zeros(1, bool)
    observations = spaces.zeros(seen, 1)
    # By name, rows like those of its first leaves. `...` stands for any.
    needed: dict[str, Any] = {
        "memory": tuple(map(np.array, tf.nest.flatten([each.initial_state(1) for each in views])))
    }
    if env.batch_layout.takes_turns:
        needed = {"counts": (count, count, flag)}
    elif opened.are_in_graph:
        needed |= {"counts": (count, count), "lanes": (..., observations)}
        needed["paces"] = np.zeros(1) if "paces" in opened.standing else None
    else:
        n_ticks = state["actions/0"].shape[1]
        actions = spaces.zeros(env.action_space, n_ticks)
        needed |= {
            "counts": replay.Counts(count, count, flag, count, flag),
            "observations": observations,
            "raw_observations": spaces.zeros(env.batch_core.layout.observation_space, 1),
            "actions": trees.map_leaves(lambda leaf: leaf[None], actions),
            "masks": ... if state["counts/4"].any() else None,
        }
    for name, tree in needed.items():
        for index, leaf in enumerate(trees.leaves(tree)):
            found = state[key := f"{name}/{index}"]
            if leaf is not ... and _form(found) != _form(leaf):
                raise ValueError(f"{key} has rows of {_form(found)}, and not of {_form(leaf)}")
    if any((counts < 0).any() for counts in opened.standing["counts"]):
        raise ValueError("some of its counts are negative")
    if not all(((paces >= 0) & (paces <= 1)).all() for paces in opened.standing.get("paces", ())):
        raise ValueError("some of its paces are not between 0 and 1")


def _form(rows: np.ndarray) -> str:
    return (
        f"{'whole' if rows.dtype.kind in 'biu' else 'real'} numbers in the shape {rows.shape[1:]}"
    )
