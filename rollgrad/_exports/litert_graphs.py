"""Rewrites a graph for LiteRT, which does no arithmetic in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._tensorflow import graph_digests

_DOUBLE, _FLOAT = tf.float64.as_datatype_enum, tf.float32.as_datatype_enum


def narrowed(function: Callable[..., list[tf.Tensor]]) -> Callable[..., list[tf.Tensor]]:
    """Returns the function in float32. Its inputs and outputs keep their dtypes."""

    def call(*inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.Graph().as_default() as graph:
            places = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in inputs]
            outputs = function(*places)
        definition = graph.as_graph_def()
        _narrow(definition)
        given = {
            place.name: tf.cast(each, tf.float32) if each.dtype == tf.float64 else each
            for place, each in zip(places, inputs, strict=True)
        }
        found = tf.graph_util.import_graph_def(definition, given, [each.name for each in outputs])
        return [tf.cast(x, like.dtype) for x, like in zip(found, outputs, strict=True)]

    return call


def _narrow(definition: Any) -> None:
    for node in graph_digests.nodes_of(definition):
        for value in node.attr.values():
            if value.type == _DOUBLE:
                value.type = _FLOAT
            elif value.tensor.dtype == _DOUBLE:
                with np.errstate(over="ignore"):
                    numbers = tf.make_ndarray(value.tensor).astype(np.float32)
                value.tensor.CopyFrom(tf.make_tensor_proto(numbers))
            elif _DOUBLE in value.list.type:
                value.list.type[:] = [_FLOAT if x == _DOUBLE else x for x in value.list.type]
    for function in definition.library.function:
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            if argument.type == _DOUBLE:
                argument.type = _FLOAT
