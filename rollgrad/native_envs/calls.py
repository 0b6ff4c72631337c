"""Calls a `NativeEnv`'s methods, and checks what they give."""

import copy
import inspect
from collections.abc import Sequence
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


def step(
    env: NativeEnv, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor
) -> list[tf.Tensor]:
    """Calls `env.step`, and checks what it gives."""
    next_states, rewards, terminated = env.step(states, actions, noise)
    return [
        _checked(env, "states", next_states, states.shape[1:], tf.float32),
        _checked(env, "rewards", rewards, (), tf.float32),
        _checked(env, "terminated flags", terminated, (), tf.bool),
    ]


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
