"""The shim for environments written against Gym before 0.26."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np


class Reset:
    """Resets an environment of either style, and gives `(observation, info)`."""

    def __init__(self, env: Any) -> None:
        self._env, self._innermost = env, getattr(env, "unwrapped", env)
        self._accepted, self._seeds_itself = _reset_keywords(env), False

    def __call__(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        env, keywords = self._env, dict[str, Any]()
        if options is not None:
            if "options" not in self._accepted:
                raise ValueError("This environment's reset() takes no options. Leave them out.")
            keywords["options"] = options
        ours = None
        if seed is not None:
            # Many take a seed and drop it, so it is done for them until they show otherwise.
            ours = None if self._seeds_itself else _seed_np_random(self._innermost, seed)
            if "seed" in self._accepted:
                keywords["seed"] = seed
            elif callable(getattr(env, "seed", None)):
                env.seed(seed)
        result = env.reset(**keywords)
        if ours is not None:
            self._seeds_itself = self._innermost.np_random is not ours
        if type(result) is tuple and len(result) == 2 and _is_info(env, result):
            return result[0], as_info(result[1])
        return result, {}


def as_info(info: Any) -> dict[str, Any]:
    """Returns any `info` as a dict: `None` as an empty one, and other values under `"info"`."""
    if isinstance(info, dict):
        return info
    if isinstance(info, Mapping):
        return dict(info)
    is_empty = info is None or (isinstance(info, tuple | list | str) and not info)
    return {} if is_empty else {"info": info}


def split_done(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turns the old 4-tuple from `step` into today's 5-tuple."""
    if len(result) != 4:
        raise ValueError(f"step() must return 5 values (or the old 4), got {len(result)}.")
    observation, reward, done, info = result
    info = as_info(info)
    truncated = bool(done) and bool(info.get("TimeLimit.truncated", False))
    return observation, reward, bool(done) and not truncated, truncated, info


def to_gymnasium_space(space: Any) -> Any:
    """Converts a space of the `gym` package; anything else is returned as it is."""
    if isinstance(space, gym.Space):
        return space
    match type(space).__name__:
        case "Box":
            return gym.spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return gym.spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return gym.spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return gym.spaces.MultiBinary(space.n)
        case "Tuple":
            return gym.spaces.Tuple([to_gymnasium_space(part) for part in space.spaces])
        case "Dict":
            return gym.spaces.Dict([(k, to_gymnasium_space(v)) for k, v in space.spaces.items()])
    return space


def _reset_keywords(env: Any) -> set[str]:
    parameters = inspect.signature(env.reset).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        # An old wrapper passes its keywords on, so what it wraps decides.
        inner = getattr(env, "env", None)
        return _reset_keywords(inner) if hasattr(inner, "reset") else {"seed", "options"}
    return set(parameters)


def _seed_np_random(env: Any, seed: int) -> Any:
    """Returns the environment's generator, seeded and of the kind that it was; or `None`."""
    if not hasattr(env, "np_random"):
        return None
    generator = env.np_random
    if callable(getattr(generator, "seed", None)) and not isinstance(
        generator, np.random.Generator
    ):
        generator.seed(seed)
    elif generator is None:
        env.np_random = np.random.default_rng(seed)
    elif isinstance(generator, np.random.Generator):
        fresh = type(generator.bit_generator)(seed)
        generator.bit_generator.state = fresh.state
    return env.np_random


def _is_info(env: Any, result: tuple[Any, Any]) -> bool:
    """Tells `(observation, info)` from an old environment's observation of two parts."""
    space, (first, second) = env.observation_space, result
    kind = type(space).__name__
    if kind == "Tuple" and len(space.spaces) == 2:
        part = space.spaces[1]
        if type(part).__name__ == "Dict" and isinstance(second, Mapping):
            return set(part.spaces) != set(second)
        return second is None or isinstance(second, Mapping | str)
    # A pair of numbers, or of rows, can only be an observation whose first axis is 2.
    could_be_rows = tuple(getattr(space, "shape", None) or ())[:1] == (2,)
    is_row = could_be_rows and np.shape(first) == space.shape[1:]
    return second is None or isinstance(second, Mapping) or not is_row
