"""What Gymnasium's wrappers and a spec do, as stages for NumPy arrays or tensors alike.

Each is a dataclass of plain values, so that a file can hold it.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._spaces import conversions, spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import arithmetic, trees
from rollgrad._support.trees import Tree
from rollgrad.wrappers import GraphStage


@dataclasses.dataclass(eq=False)
class Formula(GraphStage):
    """A stage that reshapes and casts observations to `outer`. A subclass computes them first.

    Attributes:
        inner: The space on the environment's side.
        outer: That on the policy's.
    """

    inner: Any
    outer: Any
    takes_arrays = True

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        rows = arithmetic.reshape_rows(self.compute(observations), self.outer.shape)
        return arithmetic.cast(rows, self.outer.dtype), state

    def compute(self, observations: Tree) -> Any:
        return observations


@dataclasses.dataclass(eq=False)
class Affine(Formula):
    """`gain * x + offset`, of observations; or of actions, on their way to the environment."""

    gain: np.ndarray
    offset: np.ndarray

    def __post_init__(self) -> None:
        fits = np.shape(self.gain) == np.shape(self.offset) == self.outer.shape
        if not (fits and np.isfinite(self.gain + self.offset).all()):
            raise ValueError(f"its rescaling needs finite numbers of the shape {self.outer.shape}")

    def compute(self, observations: Tree) -> Any:
        return arithmetic.cast(observations, np.float64) * self.gain + self.offset


@dataclasses.dataclass(eq=False)
class Standardizing(Formula):
    """Gymnasium's `NormalizeObservation`, with its statistics as they stood."""

    mean: np.ndarray
    var: np.ndarray
    count: float
    epsilon: float

    def __post_init__(self) -> None:
        fits = np.shape(self.mean) == np.shape(self.var) == self.outer.shape
        if not (fits and np.isfinite(self.mean + self.var).all() and (self.var >= 0).all()):
            raise ValueError("its normaliser needs finite means, and variances of at least 0")

    def compute(self, observations: Tree) -> Any:
        gain = 1 / np.sqrt(self.var.astype(np.float64) + self.epsilon)
        return (arithmetic.cast(observations, np.float64) - self.mean.astype(np.float64)) * gain


@dataclasses.dataclass(eq=False)
class Concatenating(Formula):
    """All parts side by side, with choices one-hot."""

    def compute(self, observations: Tree) -> Any:
        return features_of(self.inner, observations, precise=True)


@dataclasses.dataclass(eq=False)
class Fourier(Formula):
    """The features of an `RBFEnvSpec`."""

    frequencies: np.ndarray
    phases: np.ndarray

    def compute(self, observations: Tree) -> Any:
        rows = arithmetic.reshape_rows(
            features_of(self.inner, observations), [len(self.frequencies)]
        )
        return conversions.fourier_features(rows, self.frequencies, self.phases)


@dataclasses.dataclass(eq=False)
class Filtering(Formula):
    """Keeps some parts of a Dict or a Tuple."""

    keys: list[Any]

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        kept = {key: observations[key] for key in self.keys}
        return kept if isinstance(observations, dict) else tuple(kept.values()), state


@dataclasses.dataclass(eq=False)
class StackingPadded(Formula):
    """Gymnasium's `FrameStackObservation`. Without `padding`, the first frame is repeated."""

    padding: Tree

    def __post_init__(self) -> None:
        self.first_state = spaces.zeros(self.outer, 1), np.zeros((1, 1), np.float32)

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        stacks, has_begun = state

        def push(leaf: Any, stack: Any, frame: Any, padding: Any) -> Any:
            n_frames, size = leaf.shape[0], math.prod(leaf.shape[1:])
            dtype = np.promote_types(leaf.dtype, np.int32 if leaf.dtype.kind != "f" else np.float32)
            newest = arithmetic.cast(arithmetic.reshape_rows(frame, [size]), dtype)
            filler = (
                newest if self.padding is None else np.reshape(padding, (1, size)).astype(dtype)
            )
            # LiteRT cannot choose among bytes.
            flat = arithmetic.cast(arithmetic.reshape_rows(stack, [n_frames * size]), dtype)
            older = (flat[:, k * size : (k + 1) * size] for k in range(1, n_frames))
            frames = [*(arithmetic.where(has_begun > 0, each, filler) for each in older), newest]
            joined = arithmetic.cast(arithmetic.join_columns(frames), leaf.dtype)
            return arithmetic.reshape_rows(joined, leaf.shape)

        padding = observations if self.padding is None else self.padding
        stacks = trees.map_leaves(push, spaces.as_tree(self.outer), stacks, observations, padding)
        return stacks, (stacks, arithmetic.clip(has_begun + 1, 0, 1))


BY_NAME: dict[str, Any] = {"Formula": Formula} | {x.__name__: x for x in Formula.__subclasses__()}


def features_of(space: Space, observations: Tree, *, precise: bool = False) -> Any:
    """Returns what a plain `EnvSpec` makes of rows of observations."""
    featurize = conversions.Featurizer(space, precise=precise)
    leaves = trees.leaves(trees.map_leaves(lambda _, x: x, spaces.as_tree(space), observations))
    if isinstance(leaves[0], np.ndarray):
        return featurize(observations)
    from rollgrad._spaces import graph_spaces  # Here, since workers load no TensorFlow.

    return graph_spaces.features(space, leaves, featurize)


def observations_of(space: Space, features: Any) -> Tree:
    """The inverse of `features_of`."""
    if spaces.is_image(space):
        return arithmetic.cast(features, space.dtype)
    ends = np.cumsum([spaces.flat_size(leaf) for leaf in trees.leaves(spaces.as_tree(space))])
    remaining = iter(ends.tolist())

    def read(leaf: Any) -> Any:
        end = next(remaining)
        values = features[:, end - spaces.flat_size(leaf) : end]
        if isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete):
            sizes = spaces.choice_sizes(leaf)
            owners = np.repeat(np.arange(len(sizes)), sizes)
            choices = np.zeros((len(owners), len(sizes)), np.float32)
            choices[np.arange(len(owners)), owners] = np.concatenate(list(map(np.arange, sizes)))
            values = arithmetic.cast(arithmetic.cast(values, np.float32) @ choices, np.int64)
            values += np.ravel(leaf.start).astype(np.int64)
        return arithmetic.cast(arithmetic.reshape_rows(values, leaf.shape), leaf.dtype)

    return trees.map_leaves(read, spaces.as_tree(space))
