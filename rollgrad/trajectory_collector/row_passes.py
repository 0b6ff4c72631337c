"""Runs a function of one step over all the steps of a record: traced, in chunks, differentiable."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._core import graphs, trees
from rollgrad._core.recomputing import Recomputing
from rollgrad._core.trees import Tree
from rollgrad.policies.view import Snapshot
from rollgrad.trajectory_collector import _scans
from rollgrad.trajectory_collector._rows import Rows, StepFunction, even_slices, from_inputs, joined
from rollgrad.trajectory_collector.lanes import Spans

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
    follows_digest: Traces with one digest give one step, and so may share its graphs.
    """

    name: str
    step: StepFunction
    optional: tuple[int, ...] = ()
    carries_state: bool = True
    follows_digest: bool = True

    def over(
        self, policy: Snapshot, spans: Spans, observations: Tree, columns: Tree = ()
    ) -> list[tf.Tensor]:
        """Returns each output for all the packed rows, under any tape that is open."""
        rows = Rows(policy.view.features_of(policy.spec), observations, columns)
        n_rows = int(spans.lengths.sum())
        _keep_freed_memory()
        if not (policy.view.capabilities.is_recurrent and self.carries_state):
            return self._by_row(policy, rows, n_rows, [])
        if policy.trace is None:
            return _scans.eagerly(self.step, policy, rows, spans)
        most = self._rows_that_fit(policy, rows)
        if _scans.is_worth_compiling(policy, spans.lengths, most):
            states = _scans.compiled_states(policy, rows, spans, most)
            return self._by_row(policy, rows, n_rows, states)
        window = self._derive(
            policy,
            rows,
            "scan",
            lambda: _scans.window_of(*self._step_graphs(policy, rows), self.optional, policy, rows),
        )
        return _scans.in_windows(window, policy, rows, spans, most)

    def rows_that_fit(self, policy: Snapshot, observations: Tree, columns: Tree = ()) -> int:
        """Returns how many rows like these a traced policy may take at once."""
        features = policy.view.features_of(policy.spec)
        return self._rows_that_fit(policy, Rows(features, observations, columns))

    def _by_row(
        self, policy: Snapshot, rows: Rows, n_rows: int, states: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Takes the leaves of each row's state, if there is one."""
        if policy.trace is None:
            step = functools.partial(from_inputs, self.step, rows.features)
            return policy.eagerly(step)((), trees.map_leaves(tf.constant, rows[:]))[0]
        (graph, lean), values = self._step_graphs(policy, rows), policy.values()
        call = self._derive(
            policy,
            rows,
            "chunk",
            lambda: Recomputing(graph, len(values) + len(states), self.optional, lambda: lean),
        )
        chunks, parts = even_slices(n_rows, min(_MOST_ROWS, self._rows_that_fit(policy, rows))), []
        sizes = [min(chunk.stop, n_rows) - chunk.start for chunk in chunks]
        pieces = [[each] if len(chunks) == 1 else tf.split(each, sizes) for each in states]
        for index, chunk in enumerate(chunks):
            n_passed = len(values) if index + 1 < len(chunks) else 0
            inputs = [*values, *(each[index] for each in pieces)]
            outputs = call(inputs, functools.partial(rows.flat, chunk), n_passed)
            end = len(outputs) - n_passed
            parts.append(outputs[: end - len(states)])
            values = outputs[end:]
        return list(map(joined, zip(*parts, strict=True)))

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
        return policy.derive((self.name, rows.key, kind), make, shares=self.follows_digest)


STATES = Pass("states", _scans.state_before)


@functools.cache
def _keep_freed_memory() -> None:
    """Once glibc has seen a block this large freed, it keeps a chunk's memory for the next chunk.

    Otherwise a third of the time goes into page faults. No page of the block is ever touched.
    """
    np.empty(31 * 2**20, np.uint8)


def _bytes_of_a_row(graph: graphs.Graph) -> int:
    tensors = [each for op in graph.concrete.graph.get_operations() for each in op.outputs]
    shapes = [each.shape for each in tensors if each.shape.rank and each.shape[0] is None]
    return 4 * sum(math.prod(size or 1 for size in shape) for shape in shapes)
