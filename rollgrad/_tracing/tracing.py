"""A policy as a pure function of its variables' values, and the check that it still is that."""

import contextlib
import re
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._distributions import distributions
from rollgrad._distributions.distributions import tfd
from rollgrad._support import trees
from rollgrad._tensorflow import agreement, graphs, substitution
from rollgrad._tensorflow.recomputing import Recomputing
from rollgrad._tracing import variables

_WRITES = re.compile(r"Assign\w*VariableOp|ResourceScatter\w+|RngReadAndSkip")

# Features, and a state for them.
Arguments = tuple[tf.Tensor, Any]


class UntraceableError(Exception):
    """Its message says why a policy is no pure function."""


class Trace:
    """What a policy's step reads, and the graphs made of it. It does not keep the policy alive.

    Args:
        view: A `PolicyView`.
        arguments: The rows on which the graph is compared with the policy. Without a state, they
            get the one after a first step.

    Attributes:
        sources: The Keras variables, bare variables and eager tensors that the step reads.
        cache: For whatever is derived from this trace, or from another with its digest.
        left_engines: By name, those that computed it wrongly, each with the cause.
        rounding: What share of a value its least precise dtype may lose in a network.
        probe_arguments: The rows on which it was last compared.
        digest: It is equal for policies that differ only in their values.
    """

    def __init__(self, view: Any, arguments: Arguments) -> None:
        self.cache: dict[Hashable, Any] = {}
        self.left_engines: dict[str, str] = {}
        features, state = arguments
        self.probe_arguments = features, view.first_state(features) if state is None else state
        self.sources: list[Any] = []
        self._reader = graphs.Reader()
        self._actions: trees.Tree = None
        with tf.GradientTape() as tape, substitution.Reads() as reads:
            self._observe(view, *self.probe_arguments[::-1])
        self._add([*reads.found.values()])
        self._add(tape.watched_variables(), unless=map(variables.as_tf, self.sources))
        self._read = _identities(reads, tape)
        examples = graphs.any_rows(self.probe_arguments[::-1])
        for _ in range(2):
            self._probe, found = self._trace(view, self._observe, examples)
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
        self.rounding = agreement.rounding_of(x.dtype for op in operations for x in op.outputs)
        self.digest = self._probe.digest
        self._differentiable = Recomputing(self._probe, len(self._probe.specs) - 1)
        if state is None:  # A state that is not the first shows more of a recurrent policy.
            state = self._run_traced(self.values())[1]
        if not self.agrees_with(view, (features, state), gradient=False):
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

    def is_same_as(self, other: "Trace") -> bool:
        ours, theirs = (list(map(id, each.sources)) for each in (self, other))
        return ours == theirs and self.digest == other.digest

    def arguments_of(self, features: Any, *leaves: Any) -> Arguments:
        """Returns rows as tensors. Without the leaves of a state, they borrow the latest ones."""
        form, places = self.probe_arguments[1], np.arange(len(features))
        if not leaves:
            leaves = tuple(tf.gather(each, places % len(each)) for each in tf.nest.flatten(form))
        return tf.constant(features), tf.nest.pack_sequence_as(form, list(map(tf.constant, leaves)))

    def agrees_with(self, view: Any, arguments: Arguments, *, gradient: bool) -> bool:
        """Says whether the eager policy reads the same variables, and gives the same on these rows.

        Args:
            view: Of the policy.
            arguments: The rows.
            gradient: Compare a vector-Jacobian product too. A `stop_gradient`, a custom gradient
                or a factor on a weight of 0 can change while the outputs stay as they are.
        """
        features, state = self.probe_arguments = arguments
        with keras.StatelessScope():
            inputs = [*map(variables.as_tf, self.sources), *tf.nest.flatten(state)]
            with tf.init_scope():
                values = self.values()
        real = [index for index, each in enumerate(inputs) if each.dtype.is_floating]
        with tf.GradientTape() as tape, substitution.Reads() as reads:
            tape.watch([inputs[index] for index in real if isinstance(inputs[index], tf.Tensor)])
            expected = tf.nest.flatten(self._observe(view, state, features))
        found = tf.nest.flatten(self._run_traced(values))
        if _identities(reads, tape) != self._read:
            return False
        if not agreement.are_close(expected, found, self.rounding):
            return False
        if not gradient:
            return True
        upstream = list(map(_generic_like, expected))
        with tf.init_scope():
            try:
                flat = [*values, *tf.nest.flatten(state)]
                found = self._differentiable.backward(flat, upstream, lambda: [features], 0)
            except LookupError:  # An operation has no gradient. Whoever asks for one is told.
                return True
            pairs = [pair for pair in zip(expected, upstream, strict=True) if pair[1] is not None]
            outputs, upstream = [x for x, _ in pairs], [x for _, x in pairs]
            expected = tape.gradient(outputs, [inputs[index] for index in real], upstream)
        return all(
            # A variable that is not trainable is on no tape.
            not getattr(inputs[index], "trainable", True)
            or agreement.are_close([_dense(ours)], [_dense(found[index])], 10 * self.rounding)
            for index, ours in zip(real, expected, strict=True)
        )

    def _observe(self, view: Any, state: Any, features: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        """Returns all that decides a step's distribution, in as few operations as can be."""
        dist, state = view.step(features, None, state)
        parts = list(_parameters_of(dist))
        texts = [each for each in parts if isinstance(each, str)]
        tensors = [tf.convert_to_tensor(each) for each in parts if not isinstance(each, str)]
        if "function" in texts:  # What it closes over shows only in its effects.
            tensors += self._effects_of(dist, tf.shape(features)[0])
        tensors += substitution.added_losses()
        kinds = tf.constant(zlib.crc32("".join(texts).encode()), tf.int64)
        return [kinds, *tensors, *tf.nest.flatten(view.initial_state(1))], state

    def _effects_of(self, dist: Any, n_rows: tf.Tensor) -> list[tf.Tensor]:
        if self._actions is None:  # Drawn once: a graph's samplers give other draws.
            drawn = distributions.choose(dist, False, seed=[0, 0])[0]
            self._actions = trees.map_leaves(np.asarray, drawn)
        actions = trees.map_leaves(lambda x: tf.gather(x, tf.range(n_rows) % len(x)), self._actions)
        log_probs = distributions.log_prob(dist, actions)
        effects = [log_probs, distributions.entropy(dist, log_probs)]
        with contextlib.suppress(ValueError):  # It may have no mode.
            effects += trees.leaves(distributions.choose(dist, deterministic=True)[0])
        return effects

    def _run_traced(self, values: Sequence[tf.Tensor]) -> Any:
        with tf.init_scope():
            return self._probe(values, *self.probe_arguments[::-1])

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


def _identities(reads: substitution.Reads, tape: tf.GradientTape) -> set[int]:
    """Returns the ids of the Keras variables that were read, and of the bare ones that were."""
    return {*reads.found, *map(id, tape.watched_variables())}


def _generic_like(output: tf.Tensor) -> tf.Tensor | None:
    """Returns an upstream gradient in which no two of the output's numbers cancel."""
    if not output.dtype.is_floating:
        return None
    numbers = 1.5 + np.cos(np.arange(output.shape.num_elements()))
    return tf.constant(numbers.reshape(output.shape).astype(output.dtype.as_numpy_dtype))


def _dense(gradient: Any) -> Any:
    return () if gradient is None else tf.convert_to_tensor(gradient)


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
