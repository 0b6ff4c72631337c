"""A record's `pad` and `pack` for tensors, differentiable to any order.

Eagerly they run in NumPy, which does that many times faster than TensorFlow.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._tensorflow import tapes


def is_followed(values: Any) -> bool:
    """Says whether a tensor or a variable is part of a graph, or on a tape that is open."""
    tensor = tf.convert_to_tensor(values)
    return tf.is_symbolic_tensor(tensor) or tapes.any_watches(tensor)


def pad(batch: Any, rows: Any) -> tf.Tensor:
    """Turns packed rows into `[T, N, ...]`."""
    rows = tf.convert_to_tensor(rows)
    if not tf.executing_eagerly():
        shape = tf.concat([batch.masks.shape, tf.shape(rows)[1:]], 0)
        return tf.scatter_nd(_places(batch), rows, shape)
    return _linear(rows, batch.pad, functools.partial(pack, batch))


def pack(batch: Any, padded: Any) -> tf.Tensor:
    """Turns `[T, N, ...]` into packed rows."""
    padded = tf.convert_to_tensor(padded)
    if not tf.executing_eagerly():
        return tf.gather_nd(tf.ensure_shape(padded, _shape(batch, padded)), _places(batch))
    return _linear(padded, batch.pack, functools.partial(pad, batch))


def _places(batch: Any) -> np.ndarray:
    return np.stack(batch.step_indices, axis=1).astype(np.int32)


def _shape(batch: Any, padded: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape(batch.masks.shape).concatenate(padded.shape[2:])


def _linear(values: Any, in_numpy: Callable[..., Any], transposed: Callable[..., Any]) -> tf.Tensor:
    return tapes.with_gradient(
        [values],
        lambda inputs: [tf.constant(in_numpy(inputs[0].numpy()))],
        lambda _, upstream: [transposed(upstream[0])],
    )[0]
