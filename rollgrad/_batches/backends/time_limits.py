"""The environments' own time limits, to which a default `max_steps` gives way."""

import numbers
import sys
from typing import Any

from rollgrad._batches.backends import attributes

# As Gymnasium's TimeLimit names it. A backend that hides its members shows theirs so.
NAME = "_max_episode_steps"
# Also those of a NativeEnv, MiniGrid and PettingZoo.
_NAMES = (NAME, "max_episode_steps", "max_steps", "max_cycles")
_OF_ATARI = "max_num_frames_per_episode"


class Default(int):
    """A `max_steps` that nobody asked for, and so cuts no episode short of its own time limit."""


FOR_COLLECTIONS, FOR_RUNS = Default(1500), Default(10_000)


def longest(env: Any) -> int:
    """Returns the most steps that any of its limits allows, or 0. It runs where `env` lives."""
    layers = list(attributes.layers(env))
    found = [getattr(layer, name, None) for layer in layers for name in _NAMES]
    found.append(getattr(getattr(layers[-1], "spec", None), "kwargs", {}).get(_OF_ATARI))
    # A TimeLimit that another has replaced is left at sys.maxsize.
    limits = [
        int(x) for x in found if isinstance(x, numbers.Integral) and int(x) < sys.maxsize // 2
    ]
    return max(limits, default=0)
