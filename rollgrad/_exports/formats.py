"""The three formats. Each writes a step to a path, and then runs the file as its users would."""

import pathlib
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._exports import litert_graphs
from rollgrad._exports.step import ExportedStep
from rollgrad._support.errors import one_line
from rollgrad._tensorflow import logs

SIGNATURE = "serving_default"
Arrays = Mapping[str, Any]


class Format(NamedTuple):
    """A kind of export.

    Attributes:
        title: What errors call it.
        write: Takes the step and a path. It raises `ValueError` for what the format lacks.
        run: Takes a path and the inputs, and returns the outputs.
    """

    title: str
    write: Callable[[ExportedStep, pathlib.Path], None]
    run: Callable[[pathlib.Path, Arrays], Arrays]


def _write_onnx(step: ExportedStep, path: pathlib.Path) -> None:
    from rollgrad._onnx import onnx_models  # Here, since it takes a while to import.

    values: dict[str, Any] = {f"weight_{i}": each for i, each in enumerate(step.values)}
    model = onnx_models.convert(step.graph, [*values, *step.inputs], step.outputs)
    onnx_models.make_constant(model, values)
    path.write_bytes(model.SerializeToString())


def _run_onnx(path: pathlib.Path, inputs: Arrays) -> Arrays:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def _write_saved_model(
    step: ExportedStep, path: pathlib.Path, mend: Callable[[Any], Any] = lambda graph: graph
) -> None:
    """The builder of TensorFlow 1 keeps names such as `observation.arm`, as `save` does not."""
    if python := sorted(name for name in step.graph.operations if "PyFunc" in name):
        raise ValueError(f"it calls Python, in the operation {python[0]}")
    specs = step.graph.specs[len(step.values) :]
    function = mend(lambda *inputs: step.graph.flat([*step.values, *inputs]))
    with (
        logs.quiet(),
        tf.Graph().as_default() as graph,
        tf.compat.v1.Session(graph=graph) as session,
    ):
        inputs = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in specs]
        signature = tf.compat.v1.saved_model.predict_signature_def(
            dict(zip(step.inputs, inputs, strict=True)),
            dict(zip(step.outputs, function(*inputs), strict=True)),
        )
        builder = tf.compat.v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], {SIGNATURE: signature})
        builder.save()


def _run_saved_model(path: pathlib.Path, inputs: Arrays) -> Arrays:
    with logs.quiet():
        function = tf.saved_model.load(str(path)).signatures[SIGNATURE]
        return function(**{name: tf.constant(each) for name, each in inputs.items()})


def _write_litert(step: ExportedStep, path: pathlib.Path) -> None:
    with tempfile.TemporaryDirectory() as folder, logs.quiet():
        _write_saved_model(step, pathlib.Path(folder, "model"), litert_graphs.narrowed)
        try:
            content = tf.lite.TFLiteConverter.from_saved_model(f"{folder}/model").convert()
        except Exception as error:  # Its class is private.
            lacking = re.search(r"(?:TF Select|Custom) ops: (.*)", str(error))
            raise ValueError(
                f"it lacks the operation {lacking[1]}" if lacking else one_line(str(error))
            ) from error
    path.write_bytes(content)


def _run_litert(path: pathlib.Path, inputs: Arrays) -> Arrays:
    """One row at a time, as a device would."""
    with logs.quiet():
        run = tf.lite.Interpreter(str(path)).get_signature_runner(SIGNATURE)
    n_rows = len(next(iter(inputs.values())))
    rows = [run(**{name: x[i : i + 1] for name, x in inputs.items()}) for i in range(n_rows)]
    return {name: np.concatenate([each[name] for each in rows]) for name in rows[0]}


BY_SUFFIX = {
    ".onnx": Format("ONNX", _write_onnx, _run_onnx),
    ".tflite": Format("LiteRT", _write_litert, _run_litert),
    "": Format("a SavedModel", _write_saved_model, _run_saved_model),
}
