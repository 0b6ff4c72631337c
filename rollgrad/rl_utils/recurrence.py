"""Discounted sums over time, and the advantages made of them, for arrays or for tensors.

Time is the first axis. Arrays may have any others, or none: packed steps are one long column.
Tensors are `[T, N]`, and differentiable.
"""

from typing import Any

import numpy as np
import tensorflow as tf


def discounted_sums(terms: Any, factor: Any, goes_on: Any) -> Any:
    """Solves `y[t] = terms[t] + factor * y[t + 1]`, where the episode `goes_on` after step `t`.

    Each pass doubles the number of steps that are summed, so there are `log2(T)` and not `T`.
    `factor` is a scalar, or has one for each step.
    """
    if isinstance(terms, np.ndarray):  # For a small batch, NumPy is much quicker.
        return _sum_arrays(terms.copy(), (factor * goes_on).astype(terms.dtype)[:-1])
    weights = factor * tf.cast(goes_on, terms.dtype)
    return tf.ensure_shape(_TRACED[terms.dtype](terms, weights), terms.shape)


def advantages(
    rewards: Any, values: Any, next_values: Any, discount: Any, gae_lambda: Any, goes_on: Any
) -> Any:
    """Returns generalised advantage estimates. After a terminal step, the next value must be 0."""
    return discounted_sums(
        rewards + discount * next_values - values, discount * gae_lambda, goes_on
    )


def within_episodes(lengths: np.ndarray) -> np.ndarray:
    """Returns `goes_on` for the packed steps of episodes with these lengths."""
    goes_on = np.ones(lengths.sum(), bool)
    goes_on[np.cumsum(lengths) - 1] = False
    return goes_on


def _sum_arrays(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    reach = 1
    while weights.any():
        sums[:-reach] += weights * sums[reach:]
        weights, reach = weights[:-reach] * weights[reach:], 2 * reach
    return sums


def _sum_tensors(terms: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    def double(reach: tf.Tensor, sums: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, ...]:
        # What rolls round from the start meets a weight of 0.
        later_sums, later_weights = (tf.roll(each, -reach, axis=0) for each in (sums, weights))
        return 2 * reach, sums + weights * later_sums, weights * later_weights

    n_steps = tf.shape(terms)[0]
    return tf.while_loop(
        lambda reach, *_: reach < n_steps, double, (1, terms, weights), maximum_iterations=31
    )[1]


_TRACED = {
    dtype: tf.function(
        _sum_tensors,
        autograph=False,
        input_signature=[tf.TensorSpec((None, None), dtype)] * 2,
    )
    for dtype in (tf.float32, tf.float64)
}
