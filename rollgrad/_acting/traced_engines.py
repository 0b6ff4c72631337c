"""The engines of a traced step: ONNX Runtime where it can run it, and otherwise TensorFlow."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import cachetools
import numpy as np
import tensorflow as tf

from rollgrad._distributions.stateless_seeds import draw_seed
from rollgrad._onnx import onnx_engine
from rollgrad._records.visits import Visited
from rollgrad._support.errors import one_line
from rollgrad._tensorflow import agreement, graphs
from rollgrad._tracing.steps import Step
from rollgrad._tracing.view import Snapshot

DIFFERS = "it gives other outputs than TensorFlow does"


class GraphEngine:
    """An `actor.Engine` that calls the traced step on TensorFlow."""

    def __init__(self, policy: Snapshot, step: Step) -> None:
        self._graph, self._values = functools.partial(step.graph, policy), policy.values()
        self.first_state = first_state(policy)

    def begin(self, n_slots: int) -> None:
        pass

    def __call__(
        self, features: np.ndarray, state: Sequence[Any], masks: Any = None, generator: Any = None
    ) -> tuple[Any, Sequence[Any]]:
        more = [masks, None if generator is None else draw_seed(generator)]
        graph = self._graph(masks)
        outputs = graph.flat([*self._values, features, *state, *graphs.present(more)])
        return graph.nest([each.numpy() for each in outputs])


def first_state(policy: Snapshot) -> list[np.ndarray]:
    """Returns the leaves of the state at an episode's start, of one row."""
    if not policy.view.capabilities.is_recurrent:
        return []
    return [np.array(x) for x in policy.first_state(policy.values(), lambda: [np.zeros(1, bool)])]


def on_onnx(policy: Snapshot, step: Step) -> onnx_engine.OnnxEngine | str:
    """Returns the engine for a step that has a head; or else why there is none."""
    model = policy.traced.left_engines.get("onnxruntime") or policy.derive(
        ("onnx", step), lambda: _tried_model(policy, step)
    )
    if isinstance(model, str):
        return model
    values = [np.asarray(each.numpy()) for each in policy.values()]
    return onnx_engine.OnnxEngine(model, values, first_state(policy))


def onnx_holds(policy: Snapshot, step: Step, engine: onnx_engine.OnnxEngine, rows: Visited) -> bool:
    """Says whether it gives what TensorFlow does on these rows. If not, the policy leaves it."""
    if fault := _fault(policy, step, engine, rows):
        policy.traced.left_engines["onnxruntime"] = fault
    return not fault


def agree(policy: Snapshot, expected: Any, found: Any) -> bool:
    """Compares an engine's outputs with the trace's."""
    expected, found = map(tf.nest.flatten, (expected, found))
    return agreement.are_close(expected, found, 10 * policy.traced.rounding)


def _fault(
    policy: Snapshot, step: Step, engine: onnx_engine.OnnxEngine, rows: Visited
) -> str | None:
    expected = step.graph(policy).flat([*policy.values(), *rows])
    try:
        found = engine.outputs_for(rows)
    except Exception as error:  # ONNX Runtime's errors share no other base.
        return one_line(str(error))
    return None if agree(policy, expected, found) else DIFFERS


def _tried_model(policy: Snapshot, step: Step) -> onnx_engine.Model | str:
    """Returns the step as a model that has run once; or else why there is none."""
    values = [np.asarray(each) for each in policy.values()]
    if isinstance(model := _convert(step.graph(policy), len(values)), str):
        return model
    rows = tuple(map(np.asarray, graphs.present(policy.traced.probe_arguments)))
    return _fault(policy, step, onnx_engine.OnnxEngine(model, values, ()), rows) or model


# By the graph's digest, so that a policy's copies share one conversion.
@cachetools.cached(cachetools.LRUCache(64), lambda graph, _: graph.forward_digest, threading.Lock())
def _convert(graph: graphs.Graph, n_values: int) -> onnx_engine.Model | str:
    from rollgrad._onnx import onnx_models  # Here, since it takes a while to import.

    weights = {f"weight_{index}": index for index in range(n_values)}
    inputs = tuple(f"argument_{index}" for index in range(len(graph.specs) - n_values))
    results = graph.outputs
    outputs = tuple(f"result_{index}" for index in range(len(results)))
    try:
        model = onnx_models.convert(graph, [*weights, *inputs], outputs)
    except onnx_models.ConversionError as error:
        return str(error)
    used = onnx_models.make_constant(model, dict.fromkeys(weights))
    return onnx_engine.Model(
        model.SerializeToString(),
        inputs,
        outputs,
        {name: weights[name] for name in used},
        shared=tuple(index for index, each in enumerate(results) if each.shape[0] == 1),
    )
