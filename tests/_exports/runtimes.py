"""Runs an exported file through an episode, as its documentation says to."""

import numpy as np
import onnxruntime
import tensorflow as tf

from rollgrad._support import trees

FILES = ("policy.onnx", "saved_model", "policy.tflite")


def opened(path):
    """Returns a function of the inputs by name, and each input's shape and dtype."""
    path = str(path)
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_outputs()]
        dtypes = {"float": "float32", "double": "float64"}
        inputs = {
            x.name: (x.shape, dtypes.get(x.type[7:-1], x.type[7:-1])) for x in session.get_inputs()
        }
        return lambda **given: dict(zip(names, session.run(None, given), strict=True)), inputs
    if path.endswith(".tflite"):
        run = tf.lite.Interpreter(path).get_signature_runner("serving_default")
        return run, {name: (x["shape"], x["dtype"]) for name, x in run.get_input_details().items()}
    run = tf.saved_model.load(path).signatures["serving_default"]
    specs = run.structured_input_signature[1].items()
    return run, {name: (x.shape, x.dtype.as_numpy_dtype) for name, x in specs}


def by_name(value, name):
    if isinstance(value, dict | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: x for key, part in parts for k, x in by_name(part, f"{name}.{key}").items()}
    return {name: value}


def replay(path, observations, masks=None):
    """Yields each step's action, with its parts by name."""
    run, inputs = opened(path)
    names = [name for name in inputs if name.startswith("state_")]
    state = {name: np.zeros((1, *inputs[name][0][1:]), inputs[name][1]) for name in names}
    for tick, observation in enumerate(observations):
        given = by_name(observation, "observation") | (
            {"action_mask": masks[tick]} if masks else {}
        )
        found = run(**{k: np.asarray([x], inputs[k][1]) for k, x in given.items()}, **state)
        found = trees.map_leaves(np.asarray, dict(found))
        state = {name: found[f"next_{name}"] for name in state}
        yield {name: each[0] for name, each in found.items() if name.startswith("action")}
