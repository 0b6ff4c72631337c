"""A snapshot of a stack of dense layers, evaluated in NumPy."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_MANY = 8192


def _tanh(values: np.ndarray) -> np.ndarray:
    if values.size < _MANY:
        return np.tanh(values)
    # Without AVX-512, NumPy's exp is so much quicker than its tanh that four more passes pay.
    with np.errstate(over="ignore"):
        result = np.exp(values * -2)
    result += 1
    np.divide(2, result, out=result)
    result -= 1
    return result


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + np.tanh(0.5 * values))


# By Keras's names. A policy with any other activation gets the graph actor.
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda x: x,
    "tanh": _tanh,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
}


@dataclasses.dataclass(frozen=True)
class DenseLayer:
    kernel: np.ndarray
    bias: np.ndarray | None
    activation: str


@dataclasses.dataclass
class DenseEngine:
    """An `actor.Engine`.

    Attributes:
        layers: In turn.
        parameters: The head's: each a slice of the last layer's columns, or a constant row.
        temperature: What the last layer's outputs are divided by.
    """

    layers: tuple[DenseLayer, ...]
    parameters: Sequence[slice | np.ndarray]
    temperature: float = 1.0

    first_state = ()

    def begin(self, n_slots: int) -> None:
        # A row for each slot: on a small batch, a broadcast costs twice what a plain sum does.
        self._steps = [
            (
                layer.kernel,
                None if layer.bias is None else np.tile(layer.bias, (n_slots, 1)),
                _activation(layer, n_slots),
            )
            for layer in self.layers
        ]
        self._n_slots = n_slots
        self._takes_all = sum(isinstance(each, slice) for each in self.parameters) == 1
        self._constants = self.parameters[1:]

    def __call__(
        self, features: np.ndarray, state: Sequence[Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        values = features if features.ndim == 2 else features.reshape(len(features), -1)
        is_full = len(values) == self._n_slots
        for kernel, biases, activation in self._steps:
            values = values.dot(kernel)
            if biases is not None:
                values += biases if is_full else biases[: len(values)]
            if activation is not None:
                values = activation(values)
        if self.temperature != 1:
            values = values / self.temperature
        if self._takes_all:
            return [values, *self._constants], state
        return [values[:, p] if isinstance(p, slice) else p for p in self.parameters], state


def _activation(layer: DenseLayer, n_slots: int) -> Any:
    if layer.activation == "tanh" and n_slots * layer.kernel.shape[1] < _MANY:
        return np.tanh
    return None if layer.activation == "linear" else ACTIVATIONS[layer.activation]
