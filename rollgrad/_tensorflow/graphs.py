"""Functions traced once and then called with little overhead."""

import functools
import hashlib
import operator
import uuid
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager import context

from rollgrad._support import forks
from rollgrad._tensorflow import graph_digests, tapes

# By then, reading variables one by one has taken as long as tracing a graph of it does.
_OFTEN = 24

Function = TypeVar("Function", bound=Callable[..., Any])


class Graph:
    """`function`, traced for arguments like `examples`: nests of tensors, specs and `None`.

    A `tf.function` spends about a millisecond matching arguments to a signature at each call,
    which is more than a small policy takes. Here the caller vouches for them.

    Args:
        function: What to trace.
        examples: Its arguments. `any_rows` makes ones whose first axis is open.
        jit_compile: Compile it with XLA.

    Attributes:
        concrete: TensorFlow's function, from a flat list of tensors to another.
        specs: Of those inputs.
        outputs: Its symbolic outputs. Differentiating it adds others to those of `concrete`.
    """

    def __init__(
        self, function: Callable[..., Any], examples: tuple[Any, ...], *, jit_compile: bool = False
    ) -> None:
        forks.TENSORFLOW.check()
        form = _form(examples)
        result_forms = []

        def on_flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            result = function(*like(form, tensors))
            result_forms.append(_form(result))
            return present(result)

        self.specs = [tf.TensorSpec(x.shape, x.dtype) for x in present(examples)]

        def trace(autograph: bool) -> Any:
            traced = tf.function(on_flat, autograph=autograph, jit_compile=jit_compile)
            return traced.get_concrete_function(*self.specs)

        try:
            self.concrete = trace(autograph=False)
        except tf.errors.OperatorNotAllowedInGraphError:
            # A user's code branches on a tensor. AutoGraph is too slow and noisy to use unasked.
            self.concrete = trace(autograph=True)
        self.outputs, self._called = list(self.concrete.outputs), self.concrete
        self._nested = _builder(like(result_forms[-1], range(len(self.outputs))))
        self._captured, self._jit_compile = self.concrete.captured_inputs, jit_compile

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy takes and gives flat lists, and has no gradient. It may capture nothing."""
        graph = self.concrete.graph
        names = [[each.name for each in tensors] for tensors in (graph.inputs, self.outputs)]
        definition = graph.as_graph_def().SerializeToString()
        return _imported, (definition, *names, self.specs, self._jit_compile)

    def __call__(self, *arguments: Any) -> Any:
        return self.nest(self.flat(present(arguments)))

    def flat(self, inputs: Sequence[Any]) -> list[tf.Tensor]:
        """Takes and gives flat lists, without the `None`s."""
        forks.TENSORFLOW.check()
        tensors = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in inputs]
        # A private call of TensorFlow's. It records on tapes like the public one.
        return self._called._call_flat(tensors, self._captured) or []

    def nest(self, outputs: Sequence[Any]) -> Any:
        """Returns flat outputs in the structure of the function's result."""
        return self._nested(outputs)

    @functools.cached_property
    def operations(self) -> set[str]:
        """The kinds of operation in it, at any depth."""
        return {node.op for node in graph_digests.nodes_of(self._definition())}

    @functools.cached_property
    def forward_digest(self) -> bytes:
        """It is equal for two traces of the same computation, whatever their layers are named."""
        return graph_digests.of_definition(self._definition(), [x.name for x in self.outputs])

    @functools.cached_property
    def digest(self) -> bytes:
        """The same, where the derivatives are equal too.

        A custom gradient is Python code that the graph only names, so it is traced here.
        """
        forward, custom = self.forward_digest, graph_digests.custom_gradients(self._definition())
        if not custom:
            return forward
        with tf.init_scope():
            # Held, so that no other object gets the id of one that it captured.
            self._product = product = Graph(self._differentiate, (self.specs, self.outputs))
        captured = [x for x in product._captured if not any(x is y for y in self._captured)]
        # A custom gradient of a custom gradient makes the digest unique, by its name.
        deeper = graph_digests.custom_gradients(product._definition()) - custom
        rest = str([*map(id, captured), *sorted(deeper)]).encode()
        return hashlib.sha256(forward + product.forward_digest + rest).digest()

    @property
    def key(self) -> tuple[Any, ...]:
        """It is equal for graphs that compute the same, from the very same captured tensors.

        It has their ids, so it holds only as long as something keeps them alive.
        """
        return self.digest, *map(id, self._captured)

    def is_same_as(self, other: "Graph") -> bool:
        return self.key == other.key

    def share_compilation(self, compiled: MutableMapping[Any, Any]) -> None:
        """Runs as an equal function in `compiled` does, on its own variables; or joins them.

        XLA never frees what it has compiled, so equal graphs should be compiled only once.
        """
        by_handle = {id(each.handle): each for each in self.concrete.variables}
        captured = (by_handle.get(id(each), each) for each in self._captured)
        forms = [(each.dtype, *each.shape) for each in captured]
        self._called = compiled.setdefault((self.forward_digest, *forms), self.concrete)

    def _differentiate(self, inputs: list[tf.Tensor], upstream: list[tf.Tensor]) -> list[Any]:
        sources = [*(each for each in inputs if each.dtype.is_floating), *self.concrete.variables]
        pairs = zip(self.flat(inputs), upstream, strict=True)
        real = [pair for pair in pairs if pair[0].dtype.is_floating]
        try:
            found = tf.gradients([y for y, _ in real], sources, [up for _, up in real])
        except LookupError:  # An operation has no gradient, so neither has the graph.
            return []
        return [each if each is None else tf.convert_to_tensor(each) for each in found]

    def _definition(self) -> Any:
        return self.concrete.graph.as_graph_def()


class Reader:
    """Reads `tf.Variable`s. Once it has been asked often for the same, it does so in one call."""

    def __init__(self) -> None:
        self._variables: Sequence[tf.Variable] = ()
        self._n_calls = 0
        self._graph: Graph | None = None

    def __call__(self, variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
        def read() -> list[tf.Tensor]:
            return [each.value() for each in variables]

        if list(map(id, variables)) != list(map(id, self._variables)):
            self._variables, self._n_calls, self._graph = variables, 0, None
        self._n_calls += 1
        if self._n_calls < _OFTEN or not tf.executing_eagerly() or tapes.any_is_open():
            return read()
        self._graph = self._graph or Graph(read, ())
        return self._graph.flat(())


def unconverted(function: Function) -> Function:
    """Keeps a caller's AutoGraph, which is slow and noisy, out of a function and all it calls."""
    return tf.autograph.experimental.do_not_convert(function)


def any_rows(examples: Any) -> Any:
    """Returns specs for tensors like these, with any size in the first axis."""
    return tf.nest.map_structure(
        lambda x: x if x is None else tf.TensorSpec((None, *x.shape[1:]), x.dtype), examples
    )


def form_of(arguments: Any) -> tuple[Any, ...]:
    """Returns what must be equal for two calls to share a graph that takes any first axis."""
    return tuple(
        x if x is None else (tf.as_dtype(x.dtype), *x.shape[1:]) for x in tf.nest.flatten(arguments)
    )


def present(nest: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def _imported(
    serialized: bytes, inputs: list[str], outputs: list[str], specs: list[Any], jit_compile: bool
) -> Graph:
    definition = tf.compat.v1.GraphDef.FromString(serialized)
    functions, suffix = definition.library.function, uuid.uuid4().hex
    # TensorFlow would take a function of this process for one of the same name.
    names = {each.signature.name: f"{each.signature.name}_{suffix}" for each in functions}
    for node in graph_digests.nodes_of(definition):
        node.op = names.get(node.op, node.op)
        for value in node.attr.values():
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name = names[called.name]
    for each in functions:
        each.signature.name = names[each.signature.name]

    def run(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip(inputs, tensors, strict=True))
        return tf.graph_util.import_graph_def(definition, given, outputs) if outputs else []

    graph = Graph(run, (specs,), jit_compile=jit_compile)
    for each in functions:  # Private calls of TensorFlow's: its import leaves these out.
        context.context().add_function_def(each)
        weakref.finalize(graph, context.remove_function, each.signature.name).atexit = False
    return graph


def _builder(places: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns what fills a nest of indices from a list, several times faster than `tf.nest`."""
    if places is None or isinstance(places, int):
        return (lambda _: None) if places is None else operator.itemgetter(places)
    kind = type(places)
    if kind is dict:
        by_key = {key: _builder(each) for key, each in places.items()}
        return lambda flat: {key: build(flat) for key, build in by_key.items()}
    if not isinstance(places, list | tuple):
        return lambda flat: tf.nest.map_structure(lambda i: i if i is None else flat[i], places)
    parts, make = list(map(_builder, places)), getattr(kind, "_make", kind)
    return lambda flat: make([build(flat) for build in parts])


def _form(nest: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else 0, nest)


def like(form: Any, tensors: Sequence[Any]) -> Any:
    """The inverse of `present`: returns the tensors in the structure of `form`."""
    remaining = iter(tensors)
    leaves = [None if leaf is None else next(remaining) for leaf in tf.nest.flatten(form)]
    return tf.nest.pack_sequence_as(form, leaves)
