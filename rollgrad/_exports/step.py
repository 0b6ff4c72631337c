"""The one function that every export holds: from raw observations to the most likely actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._distributions import distributions
from rollgrad._spaces import action_masks, graph_spaces, spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs
from rollgrad._tracing.view import PolicyView, Snapshot

_N_MADE_UP = 64

# An episode's observations, and its masks if it has any.
Episode = tuple[Tree, np.ndarray | None]


class ExportedStep:
    """One step of a policy, as a graph from a flat list of inputs to one of outputs.

    Args:
        policy: One that applies its wrappers by itself, and has a trace.
        takes_masks: Add the input `action_mask`.
        observes_masks: Otherwise obey a mask in a Dict observation.

    Attributes:
        inputs: The names of the inputs.
        outputs: The names of the outputs.
        values: The policy's weights.
        graph: Takes those, and then the inputs.
    """

    def __init__(self, policy: Snapshot, *, takes_masks: bool, observes_masks: bool) -> None:
        self._policy, self._takes_masks, spec = policy, takes_masks, policy.spec
        self._observes_masks = observes_masks and action_masks.observations_hold_them(
            spec.observation_space, spec.action_space
        )
        self._observed, self._acted = map(
            spaces.as_tree, (spec.observation_space, spec.action_space)
        )
        self._form = policy.view.initial_state(1)
        self._first = list(map(np.asarray, tf.nest.flatten(self._form)))
        states = [f"state_{index}" for index in range(len(self._first))]
        self.inputs = [*_names(self._observed, "observation"), *states]
        if takes_masks:
            self.inputs.append("action_mask")
        self.outputs = [*_names(self._acted, "action"), *(f"next_{name}" for name in states)]
        for names in (self.inputs, self.outputs):
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two parts would both be named {twice[0]}. Rename a Dict's key.")
        self.values = [np.asarray(each.numpy()) for each in policy.values()]
        self._made_up = self._rows((spaces.varied(spec.observation_space, _N_MADE_UP), None))
        self.graph = policy.traced.graph(policy.view, self._step, graphs.any_rows((self._made_up,)))

    def cases(self, episodes: Sequence[Episode]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns inputs for these episodes and made-up rows, and the eager policy's outputs."""
        parts, n_states = [self._made_up], len(self._first)
        for episode in episodes:
            parts.append(rows := self._rows(episode))
            states = rows[len(rows) - self._takes_masks - n_states :][:n_states]
            for tick in range(1, len(rows[0])) if states else ():
                after = self.graph.flat([*self.values, *(x[tick - 1 : tick] for x in rows)])
                for state, value in zip(states, after[-n_states:], strict=True):
                    state[tick] = value[0]
        inputs = [np.concatenate(each) for each in zip(*parts, strict=True)]
        outputs = self._policy.eagerly(self._step)(list(map(tf.constant, inputs)))
        return inputs, list(map(np.asarray, outputs))

    def _rows(self, episode: Episode) -> list[np.ndarray]:
        """Returns its inputs, with the state of a first step in each row."""
        observations, masks = episode
        leaves = trees.leaves(
            trees.map_leaves(
                lambda leaf, x: np.asarray(x, leaf.dtype), self._observed, observations
            )
        )
        n_rows = len(leaves[0])
        if masks is None:
            masks = np.ones((n_rows, self._policy.spec.total_sampled_act_dim), bool)
        states = (np.zeros((n_rows, *each.shape[1:]), each.dtype) for each in self._first)
        return [*leaves, *states] + [masks] * self._takes_masks

    def _step(self, view: PolicyView, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        raw, offsets = trees.with_leaves((self._observed, tuple(self._first)), inputs)
        features = view.features_of(self._policy.spec).in_graph(trees.leaves(raw))
        state = tf.nest.pack_sequence_as(self._form, list(map(_moved, offsets, self._first)))
        dist, state = view.step(
            features, inputs[-1] if self._takes_masks else self._masks(raw), state
        )
        chosen = trees.with_keys_of(self._acted, distributions.choose(dist, deterministic=True)[0])
        actions = trees.map_leaves(graph_spaces.as_action, self._acted, chosen)
        return [*trees.leaves(actions), *map(_distance, tf.nest.flatten(state), self._first)]

    def _masks(self, raw: Tree) -> tf.Tensor | None:
        if not self._observes_masks:
            return None
        parts = trees.leaves(raw[action_masks.KEY])
        flat = [tf.reshape(each, (-1, each.shape[1:].num_elements())) for each in parts]
        return tf.concat([tf.cast(each, tf.float32) for each in flat], axis=1) != 0


def _moved(distance: tf.Tensor, first: Any) -> tf.Tensor:
    """The file's state is the distance from the first, so that zeros start any episode."""
    if not first.any():
        return distance
    return distance != first if first.dtype == bool else distance + first


def _distance(state: tf.Tensor, first: Any) -> tf.Tensor:
    if not first.any():
        return state
    return state != first if first.dtype == bool else state - first


def _names(tree: Tree, name: str) -> list[str]:
    if not isinstance(tree, dict | tuple):
        return [name]
    parts = trees.with_text_keys(tree).items() if isinstance(tree, dict) else enumerate(tree)
    return [each for key, part in parts for each in _names(part, f"{name}.{key}")]
