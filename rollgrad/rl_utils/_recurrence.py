"""Solves `y[t] = terms[t] + factor * y[t + 1]` within each episode of `[T, N]` arrays.

Each pass doubles the number of steps that are summed, so there are `log2(T)` passes and not `T`.
"""

import numpy as np
import tensorflow as tf

from rollgrad._core import packing
from rollgrad.rl_utils import time_major


def solve(terms: tf.Tensor, factor: tf.Tensor, live: tf.Tensor) -> tf.Tensor:
    """The differentiable form. `factor` is a scalar, or has one for each step."""
    factor = tf.broadcast_to(factor, tf.shape(terms))
    return tf.ensure_shape(_TRACED[terms.dtype](terms, factor, live), terms.shape)


def solve_constant(terms: np.ndarray, factor: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The same in NumPy, which for a small batch is much quicker. It overwrites `terms`."""
    return packing.sum_backwards(terms, factor * (live[:-1] & live[1:]))


def _solve(terms: tf.Tensor, factor: tf.Tensor, live: tf.Tensor) -> tf.Tensor:
    def double(reach: tf.Tensor, sums: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, ...]:
        # What rolls round from the start meets a weight of 0.
        later_sums, later_weights = (tf.roll(each, -reach, axis=0) for each in (sums, weights))
        return 2 * reach, sums + weights * later_sums, weights * later_weights

    weights = factor * tf.cast(live & time_major.next_step(live), terms.dtype)
    n_steps = tf.shape(terms)[0]
    return tf.while_loop(
        lambda reach, *_: reach < n_steps, double, (1, terms, weights), maximum_iterations=31
    )[1]


_TRACED = {
    dtype: tf.function(
        _solve,
        autograph=False,
        input_signature=[
            tf.TensorSpec((None, None), dtype),
            tf.TensorSpec((None, None), dtype),
            tf.TensorSpec((None, None), tf.bool),
        ],
    )
    for dtype in (tf.float32, tf.float64)
}
