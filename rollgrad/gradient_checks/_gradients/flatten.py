"""Gradients as one vector."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rollgrad._tracing.variables import names, trainable

OFF_TAPE = (
    "No variable gets a gradient: the trajectories were collected outside the tape, or the loss "
    "does not use their log_probs as a tensor. Collect inside `with tf.GradientTape()`, or call "
    "score_trajectories(policy, trajectories.batch) there."
)


def flatten_gradients(gradients: Sequence[Any], variables: Any = None) -> tf.Tensor:
    """Joins gradients into one `[P]` vector, in the order of `get_flat_params`.

    Args:
        gradients: What `tape.gradient` returned. Sparse ones are made dense.
        variables: The variables, or the policy that has them. With them, shapes are checked and a
            gradient of `None` counts as zeros.

    Raises:
        ValueError: If all the gradients are `None`, as after a collection outside the tape.
    """
    gradients = list(gradients)
    if all(gradient is None for gradient in gradients):
        raise ValueError(OFF_TAPE)
    if variables is not None:
        gradients = fill_in(gradients, variables)
    elif any(gradient is None for gradient in gradients):
        raise ValueError("Some gradients are None. Pass the variables, to count those as zeros.")
    parts = [tf.reshape(tf.convert_to_tensor(gradient), [-1]) for gradient in gradients]
    return tf.concat([tf.cast(part, parts[0].dtype) for part in parts], 0)


def fill_in(gradients: Sequence[Any], policy: Any) -> list[tf.Tensor]:
    """Returns a dense gradient for each trainable variable, with zeros in place of `None`."""
    variables = trainable(policy)
    if len(gradients) != len(variables):
        raise ValueError(f"Got {len(gradients)} gradients for {len(variables)} variables.")
    dense = []
    for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
        if gradient is None:
            gradient = tf.zeros(variable.shape, variable.dtype)
        dense.append(tf.convert_to_tensor(gradient))
        if not dense[-1].shape.is_compatible_with(variable.shape):
            name = names(variables, policy)[index]
            raise ValueError(
                f"{name} has shape {tuple(variable.shape)}, but its gradient has shape "
                f"{dense[-1].shape}. Give the gradients in the order of trainable_variables."
            )
    return dense
