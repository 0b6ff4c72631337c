"""Runs a function of one step over all the steps of a record: traced, in chunks, differentiable."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rollgrad._core import graphs, trees
from rollgrad._core.recomputing import Recomputing
from rollgrad._core.trees import Tree
from rollgrad._scoring import routes
from rollgrad._scoring.lanes import Spans
from rollgrad._scoring.rows import Rows
from rollgrad.policies.view import Snapshot
from rollgrad.trajectory_collector import _scans
from rollgrad.trajectory_collector._scans import StepFunction, from_inputs

# What the intermediate values of one chunk may take, and the rows past which caches lose.
_CHUNK_BYTES = 2**25
_MOST_ROWS = 8192


@dataclasses.dataclass(frozen=True)
class Pass:
    """Attributes:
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
        if policy.trace is not None:
            return self.route(policy, rows, routes.is_long(spans))(policy.values(), rows, spans)
        if policy.view.capabilities.is_recurrent and self.carries_state:
            return _scans.eagerly(self.step, policy, rows, spans)
        step = functools.partial(from_inputs, self.step, rows.features)
        return policy.eagerly(step)((), trees.map_leaves(tf.constant, rows[:]))[0]

    def route(self, policy: Snapshot, rows: Rows, is_long: bool) -> routes.Route:
        """Returns the way for a traced policy over any rows of this form."""
        (graph, lean), most = self._step_graphs(policy, rows), self._rows_that_fit(policy, rows)
        is_recurrent = policy.view.capabilities.is_recurrent and self.carries_state
        if is_recurrent and not (is_long and _scans.can_be_compiled(policy, most)):
            window = self._derive(
                policy,
                rows,
                "scan",
                lambda: _scans.window_of(graph, lean, self.optional, policy, rows),
            )
            return routes.InWindows(_scans.first_state(policy), window, most)
        n_inputs = len(graph.specs) - len(graphs.present(rows.example))
        chunk = self._derive(
            policy, rows, "chunk", lambda: Recomputing(graph, n_inputs, self.optional, lambda: lean)
        )
        by_row = routes.ByRow(chunk, min(_MOST_ROWS, most), self.may_pad)
        if not is_recurrent:
            return by_row
        states = _scans.first_state(policy), _scans.compiled_states(policy, rows)
        return routes.StatesFirst(routes.InWindows(*states, most), by_row)

    def rows_that_fit(self, policy: Snapshot, observations: Tree, columns: Tree = ()) -> int:
        """Returns how many rows like these a traced policy may take at once."""
        features = policy.view.features_of(policy.spec)
        return self._rows_that_fit(policy, Rows(features, observations, columns))

    def _step_graphs(self, policy: Snapshot, rows: Rows) -> tuple[graphs.Graph, graphs.Graph]:
        """Returns the step; and the same with no gradient through its optional outputs."""

        def trace(constants: tuple[int, ...]) -> graphs.Graph:
            def step(*arguments: Any) -> tuple[list[tf.Tensor], Any]:
                outputs, state = from_inputs(self.step, rows.features, *arguments)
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


STATES = Pass("states", _scans.state_before)


def _bytes_of_a_row(graph: graphs.Graph) -> int:
    tensors = [each for op in graph.concrete.graph.get_operations() for each in op.outputs]
    shapes = [each.shape for each in tensors if each.shape.rank and each.shape[0] is None]
    return 4 * sum(math.prod(size or 1 for size in shape) for shape in shapes)
