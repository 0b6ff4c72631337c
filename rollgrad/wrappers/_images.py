"""Which observations are images, which wrappers leave in their shape and dtype."""

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._basics.spaces import Space


def is_image(space: Space) -> bool:
    """A Box with 3 or more axes, or 2 of uint8: what `make_policy` gives a CNN."""
    return isinstance(space, gym_spaces.Box) and len(space.shape) >= 3 - (space.dtype == np.uint8)
