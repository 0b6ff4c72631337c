"""The TensorFlow operations that may go into an ONNX model, and how those that need help go.

tf2onnx converts more, but not all of them as TensorFlow computes them. Each one here is held to
TensorFlow on awkward values in `tests/policies/operations_test.py`, which fails for one without a
case. Where TensorFlow raises for an index or a divisor, the model raises too.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from tf2onnx import utils

_AS_CONVERTED = """
    Abs Acos Acosh Add AddN AddV2 All Any ArgMax ArgMin Asin Asinh Atan Atan2 Atanh AvgPool
    AvgPool3D BatchMatMulV2 BatchToSpaceND BiasAdd BitwiseAnd BitwiseOr BitwiseXor BroadcastTo Ceil
    CheckNumerics ClipByValue ConcatV2 Const Conv2D Conv2DBackpropInput Conv3D Cos Cosh Cumprod
    Cumsum DepthToSpace DepthwiseConv2dNative DivNoNan Einsum Elu EnsureShape Equal Erf Exp
    ExpandDims Fill Floor FusedBatchNormV3 Greater GreaterEqual Identity IdentityN If Invert
    IsFinite IsInf IsNan LRN LeakyRelu LeftShift Less LessEqual Log LogSoftmax LogicalAnd LogicalNot
    LogicalOr MatMul MatrixDeterminant MatrixDiagPartV3 MatrixDiagV3 MaxPool MaxPool3D Maximum Mean
    Minimum MirrorPad Mul Neg NoOp NotEqual OnesLike Pack Pad PadV2 Placeholder Pow Prod Range
    RealDiv Reciprocal Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseSequence
    ReverseV2 RightShift Rint Roll Round Rsqrt Selu Shape Sign Sin Sinh Size Slice Softmax Softplus
    Softsign SpaceToBatchND SpaceToDepth Split SplitV Sqrt Square SquaredDifference Squeeze
    StatelessIf StatelessWhile StopGradient StridedSlice Sub Sum Tan Tanh TensorListFromTensor
    TensorListGetItem TensorListReserve TensorListSetItem TensorListStack Tile TopKV2 Transpose
    Unpack Where While ZerosLike
"""
# The Chebyshev fit of Press and others, Numerical Recipes: its relative error is 1.2e-7 everywhere.
_ERFC = [0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807]
_ERFC += [-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223]


class _Unsupported(Exception):
    """This use of an operation has no faithful form."""


class _Writer:
    """Adds ONNX nodes to tf2onnx's graph, beside one TensorFlow node. Tensors are their names."""

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node = graph, node

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        """A number takes the dtype of the last tensor, and a list is of int64."""
        like = [each for each in inputs if isinstance(each, str)][-1:]
        names = [each if isinstance(each, str) else self.constant(each, *like) for each in inputs]
        return self.graph.make_node(operation, names, attr=attributes).output[0]

    def constant(self, value: Any, like: str | None = None) -> str:
        dtype = np.int64 if like is None or isinstance(value, list) else self.dtype(like)
        return self.graph.make_const(utils.make_name("constant"), np.array(value, dtype)).output[0]

    def dtype(self, tensor: str) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.graph.get_dtype(tensor))

    def wide(self, tensor: str) -> str:
        return self("Cast", tensor, to=TensorProto.INT64)

    def numbers_below(self, end: str) -> str:
        return self("Range", 0, self("Reshape", self.wide(end), []), 1)

    def divisor(self, tensor: str) -> str:
        """Returns whole numbers as they are, but raises for a 0, which could end the process."""
        if self.dtype(tensor).kind == "f":
            return tensor
        only_one = self("Reshape", self.constant(1, tensor), [1])
        return self("Mul", tensor, self("Gather", only_one, self.wide(self("Equal", tensor, 0))))

    def offsets(self, matrices: str) -> str:
        """Returns `column - row` for each place in a matrix."""
        shape = self("Shape", matrices)
        rows, columns = (self.numbers_below(self("Gather", shape, [axis])) for axis in (-2, -1))
        return self("Sub", columns, self("Unsqueeze", rows, [1]))


def _select(op: _Writer, *_: str) -> None:
    """tf2onnx would multiply each branch by 0 or 1, so that a NaN in the unchosen one spreads."""
    if op.dtype(op.node.output[0]).kind not in "biu":
        op.node.set_attr("handles_nan", True)


def _indexed(place: int, op: _Writer, *inputs: str) -> None:
    """ONNX counts a negative index from the end. A huge one is an error, as in TensorFlow."""
    if not (op.node.inputs[place].is_const() and _value(op, place).min(initial=0) >= 0):
        indices = inputs[place]
        checked = op("Where", op("Less", indices, 0), 2**31 - 1, indices)
        op.graph.replace_input(op.node, indices, checked, place)


def _scatter(op: _Writer, *inputs: str) -> None:
    _indexed(0, op, *inputs)
    op.node.set_attr("reduction", "add")  # Where an index comes twice.


def _segment_sum(op: _Writer, data: str, ids: str, _: str) -> None:
    """TensorFlow drops the rows of a negative segment."""
    n_later = op.graph.get_rank(data) - op.graph.get_rank(ids)
    is_dropped = op("Less", ids, 0)
    rows = op("Unsqueeze", is_dropped, list(range(-n_later, 0))) if n_later else is_dropped
    op.graph.replace_input(op.node, data, op("Where", rows, 0, data), 0)
    op.graph.replace_input(op.node, ids, op("Where", is_dropped, 0, ids), 1)


def _cast(op: _Writer, x: str) -> None:
    """tf2onnx would cancel a cast to reals and back, though it rounds large whole numbers."""
    is_to_whole = op.dtype(x).kind == "f" and op.dtype(op.node.output[0]).kind in "iu"
    if is_to_whole and op.node.inputs[0].type == "Cast":
        op.graph.replace_input(op.node, x, op("Max", x, x), 0)


def _one_hot(op: _Writer, indices: str, depth: str, on: str, off: str) -> str:
    axis, choices = op.node.get_attr_value("axis"), op.numbers_below(depth)
    if axis != -1 and (n_later := op.graph.get_rank(indices) - axis):
        choices = op("Reshape", choices, [-1] + [1] * n_later)
    return op("Where", op("Equal", op("Unsqueeze", op.wide(indices), [axis]), choices), on, off)


def _rounds_up(op: _Writer, rest: str, divisor: str) -> str:
    """Flags where a division that rounds towards 0, and left this rest, has rounded up."""
    signs_differ = op("Xor", op("Less", rest, 0), op("Less", divisor, 0))
    return op("And", signs_differ, op("Not", op("Equal", rest, 0)))


def _floor_mod(op: _Writer, x: str, y: str) -> str:
    if op.dtype(x).kind != "f":
        return op("Mod", x, op.divisor(y))
    rest = op("Mod", x, y, fmod=1)
    return op("Where", _rounds_up(op, rest, y), op("Add", rest, y), rest)


def _floor_div(op: _Writer, x: str, y: str) -> str:
    quotient = op("Div", x, op.divisor(y))
    if op.dtype(x).kind == "f":
        return op("Floor", quotient)
    rest = op("Sub", x, op("Mul", quotient, y))
    return op("Sub", quotient, op("Cast", _rounds_up(op, rest, y), to=op.graph.get_dtype(x)))


def _extreme(op: _Writer, x: str, axes: str) -> str | None:
    """ONNX Runtime's largest and smallest pass over a NaN."""
    if op.dtype(x).kind != "f":
        return None
    keep, axes = op.node.get_attr_value("keep_dims"), op("Reshape", op.wide(axes), [-1])
    options = {"keepdims": keep, "noop_with_empty_axes": 1}
    nans = op("ReduceSum", op("Where", op("IsNaN", x), x, 0), axes, **options)
    return op("Add", op(f"Reduce{op.node.type}", x, axes, **options), nans)


def _log1p(op: _Writer, x: str) -> str:
    """Kahan's form: the ratio makes up for the rounding of `1 + x`."""
    whole = op("Add", x, 1)
    kept = op("Sub", whole, 1)
    ratio = op("Where", op("Equal", kept, x), 1, op("Div", x, kept))
    return op("Where", op("Equal", kept, 0), x, op("Mul", op("Log", whole), ratio))


def _erfc(op: _Writer, x: str) -> str:
    """`1 - erf(x)` would lose the whole tail."""
    t = op("Div", 2, op("Add", op("Abs", x), 2))
    series = op.constant(_ERFC[0], x)
    for term in _ERFC[1:]:
        series = op("Add", op("Mul", series, t), term)
    tail = op("Mul", t, op("Exp", op("Sub", series, op("Mul", x, x))))
    return op("Where", op("Less", x, 0), op("Sub", 2, tail), tail)


def _times_unless_zero(op: _Writer, factor: str, other: str) -> str:
    return op("Where", op("Equal", factor, 0), 0, op("Mul", factor, other))


def _cross_entropy(op: _Writer, logits: str, labels: str) -> str:
    if op.graph.find_output_consumers(op.node.output[1]):
        raise _Unsupported
    labels = op("Unsqueeze", op("Where", op("Less", labels, 0), 2**31 - 1, labels), [1])
    chosen = op("GatherElements", op("LogSoftmax", logits), labels, axis=1)
    return op("Neg", op("Squeeze", chosen, [1]))


def _band(op: _Writer, x: str, *widths: str) -> str:
    """tf2onnx would multiply by a mask, which turns an infinity outside the band into NaN."""
    offsets, (lower, upper) = op.offsets(x), map(op.wide, widths)
    sides = (op("Neg", offsets), lower), (offsets, upper)
    inside = op("And", *(op("Or", op("Less", n, 0), op("LessOrEqual", far, n)) for far, n in sides))
    return op("And", inside, x) if op.dtype(x).kind == "b" else op("Where", inside, x, 0)


def _set_diagonal(op: _Writer, x: str, diagonal: str, _: str) -> str:
    rows, columns = (op.graph.get_shape(x) or [0, 1])[-2:]
    if rows != columns or not op.node.inputs[2].is_const() or _value(op, 2).tolist() != 0:
        raise _Unsupported
    return op("Where", op("Equal", op.offsets(x), 0), op("Unsqueeze", diagonal, [-1]), x)


def _broadcast_shapes(op: _Writer, x: str, y: str) -> str:
    both = op("Expand", op("ConstantOfShape", op.wide(x)), op.wide(y))
    return op("Cast", op("Shape", both), to=op.graph.get_dtype(x))


def _value(op: _Writer, place: int) -> np.ndarray:
    return op.node.inputs[place].get_tensor_value(as_list=False)


# Each takes a writer and the node's inputs. It returns the tensor that replaces the node's output;
# or `None`, once it has made the node ready for tf2onnx.
_MENDS: dict[str, Callable[..., str | None]] = {
    "BroadcastArgs": _broadcast_shapes,
    "Cast": _cast,
    "Erfc": _erfc,
    "Expm1": lambda op, x: op("Mul", op("Tanh", op("Div", x, 2)), op("Add", op("Exp", x), 1)),
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "GatherNd": functools.partial(_indexed, 1),
    "GatherV2": functools.partial(_indexed, 1),
    "Log1p": _log1p,
    "MatrixBandPart": _band,
    "MatrixSetDiagV3": _set_diagonal,
    "Max": _extreme,
    "Min": _extreme,
    "MulNoNan": lambda op, x, y: _times_unless_zero(op, y, x),
    "OneHot": _one_hot,
    "ScatterNd": _scatter,
    "Select": _select,
    "SelectV2": _select,
    # ONNX Runtime's own is 0 below -18, where its logarithm is still wanted.
    "Sigmoid": lambda op, x: op("Reciprocal", op("Add", op("Exp", op("Neg", x)), 1)),
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "TensorScatterAdd": functools.partial(_indexed, 1),
    "TensorScatterUpdate": functools.partial(_indexed, 1),
    "TruncateDiv": lambda op, x, y: op("Div", x, op.divisor(y)),
    "UnsortedSegmentSum": _segment_sum,
    "Xlog1py": lambda op, x, y: _times_unless_zero(op, x, _log1p(op, y)),
    "Xlogy": lambda op, x, y: _times_unless_zero(op, x, op("Log", y)),
}
LISTED = frozenset({*_AS_CONVERTED.split(), *_MENDS})


def mend(lacking: set[str], graph: Any, _: list[Any]) -> list[Any]:
    """Rewrites operations for tf2onnx, which swallows errors; so failures go to `lacking`."""
    graph.delete_unused_nodes(graph.outputs)
    for node in [each for each in graph.get_nodes() if not each.need_skip()]:
        try:
            if node.type not in LISTED:
                raise _Unsupported
            write = _MENDS.get(node.type)
            if made := write and write(_Writer(graph, node), *node.input):
                graph.copy_shape(node.output[0], made)
                graph.replace_all_inputs(node.output[0], made)
        except Exception:
            lacking.add(node.type)
    return graph.get_nodes()
