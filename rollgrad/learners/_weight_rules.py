"""What a compiled step must know of the weights' regularisers and constraints."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rollgrad._core import graphs


def marks_of(trained: Sequence[Any], *names: str) -> list[Any]:
    """Returns a list that changes whenever these attributes of a weight compute something else.

    The settings of Keras's own classes tell that. Other code may read anything, so it is traced.
    """
    marks: list[Any] = []
    others = []
    for index, variable in enumerate(trained):
        for name in names:
            if (rule := getattr(variable, name, None)) is None:
                continue
            marks.append((index, name, type(rule)))
            if type(rule).__module__.startswith("keras."):
                marks += [id(x) if _is_variable(x) else repr(x) for x in vars(rule).values()]
            else:
                others.append((rule, variable))
    if others:
        graph = graphs.Graph(lambda: [tf.convert_to_tensor(f(x)) for f, x in others], ())
        # The step's graph holds what this one captured, so the ids last.
        marks += [graph.digest, *map(id, graph.concrete.captured_inputs)]
    return marks


def _is_variable(value: Any) -> bool:
    return hasattr(value, "assign")
