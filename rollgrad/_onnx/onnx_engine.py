"""A policy's traced step on ONNX Runtime, which workers run without TensorFlow."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Model:
    """A converted step. Its weights are initialisers that are left for each session to fill.

    Attributes:
        content: The ONNX model's bytes.
        inputs: The names of the features and of the state's leaves.
        outputs: The names of the head's parameters, and then of the next state's leaves.
        weights: For each initialiser's name, its place among the policy's values.
        shared: The places of the outputs that are one row, the same at each step.
    """

    content: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: Mapping[str, int]
    shared: tuple[int, ...]

    def start(self, values: Sequence[np.ndarray]) -> Any:
        """Returns a session on one thread. As constants, the weights are folded and packed."""
        import onnxruntime  # Here, so that a worker which needs none stays small.

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # Errors come as exceptions.
        tensors = [
            onnxruntime.OrtValue.ortvalue_from_numpy(values[i]) for i in self.weights.values()
        ]
        if tensors:
            options.add_external_initializers(list(self.weights), tensors)
        return onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])


@dataclasses.dataclass
class OnnxEngine:
    """An `actor.Engine`. `values` are those of the policy's variables."""

    model: Model
    values: Sequence[np.ndarray]
    first_state: Sequence[np.ndarray]

    def __getstate__(self) -> dict[str, Any]:
        """A session cannot be pickled, and the parent starts one to check the workers' rows."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _session(self) -> Any:
        return self.model.start(self.values)

    def outputs_for(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the model's outputs for any rows of features and of the state's leaves."""
        named = dict(zip(self.model.inputs, inputs, strict=True))
        return self._session.run(self.model.outputs, named)

    def begin(self, n_slots: int) -> None:
        self._n_slots = n_slots
        self._n_parameters = len(self.model.outputs) - len(self.first_state)
        self._shared: dict[int, np.ndarray] = {}
        self._bound: _Bound | None = None

    def __call__(
        self, features: np.ndarray, state: Sequence[Any]
    ) -> tuple[list[np.ndarray], Sequence[Any]]:
        inputs, is_full = (features, *state), len(features) == self._n_slots
        if is_full and self._bound is not None:
            outputs = self._bound(inputs)
        else:
            outputs = self.outputs_for(inputs)
            # The very same arrays at each step tell the actor that they need no row for each.
            for place in self.model.shared:
                outputs[place] = self._shared.setdefault(place, outputs[place])
            if is_full:
                self._bound = _Bound(self._session, self.model, inputs, outputs)
        return outputs[: self._n_parameters], outputs[self._n_parameters :]


class _Bound:
    """A session on fixed buffers, which saves it a third of a small policy's time."""

    def __init__(
        self, session: Any, model: Model, inputs: Sequence[np.ndarray], outputs: list[np.ndarray]
    ) -> None:
        from onnxruntime import OrtValue

        self._run, self._binding = session.run_with_iobinding, session.io_binding()
        self._inputs, self._first = [each.copy() for each in inputs], list(outputs)
        self._outputs = {i: x.copy() for i, x in enumerate(outputs) if i not in model.shared}
        for name, buffer in zip(model.inputs, self._inputs, strict=True):
            self._binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(buffer))
        for place, buffer in self._outputs.items():
            self._binding.bind_ortvalue_output(
                model.outputs[place], OrtValue.ortvalue_from_numpy(buffer)
            )

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self._first.copy()
        if self._outputs:
            for buffer, values in zip(self._inputs, inputs, strict=False):
                buffer[...] = values
            self._run(self._binding)
            for place, buffer in self._outputs.items():
                outputs[place] = buffer.copy()
        return outputs
