"""What differs between a plain `tf.function` and one with `jit_compile=True`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from rollgrad._core import graphs


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def constants_of(function: Callable[[], Any], *, jit_compile: bool) -> Any:
    """Returns its nest of tensors, through which no gradient goes back."""
    with record.stop_recording():
        result = graphs.Graph(function, (), jit_compile=jit_compile)()
    return graphs.like(result, list(map(tf.stop_gradient, graphs.present(result))))


def checked(tensors: Sequence[tf.Tensor], rules: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
    """Returns the tensors, if each rule holds. Otherwise the first that fails raises its text.

    XLA cannot raise, so there they come out as NaN.
    """
    if is_under_xla():
        is_sound = tf.reduce_all(list(rules.values()))
        return [tf.where(is_sound, each, tf.constant(np.nan, each.dtype)) for each in tensors]
    before: list[Any] = []
    for text, holds in rules.items():
        with tf.control_dependencies(before):
            before = [tf.raw_ops.Assert(condition=holds, data=[text])]
    with tf.control_dependencies(before):
        return list(map(tf.identity, tensors))
