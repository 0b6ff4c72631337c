"""An agent's stages in turn, from features to features, for NumPy arrays or tensors alike."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._agents import formulas
from rollgrad._spaces import spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import arithmetic, trees
from rollgrad._support.trees import Tree
from rollgrad.wrappers import GraphStage


@dataclasses.dataclass(frozen=True)
class Chain:
    """Takes the features of `inner`, and gives those of `outer`.

    The first stage takes `whole`. Any keys of that which `inner` lacks get constants.
    """

    inner: Space
    stages: Sequence[GraphStage]
    outer: Space
    whole: Space

    @functools.cached_property
    def first_state(self) -> list[np.ndarray]:
        """The leaves of the stages' state at an episode's start, of one row."""
        return trees.leaves(tuple(each.first_state for each in self.stages))

    @functools.cached_property
    def _absent(self) -> dict[Any, Tree]:
        if not isinstance(self.inner, spaces.Narrowed):
            return {}
        return {
            k: x for k, x in spaces.example(self.whole, 1).items() if k not in self.inner.spaces
        }

    def __call__(
        self, features: Any, leaves: Sequence[Any], as_value: Callable[[Any], Any] = np.asarray
    ) -> tuple[Any, list[Any]]:
        """Returns the features, and the leaves of the next state."""
        states = trees.with_leaves(tuple(each.first_state for each in self.stages), leaves)
        observations, after = formulas.observations_of(self.inner, features), []
        if self._absent:
            zeros = 0 * features[:, :1]
            observations |= trees.map_leaves(functools.partial(_repeated, zeros), self._absent)
        for stage, state in zip(self.stages, states, strict=True):
            values = trees.map_leaves(as_value, stage.values)
            observations, state = stage.observe(values, state, observations)
            after.append(trees.map_leaves(lambda _, leaf: leaf, stage.first_state, state))
        return formulas.features_of(self.outer, observations), trees.leaves(tuple(after))


def _repeated(zeros: Any, row: np.ndarray) -> Any:
    """Returns the row as often as there are zeros, and as an array or a tensor as they are."""
    rows = arithmetic.reshape_rows(zeros + row.reshape(1, -1).astype(np.float32), row.shape[1:])
    return arithmetic.cast(rows, row.dtype)


@dataclasses.dataclass
class ChainedEngine:
    """An `actor.Engine` that puts a chain before one which has no state."""

    chain: Chain
    engine: Any

    @property
    def first_state(self) -> list[np.ndarray]:
        return self.chain.first_state

    def begin(self, n_slots: int) -> None:
        self.engine.begin(n_slots)

    def __call__(self, features: np.ndarray, state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        features, state = self.chain(features, state)
        return self.engine(features, ())[0], state
