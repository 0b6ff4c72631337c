"""What `conversions` does to observations and actions, inside a TensorFlow graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._spaces import spaces
from rollgrad._support import trees


def flatten(space: spaces.Space, leaves: Sequence[tf.Tensor], dtype: Any) -> tf.Tensor:
    """Returns the leaves of a batch of observations side by side, with choices one-hot."""
    pairs = zip(trees.leaves(spaces.as_tree(space)), leaves, strict=True)
    return tf.concat([_flatten_leaf(leaf, values, dtype) for leaf, values in pairs], axis=1)


def features(space: spaces.Space, leaves: Sequence[tf.Tensor], featurizer: Any) -> tf.Tensor:
    """Returns what a `Featurizer` of that space makes of the leaves of a batch of observations."""
    if isinstance(space, gym_spaces.Box) and space.shape == featurizer.shape:
        return tf.cast(leaves[0], featurizer.dtype)
    return flatten(space, leaves, featurizer.dtype)


def as_action(leaf: Any, raw: tf.Tensor) -> tf.Tensor:
    """Returns one part of a batch of raw actions as the environment takes it."""
    raw = tf.reshape(raw, (-1, *leaf.shape))
    low, high = map(np.asarray, spaces.bounds(leaf))
    if not isinstance(leaf, gym_spaces.Box):
        return tf.cast(tf.cast(raw, tf.int64) + low.astype(np.int64), leaf.dtype)
    inside = tf.minimum(tf.maximum(tf.cast(raw, tf.float64), low.astype(float)), high.astype(float))
    return tf.cast(inside if leaf.dtype.kind == "f" else tf.round(inside), leaf.dtype)


def _flatten_leaf(leaf: Any, values: tf.Tensor, dtype: Any) -> tf.Tensor:
    flat = tf.reshape(values, (-1, math.prod(leaf.shape)))
    if not isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete):
        return tf.cast(flat, dtype)
    sizes = spaces.choice_sizes(leaf)
    choices = tf.cast(flat, tf.int64) - np.ravel(leaf.start).astype(np.int64)
    if len(set(sizes)) == 1:
        return tf.cast(tf.reshape(tf.one_hot(choices, sizes[0]), (-1, sum(sizes))), dtype)
    options = np.concatenate([np.arange(size) for size in sizes])
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return tf.cast(tf.gather(choices, owners, axis=1) == options, dtype)
