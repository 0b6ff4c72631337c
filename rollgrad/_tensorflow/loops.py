"""A `tf.while_loop` that logs a row at each tick, and the masking of such rows."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rollgrad._tensorflow import graphs


def logged(
    body: Callable[[tf.Tensor, Any], tuple[Any, Any]],
    state: Any,
    goes_on: Callable[[tf.Tensor, Any], Any],
    example: Any,
    n_ticks: Any,
    *,
    differentiable: bool = False,
) -> tuple[Any, Any]:
    """Returns the last state, and the rows as `[n_ticks, ...]`, with zeros where none was made.

    Args:
        body: From the tick and the state, to the next state and a row: a nest of tensors.
        state: The first.
        goes_on: Takes the tick and the state.
        example: A row.
        n_ticks: The most that there can be.
        differentiable: Tell XLA that bound, which it needs for the loop's gradient.
    """

    def step(tick: tf.Tensor, state: Any, logs: list[Any]) -> tuple[Any, ...]:
        state, row = body(tick, state)
        pairs = zip(logs, graphs.present(row), strict=True)
        return tick + 1, state, [log.write(tick, each) for log, each in pairs]

    logs = [
        tf.TensorArray(x.dtype, n_ticks, element_shape=x.shape) for x in graphs.present(example)
    ]
    _, state, logs = tf.while_loop(
        lambda tick, state, _: goes_on(tick, state),
        step,
        (0, state, logs),
        maximum_iterations=n_ticks if differentiable else None,
    )
    return state, graphs.like(example, [log.stack() for log in logs])


def masked(flags: tf.Tensor, values: tf.Tensor, otherwise: Any = None) -> tf.Tensor:
    """Returns the values where the flags of their first axes are set; else `otherwise`, or 0."""
    flags = tf.reshape(flags, (*flags.shape, *[1] * (values.shape.rank - flags.shape.rank)))
    return tf.where(flags, values, tf.zeros((), values.dtype) if otherwise is None else otherwise)
