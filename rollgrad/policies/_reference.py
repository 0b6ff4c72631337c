"""Policies without weights, to compare others with."""

import json
import numbers
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._distributions import distributions
from rollgrad._distributions.distributions import tfd
from rollgrad._spaces import space_config, spaces
from rollgrad._support import trees
from rollgrad.policies.base import Policy

# Makes each choice so much less likely than the one before that it is never drawn.
_STEEP = -1e4


class _ReferencePolicy(Policy):
    def __init__(self, action_space: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(action_space, numbers.Integral):
            action_space = gym_spaces.Box(-np.inf, np.inf, (int(action_space),))
        action_space = getattr(action_space, "action_space", action_space)
        spaces.check_supported(action_space, "action_space")
        self._set_untracked("_action_space", action_space)
        self._set_untracked("_action_tree", spaces.as_tree(action_space))
        are_boxes = [isinstance(leaf, gym_spaces.Box) for leaf in trees.leaves(self._action_tree)]
        self.CONTINUOUS, self.DISCRETE = any(are_boxes), not all(are_boxes)

    def get_dist(self, features: Any) -> Any:
        features = self.as_features(features)
        batch_shape = tf.shape(features)[: self._batch_rank(features)]

        def part(leaf: Any) -> Any:
            zeros = tf.zeros(tf.concat([batch_shape, [spaces.flat_size(leaf)]], 0))
            if isinstance(leaf, gym_spaces.Box):
                return tfd.Independent(self._box(zeros, leaf.low.ravel(), leaf.high.ravel()), 1)
            if isinstance(leaf, gym_spaces.MultiBinary):
                return distributions.bits(zeros + self._SLOPE)
            sizes = spaces.choice_sizes(leaf)
            logits = zeros + self._SLOPE * np.concatenate([np.arange(size) for size in sizes])
            if isinstance(leaf, gym_spaces.Discrete):
                return distributions.categorical(logits)
            return distributions.MultiCategorical(logits, sizes)

        return distributions.join(trees.map_leaves(part, self._action_tree))

    def get_config(self) -> dict[str, Any]:
        return {"action_space": json.dumps(space_config.to_config(self._action_space))}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(space_config.from_config(json.loads(config["action_space"])))

    _SLOPE: float

    def _box(self, zeros: tf.Tensor, low: np.ndarray, high: np.ndarray) -> Any:
        raise NotImplementedError


@keras.saving.register_keras_serializable("rollgrad")
class RandomPolicy(_ReferencePolicy, described=True):
    """Acts uniformly at random; in a Box with an infinite bound, by a standard Normal.

    Args:
        action_space: A space; a batch or spec that has one; or the size of an unbounded Box.
    """

    _SLOPE = 0.0

    def _box(self, zeros: tf.Tensor, low: np.ndarray, high: np.ndarray) -> Any:
        if np.isfinite(low).all() and np.isfinite(high).all() and (low < high).all():
            return tfd.Uniform(zeros + low, zeros + high)
        return tfd.Normal(zeros, 1.0)


@keras.saving.register_keras_serializable("rollgrad")
class ZeroPolicy(_ReferencePolicy, described=True):
    """Always gives zeros, and the first choice that is allowed.

    Args:
        action_space: A space; a batch or spec that has one; or the size of a Box.
    """

    _SLOPE = _STEEP

    def _box(self, zeros: tf.Tensor, low: np.ndarray, high: np.ndarray) -> Any:
        return tfd.Deterministic(zeros)
