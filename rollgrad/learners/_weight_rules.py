"""What a compiled step must know of the weights' regularisers and constraints."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rollgrad._tensorflow import graphs


def key_of(trained: Sequence[Any], name: str) -> tuple[Any, ...]:
    """Returns a key that changes when a weight's `regularizer` or `constraint` does.

    The settings of Keras's own classes tell that. Other code may read anything, so it is traced.
    """
    key: list[Any] = []
    others = []
    for index, variable in enumerate(trained):
        if (rule := getattr(variable, name, None)) is None:
            continue
        key.append((index, type(rule)))
        if type(rule).__module__.startswith("keras."):
            key += [id(x) if _is_variable(x) else repr(x) for x in vars(rule).values()]
        else:
            others.append((rule, variable))
    if others:
        # The step's own graph holds what this one captures, so the key lasts.
        key += graphs.Graph(lambda: [tf.convert_to_tensor(f(x)) for f, x in others], ()).key
    return tuple(key)


def _is_variable(value: Any) -> bool:
    return hasattr(value, "assign")
