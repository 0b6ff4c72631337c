"""What differs between a plain `tf.function` and one with `jit_compile=True`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from rollgrad._tensorflow import graphs, tapes, users_function
from rollgrad.native_envs.alarm import Alarm


def constants_of(function: Callable[[], Any], *, jit_compile: bool) -> Any:
    """Returns its nest of tensors, through which no gradient goes back."""
    with tapes.paused():
        result = graphs.Graph(function, (), jit_compile=jit_compile)()
    return graphs.like(result, list(map(tf.stop_gradient, graphs.present(result))))


def checked(
    tensors: Sequence[tf.Tensor], rules: Mapping[str, tf.Tensor], alarm: Alarm
) -> list[tf.Tensor]:
    """Returns the tensors, if each rule holds. Otherwise the first that fails raises its text.

    XLA cannot raise. There they come out as zeros, which harm no weight, and the alarm is set.
    """
    if users_function.is_under_xla():
        is_sound = alarm.watch(rules)
        return [tf.where(is_sound, each, tf.zeros((), each.dtype)) for each in tensors]
    before: list[Any] = []
    for text, holds in rules.items():
        with tf.control_dependencies(before):
            before = [tf.raw_ops.Assert(condition=holds, data=[text])]
    with tf.control_dependencies(before):
        return list(map(tf.identity, tensors))
