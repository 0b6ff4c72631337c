"""A graph on the tape as one operation, which keeps its inputs and nothing that it computed."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rollgrad._support.errors import one_line
from rollgrad._tensorflow import graphs, tapes

# Makes a call's constant inputs anew, so that the tape need not hold a copy of them.
Data = Callable[[], Sequence[Any]]
Flat = Callable[[Sequence[Any]], list[tf.Tensor]]


class _Product(NamedTuple):
    """From inputs, upstream gradients and data, to the gradients of the inputs it has `reached`."""

    graph: graphs.Graph
    reached: list[int]


class Recomputing:
    """A graph whose outputs can be differentiated by its first inputs, to any order.

    Its backward pass is another such graph, a vector-Jacobian product that runs the forward pass
    again. That is derived from the graph and not from Python, so later changes cannot reach it.

    Args:
        graph: It takes the differentiable inputs, and then data.
        n_inputs: How many of the former there are.
        optional: The outputs that a loss often ignores.
        without_optional: Makes the same graph with no gradient through those. While theirs is 0,
            it stands in: they then cost nothing, and cannot turn `0 * inf` into NaN.
    """

    def __init__(
        self,
        graph: graphs.Graph,
        n_inputs: int,
        optional: Collection[int] = (),
        without_optional: Callable[[], graphs.Graph] | None = None,
    ) -> None:
        self._graph, self._n_inputs = graph, n_inputs
        self._optional, self._without_optional = optional, without_optional
        self._real = [i for i, each in enumerate(graph.outputs) if each.dtype.is_floating]
        self._products: dict[bool, _Product] = {}
        self._transposed: tuple[Recomputing, list[int]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A graph's own gradients do not survive pickling, so the products are derived first."""
        for is_lean in {False, bool(self._optional)}:
            Recomputing._product(self, is_lean)
        return {**vars(self), "_without_optional": None, "_transposed": None}

    def __call__(self, inputs: Sequence[Any], data: Data, n_passed: int = 0) -> list[tf.Tensor]:
        """Returns the outputs, and after them the first `n_passed` inputs.

        A next call that takes those makes the tape add up their gradients call by call, where it
        would otherwise hold one for each.
        """
        return tapes.with_gradient(
            inputs,
            lambda values: [
                *self._forward([*values, *data()]),
                *(tf.raw_ops.Identity(input=each) for each in values[:n_passed]),
            ],
            lambda values, upstream: self.backward(values, upstream, data, n_passed),
        )

    def backward(
        self, inputs: Sequence[Any], upstream: Sequence[Any], data: Data, n_passed: int
    ) -> list[Any]:
        """Returns the gradients of a call's inputs, under any tape that is open."""
        real = [_dense(upstream[index]) for index in self._real]
        is_lean = bool(self._optional) and not any(
            _may_be_nonzero(upstream[index]) for index in self._optional
        )
        reached = self._product(is_lean).reached

        def second_order(values: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
            whole, all_reached = self._whole_product()
            by_input = dict(zip(reached, upstream, strict=True))
            filled = [by_input.get(i, tf.zeros_like(values[i])) for i in all_reached]
            return whole.backward(values, filled, data, 0)

        gradients: list[Any] = [None] * len(inputs)
        if reached:
            found = tapes.with_gradient(
                [*inputs, *real],
                lambda values: self._run_product(is_lean, [*values, *data()]),
                second_order,
            )
            for index, gradient in zip(reached, found, strict=True):
                gradients[index] = gradient
        for index, passed in enumerate(upstream[len(upstream) - n_passed :]):
            if gradients[index] is not None:
                gradients[index] = tf.raw_ops.AddV2(x=gradients[index], y=passed)
            elif inputs[index].dtype.is_floating and _may_be_nonzero(passed):
                gradients[index] = passed
        return gradients

    def _forward(self, inputs: Sequence[Any]) -> list[tf.Tensor]:
        return self._graph.flat(inputs)

    def _run_product(self, is_lean: bool, inputs: Sequence[Any]) -> list[tf.Tensor]:
        return self._product(is_lean).graph.flat(inputs)

    def _product(self, is_lean: bool) -> _Product:
        if is_lean not in self._products:
            graph = self._without_optional() if is_lean and self._without_optional else self._graph
            self._products[is_lean] = self._trace_product(graph.flat)
        return self._products[is_lean]

    def _whole_product(self) -> tuple["Recomputing", list[int]]:
        if self._transposed is None:
            graph, reached = Recomputing._product(self, is_lean=False)
            self._transposed = Recomputing(graph, self._n_inputs + len(self._real)), reached
        return self._transposed

    def _trace_product(self, forward: Flat, jit_compile: bool = False) -> _Product:
        reached: list[int] = []

        def product(inputs: list[Any], upstream: list[Any], data: list[Any]) -> list[Any]:
            outputs = forward([*inputs, *data])
            real = {i: each for i, each in enumerate(inputs) if each.dtype.is_floating}
            found = tf.gradients([outputs[i] for i in self._real], list(real.values()), upstream)
            reached[:] = [i for i, each in zip(real, found, strict=True) if each is not None]
            return [tf.convert_to_tensor(each) for each in found if each is not None]

        specs, outputs, n_inputs = self._graph.specs, self._graph.outputs, self._n_inputs
        examples = specs[:n_inputs], [outputs[i] for i in self._real], specs[n_inputs:]
        with tf.init_scope():
            return _Product(graphs.Graph(product, examples, jit_compile=jit_compile), reached)


class Compiled(Recomputing):
    """The same, with XLA for its outputs and their first derivatives.

    Args:
        graph: For the higher ones, and for all if XLA fails.
        n_inputs: As for `Recomputing`.
        function: What `graph` does, on flat lists. It is traced at once. It may call no other
            graph: XLA would take that one's inputs for constants, and compile again for each.
    """

    def __init__(self, graph: graphs.Graph, n_inputs: int, function: Flat) -> None:
        super().__init__(graph, n_inputs)
        with tf.init_scope():
            self._compiled = graphs.Graph(function, (graph.specs,), jit_compile=True)
        self._compiled_product = self._trace_product(function, jit_compile=True)
        self._has_failed = False

    def _forward(self, inputs: Sequence[Any]) -> list[tf.Tensor]:
        return self._try(self._compiled, inputs) or super()._forward(inputs)

    def _product(self, is_lean: bool) -> _Product:
        return self._compiled_product

    def _run_product(self, is_lean: bool, inputs: Sequence[Any]) -> list[tf.Tensor]:
        if found := self._try(self._compiled_product.graph, inputs):
            return found
        graph, reached = super()._product(is_lean)
        by_input = dict(zip(reached, graph.flat(inputs), strict=True))
        return [by_input[index] for index in self._compiled_product.reached]

    def _try(self, graph: graphs.Graph, inputs: Sequence[Any]) -> list[tf.Tensor] | None:
        try:
            return None if self._has_failed else graph.flat(inputs)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            self._has_failed = True
            cause = one_line(error.message)
            warnings.warn(
                f"The recurrent policy is scored more slowly, since XLA cannot compile it: {cause}",
                RuntimeWarning,
                stacklevel=2,
            )
            return None


def _dense(values: Any) -> tf.Tensor:
    return values if isinstance(values, tf.Tensor) else tf.convert_to_tensor(values)


def _may_be_nonzero(values: tf.Tensor) -> bool:
    return not tf.executing_eagerly() or bool(_dense(values).numpy().any())
