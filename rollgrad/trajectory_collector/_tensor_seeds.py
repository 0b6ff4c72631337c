"""Seeds that are tensors, and the noise that a collection inside a graph draws from one."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._support import seeding


def is_tensor(seed: Any) -> bool:
    """A pair with a tensor in it counts, such as `(0, step)`."""
    return any(tf.is_tensor(x) or isinstance(x, keras.Variable) for x in tf.nest.flatten(seed))


def for_graph(seed: Any) -> tf.Tensor:
    if not is_tensor(seed):
        raise ValueError(
            f"Inside tf.function, seed={seed!r} would replay the same episodes for ever. Pass an "
            "integer tensor of shape [2] that changes from call to call: an argument of the "
            "function, or (0, optimizer.iterations)."
        )
    parts = [tf.convert_to_tensor(each) for each in tf.nest.flatten(seed)]
    shapes = [each.shape for each in parts]
    fits = shapes == [(), ()] or (len(parts) == 1 and shapes[0].is_compatible_with([2]))
    if not fits or not all(each.dtype.is_integer for each in parts):
        raise ValueError(
            f"A seed tensor must hold two integers, as TensorFlow's stateless seeds do; got {seed}."
        )
    return tf.reshape([tf.cast(each, tf.int64) for each in parts], [2])


def noise_of(seed: tf.Tensor, env: Any, n_ticks: int, n_lanes: int) -> tuple[tf.Tensor, ...]:
    """Returns the noise of a `NativeEnv`'s resets, each tick's seed of actions, and its steps'."""
    of_reset, of_steps, of_actions = tf.unstack(tf.cast(tf.random.split(seed, 3), tf.int32))
    return (
        tf.random.stateless_uniform((n_lanes, env.reset_noise_size), of_reset),
        of_actions + tf.range(n_ticks)[:, None],
        tf.random.stateless_uniform((n_ticks, n_lanes, env.noise_size), of_steps),
    )


def for_python(seed: Any) -> tuple[int, ...]:
    """Takes a tensor too, so that the same code runs eagerly."""
    if is_tensor(seed):
        seed = np.asarray(for_graph(seed)).astype(np.uint64).tolist()
    return seeding.as_tuple(seed)
