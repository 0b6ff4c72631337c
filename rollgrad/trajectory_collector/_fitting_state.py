"""Checks that a stored state of open episodes is whole, and fits a batch and a policy."""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._acting import replay
from rollgrad._acting.open_episodes import OpenEpisodes
from rollgrad._core import spaces, trees
from rollgrad.batch_env import BatchEnv
from rollgrad.policies.view import PolicyView


def check(opened: OpenEpisodes, env: BatchEnv, view: PolicyView) -> None:
    """Raises a `KeyError` with the name of a missing array, or a `ValueError`."""
    state = opened.get_state()
    if not opened.standing:
        return
    one, observations = np.zeros(1), spaces.zeros(env.observation_space, 1)
    # By name, what has the leaves that it must start with. `...` stands for any shape.
    needed: dict[str, Any] = {"memory": tuple(tf.nest.flatten(view.initial_state(1)))}
    if opened.are_in_graph:
        needed |= {"counts": (one, one), "lanes": (..., observations)}
    else:
        needed |= {
            "counts": (one,) * len(replay.Counts._fields),
            "observations": observations,
            "raw_observations": spaces.zeros(env.batch_core.layout.observation_space, 1),
            "actions": trees.map_leaves(lambda _: ..., spaces.as_tree(env.action_space)),
            "masks": ... if state["counts/4"].any() else None,
        }
    for name, tree in needed.items():
        for index, leaf in enumerate(trees.leaves(tree)):
            found = state[key := f"{name}/{index}"].shape[1:]
            if leaf is not ... and found != tuple(leaf.shape[1:]):
                raise ValueError(f"{key} has rows of shape {found}, not {tuple(leaf.shape[1:])}")
