"""A policy and its batch wrappers as one ONNX model, from raw observations to actions."""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._acting import normalizing_once
from rollgrad._distributions import distributions
from rollgrad._files import files
from rollgrad._files.files import PathLike
from rollgrad._onnx import onnx_models
from rollgrad._spaces import action_masks as masks_module
from rollgrad._spaces import graph_spaces, spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import agreement, graphs
from rollgrad._tracing.protocols import PolicyLike
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.wrappers import BatchWrapper, GraphStage

_N_PROBES = 64


def export_policy(
    policy: PolicyLike, path: PathLike, env: BatchEnv, *, action_masks: bool = False
) -> None:
    """Writes an `.onnx` file that gives the policy's most likely actions, as `env` takes them.

    Its input is `observation`, or for a Dict or Tuple `observation.KEY` for each part, with a row
    for each episode; its output is `action`, likewise. A recurrent policy or a `FrameStack` adds
    the inputs `state_0`, ...: zeros at an episode's start, and then the last `next_state_0`, ....

    Args:
        policy: One with `get_dist` that can be traced.
        path: Ends in `.onnx`.
        env: The batch that it acts on. What its batch wrappers do now goes into the file; wrappers
            of single environments do not.
        action_masks: Add the boolean input `action_mask`, `[rows, choices]`. A mask in a Dict
            observation is obeyed without.
    """
    if not str(path).endswith(".onnx"):
        raise ValueError(f"An exported policy's file name must end in .onnx, got {path}.")
    normalizing_once.check(policy, env)
    snapshot = PolicyView(policy).at(EnvSpec(env))
    if snapshot.trace is None:
        raise ValueError("Only a policy with get_dist that can be traced can be exported.")
    step = _ExportedStep(snapshot, env, action_masks)
    try:
        graph = snapshot.trace.graph(snapshot.view, step, graphs.any_rows((step.example,)))
        values = {f"weight_{i}": np.asarray(x.numpy()) for i, x in enumerate(snapshot.values())}
        model = onnx_models.convert(graph, [*values, *step.inputs], step.outputs)
    except (NotImplementedError, onnx_models.ConversionError) as error:
        raise ValueError(f"The policy cannot be exported to ONNX: {error}") from None
    onnx_models.make_constant(model, dict(values))
    content = model.SerializeToString()
    _check(content, step, graph.flat([*values.values(), *step.example]), snapshot.rounding)
    with files.atomic_path(path) as partial:
        partial.write_bytes(content)


class _ExportedStep:
    """From a flat list of inputs to one of outputs, with their names and an example."""

    def __init__(self, policy: Snapshot, env: BatchEnv, has_masks: bool) -> None:
        self._spec, self._stages = policy.spec, list(map(_stage_of, env.batch_wrappers[::-1]))
        self._raw_space = env.batch_core.layout.observation_space
        self._observed = spaces.as_tree(self._raw_space)
        self._acted = spaces.as_tree(env.action_space)
        self._first = policy.view.initial_state(1)
        zeros = tuple(np.zeros_like(each) for each in tf.nest.flatten(self._first))
        self._states = (*(each.first_state for each in self._stages), zeros)
        self._has_masks = has_masks
        states = [np.repeat(each, _N_PROBES, axis=0) for each in trees.leaves(self._states)]
        masks = [np.ones((_N_PROBES, self._spec.total_sampled_act_dim), bool)] * has_masks
        self.example = [*trees.leaves(spaces.varied(self._raw_space, _N_PROBES)), *states, *masks]
        names = [f"state_{index}" for index in range(len(states))]
        self.inputs = [*_names(self._observed, "observation"), *names] + ["action_mask"] * has_masks
        self.outputs = [*_names(self._acted, "action"), *(f"next_{name}" for name in names)]

    def __call__(self, view: PolicyView, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        raw, (*states, offsets) = trees.with_leaves((self._observed, self._states), inputs)
        observations, after = raw, []
        for stage, state in zip(self._stages, states, strict=True):
            values = trees.map_leaves(tf.constant, stage.values)
            observations, state = stage.observe(values, state, observations)
            after.append(state)
        in_order = trees.map_leaves(
            lambda _, each: each, spaces.as_tree(self._spec.observation_space), observations
        )
        features = view.features_of(self._spec).in_graph(trees.leaves(in_order))
        # The file's state is the distance from the first, so that zeros start any episode.
        first = tf.nest.flatten(view.initial_state(1))
        state = tf.nest.pack_sequence_as(self._first, list(map(_moved, offsets, first)))
        dist, state = view.step(
            features, inputs[-1] if self._has_masks else self._masks(raw), state
        )
        chosen = trees.with_keys_of(self._acted, distributions.choose(dist, deterministic=True)[0])
        actions = trees.map_leaves(graph_spaces.as_action, self._acted, chosen)
        offsets = tuple(map(_distance, tf.nest.flatten(state), first))
        return trees.leaves((actions, *after, offsets))

    def _masks(self, raw: Tree) -> tf.Tensor | None:
        if not masks_module.observations_hold_them(self._raw_space, self._spec.action_space):
            return None
        parts = trees.leaves(raw[masks_module.KEY])
        flat = [tf.reshape(each, (-1, each.shape[1:].num_elements())) for each in parts]
        return tf.concat([tf.cast(each, tf.float32) for each in flat], axis=1) != 0


def _moved(distance: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    return distance != first if first.dtype == tf.bool else distance + first


def _distance(state: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    return state != first if first.dtype == tf.bool else state - first


def _stage_of(wrapper: BatchWrapper) -> GraphStage:
    stage = wrapper.graph_stage()
    if stage is None and not wrapper.keeps_observations:
        raise ValueError(
            f"The policy cannot be exported to ONNX: {type(wrapper).__name__} changes observations "
            "in NumPy only. Define its graph_stage."
        )
    return stage or GraphStage()


def _names(tree: Tree, name: str) -> list[str]:
    if not isinstance(tree, dict | tuple):
        return [name]
    parts = trees.with_text_keys(tree).items() if isinstance(tree, dict) else enumerate(tree)
    return [each for key, part in parts for each in _names(part, f"{name}.{key}")]


def _check(content: bytes, step: _ExportedStep, expected: list[Any], rounding: float) -> None:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found = session.run(step.outputs, dict(zip(step.inputs, step.example, strict=True)))
    except Exception as error:  # Its errors share no other base.
        raise ValueError(f"ONNX Runtime cannot run the exported policy: {error}") from None
    if not agreement.are_close(expected, found, 10 * rounding):
        raise ValueError(
            "The exported policy would act otherwise than the policy: none is written."
        )
