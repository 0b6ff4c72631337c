"""A recurrent policy's step over many ticks: eagerly, or as the graphs of a route."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._core import graphs, trees
from rollgrad._core.recomputing import Compiled, Recomputing
from rollgrad._scoring import routes
from rollgrad._scoring.features import Features
from rollgrad._scoring.lanes import Lanes, Spans, scan
from rollgrad._scoring.rows import Rows
from rollgrad.policies.view import PolicyView, Snapshot

# (view, state, features, *columns) -> (a list of outputs with a row each, the next state)
StepFunction = Callable[..., tuple[list[tf.Tensor], Any]]


def from_inputs(
    step: StepFunction, features: Features, view: PolicyView, state: Any, row: Any
) -> tuple[list[tf.Tensor], Any]:
    inputs, columns = row
    return step(view, state, features.in_graph(inputs), *columns)


def state_before(view: PolicyView, state: Any, features: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
    """A step whose outputs are the leaves of the state that it took."""
    return tf.nest.flatten(state), view.step(features, None, state)[1]


def eagerly(step: StepFunction, policy: Snapshot, rows: Rows, spans: Spans) -> list[tf.Tensor]:
    lanes = Lanes(spans, routes.n_lanes(spans.lengths))
    run = policy.eagerly(functools.partial(from_inputs, step, rows.features))
    first = policy.eagerly(PolicyView.first_state)(lanes.starts[0])
    data = trees.map_leaves(tf.constant, (lanes.starts, rows[lanes.rows]))
    return list(map(lanes.pack, scan(run, first, lanes.first_state(first), *data)[0]))


def window_of(
    whole: graphs.Graph, lean: graphs.Graph, optional: Sequence[int], policy: Snapshot, rows: Rows
) -> Recomputing:
    """Returns the scan of a step's graph over any number of ticks."""
    examples = _window_examples(policy, rows)
    n_inputs = len(graphs.present(examples[:3]))
    return Recomputing(
        _trace_window(whole, examples), n_inputs, optional, lambda: _trace_window(lean, examples)
    )


def first_state(policy: Snapshot) -> Recomputing:
    """Returns the state at an episode's start, for each of some flags."""

    def make() -> Recomputing:
        examples = (tf.TensorSpec((None,), tf.bool),)
        graph = policy.traced.graph(policy.view, PolicyView.first_state, examples)
        return Recomputing(graph, len(policy.traced.sources))

    return policy.derive("first state", make)


def can_be_compiled(policy: Snapshot, most_rows: int) -> bool:
    has_state = bool(tf.nest.flatten(policy.traced.probe_arguments[1]))
    return most_rows >= routes.WINDOW and has_state and policy.traced.suits_xla


def compiled_states(policy: Snapshot, rows: Rows) -> Recomputing:
    """Returns a window whose outputs are the leaves of the state before each step."""
    rows, view, trace = rows.without_columns(), policy.view, policy.traced

    def make() -> Recomputing:
        examples = _window_examples(policy, rows)

        def window(flat: Sequence[Any]) -> list[tf.Tensor]:
            values, *others = graphs.like(examples, flat)
            return graphs.present(scan(functools.partial(trace.call, view, step, values), *others))

        step = functools.partial(from_inputs, state_before, rows.features)
        graph = trace.graph(view, step, graphs.any_rows((trace.probe_arguments[1], rows.example)))
        plain, n_inputs = _trace_window(graph, examples), len(graphs.present(examples[:3]))
        return Compiled(plain, n_inputs, window)

    return policy.derive((rows.key, "compiled states"), make)


def _window_examples(policy: Snapshot, rows: Rows) -> tuple[Any, ...]:
    """Of the values, the first state, the present one, where episodes start, and the rows."""
    values = [tf.TensorSpec(each.shape, each.dtype) for each in policy.traced.sources]
    state = graphs.any_rows(policy.traced.probe_arguments[1])
    data = tf.nest.map_structure(
        lambda x: x if x is None else tf.TensorSpec((None, None, *x.shape[1:]), x.dtype),
        (np.zeros(1, bool), rows.example),
    )
    return values, state, state, *data


def _trace_window(step: graphs.Graph, examples: tuple[Any, ...]) -> graphs.Graph:
    with tf.init_scope():
        return graphs.Graph(
            lambda values, *rest: scan(functools.partial(step, values), *rest), examples
        )
