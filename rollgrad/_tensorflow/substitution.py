"""Makes a policy's code read other values in place of its variables and captured tensors."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

# Tracing changes a setting of the whole process.
_lock = threading.RLock()
_in_force: contextvars.ContextVar[Sequence[tuple[Any, Any]]] = contextvars.ContextVar(
    "substitutions", default=()
)
_innermost: contextvars.ContextVar["Reads"] = contextvars.ContextVar("reads")


class Reads(keras.StatelessScope):
    """Notes what a policy reads.

    Attributes:
        found: By id: Keras variables, and in a trace also the real-valued eager tensors, which
            may be on a caller's tape.
    """

    def __init__(self, pairs: Sequence[tuple[Any, Any]] = ()) -> None:
        own = [pair for pair in pairs if isinstance(pair[0], keras.Variable)]
        super().__init__(own, collect_losses=True)
        self.found: dict[int, Any] = {}
        self.written: list[Any] = []

    def __enter__(self) -> "Reads":
        self._token = _innermost.set(self)
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        _innermost.reset(self._token)
        super().__exit__(*details)

    def get_current_value(self, variable: Any) -> Any:
        self.found[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: Any) -> None:
        self.written.append(update[0])
        super().add_update(update)


@contextlib.contextmanager
def tracing_with(sources: Sequence[Any], values: Sequence[tf.Tensor]) -> Iterator[Reads]:
    """While a graph is traced, each source reads as its value."""
    pairs = list(zip(sources, values, strict=True))
    graph = tf.compat.v1.get_default_graph()
    with _lock, contextlib.ExitStack() as stack, Reads(pairs) as reads:
        stack.callback(_in_force.reset, _in_force.set(pairs))
        # A tf.function of the user's would go on with the variables of its own first trace.
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        for source, value in pairs:
            if isinstance(source, tf.Variable):
                _override_reads(stack, source, value)
        tensors = {id(source): value for source, value in pairs if isinstance(source, tf.Tensor)}
        capture = graph.capture

        def substitute(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if tf.is_symbolic_tensor(tensor) or not tensor.dtype.is_numpy_compatible:
                return capture(tensor, *args, **kwargs)
            if tensor.dtype.is_floating:
                reads.found[id(tensor)] = tensor
            if id(tensor) in tensors:
                return tensors[id(tensor)]
            # A capture would be a hidden input, which the digest and an ONNX model would lack.
            with graph.as_default():
                return tf.constant(tensor.numpy(), tensor.dtype)

        override(stack, graph, "capture", substitute)
        yield reads


@contextlib.contextmanager
def collecting_losses() -> Iterator[list[tf.Tensor]]:
    """Yields a list that gets what layers add to the loss. A trace's values stay in place."""
    with Reads(_in_force.get()) as scope:
        yield scope.losses


def added_losses() -> list[tf.Tensor]:
    """Returns what layers have added to the loss so far, under the `Reads` that is open."""
    return list(map(tf.convert_to_tensor, _innermost.get().losses))


def _override_reads(stack: contextlib.ExitStack, variable: Any, value: Any) -> None:
    """Keras's scope knows no bare `tf.Variable`. One is read through these methods."""
    thread = threading.get_ident()
    reads: dict[str, Any] = {
        "value": lambda: value,
        "read_value": lambda: value,
        "sparse_read": lambda indices, name=None: tf.gather(value, indices),
        "gather_nd": lambda indices, name=None: tf.gather_nd(value, indices),
    }

    def here(name: str) -> Any:
        own = getattr(variable, name)
        return lambda *args, **kwargs: (reads[name] if threading.get_ident() == thread else own)(
            *args, **kwargs
        )

    for name in reads:
        override(stack, variable, name, here(name))


def override(stack: contextlib.ExitStack, owner: Any, name: str, method: Any) -> None:
    """Gives one object a method until the stack closes."""
    setattr(owner, name, method)
    stack.callback(delattr, owner, name)
