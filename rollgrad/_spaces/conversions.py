"""Observations to features, and raw actions to an environment's, in NumPy."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._spaces import spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import arithmetic, trees
from rollgrad._support.errors import NonFiniteError, PolicyNotFiniteError
from rollgrad._support.trees import Tree

# float32 has no digits to spare for a network whose inputs are beyond this.
_TOO_LARGE = 1e8


@dataclasses.dataclass(frozen=True)
class Conversions:
    """What an `EnvSpec` does, as functions of NumPy arrays.

    Attributes:
        featurize: From a batch of observations to float32 features.
        convert_action: From a batch of raw actions to the environment's.
        convert_rewards: From float32 rewards to those to learn from.
        need_tensorflow: The first two run a subclass's code, and so cannot go to a worker.
        converts_actions: A subclass decides what raw actions mean.
        follow_from_spaces: The spaces alone decide what the first two do.
    """

    featurize: Callable[[Tree], np.ndarray]
    convert_action: Callable[[Tree], Tree]
    convert_rewards: Callable[[np.ndarray], np.ndarray]
    need_tensorflow: bool
    converts_actions: bool
    follow_from_spaces: bool


class Featurizer:
    """Turns a batch of observations into float32 features: flat, with choices one-hot.

    Args:
        space: Of the observations.
        precise: Give float64 where float32 would round, for a policy that normalises first.
    """

    def __init__(self, space: Any, *, precise: bool = False) -> None:
        self.shape: tuple[int, ...] = (
            space.shape if spaces.is_image(space) else (spaces.flat_size(space),)
        )
        self.space, self._tree = space, spaces.as_tree(space)
        self._only_cast = isinstance(space, gym_spaces.Box) and space.shape == self.shape
        boxes = [leaf for leaf in trees.leaves(self._tree) if isinstance(leaf, gym_spaces.Box)]
        would_round = not all(np.can_cast(box.dtype, np.float32) for box in boxes)
        self.dtype = np.dtype(np.float64 if precise and would_round else np.float32)

    def __call__(self, observations: Tree) -> np.ndarray:
        if self._only_cast:
            return self._cast(observations)
        parts = trees.leaves(trees.map_leaves(self._leaf_features, self._tree, observations))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def _leaf_features(self, leaf: Any, values: np.ndarray) -> np.ndarray:
        leading = values.shape[: values.ndim - len(leaf.shape)]
        flat = values.reshape(*leading, math.prod(leaf.shape))
        is_choice = isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete)
        return _one_hot(leaf, flat) if is_choice else self._cast(flat)

    def _cast(self, values: np.ndarray) -> np.ndarray:
        if values.dtype is self.dtype:
            return values
        return spaces.narrow(values, self.dtype, "An observation")


class FourierFeaturizer:
    """Random Fourier features, whose inner products approximate a Gaussian kernel."""

    def __init__(self, space: Space, n_features: int, bandwidth: float, seed: int) -> None:
        self.shape: tuple[int, ...] = (n_features,)
        self._inner = Featurizer(space)
        generator = np.random.default_rng(seed)
        frequencies = generator.standard_normal((spaces.flat_size(space), n_features)) / bandwidth
        self.frequencies = frequencies.astype(np.float32)
        self.phases = generator.uniform(0, 2 * np.pi, n_features).astype(np.float32)

    def __call__(self, observations: Tree) -> np.ndarray:
        inputs = self._inner(observations)
        inputs = inputs.reshape(*inputs.shape[: -len(self._inner.shape)], len(self.frequencies))
        return fourier_features(inputs, self.frequencies, self.phases)


def fourier_features(inputs: Any, frequencies: np.ndarray, phases: np.ndarray) -> Any:
    """Takes an array or a tensor."""
    return math.sqrt(2 / len(phases)) * arithmetic.cos(inputs @ frequencies + phases)


def _one_hot(leaf: Any, flat: np.ndarray) -> np.ndarray:
    sizes = np.array(spaces.choice_sizes(leaf))
    choices = flat.astype(np.int64) - np.ravel(leaf.start)
    outside = (choices < 0) | (choices >= sizes)
    if outside.any():
        raise ValueError(
            f"The observation {flat[outside][0]} is outside {leaf}, so it has no one-hot form. "
            "Correct the environment's observation_space."
        )
    one_hot = np.zeros((*flat.shape[:-1], sizes.sum()), np.float32)
    np.put_along_axis(one_hot, choices + (np.cumsum(sizes) - sizes), 1.0, axis=-1)
    return one_hot


class ActionConverter:
    """Turns a batch of raw actions into new arrays that lie in the action space."""

    def __init__(self, space: Space) -> None:
        self._parts = trees.map_leaves(_LeafConverter, spaces.as_tree(space))

    def __call__(self, actions: Tree) -> Tree:
        if type(actions) is np.ndarray:
            return self._parts(actions)
        return trees.map_leaves(lambda convert, raw: convert(raw), self._parts, actions)


@dataclasses.dataclass(frozen=True)
class CheckedConverter:
    """Converts the actions of a policy that might make choices which the space lacks."""

    space: Space
    convert: Callable[[Tree], Tree]

    def __call__(self, actions: Tree) -> Tree:
        check_raw_actions(self.space, actions)
        return self.convert(actions)


class _LeafConverter:
    def __init__(self, leaf: Any) -> None:
        self._shape, self._dtype = leaf.shape, leaf.dtype
        self._is_box = isinstance(leaf, gym_spaces.Box)
        # One number where all are equal: NumPy is much slower to broadcast a vector.
        self._low, self._high = (
            np.array(bound.flat[0]) if bound.size and (bound == bound.flat[0]).all() else bound
            for bound in map(np.asarray, spaces.bounds(leaf))
        )

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        if raw.shape[1:] != self._shape:
            raw = raw.reshape(len(raw), *self._shape)
        if not self._is_box:
            actions = raw + self._low
        else:
            actions = np.minimum(np.maximum(raw, self._low), self._high)
            if self._dtype.kind != "f":
                actions = np.rint(actions)
        return actions if actions.dtype == self._dtype else actions.astype(self._dtype)


def check_raw_actions(space: Space, actions: Tree) -> None:
    """Raises unless each row of `actions` can be converted to an action of `space`."""
    tree = spaces.as_tree(space)
    expected = dict(trees.named_leaves(tree, "action"))
    found = dict(trees.named_leaves(actions, "action"))
    if set(expected) != set(found):
        raise ValueError(
            f"The policy does not fit the action space {space}: it gives {list(found)}, "
            f"where {list(expected)} is needed. make_policy(spec) builds one that fits."
        )
    for name, leaf in expected.items():
        raw = found[name]
        if raw.ndim < 1 or math.prod(raw.shape[1:]) != math.prod(leaf.shape):
            raise ValueError(
                f"The policy does not fit the action space {leaf}: it gives {name} of shape "
                f"{raw.shape}, where (batch size, *{leaf.shape}) is needed."
            )
        if not np.isfinite(raw).all():
            raise_not_finite(name)
        if not isinstance(leaf, gym_spaces.Box):
            low, high = spaces.bounds(leaf)
            raw = raw.reshape(len(raw), *leaf.shape)
            bad = (raw < 0) | (raw > high - low) | (raw != np.floor(raw.astype(np.float64)))
            if bad.any():
                raise ValueError(
                    f"The policy does not fit the action space {leaf}: it gives {name} = "
                    f"{raw[bad][0]}, where a whole number from 0 to {high - low} is needed."
                )


def raise_not_finite(what: str) -> NoReturn:
    raise PolicyNotFiniteError(
        f"The policy's {what} came out as NaN or infinite, so no action can be taken. "
        "Its weights may have diverged: lower the learning rate, or clip the gradient."
    )


def check_not_to_blame(name: str, values: Tree) -> None:
    """After a numerical failure: raises if these inputs explain it better than the weights do."""
    for leaf in map(np.asarray, trees.leaves(values)):
        worst = leaf.flat[np.argmax(np.abs(leaf))] if leaf.size else 0
        if np.isnan(worst):
            raise NonFiniteError(f"{name} holds NaN. Fix the environment that gave it.") from None
        if abs(worst) > _TOO_LARGE:
            raise NonFiniteError(
                f"{name} holds {worst:g}, which the policy cannot compute with in float32. Scale "
                "it down in the environment, or wrap the batch in wrappers.Normalize."
            ) from None
