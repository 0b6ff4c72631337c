"""From a TensorFlow graph to an ONNX model."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from onnx import numpy_helper

from rollgrad._onnx import onnx_operations
from rollgrad._support.errors import one_line
from rollgrad._tensorflow import graphs, logs

_OPSET = 18


class ConversionError(ValueError):
    """Its message names what ONNX lacks."""


def convert(graph: graphs.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
    """Returns the graph as a model whose flat inputs and outputs have these names."""
    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, f"input_{i}") for i, spec in enumerate(graph.specs)
    ]
    function = tf.function(lambda *tensors: graph.flat(tensors), autograph=False)
    lacking: set[str] = set()
    mend = functools.partial(onnx_operations.mend, lacking)
    try:
        with tf.init_scope(), logs.quiet():
            model, _ = tf2onnx.convert.from_function(
                function, specs, opset=_OPSET, custom_rewriter=[mend]
            )
    except Exception as error:
        raise ConversionError(one_line(str(error))) from error
    if lacking := lacking or {node.op_type for node in _nodes(model.graph) if _is_unknown(node)}:
        raise ConversionError(f"it lacks the operation {', '.join(sorted(lacking))}")
    names = dict(zip((spec.name for spec in specs), inputs, strict=True))
    _rename(model.graph, names, outputs)
    return model


def make_constant(model: onnx.ModelProto, values: dict[str, np.ndarray | None]) -> list[str]:
    """Turns inputs into initialisers, and returns the names of those that the model uses.

    One without a value is left for `SessionOptions.add_external_initializers` to fill.
    """
    used = {name for node in _nodes(model.graph) for name in node.input}
    made = []
    for each in [each for each in model.graph.input if each.name in values]:
        model.graph.input.remove(each)
        if each.name not in used:
            continue
        if (value := values[each.name]) is not None:
            tensor = numpy_helper.from_array(value, each.name)
        else:
            kind = each.type.tensor_type
            dims = [dim.dim_value for dim in kind.shape.dim]
            tensor = onnx.TensorProto(name=each.name, data_type=kind.elem_type, dims=dims)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="session")
        model.graph.initializer.append(tensor)
        made.append(each.name)
    return made


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _nodes(graph: onnx.GraphProto) -> list[Any]:
    return [node for each in _graphs(graph) for node in each.node]


def _is_unknown(node: Any) -> bool:
    return not onnx.defs.has(node.op_type, node.domain)


def _rename(graph: onnx.GraphProto, inputs: dict[str, str], outputs: Sequence[str]) -> None:
    names = inputs | dict(zip((each.name for each in graph.output), outputs, strict=True))
    named: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for each in named:
        each.name = names.get(each.name, each.name)
    for node in _nodes(graph):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
