"""What `Normalize` knows at one moment: how it is applied, and how it is stored."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._core import array_files, spaces, trees
from rollgrad._core.array_files import Arrays
from rollgrad._core.trees import Tree
from rollgrad.batch_env.backends.protocol import Outcome
from rollgrad.wrappers._moments import Moments

FORMAT_VERSION = 2
_EPSILON = 1e-8
# A spread below this share of the mean is only the rounding of a constant.
_ROUNDING = 1e-13


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Moments, and the rules by which they are applied.

    Attributes:
        leaves: The nest of the raw observations' spaces.
        observations: `Moments` in that structure, with `None` for a part that is unchanged.
        returns: Of the discounted sums of rewards; `None` if rewards are unchanged.
        discount: Of those sums.
        observation_limit: The largest size of a normalised observation.
        reward_limit: Likewise of a reward.
        covers_observations: Whether observations are normalised at all.
        covers_pixels: Whether pixels are too.
        rules: The format version that the statistics began under. Under 1, every Box of three
            axes passes unchanged, and a fixed amount is added to each variance.
    """

    leaves: Tree
    observations: Tree
    returns: Moments | None
    discount: float
    observation_limit: float
    reward_limit: float
    covers_observations: bool
    covers_pixels: bool = False
    rules: int = FORMAT_VERSION

    def emptied(self, rules: int = FORMAT_VERSION) -> "Statistics":
        def empty(leaf: Any) -> Moments | None:
            return Moments.empty(leaf.shape) if self._covers(leaf, rules) else None

        observations = trees.map_leaves(empty, self.leaves)
        returns = self.returns and Moments.empty(())
        return dataclasses.replace(self, observations=observations, returns=returns, rules=rules)

    @property
    def moments(self) -> Tree:
        return {"observations": self.observations, "returns": self.returns}

    def merge(self, moments: Tree) -> "Statistics":
        return dataclasses.replace(self, **trees.map_leaves(Moments.merge, self.moments, moments))

    def scale(self, moments: Moments) -> np.ndarray:
        epsilon: Any = _EPSILON
        if self.rules > 1:
            # In small units a fixed amount would drown the variance itself.
            varies = np.sqrt(moments.variance) > _ROUNDING * np.abs(moments.mean)
            epsilon = np.where(varies, np.minimum(_EPSILON, moments.variance / 100), _EPSILON)
        return 1 / np.sqrt(moments.variance + epsilon)

    def normalize(self, observations: Tree) -> Tree:
        parts = self.leaves, self.observations, self._observation_scales
        return trees.map_leaves(self._normalize_leaf, observations, *parts)

    def normalize_outcome(self, outcome: Outcome) -> Outcome:
        rewards = outcome.rewards
        if self.returns:
            rewards = _clip(rewards * self._reward_scale, self.reward_limit)
        return Outcome(self.normalize(outcome.observations), rewards, *outcome[2:])

    def by_feature(self) -> tuple[np.ndarray, ...]:
        """Returns the mean, scale and limit of each flat feature."""

        def columns(leaf: Any, moments: Moments | None) -> np.ndarray:
            if moments is None:
                return np.repeat([[0.0], [1.0], [math.inf]], spaces.flat_size(leaf), axis=1)
            limits = np.full(leaf.shape, self.observation_limit)
            return np.reshape([moments.mean, self.scale(moments), limits], (3, -1))

        parts = trees.leaves(trees.map_leaves(columns, self.leaves, self.observations))
        return tuple(np.concatenate(parts, axis=1))

    def to_arrays(self) -> Arrays:
        return {
            f"{name}/{field}": np.array(value)
            for name, moments in trees.named_leaves(self.moments)
            for field, value in vars(moments).items()
        } | ({"rules": np.array(self.rules)} if self.rules > 1 else {})

    def from_arrays(self, arrays: Arrays) -> "Statistics":
        """Returns the stored statistics of a normaliser like this one."""
        model = self.emptied(FORMAT_VERSION if "rules" in arrays else 1)
        found, needed = ({k: v.shape for k, v in s.items()} for s in (arrays, model.to_arrays()))
        if found != needed:
            raise ValueError(
                f"These statistics are for another normaliser: they hold {found}, where {needed} "
                "is needed. Use the environment and the settings that they were made with."
            )
        for name, values in arrays.items():
            if values.dtype.kind not in "if" or not np.isfinite(values).all():
                raise ValueError(f"These statistics are damaged: {name} is not all finite numbers.")
            is_negative = not name.endswith("/mean") and (values < 0).any()
            if is_negative or (name == "rules" and values != FORMAT_VERSION):
                raise ValueError(f"These statistics are damaged: {name} cannot be {values}.")
        names = (name for name, _ in trees.named_leaves(model.moments))

        def stored(_: Moments) -> Moments:
            fields = array_files.under_prefix(next(names), arrays)
            return Moments(int(fields["count"]), fields["mean"], fields["variance"])

        return dataclasses.replace(model, **trees.map_leaves(stored, model.moments))

    def _covers(self, leaf: Any, rules: int) -> bool:
        passes = spaces.is_image(leaf) if rules == 1 else spaces.top_of_pixels(leaf)
        is_box = isinstance(leaf, gym_spaces.Box)
        return self.covers_observations and is_box and (self.covers_pixels or not passes)

    @functools.cached_property
    def _observation_scales(self) -> Tree:
        return trees.map_leaves(self.scale, self.observations)

    @functools.cached_property
    def _reward_scale(self) -> float:
        return float(self.scale(self.returns)) if self.returns else 1.0

    def _normalize_leaf(self, values: Any, leaf: Any, moments: Moments | None, scale: Any) -> Any:
        if moments is not None:
            return _clip((values - moments.mean) * scale, self.observation_limit).astype(np.float32)
        # The wrapper's space was laid down by today's rules.
        is_declared_float = self.rules == 1 and self._covers(leaf, FORMAT_VERSION)
        return values.astype(np.float32) if is_declared_float else values


def _clip(values: np.ndarray, limit: float) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit)  # Several times quicker than np.clip.
