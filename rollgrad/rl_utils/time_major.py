"""Reading the `[T, N]` arguments of returns and objectives."""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._support import checks
from rollgrad._tensorflow import tapes


def read(masks: Any, **arrays: Any) -> list[tf.Tensor]:
    """Returns the arrays with zeros as padding, and then the boolean mask.

    They are float32, unless the first is a float64 tensor.
    """
    first = next(iter(arrays.values()))
    dtype = tf.float64 if tf.is_tensor(first) and first.dtype == tf.float64 else tf.float32
    values = {name: cast(array, dtype) for name, array in arrays.items()}
    given = values if masks is None else {**values, "masks": cast(masks, tf.bool)}
    checks.check_time_major(**{name: _static_shape(value, 2) for name, value in given.items()})
    if not all(value.shape.is_fully_defined() for value in given.values()):
        tf.debugging.assert_shapes([(value, ("T", "N")) for value in given.values()])
    if masks is None:
        return [*values.values(), tf.ones_like(next(iter(values.values())), tf.bool)]
    live = given["masks"]
    return [*(zero_padding(value, live) for value in values.values()), live]


def read_per_episode(name: str, array: Any, like: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns an `[N]` argument that goes with the `[T, N]` tensor `like`."""
    value = cast(array, dtype)
    checks.check_per_episode(name, _static_shape(value, 1), _static_shape(like, 2))
    if not (value.shape.is_fully_defined() and like.shape.is_fully_defined()):
        tf.debugging.assert_shapes([(like, ("T", "N")), (value, ("N",))])
    return value


def read_fraction(name: str, value: Any, dtype: tf.DType) -> tf.Tensor:
    """Returns a scalar that must lie in 0..1, checking it as early as it is known."""
    if not tf.is_tensor(value) or tf.executing_eagerly():
        checks.check_fraction(name, value)
        return cast(value, dtype)
    value = tf.ensure_shape(cast(value, dtype), ())
    tf.debugging.Assert((value >= 0) & (value <= 1), [f"{name} must lie between 0 and 1:", value])
    return value


def read_final_values(bootstrap_values: Any, terminated: Any, like: tf.Tensor) -> tf.Tensor | None:
    """Returns `[N]` values, with 0 where the episode has terminated."""
    if terminated is not None:
        terminated = read_per_episode("terminated", terminated, like, tf.bool)
    if bootstrap_values is None:
        return None
    values = read_per_episode("bootstrap_values", bootstrap_values, like, like.dtype)
    return values if terminated is None else zero_padding(values, ~terminated)


def zero_padding(values: tf.Tensor, live: tf.Tensor) -> tf.Tensor:
    def select(each: tf.Tensor) -> tf.Tensor:
        # Select, don't multiply: 0 * NaN is NaN.
        return tf.raw_ops.SelectV2(condition=live, t=each, e=tf.constant(0, values.dtype))

    if not tf.executing_eagerly() or values.shape != live.shape:
        return select(values)
    # TensorFlow's own gradient spends ten operations on undoing a broadcast.
    return tapes.with_gradient([values], lambda x: [select(x[0])], lambda _, up: [select(up[0])])[0]


def following(values: tf.Tensor, live: tf.Tensor, finals: tf.Tensor | None) -> tf.Tensor:
    """Returns `next_step(values)`, with the `[N]` final ones after each episode's last step."""
    later = next_step(values)
    return later if finals is None else tf.where(next_step(live), later, finals)


def goes_on(live: tf.Tensor) -> tf.Tensor:
    """Says of each step whether it was taken, and its episode took another."""
    return live & next_step(live)


def next_step(values: tf.Tensor) -> tf.Tensor:
    """Returns `values[t + 1]` at each `t`, and zeros at the last."""
    return tf.concat([values[1:], tf.zeros_like(values[:1])], axis=0)


def is_tensor(value: Any) -> bool:
    """Says whether a gradient could flow through `value`, a Keras variable included."""
    return not isinstance(value, np.ndarray | np.generic | int | float | None)


def cast(array: Any, dtype: tf.DType) -> tf.Tensor:
    if any(map(is_tensor, tf.nest.flatten(array))):
        return tf.cast(tf.convert_to_tensor(array), dtype)
    return tf.constant(np.asarray(array, dtype.as_numpy_dtype))


def _static_shape(value: tf.Tensor, rank: int) -> checks.Shape:
    return [None] * rank if value.shape.rank is None else value.shape.as_list()
