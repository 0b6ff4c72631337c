"""What `Normalize` knows at one moment, and the rescaling that follows from it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad.wrappers._moments import Moments
from rollgrad.wrappers._pixel_range import PixelRange

_EPSILON = 1e-8
# A spread below this share of the mean is only the rounding of a constant.
_ROUNDING = 1e-13

Summary = Moments | PixelRange


@dataclasses.dataclass(frozen=True)
class Rules:
    """How statistics are applied. They are stored together, so a run keeps those it began with.

    Attributes:
        discount: Of the sums of rewards.
        reward_limit: The largest size of a normalised reward.
        stretches_dark_images: Whether each pixel's range in such an image becomes the whole scale.
        covers_images: Whether an image that is not of pixels is normalised like a vector.
        shrinks_epsilon: Whether less than the usual amount is added to a small variance.
        sizes_equal_sums: Whether sums that have all been equal scale rewards by their size, and
            not by their spread of 0.
        passes_observations: Whether they are left alone after all, for the sake of a policy that
            was trained without a normaliser.
    """

    discount: float = 0.99
    reward_limit: float = math.inf
    stretches_dark_images: bool = True
    covers_images: bool = True
    shrinks_epsilon: bool = True
    sizes_equal_sums: bool = True
    passes_observations: bool = False


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Summaries of what has been seen, and the rules by which they are applied.

    Attributes:
        leaves: The nest of the raw observations' spaces.
        observations: `Moments` in that structure, with `None` for a part that has none.
        ranges: Likewise a `PixelRange` for each image that may be stretched.
        returns: Of the discounted sums of rewards; `None` if rewards are unchanged.
        observation_limit: The largest size of a normalised observation.
        covers_observations: Whether observations are normalised at all.
        covers_pixels: Whether pixels are normalised like a vector.
        rules: The other settings.
    """

    leaves: Tree
    observations: Tree
    ranges: Tree
    returns: Moments | None
    observation_limit: float
    covers_observations: bool
    covers_pixels: bool
    rules: Rules

    def emptied(self, rules: Rules) -> "Statistics":
        def moments(leaf: Any) -> Moments | None:
            return Moments.empty(leaf.shape) if self._covers(leaf, rules) else None

        may_stretch = self.covers_observations and not self.covers_pixels
        may_stretch &= rules.stretches_dark_images and not rules.passes_observations
        return dataclasses.replace(
            self,
            observations=trees.map_leaves(moments, self.leaves),
            ranges=trees.map_leaves(
                lambda leaf: PixelRange.for_space(leaf) if may_stretch else None, self.leaves
            ),
            returns=self.returns and Moments.empty(()),
            rules=rules,
        )

    @property
    def summaries(self) -> Tree:
        return {"observations": self.observations, "ranges": self.ranges, "returns": self.returns}

    @functools.cached_property
    def stretching(self) -> Tree:
        """Those ranges that change their images."""
        return trees.map_leaves(lambda each: each if each.stretches else None, self.ranges)

    def summarize(self, observations: Tree, sums: np.ndarray) -> Tree:
        """Returns the summaries of these raw observations and discounted sums alone."""
        ranges = trees.map_leaves(lambda each: None if each.is_whole else each, self.ranges)
        return trees.map_leaves(
            lambda like, samples: like.of(samples),
            self.summaries | {"ranges": ranges},
            {"observations": observations, "ranges": observations, "returns": sums},
        )

    def merge(self, reports: Sequence[Tree]) -> "Statistics":
        """Takes in what `summarize` gave. A group that took no step has `None`."""
        parts = functools.reduce(merged, filter(None, reports), self.summaries)
        ranges = trees.map_leaves(PixelRange.judged, parts["ranges"], self.ranges)
        return dataclasses.replace(self, **parts | {"ranges": ranges})

    def scale(self, moments: Moments) -> np.ndarray:
        epsilon: Any = _EPSILON
        if self.rules.shrinks_epsilon:
            # In small units a fixed amount would drown the variance itself.
            small = np.minimum(_EPSILON, moments.variance / 100)
            epsilon = np.where(_varies(moments), small, _EPSILON)
        return 1 / np.sqrt(moments.variance + epsilon)

    @functools.cached_property
    def reward_scale(self) -> float:
        if self.returns is None:
            return 1.0
        if self.rules.sizes_equal_sums and not _varies(self.returns):
            return 1 / (abs(float(self.returns.mean)) or 1.0)
        return float(self.scale(self.returns))

    @functools.cached_property
    def rescalings(self) -> Tree:
        """For each part, the arguments of `arithmetic.rescale`; `None` for one that passes."""

        def of_part(_: Any, moments: Moments | None, pixels: PixelRange | None) -> Any:
            found: Any = pixels and (pixels.low, pixels.gain, 0, pixels.top)
            if moments is not None:
                limit = self.observation_limit
                found = moments.mean, self.scale(moments), -limit, limit
            return found and tuple(np.asarray(each, np.float64) for each in found)

        return trees.map_leaves(of_part, self.leaves, self.observations, self.stretching)

    @functools.cached_property
    def dtypes(self) -> Tree:
        """For each part, the dtype that it is given; `None` for one that is left as it comes."""

        def of_part(leaf: Any, pixels: PixelRange | None) -> Any:
            # The wrapper's space was laid down by the default rules.
            return np.float32 if self._covers(leaf, Rules()) else pixels and leaf.dtype

        return trees.map_leaves(of_part, self.leaves, self.ranges)

    def unnormalize(self, observations: Tree) -> Tree:
        def undo(values: Any, rescaling: Any, pixels: PixelRange | None) -> Any:
            raw = values if rescaling is None else values / rescaling[1] + rescaling[0]
            return raw if pixels is None else raw.astype(values.dtype)

        return trees.map_leaves(undo, observations, self.rescalings, self.stretching)

    def _covers(self, leaf: Any, rules: Rules) -> bool:
        passes = spaces.top_of_pixels(leaf) if rules.covers_images else spaces.is_image(leaf)
        is_box = isinstance(leaf, gym_spaces.Box) and not rules.passes_observations
        return self.covers_observations and is_box and (self.covers_pixels or not passes)


def merged(summaries: Tree, more: Tree) -> Tree:
    return trees.map_leaves(lambda ours, new: ours.merge(new) if new else ours, summaries, more)


def _varies(moments: Moments) -> np.ndarray:
    return np.sqrt(moments.variance) > _ROUNDING * np.abs(moments.mean)
