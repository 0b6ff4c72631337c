"""The user's `tf.function` that is being traced."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def is_under_xla() -> bool:
    """Says whether it, or a function around it, has `jit_compile=True`."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def read_at_each_call(read: Callable[[], list[Any]], specs: list[tf.TensorSpec]) -> list[tf.Tensor]:
    """Returns new inputs of it, which `read` gives in Python before each call."""
    graph = tf.compat.v1.get_default_graph()
    while graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph.capture_call_time_value(lambda: list(map(tf.constant, read())), specs)
