"""A policy's step as an engine for a `HeadActor`: on ONNX Runtime if it can be, else TensorFlow."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._core import agreement, graphs, spaces, trees
from rollgrad._core.errors import one_line
from rollgrad._core.visits import Rows
from rollgrad._rollout import families, heads, onnx_engine
from rollgrad._rollout.actors import SlotStates
from rollgrad.policies import distributions, reading
from rollgrad.policies.view import PolicyView, Snapshot
from rollgrad.trajectory_collector import _layer_norms, _scans

# The latest conversions by their graphs' digests, so that a policy's copies share one.
_models: collections.OrderedDict[bytes, onnx_engine.Model | str] = collections.OrderedDict()
_MOST_MODELS = 64


class Step(NamedTuple):
    """Attributes:
    graph: From values, features and state to the head's parameters and the next state.
    head: It samples from those.
    gives_modes: The parameters end with the most likely actions.
    """

    graph: graphs.Graph
    head: heads.Head
    gives_modes: bool


def traced_step(policy: Snapshot, deterministic: bool) -> Step:
    """Raises `UnknownFamilyError` if no head can sample the policy's distribution."""
    space = policy.spec.action_space

    def trace() -> Step | str:
        readings = []

        def step(view: PolicyView, features: tf.Tensor, state: Any) -> tuple[list[Any], Any]:
            with _layer_norms.in_form(_layer_norms.for_onnx, view.policy):
                dist, state = view.step(features, None, state)
            readings.append(found := read(view, dist, space, deterministic))
            return found.parameters, state

        try:
            examples = graphs.any_rows(policy.traced.probe_arguments)
            graph = policy.traced.graph(policy.view, step, examples)
        except reading.UnknownFamilyError as error:
            return str(error)
        return Step(graph, readings[-1].head, deterministic and not readings[-1].has_plain_mode)

    names = tuple(name for name, _ in trees.named_leaves(spaces.as_tree(space)))
    found = policy.derive(("step", names, deterministic), trace)
    if isinstance(found, str):
        raise reading.UnknownFamilyError(found)
    return found


def read(view: PolicyView, dist: Any, space: spaces.Space, deterministic: bool) -> reading.Reading:
    """Adds the modes to the parameters, where they are wanted and zero noise would miss them."""
    found = reading.read(dist, space, view.capabilities.choice_dtype)
    if not deterministic or found.has_plain_mode:
        return found
    tree = found.head.tree
    modes = trees.with_keys_of(tree, distributions.choose(dist, deterministic=True)[0])

    def flat(part: heads.Part, mode: tf.Tensor) -> tf.Tensor:
        mode = tf.cast(tf.reshape(mode, (-1, part.family.size)), tf.float32)
        is_choice = isinstance(part.family, families.Categorical) or part.dtype.kind != "f"
        return tf.cast(tf.round(mode), tf.int64) if is_choice else mode

    modes = trees.leaves(trees.map_leaves(flat, tree, modes))
    return found._replace(parameters=[*found.parameters, *modes])


def first_state(policy: Snapshot) -> list[tf.Tensor]:
    """Returns the leaves of the state at an episode's start, of one row."""
    if not policy.view.capabilities.is_recurrent:
        return []
    return _scans.first_state(policy)(policy.values(), lambda: [np.zeros(1, bool)])


def fastest(policy: Snapshot, step: Step) -> tuple[Any, str]:
    """Returns an engine for a traced step, and its name."""
    values, state = policy.values(), [each.numpy() for each in first_state(policy)]
    model = policy.traced.left_engines.get("onnxruntime") or policy.derive(
        ("onnx", id(step.graph)), lambda: _tried_model(policy, step)
    )
    if isinstance(model, str):
        policy.view.warn_once(
            "The policy acts on TensorFlow, which is slower and stays out of the workers, because "
            f"ONNX Runtime cannot run it: {model}. Its gradient is not affected."
        )
        return GraphEngine(step, values, state), "tensorflow"
    arrays = [np.asarray(each.numpy()) for each in values]
    return onnx_engine.OnnxEngine(model, arrays, state, step.gives_modes), "onnxruntime"


def holds(policy: Snapshot, step: Step, name: str, run: Callable[[Rows], Any], rows: Rows) -> bool:
    """Says whether an engine gives what TensorFlow does on these rows. If not, it is left."""
    if fault := _fault(policy, step, run, rows):
        policy.traced.left_engines[name] = fault
    return not fault


def on_xla(policy: Snapshot, step: Step, n_rows: int) -> Callable[[Rows], Any]:
    """Returns the step as XLA computes it. It is compiled for one number of rows alone."""

    def compile_step() -> graphs.Graph:
        return graphs.Graph(step.graph.flat, (step.graph.specs,), jit_compile=True)

    def run(rows: Rows) -> list[Any]:
        graph = policy.derive(("xla", id(step.graph)), compile_step)
        filled = trees.take(rows, np.arange(n_rows) % len(rows[0]))
        return [each[: len(rows[0])] for each in graph.flat([*policy.values(), *filled])]

    return run


class GraphEngine:
    """The traced step, on TensorFlow."""

    def __init__(self, step: Step, values: Sequence[Any], first_state: Sequence[Any]) -> None:
        self._graph, self._values = step.graph, values
        self.first_state, self.gives_modes = first_state, step.gives_modes

    def begin(self, n_slots: int) -> None:
        pass

    def __call__(self, features: np.ndarray, state: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs = [each.numpy() for each in self._graph.flat([*self._values, features, *state])]
        end = len(outputs) - len(state)
        return outputs[:end], outputs[end:]


class EagerEngine:
    """The policy's own code, under any tape that is open. Its state must be `TapedStates`.

    Attributes:
        head: It samples from the parameters.
        dist: The latest distribution, as the tape saw it.
    """

    def __init__(self, policy: Snapshot, deterministic: bool) -> None:
        view, space = policy.view, policy.spec.action_space
        self._step: Callable[..., Any] = policy.eagerly(PolicyView.step)
        self._read = lambda dist: read(view, dist, space, deterministic)
        self._form = policy.eagerly(PolicyView.initial_state)(1)
        self.first_state = tf.nest.flatten(self._form)
        features = view.features(policy.spec, spaces.example(policy.spec.observation_space, 1))
        with tf.init_scope():
            found = self._read(self._step(features, None, self._form)[0])
        self.head, self.gives_modes = found.head, deterministic and not found.has_plain_mode

    def begin(self, n_slots: int) -> None:
        pass

    def __call__(self, features: np.ndarray, state: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        nested = tf.nest.pack_sequence_as(self._form, state)
        self.dist, nested = self._step(tf.constant(features), None, nested)
        with tf.init_scope():
            parameters = [each.numpy() for each in self._read(self.dist).parameters]
        return parameters, tf.nest.flatten(nested)


class TapedStates(SlotStates):
    """The same in tensors, so that a gradient flows from step to step."""

    def __init__(self, first_state: Sequence[Any], n_slots: int) -> None:
        self._first = first_state
        self._all = [tf.repeat(leaf, n_slots, axis=0) for leaf in first_state]
        self._slots = np.zeros(0, np.intp)
        self.live = [leaf[:0] for leaf in first_state]

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        self._all = [
            tf.tensor_scatter_nd_update(stored, self._slots[:, None], latest)
            for stored, latest in zip(self._all, self.live, strict=True)
        ]
        self._slots = slots
        self.live = [
            tf.where(
                (ages == 0).reshape(-1, *[1] * (first.ndim - 1)),
                first,
                tf.gather_nd(stored, slots[:, None]),
            )
            for first, stored in zip(self._first, self._all, strict=True)
        ]


def _fault(policy: Snapshot, step: Step, run: Callable[[Rows], Any], rows: Rows) -> str | None:
    expected = step.graph.flat([*policy.values(), *rows])
    try:
        found = run(rows)
    except Exception as error:  # ONNX Runtime's errors share no other base.
        return one_line(str(error))
    if agreement.are_close(expected, found, 10 * policy.traced.rounding):
        return None
    return "it gives other outputs than TensorFlow does"


def _tried_model(policy: Snapshot, step: Step) -> onnx_engine.Model | str:
    """Returns the step as a model that has run once; or else why there is none."""
    values = policy.values()
    digest = step.graph.forward_digest
    if digest not in _models:
        _models[digest] = _convert(step.graph, len(values))
        if len(_models) > _MOST_MODELS:
            _models.popitem(last=False)
    if isinstance(model := _models[digest], str):
        return model
    engine = onnx_engine.OnnxEngine(model, [np.asarray(each) for each in values], (), False)
    rows = tuple(map(np.asarray, graphs.present(policy.traced.probe_arguments)))
    return _fault(policy, step, engine.outputs_for, rows) or model


def _convert(graph: graphs.Graph, n_values: int) -> onnx_engine.Model | str:
    from rollgrad._core import onnx_models  # Here, since it takes a while to import.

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
