"""Runs a function of one step over all the steps of a record: traced, in chunks, differentiable."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._scoring import routes
from rollgrad._scoring.lanes import scan
from rollgrad._scoring.rows import Rows, Spans
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs
from rollgrad._tensorflow.recomputing import Compiled, Recomputing
from rollgrad._tracing.features import Features
from rollgrad._tracing.view import PolicyView, Snapshot

# (view, state, features, *columns) -> (a list of outputs with a row each, the next state)
StepFunction = Callable[..., tuple[list[tf.Tensor], Any]]

# What the intermediate values of one chunk may take.
_CHUNK_BYTES = 2**25
# Eager code holds those on the tape whatever the chunks are, so only the caches limit it.
_EAGER_ROWS = 2**40


@dataclasses.dataclass(frozen=True)
class Pass:
    """A function of one step, to be run over whole records.

    Attributes:
        name: It stands for `step` among the graphs that are kept.
        step: Takes each row's state, features and columns.
        optional: The outputs that a loss often ignores.
        carries_state: Otherwise each row stands alone, and the state is `()` for any policy.
        may_pad: A chunk may be filled up with rows, since no output depends on the others in it.
    """

    name: str
    step: StepFunction
    optional: tuple[int, ...] = ()
    carries_state: bool = True
    may_pad: bool = True

    def over(
        self, policy: Snapshot, spans: Spans, observations: Tree, columns: Tree = ()
    ) -> list[tf.Tensor]:
        """Returns each output for all the packed rows, under any tape that is open."""
        rows = Rows(policy.view.features_of(policy.spec), observations, columns)
        if policy.trace is None:
            return self._eager_route(policy, rows)((), rows, spans)
        return self.route(policy, rows, routes.is_long(spans))(policy.values(), rows, spans)

    def route(self, policy: Snapshot, rows: Rows, is_long: bool) -> routes.Route:
        """Returns the way for a traced policy over any rows of this form."""
        (graph, lean), most = self._step_graphs(policy, rows), self._rows_that_fit(policy, rows)

        def by_row() -> Recomputing:
            n_inputs = len(graph.specs) - len(graphs.present(rows.example))
            return Recomputing(graph, n_inputs, self.optional, lambda: lean)

        def window() -> Recomputing:
            examples = _window_examples(policy, rows)
            n_inputs, lean_window = (
                len(graphs.present(examples[:3])),
                lambda: _window(lean, examples),
            )
            return Recomputing(_window(graph, examples), n_inputs, self.optional, lean_window)

        scans: dict[str, Any] = {}
        if self._is_scanned(policy):
            scans = {"first_state": policy.first_state}
            if not (is_long and _can_compile_states(policy, most)):
                return routes.Route(
                    most, window=self._derive(policy, rows, "scan", window), **scans
                )
            scans["window"] = _compiled_states(policy, rows.without_columns())
        return routes.Route(
            most, self._derive(policy, rows, "chunk", by_row), self.may_pad, **scans
        )

    def _eager_route(self, policy: Snapshot, rows: Rows) -> routes.Route:
        step = policy.eagerly(functools.partial(_from_inputs, self.step, rows.features))
        if not self._is_scanned(policy):
            return routes.Route(_EAGER_ROWS, _untraced(step, (), rows.example))
        first_state, state = policy.eagerly(PolicyView.first_state), policy.view.initial_state(1)
        window = _untraced(functools.partial(scan, step), state, state, True, rows.example)
        return routes.Route(_EAGER_ROWS, window=window, first_state=_untraced(first_state, True))

    def _is_scanned(self, policy: Snapshot) -> bool:
        return self.carries_state and policy.view.capabilities.is_recurrent

    def rows_that_fit(self, policy: Snapshot, observations: Tree, columns: Tree = ()) -> int:
        """Returns how many rows like these a traced policy may take at once."""
        features = policy.view.features_of(policy.spec)
        return self._rows_that_fit(policy, Rows(features, observations, columns))

    def _step_graphs(self, policy: Snapshot, rows: Rows) -> tuple[graphs.Graph, graphs.Graph]:
        """Returns the step; and the same with no gradient through its optional outputs."""

        def trace(constants: tuple[int, ...]) -> graphs.Graph:
            def step(*arguments: Any) -> tuple[list[tf.Tensor], Any]:
                outputs, state = _from_inputs(self.step, rows.features, *arguments)
                return [
                    tf.stop_gradient(x) if i in constants else x for i, x in enumerate(outputs)
                ], state

            state = policy.traced.probe_arguments[1] if self.carries_state else ()
            return policy.traced.graph(policy.view, step, graphs.any_rows((state, rows.example)))

        def both() -> tuple[graphs.Graph, graphs.Graph]:
            whole = trace(())
            return whole, trace(self.optional) if self.optional else whole

        return self._derive(policy, rows, "step", both)

    def _rows_that_fit(self, policy: Snapshot, rows: Rows) -> int:
        graph = self._step_graphs(policy, rows)[0]
        row_bytes = self._derive(policy, rows, "bytes", lambda: _bytes_of_a_row(graph))
        return max(1, _CHUNK_BYTES // row_bytes)

    def _derive(self, policy: Snapshot, rows: Rows, kind: str, make: Callable[[], Any]) -> Any:
        return policy.derive((self.name, rows.key, kind), make)


def _state_before(view: PolicyView, state: Any, features: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
    return tf.nest.flatten(state), view.step(features, None, state)[1]


# Its outputs are the leaves of the state before each step.
STATES = Pass("states", _state_before)


def _from_inputs(
    step: StepFunction, features: Features, view: PolicyView, state: Any, row: Any
) -> tuple[list[tf.Tensor], Any]:
    inputs, columns = row
    return step(view, state, features.in_graph(inputs), *columns)


def _untraced(function: Callable[..., Any], *examples: Any) -> routes.Operation:
    """Returns a function of nests like these as an operation that the tape sees into."""

    def call(inputs: Sequence[Any], data: Callable[[], Any], n_passed: int = 0) -> list[tf.Tensor]:
        arguments = graphs.like(examples, [*inputs, *map(tf.constant, data())])
        return [*graphs.present(function(*arguments)), *inputs[:n_passed]]

    return call


def _can_compile_states(policy: Snapshot, most_rows: int) -> bool:
    has_state = bool(tf.nest.flatten(policy.traced.probe_arguments[1]))
    return most_rows >= routes.WINDOW and has_state and policy.traced.suits_xla


def _compiled_states(policy: Snapshot, rows: Rows) -> Recomputing:
    """Returns a window of `STATES` that XLA compiles."""
    view, trace = policy.view, policy.traced
    step = functools.partial(_from_inputs, _state_before, rows.features)

    def make() -> Recomputing:
        examples = _window_examples(policy, rows)

        def window(flat: Sequence[Any]) -> list[tf.Tensor]:
            values, *others = graphs.like(examples, flat)
            return graphs.present(scan(functools.partial(trace.call, view, step, values), *others))

        graph = trace.graph(view, step, graphs.any_rows((trace.probe_arguments[1], rows.example)))
        return Compiled(_window(graph, examples), len(graphs.present(examples[:3])), window)

    return policy.derive((rows.key, "compiled states"), make)


def _window_examples(policy: Snapshot, rows: Rows) -> tuple[Any, ...]:
    """Returns specs of the values, the first state, the present one, the starts, and the rows."""
    values = [tf.TensorSpec(each.shape, each.dtype) for each in policy.traced.sources]
    state = graphs.any_rows(policy.traced.probe_arguments[1])
    data = tf.nest.map_structure(
        lambda x: x if x is None else tf.TensorSpec((None, None, *x.shape[1:]), x.dtype),
        (np.zeros(1, bool), rows.example),
    )
    return values, state, state, *data


def _window(step: graphs.Graph, examples: tuple[Any, ...]) -> graphs.Graph:
    """Returns the scan of a step's graph over any number of ticks."""
    with tf.init_scope():
        return graphs.Graph(
            lambda values, *rest: scan(functools.partial(step, values), *rest), examples
        )


def _bytes_of_a_row(graph: graphs.Graph) -> int:
    tensors = [each for op in graph.concrete.graph.get_operations() for each in op.outputs]
    shapes = [each.shape for each in tensors if each.shape.rank and each.shape[0] is None]
    return 4 * sum(math.prod(size or 1 for size in shape) for shape in shapes)
