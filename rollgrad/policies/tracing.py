"""A policy as a pure function of its variables' values, and the check that it still is that."""

import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._core import graphs, trees
from rollgrad.policies import distributions, substitution, variables
from rollgrad.policies.distributions import tfd

_WRITES = re.compile(r"Assign\w*VariableOp|ResourceScatter\w+|RngReadAndSkip")
# How far two runs of one network may differ, as a share of its largest output.
_ROUNDING = {tf.float32: 1e-4, tf.float16: 2e-2, tf.bfloat16: 1e-1}


class UntraceableError(Exception):
    """Its message says why a policy is no pure function."""


class Trace:
    """What a policy's step reads, and the graphs made of it. It does not keep the policy alive.

    Args:
        view: A `PolicyView`.
        features: A few rows, on which the graph is compared with the policy.

    Attributes:
        sources: The Keras variables, bare variables and eager tensors that the step reads.
        cache: For whatever else is derived from this trace, or from another with its digest.
        own_cache: For what the digest does not decide.
        rounding: What share of a value its least precise dtype may lose in a network.
    """

    def __init__(self, view: Any, features: tf.Tensor) -> None:
        self.cache: dict[Hashable, Any] = {}
        self.own_cache: dict[Hashable, Any] = {}
        self._features, self._state = features, view.initial_state(len(features))
        self.sources: list[Any] = []
        self._reader = graphs.Reader()
        self._actions: trees.Tree = None
        _, reads, watched = self._run_eagerly(view, watches=True)
        self._add([*reads.found.values()])
        self._add(watched or (), unless=map(variables.as_tf, self.sources))
        for _ in range(2):
            self._probe, found = self._trace(view, self._observe, graphs.any_rows(self._arguments))
            if not self._add(found):
                break
        else:
            raise UntraceableError("it reads variables in a way that cannot be replaced")
        if written := [
            *variables.names(reads.written, view.policy),
            *filter(_WRITES.fullmatch, self.operations),
        ]:
            raise UntraceableError(f"it changes a variable ({written[0]})")
        operations = self._probe.concrete.graph.get_operations()
        self.rounding = rounding_of(each.dtype for op in operations for each in op.outputs)
        # A state that is not the first shows more of a recurrent policy.
        self._state = self._run_traced()[1]
        self._signature: dict[str, Any] = {}
        if not self.agrees_with(view):
            raise UntraceableError(
                "it gives other outputs when traced; it may be random or stateful"
            )

    @property
    def operations(self) -> set[str]:
        return self._probe.operations

    @property
    def suits_xla(self) -> bool:
        """XLA takes the cost of each small operation away, but is slow at convolutions."""
        return not any("Conv" in name or "PyFunc" in name for name in self.operations)

    @property
    def digest(self) -> bytes:
        """It is equal for policies that differ only in their values."""
        return self._probe.digest

    @property
    def probe_arguments(self) -> tuple[tf.Tensor, Any]:
        """A few rows of features, and a state for them."""
        return self._arguments

    def agrees_with(self, view: Any) -> bool:
        """Says whether the policy, run eagerly, still reads the sources and gives these outputs."""
        others = [each for each in self.sources if not isinstance(each, keras.Variable)]
        outputs, reads, reached = self._run_eagerly(view, watches=False, others=others)
        found = {"read": set(reads.found), "reached": reached and set(map(id, reached))}
        for name, value in found.items():
            if value is not None and self._signature.setdefault(name, value) != value:
                return False
        return are_close(outputs, tf.nest.flatten(self._run_traced()), self.rounding)

    def _observe(self, view: Any, features: tf.Tensor, state: Any) -> tuple[list[tf.Tensor], Any]:
        """Returns all that decides a step's distribution, in as few operations as can be."""
        dist, state = view.step(features, None, state)
        parts = list(_parameters_of(dist))
        texts = [each for each in parts if isinstance(each, str)]
        tensors = [tf.convert_to_tensor(each) for each in parts if not isinstance(each, str)]
        if "function" in texts:  # What it closes over shows only in its effect.
            if self._actions is None:  # Drawn once: a graph's samplers give other draws.
                drawn = distributions.choose(dist, False, seed=[0, 0])[0]
                self._actions = trees.map_leaves(np.asarray, drawn)
            tensors.append(distributions.log_prob(dist, self._actions))
        kinds = tf.constant(zlib.crc32("".join(texts).encode()), tf.int64)
        return [kinds, *tensors, *tf.nest.flatten(view.initial_state(1))], state

    def _run_traced(self) -> Any:
        with tf.init_scope(), keras.StatelessScope():
            return self._probe(self.values(), *self._arguments)

    def values(self, replacements: dict[int, Any] | None = None) -> list[tf.Tensor]:
        """Reads the sources, under any tape and any `keras.StatelessScope` that is open."""
        replacements = replacements or {}
        held = [replacements.get(id(each), variables.as_tf(each)) for each in self.sources]
        if not all(isinstance(each, tf.Variable) for each in held):
            return list(map(_read, held))
        return self._reader(held)

    def call(
        self, view: Any, function: Callable[..., Any], values: Sequence[tf.Tensor], *arguments: Any
    ) -> Any:
        """Returns `function(view, *arguments)` at these values, inside a graph that is traced."""
        with substitution.tracing_with(self.sources, values):
            return function(view, *arguments)

    def graph(
        self, view: Any, function: Callable[..., Any], examples: tuple[Any, ...]
    ) -> graphs.Graph:
        """Returns `function(view, *arguments)` as a graph of the values and the arguments."""
        with tf.init_scope():
            return self._trace(view, function, examples)[0]

    @property
    def _arguments(self) -> tuple[tf.Tensor, Any]:
        return self._features, self._state

    def _add(self, found: Sequence[Any], unless: Any = ()) -> bool:
        known = {*map(id, self.sources), *map(id, unless)}
        new = {id(each): each for each in found if id(each) not in known}
        self.sources += new.values()
        return bool(new)

    def _trace(
        self, view: Any, function: Callable[..., Any], examples: tuple[Any, ...]
    ) -> tuple[graphs.Graph, list[Any]]:
        """Also returns all that it read."""
        found: list[Any] = []

        def on_values(values: list[tf.Tensor], *arguments: Any) -> Any:
            with substitution.tracing_with(self.sources, values) as reads:
                result = function(view, *arguments)
            found.extend(reads.found.values())
            return result

        specs = [tf.TensorSpec(each.shape, each.dtype) for each in self.sources]
        graph = graphs.Graph(on_values, (specs, *examples))
        if escaped := {*map(id, graph.concrete.variables)} & {*map(id, self.sources)}:
            name, *_ = variables.names([v for v in self.sources if id(v) in escaped], view.policy)
            raise UntraceableError(f"it reads or changes {name} through the variable's handle")
        return graph, [*found, *graph.concrete.variables]

    def _run_eagerly(
        self, view: Any, watches: bool, others: Sequence[Any] = ()
    ) -> tuple[list[Any], substitution.Reads, list[Any] | None]:
        """Returns the outputs, the reads, and the variables watched or the `others` reached.

        The last is `None` where a caller has paused all tapes.
        """
        tape = tf.GradientTape(watch_accessed_variables=watches)
        real = [each for each in others if each.dtype.is_floating]
        if not watches and not real:
            with tf.init_scope(), substitution.Reads() as reads:
                return tf.nest.flatten(self._observe(view, *self._arguments)), reads, []
        marker = tf.zeros(())
        with substitution.Reads() as reads, tape:
            tape.watch([marker, *real])
            outputs, marked = tf.nest.flatten(self._observe(view, *self._arguments)), -marker
        if watches:
            return outputs, reads, list(tape.watched_variables())
        targets = [marked, *(each for each in outputs if each.dtype.is_floating)]
        of_marker, gradients = tape.gradient(targets, (marker, real))
        reached = [x for x, each in zip(real, gradients, strict=True) if each is not None]
        return outputs, reads, None if of_marker is None else reached


def rounding_of(dtypes: Iterable[tf.DType]) -> float:
    """Returns how far two runs of a network in these dtypes may differ, as a share."""
    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    # A GPU's TensorFloat-32 products keep as few bits as float16 has.
    is_short = has_gpu and tf.config.experimental.tensor_float_32_execution_enabled()
    return max(_ROUNDING.get(each, 0) for each in {tf.float16 if is_short else tf.float32, *dtypes})


def are_close(expected: Sequence[Any], found: Sequence[Any], rounding: float) -> bool:
    if len(expected) != len(found):
        return False
    for ours, theirs in zip(map(np.asarray, expected), map(np.asarray, found), strict=True):
        if ours.shape != theirs.shape:
            return False
        if ours.tobytes() != theirs.tobytes():
            if ours.dtype.kind in "biu":
                return False
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            # The size of a masked logit says nothing of the others' rounding.
            size = np.abs(ours, where=np.abs(ours) < 1e8, out=np.zeros_like(ours)).max(initial=1e-2)
            if not np.allclose(ours, theirs, rounding, rounding * size, equal_nan=True):
                return False
    return True


def _read(value: Any) -> tf.Tensor:
    return value.value() if isinstance(value, tf.Variable) else tf.convert_to_tensor(value)


def _parameters_of(value: Any) -> Iterator[Any]:
    """Yields the numbers that a distribution was made of, and the kinds of its parts as text."""
    if isinstance(value, tfd.Distribution) or hasattr(value, "forward_min_event_ndims"):
        yield type(value).__name__.lstrip("_")
        for name, each in value.parameters.items():
            if name != "name":
                yield from _parameters_of(each)
        if type(value).__module__.partition(".")[0] not in ("tensorflow_probability", "rollgrad"):
            yield "function"  # The user's own class may read more than it declares.
        elif not isinstance(value, tfd.Distribution):
            # A bijector that was made beforehand reads what it converted its parameters to.
            yield from (x for x in vars(value).values() if tf.is_tensor(x) and x.dtype.is_floating)
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parameters_of(each)
    elif tf.is_tensor(value) or isinstance(value, keras.Variable | np.ndarray | np.number | float):
        yield value
    elif isinstance(value, int | None | tf.DType):
        yield str(value)
    elif getattr(value, "__module__", "").startswith("tensorflow_probability."):
        yield "default"
    else:
        yield "function"
