"""Layer normalisation in the forms that ONNX Runtime and XLA run fastest."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._tensorflow import substitution
from rollgrad._tracing import variables

Form = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, float], tf.Tensor]


@contextlib.contextmanager
def in_form(form: Form, policy: Any) -> Iterator[None]:
    """While a step is traced, the policy's plain layers take that form."""
    with contextlib.ExitStack() as stack:
        for layer in filter(_is_plain, variables.layers_in(policy)):
            substitution.override(stack, layer, "call", functools.partial(_call, form, layer))
        yield


def for_onnx(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> tf.Tensor:
    """It is fused into one operation, where Keras has 13."""
    centred = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
    variance = tf.reduce_mean(tf.pow(centred, 2.0), -1, keepdims=True)
    return centred / tf.sqrt(variance + epsilon) * gamma + beta


def for_xla(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Its sums are matrix products, which XLA runs several times faster on a CPU.

    It has a first derivative only.
    """
    if inputs.shape.rank != 2 or tf.config.list_logical_devices("GPU"):
        return for_onnx(inputs, gamma, beta, epsilon)

    def mean(rows: tf.Tensor) -> tf.Tensor:
        return rows @ tf.fill((gamma.shape[0], 1), 1 / gamma.shape[0])

    def total(rows: tf.Tensor) -> tf.Tensor:
        return (tf.ones((1, tf.shape(rows)[0])) @ rows)[0]

    @tf.custom_gradient
    def normalize(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Any]:
        centred = inputs - mean(inputs)
        scale = tf.math.rsqrt(mean(centred * centred) + epsilon)
        standard = centred * scale

        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            product, weights = upstream * standard, gamma[:, None] / gamma.shape[0]
            inner = upstream * gamma - upstream @ weights - standard * (product @ weights)
            return scale * inner, total(product), total(upstream)

        return standard * gamma + beta, backward

    return normalize(inputs, gamma, beta)


def _is_plain(layer: Any) -> bool:
    return (
        type(layer) is keras.layers.LayerNormalization
        and "call" not in vars(layer)
        and layer.built
        and layer.center
        and layer.scale
        and not layer.rms_scaling
        and layer.dtype_policy.name == "float32"
    )


def _call(form: Form, layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    if np.ravel(layer.axis).tolist() not in ([-1], [inputs.shape.rank - 1]):
        return type(layer).call(layer, inputs)
    return form(tf.cast(inputs, tf.float32), layer.gamma.value, layer.beta.value, layer.epsilon)
