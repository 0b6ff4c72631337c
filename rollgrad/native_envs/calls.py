"""Calls a `NativeEnv`'s methods, and checks what they give."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad.native_envs._protocol import NativeEnv


def first_states(
    env: NativeEnv, generators: Sequence[np.random.Generator], options: Any = None
) -> np.ndarray:
    if "reset" not in _ways_to_reset(env):
        noise = [generator.random(env.reset_noise_size) for generator in generators]
        return np.array(reset_from_noise(env, tf.constant(np.array(noise, np.float32)), options))
    states = np.array(
        [env.reset(each, **_keywords(env, "reset", options)) for each in generators], np.float32
    )
    if states.ndim != 2:
        raise ValueError(
            f"{type(env).__name__}.reset must return a vector, got {states.shape[1:]}."
        )
    return states


def reset_from_noise(env: NativeEnv, noise: tf.Tensor, options: Any = None) -> tf.Tensor:
    """Calls `env.reset_from_noise`, and checks what it gives."""
    if "reset_from_noise" not in _ways_to_reset(env):
        raise ValueError(
            f"{type(env).__name__} has no way to reset from tensors. Add reset_from_noise(self, "
            "noise), which turns [B, reset_noise_size] uniform numbers into [B, state size] first "
            "states, and set reset_noise_size."
        )
    states = env.reset_from_noise(noise, **_keywords(env, "reset_from_noise", options))
    states = _checked(env, "first states", states, (None,), tf.float32)
    if states.shape[0] not in (None, noise.shape[0]):
        raise ValueError(
            f"{type(env).__name__} gave first states of shape {states.shape}; it must give a row "
            f"for each of the noise's {noise.shape[0]}."
        )
    return tf.ensure_shape(states, (noise.shape[0], None))


def observe(env: NativeEnv, states: tf.Tensor) -> tf.Tensor:
    """Calls `env.observe`, and checks what it gives."""
    space = env.observation_space
    return _checked(env, "observations", env.observe(states), space.shape, space.dtype)


def step(env: NativeEnv, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> list[Any]:
    """Calls `env.step`, and checks what it gives. The infos come last, and may be empty."""
    results = tuple(env.step(states, actions, noise))
    if len(results) < 3 or len(results) > 4 or not all(isinstance(x, Mapping) for x in results[3:]):
        raise ValueError(
            f"{type(env).__name__}.step must return the next states, the rewards and the "
            "terminated flags, and may add a dict of infos. Truncate with max_episode_steps."
        )
    (next_states, rewards, terminated), infos = results[:3], dict(*results[3:])
    return [
        _checked(env, "states", next_states, states.shape[1:], tf.float32),
        _checked(env, "rewards", rewards, (), tf.float32),
        _checked(env, "terminated flags", terminated, (), tf.bool),
        {key: _checked_info(env, key, values, states) for key, values in infos.items()},
    ]


def infos_by_row(infos: Mapping[str, np.ndarray], n_rows: int) -> list[dict[str, Any]]:
    """Returns an info for each row of the arrays, as a Gymnasium environment gives it."""
    return [{key: values[row] for key, values in infos.items()} for row in range(n_rows)]


def _checked_info(env: NativeEnv, key: Any, values: Any, states: tf.Tensor) -> tf.Tensor:
    tensor = tf.convert_to_tensor("" if isinstance(values, Mapping | None) else values)
    has_rows = tensor.shape.rank and tensor.shape[:1].is_compatible_with(states.shape[:1])
    if not (isinstance(key, str) and has_rows and tensor.dtype != tf.string):
        raise ValueError(
            f"{type(env).__name__} gave the info {key!r} as {values!r:.80}. Each entry needs a "
            "text as its key, and numbers or flags with the batch as their first axis."
        )
    return tensor


def _keywords(env: NativeEnv, method: str, options: Any) -> dict[str, Any]:
    """Returns what hands the options to a way of resetting, as a copy that it may change."""
    if not options:
        return {}
    try:
        inspect.signature(getattr(env, method)).bind(None, options=options)
    except TypeError:
        raise ValueError(
            f"{type(env).__name__}.{method} takes no options. Give it a parameter options=None, or "
            "leave them out."
        ) from None
    # A graph's tensors cannot be copied, and need not be.
    tensors = {id(each): each for each in tf.nest.flatten(options) if tf.is_tensor(each)}
    return {"options": copy.deepcopy(options, tensors)}


def _ways_to_reset(env: NativeEnv) -> set[str]:
    """Only the latest class to define one counts: an inherited one would give the old states."""
    owners = [each for each in (env, *type(env).__mro__) if each is not NativeEnv]
    ways = (vars(owner).keys() & {"reset", "reset_from_noise"} for owner in owners)
    return next(filter(None, ways), set())


def _checked(env: NativeEnv, name: str, values: Any, shape: Any, dtype: Any) -> tf.Tensor:
    values = tf.convert_to_tensor(values)
    if not values.shape.is_compatible_with((None, *shape)):
        raise ValueError(
            f"{type(env).__name__} gave {name} of shape {values.shape}; it must be "
            f"{(None, *shape)}, with the batch first."
        )
    return tf.cast(values, dtype)
