"""The normalisers of a built-in policy's file before version 3, as today's parts.

Such a file has a mean, a scale and a limit for each flat feature.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._agents import parts
from rollgrad._agents.agent import IN_OBSERVATIONS, Surroundings
from rollgrad._batches.batch import BatchEnv
from rollgrad._spaces import spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import trees
from rollgrad.wrappers import Normalize

# The file does not say how many observations its statistics stand for.
_COUNT = 100_000


def surroundings_of(observed: Space, acted: Space, stored: Sequence[Any]) -> Surroundings:
    env = BatchEnv([parts.StandIn(observed, acted)])
    for each in stored:
        env = _normalizer(env, each)
    found = map(parts.of_batch_wrapper, reversed(env.batch_wrappers))
    return Surroundings(
        env.observation_space, acted, tuple(found), IN_OBSERVATIONS, has_gym_parts=False
    )


def _normalizer(env: BatchEnv, stored: Mapping[str, Any]) -> Normalize:
    size = spaces.flat_size(env.observation_space)
    mean, scale, limit = (np.array(stored[name], np.float64) for name in ("mean", "scale", "limit"))
    fits = mean.shape == scale.shape == limit.shape == (size,)
    if not (fits and (np.isfinite(mean * scale) & (scale > 0) & (limit > 0)).all()):
        raise ValueError(
            f"its normaliser needs {size} finite means, and scales and limits above 0."
        )
    # The inverse of `Statistics.scale`.
    variance = np.where(scale**-2 > 1.01e-6, scale**-2 - 1e-8, scale**-2 / 1.01)
    is_covered = (mean != 0) | (scale != 1) | np.isfinite(limit)
    state, start, of_pixels, passes_images = {}, 0, False, False
    for name, leaf in trees.named_leaves(spaces.as_tree(env.observation_space), "['observations']"):
        span = slice(start, start := start + spaces.flat_size(leaf))
        is_pixels = bool(spaces.top_of_pixels(leaf))
        if is_covered[span].any():
            of_pixels |= is_pixels
            state[f"{name}/count"] = np.array(_COUNT)
            state[f"{name}/mean"] = mean[span].reshape(leaf.shape)
            state[f"{name}/variance"] = variance[span].reshape(leaf.shape)
        else:
            passes_images |= spaces.is_image(leaf) and not is_pixels
    if len(limits := np.unique(limit[is_covered])) > 1:
        raise ValueError("its normaliser has several limits.")
    clip = float(limits[0]) if np.isfinite(limits).any() else None
    wrapper = Normalize(env, rewards=False, pixels=of_pixels, clip_observations=clip)
    rules = {name: x for name, x in wrapper.get_state().items() if name.startswith("rules/")}
    wrapper.set_state(rules | {"rules/covers_images": np.array(not passes_images)} | state)
    return wrapper
