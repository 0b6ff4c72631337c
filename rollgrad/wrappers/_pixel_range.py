"""The range of each pixel of an image, by which a dark image is stretched."""

import dataclasses
import functools
from typing import Any

import numpy as np

from rollgrad._spaces import spaces

# An image is dark below this share of its scale; or, if it holds whole numbers, below this value.
_DARK_SHARE, _MOST_CODES = 1 / 4, 64


@dataclasses.dataclass(frozen=True)
class PixelRange:
    """Each pixel's least and greatest value so far, on a scale from 0 to `top`.

    A bright image is given the whole scale, which leaves it unchanged from then on.
    """

    low: np.ndarray
    high: np.ndarray
    top: float

    @staticmethod
    def for_space(space: Any) -> "PixelRange | None":
        """Returns an empty one, if the space is of pixels on one scale that starts at 0."""
        top = spaces.top_of_pixels(space)
        if top is None or space.low.any() or (space.high != top).any():
            return None
        if top == 1 and space.dtype.kind != "f":  # Bits.
            return None
        return PixelRange(space.high, space.low, top)

    def of(self, images: np.ndarray) -> "PixelRange":
        """Returns the range of these images alone."""
        low = np.fmin.reduce(images, axis=0, initial=self.high.dtype.type(self.top))
        high = np.fmax.reduce(images, axis=0, initial=0)
        return PixelRange(
            np.maximum(low, 0), np.minimum(high, self.top).astype(low.dtype), self.top
        )

    def merge(self, other: "PixelRange") -> "PixelRange":
        return PixelRange(
            np.minimum(self.low, other.low), np.maximum(self.high, other.high), self.top
        )

    def judged(self, before: "PixelRange") -> "PixelRange":
        """Returns the whole scale if the first images that are not all black are bright."""
        limit = _DARK_SHARE * self.top if self.high.dtype.kind == "f" else _MOST_CODES
        # Later images do not decide, so that the scaling never jumps back.
        if before.high.any() or self.high.max() < limit:
            return self
        return PixelRange(np.zeros_like(self.low), np.full_like(self.high, self.top), self.top)

    @functools.cached_property
    def is_whole(self) -> bool:
        return not self.low.any() and bool((self.high == self.top).all())

    @functools.cached_property
    def stretches(self) -> bool:
        return bool(self.high.any()) and not self.is_whole

    @functools.cached_property
    def gain(self) -> np.ndarray:
        """Each pixel's factor: whole for whole pixels, so that a saved policy need not round."""
        spans = np.where(self.high > self.low, self.high - self.low, self.high.max())
        gain = self.top / spans.astype(np.float64)
        return gain if self.high.dtype.kind == "f" else np.floor(gain)
