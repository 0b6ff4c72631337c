"""Observations to features inside a graph, as `conversions.Featurizer` makes them in NumPy."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._spaces import conversions, graph_spaces, spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad.env_spec import EnvSpec


class Features:
    """Splits the way to a policy's features in two, so that observations travel while small.

    Args:
        spec: Its own features, if it has any, are made in NumPy.
        precise: Keep float64 where float32 would round, for a policy that normalises first.

    Attributes:
        in_numpy: Goes the whole way.
        key: It is equal where `in_graph` is.
    """

    def __init__(self, spec: EnvSpec, *, precise: bool = False) -> None:
        self.in_numpy = spec.numpy_conversions(precise=precise).featurize
        self._space, self._tree = spec.feature_space, spaces.as_tree(spec.observation_space)
        places = trees.with_leaves(self._tree, itertools.count())
        of_seen = trees.map_leaves(lambda _, place: place, spaces.as_tree(self._space), places)
        self._seen = tuple(trees.leaves(of_seen))
        self._is_plain = type(self.in_numpy) is conversions.Featurizer
        self.key = self._is_plain and (
            precise,
            self._seen,
            *map(_describe, trees.leaves(self._tree)),
        )

    def inputs(self, observations: Tree) -> tuple[np.ndarray, ...]:
        """Returns the arrays that `in_graph` takes. The spec's `inputs` do not change them."""
        if not self._is_plain:
            return (self.in_numpy(observations),)
        if type(observations) is not np.ndarray:
            observations = trees.map_leaves(lambda _, values: values, self._tree, observations)
        return tuple(trees.leaves(observations))

    def in_graph(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return (
            graph_spaces.features(self._space, [inputs[x] for x in self._seen], self.in_numpy)
            if self._is_plain
            else inputs[0]
        )


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete):
        return spaces.choice_sizes(leaf), tuple(np.ravel(leaf.start).tolist())
    return leaf.shape, leaf.dtype
