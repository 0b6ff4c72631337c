"""A recurrent policy's step over whole episodes: eagerly, in traced windows, or compiled."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._core import graphs, trees
from rollgrad._core.recomputing import Compiled, Recomputing
from rollgrad.policies.view import PolicyView, Snapshot
from rollgrad.trajectory_collector._rows import Rows, StepFunction, even_slices, from_inputs, joined
from rollgrad.trajectory_collector.lanes import Lanes, Spans, scan

# A scan of this many ticks or more is compiled, for windows of this length.
_FEWEST_COMPILED, _WINDOW = 40, 100


def state_before(view: PolicyView, state: Any, features: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
    """A step whose outputs are the leaves of the state that it took."""
    return tf.nest.flatten(state), view.step(features, None, state)[1]


def eagerly(step: StepFunction, policy: Snapshot, rows: Rows, spans: Spans) -> list[tf.Tensor]:
    lanes = Lanes(spans, _n_lanes(spans.lengths))
    run = policy.eagerly(functools.partial(from_inputs, step, rows.features))
    first = policy.eagerly(PolicyView.first_state)(lanes.starts[0])
    data = trees.map_leaves(tf.constant, (lanes.starts, rows[lanes.rows]))
    return list(map(lanes.pack, scan(run, first, lanes.first_state(first), *data)[0]))


def window_of(
    whole: graphs.Graph, lean: graphs.Graph, optional: Sequence[int], policy: Snapshot, rows: Rows
) -> Recomputing:
    """Returns the scan of a step's graph over any number of ticks, for `in_windows`."""
    examples = _window_examples(policy, rows)
    n_inputs = len(graphs.present(examples[:3]))
    return Recomputing(
        _trace_window(whole, examples), n_inputs, optional, lambda: _trace_window(lean, examples)
    )


def in_windows(
    window: Recomputing, policy: Snapshot, rows: Rows, spans: Spans, most_rows: int
) -> list[tf.Tensor]:
    lanes = Lanes(spans, min(_n_lanes(spans.lengths), most_rows))
    ticks = even_slices(len(lanes.rows), max(1, most_rows // lanes.rows.shape[1]))
    return _scan_windows(window, policy, rows, lanes, ticks)


def is_worth_compiling(policy: Snapshot, lengths: np.ndarray, most_rows: int) -> bool:
    return (
        lengths.max() >= _FEWEST_COMPILED
        and most_rows >= _WINDOW
        and bool(tf.nest.flatten(policy.traced.probe_arguments[1]))
        and policy.traced.suits_xla
    )


def compiled_states(policy: Snapshot, rows: Rows, spans: Spans, most_rows: int) -> list[tf.Tensor]:
    """Returns the leaves of the state before each packed row. The rest needs no loop."""
    rows, view, trace = rows.without_columns(), policy.view, policy.traced

    def make() -> Recomputing:
        examples = _window_examples(policy, rows)

        def window(flat: Sequence[Any]) -> list[tf.Tensor]:
            values, *others = graphs.like(examples, flat)
            return graphs.present(scan(functools.partial(trace.call, view, step, values), *others))

        step = functools.partial(from_inputs, state_before, rows.features)
        graph = trace.graph(view, step, graphs.any_rows((trace.probe_arguments[1], rows.example)))
        plain, n_inputs = _trace_window(graph, examples), len(graphs.present(examples[:3]))
        return Compiled(plain, n_inputs, window, _warn_of_slow_scan)

    # Powers of 4, so that few shapes are compiled.
    n_lanes = 4 ** ((min(2 * _n_lanes(spans.lengths), most_rows // _WINDOW).bit_length() - 1) // 2)
    lanes = Lanes(spans, n_lanes, _WINDOW)
    call = policy.derive((rows.key, "compiled states"), make)
    return _scan_windows(call, policy, rows, lanes, even_slices(len(lanes.rows), _WINDOW))


def _warn_of_slow_scan(cause: str) -> None:
    warnings.warn(
        f"The recurrent policy is scored more slowly, since XLA cannot compile it: {cause}",
        RuntimeWarning,
        stacklevel=2,
    )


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


def _scan_windows(
    call: Recomputing, policy: Snapshot, rows: Rows, lanes: Lanes, windows: list[slice]
) -> list[tf.Tensor]:
    """Calls the windows in turn, each with the state that the last left. Returns packed outputs."""
    start = policy.function("first state", PolicyView.first_state, lanes.starts[0])
    initial = tf.nest.flatten(start(lanes.starts[0]))
    shared, state, parts = [*policy.values(), *initial], lanes.first_state(initial), []

    def data(ticks: slice) -> list[Any]:
        return [lanes.starts[ticks], *rows.flat(lanes.rows[ticks])]

    for ticks in windows:
        n_passed = 0 if ticks is windows[-1] else len(shared)
        outputs = call([*shared, *state], functools.partial(data, ticks), n_passed)
        end = len(outputs) - n_passed
        parts.append(outputs[: end - len(state)])
        state, shared = outputs[end - len(state) : end], outputs[end:]
    return [lanes.pack(joined(each)) for each in zip(*parts, strict=True)]


def _n_lanes(lengths: np.ndarray) -> int:
    """A lane is then about as long as the longest episode, so that there are few ticks."""
    return min(len(lengths), 2 * int(lengths.sum()) // int(lengths.max()))
