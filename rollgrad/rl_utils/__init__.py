"""Returns, advantages and baselines: pure functions of `[T, N]` arrays.

All work inside `tf.function`. Masks may be bool or float, and padding may hold anything, NaN
included. Results are zero in the padding. They are float32, unless the first argument is a
float64 tensor.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad.rl_utils import labels, recurrence, time_major
from rollgrad.rl_utils._off_policy import VTrace, compute_vtrace, importance_weights

__all__ = [
    "VTrace",
    "compute_discounted_return",
    "compute_generalized_advantages",
    "compute_vtrace",
    "importance_weights",
    "leave_one_out_baseline",
    "masked_mean",
    "masked_whiten",
]


def compute_discounted_return(
    rewards: Any,
    discount: Any,
    masks: Any = None,
    *,
    bootstrap_values: Any = None,
    terminated: Any = None,
) -> tf.Tensor:
    """Returns the reward-to-go, `G[t] = rewards[t] + discount * G[t + 1]`.

    Args:
        rewards: `[T, N]`.
        discount: In 0..1.
        masks: `[T, N]`, nonzero where the episode took the step.
        bootstrap_values: `[N]`, the value of each final observation; 0 by default.
        terminated: `[N]`. A terminated episode's bootstrap value is ignored.
    """
    inputs = tf.nest.flatten((rewards, discount, bootstrap_values))
    is_constant = tf.executing_eagerly() and not any(map(time_major.is_tensor, inputs))
    rewards, live = time_major.read(masks, rewards=rewards)
    discount = time_major.read_fraction("discount", discount, rewards.dtype)
    final_values = time_major.read_final_values(bootstrap_values, terminated, rewards)
    if final_values is not None:
        is_last = live & ~time_major.next_step(live)
        rewards += discount * time_major.zero_padding(final_values, is_last)
    if is_constant:
        taken = live.numpy()
        goes_on = taken & np.roll(taken, -1, axis=0)
        return tf.constant(recurrence.discounted_sums(rewards.numpy(), discount.numpy(), goes_on))
    return recurrence.discounted_sums(rewards, discount, time_major.goes_on(live))


def compute_generalized_advantages(
    rewards: Any,
    values: Any,
    discount: Any,
    gae_lambda: Any,
    masks: Any = None,
    *,
    bootstrap_values: Any = None,
    terminated: Any = None,
) -> tf.Tensor:
    """Returns generalised advantage estimates (Schulman et al., 2016).

    `A[t] = delta[t] + discount * gae_lambda * A[t + 1]`, where
    `delta[t] = rewards[t] + discount * values[t + 1] - values[t]`.

    Args:
        rewards: `[T, N]`.
        values: `[T, N]`, the value of the observation on which each action was chosen.
        discount: In 0..1.
        gae_lambda: In 0..1. At 1, the result is the return less `values`.
        masks: `[T, N]`, nonzero where the episode took the step.
        bootstrap_values: `[N]`, the value of each final observation; 0 by default.
        terminated: `[N]`. A terminated episode's bootstrap value is ignored.
    """
    rewards, values, live = time_major.read(masks, rewards=rewards, values=values)
    discount = time_major.read_fraction("discount", discount, rewards.dtype)
    gae_lambda = time_major.read_fraction("gae_lambda", gae_lambda, rewards.dtype)
    final_values = time_major.read_final_values(bootstrap_values, terminated, rewards)
    next_values = time_major.zero_padding(time_major.following(values, live, final_values), live)
    goes_on = time_major.goes_on(live)
    return recurrence.advantages(rewards, values, next_values, discount, gae_lambda, goes_on)


def masked_mean(values: Any, masks: Any = None) -> tf.Tensor:
    """Returns the mean of `[T, N]` values over the steps that were taken; 0 if there are none."""
    values, live = time_major.read(masks, values=values)
    return tf.math.divide_no_nan(tf.reduce_sum(values), tf.reduce_sum(tf.cast(live, values.dtype)))


def masked_whiten(values: Any, masks: Any = None, *, epsilon: float = 1e-8) -> tf.Tensor:
    """Shifts and scales `[T, N]` values to mean 0 and variance 1. Equal values give zeros.

    Args:
        values: `[T, N]`, in any units.
        masks: `[T, N]`, nonzero where the episode took the step.
        epsilon: Its square is added to the variance. Where all values are smaller than 1, it
            shrinks with the largest.
    """
    values, live = time_major.read(masks, values=values)
    constants = tf.stop_gradient(values)
    # Shifting by one of the values makes equal ones cancel exactly; halves cannot overflow.
    largest = tf.reduce_max(tf.where(live, constants, values.dtype.min))
    shifted = time_major.zero_padding(values / 2 - largest / 2, live)
    # In units of the range, no square overflows or vanishes.
    unit, size = (_largest_size(each) for each in (tf.stop_gradient(shifted), constants))
    centred = time_major.zero_padding(shifted / unit - masked_mean(shifted / unit, live), live)
    floor = tf.maximum(tf.square(epsilon / 2 * (tf.minimum(size, 1.0) / unit)), 1e-24)
    return centred * tf.math.rsqrt(masked_mean(tf.square(centred), live) + floor)


def leave_one_out_baseline(
    returns: Any, masks: Any = None, *, worlds: Any = None, groups: Any = None
) -> tf.Tensor:
    """Returns, at each step, the mean return of the other episodes that took that step.

    It does not depend on the episode's own actions, so subtracting it adds no bias. Where no
    other episode is live, it is 0.

    Args:
        returns: `[T, N]`.
        masks: `[T, N]`, nonzero where the episode took the step.
        worlds: `[N]`, as in `batch.worlds`. All the episodes of its own world are left out. By
            default they are those that the collector's `masks` carry.
        groups: `[N]`, as in `batch.groups`. Only the episodes of its own group count, and a world
            must lie within one. By default they too come from the `masks`.
    """
    worlds, groups = labels.carried_by(masks, worlds, groups)
    returns, live = time_major.read(masks, returns=returns)
    # Each sum has its own terms taken out again, which float32 would leave traces of.
    both = tf.concat([tf.cast(each, tf.float64) for each in (returns, live)], 0)
    own = both if worlds is None else labels.sums_within("worlds", worlds, both)
    totals, counts = tf.split(labels.sums_in_groups(groups, both) - own, 2)
    baseline = tf.cast(tf.math.divide_no_nan(totals, counts), returns.dtype)
    return time_major.zero_padding(baseline, live)


def _largest_size(values: tf.Tensor) -> tf.Tensor:
    """Returns the largest absolute value, or 1 in place of 0."""
    largest = tf.reduce_max(tf.abs(values))
    return tf.where(largest > 0, largest, tf.ones_like(largest))
