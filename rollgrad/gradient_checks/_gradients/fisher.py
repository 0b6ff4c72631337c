"""The KL divergence between policies, and its curvature."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._records import records
from rollgrad._records.records import EpisodeBatch
from rollgrad._tracing import variables
from rollgrad.gradient_checks._gradients import flatten
from rollgrad.learners import TrustRegion
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import Trajectories


def mean_kl(
    old_policy: PolicyLike, new_policy: PolicyLike, batch: EpisodeBatch | Trajectories
) -> tf.Tensor:
    """Returns `KL(old || new)`, averaged over the batch's steps. Only `new` gets a gradient.

    It is analytic for the common families, and for choices. Otherwise it is the mean of
    `ratio - 1 - log(ratio)` at the batch's actions, which is unbiased if `old_policy` took them.
    """
    return TrustRegion(old_policy, records.record_of(batch)).mean_kl(new_policy)


def fisher_vector_product(
    policy: PolicyLike, batch: EpisodeBatch | Trajectories, vector: Any, *, damping: float = 0.0
) -> tf.Tensor:
    """Returns `(F + damping * I) @ vector`, without forming the Fisher matrix `F`.

    `F` is the Hessian of `mean_kl` where both policies are this one (Schulman et al., 2015).

    Args:
        policy: The policy that collected the batch.
        batch: The episodes over whose steps `F` is averaged.
        vector: `[P]`, in the order of `get_flat_params`.
        damping: At least 0. It keeps a solver stable where `F` is singular.
    """
    if not 0 <= damping < math.inf:
        raise ValueError(f"damping must be finite and at least 0, got {damping}.")
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            divergence = mean_kl(policy, policy, batch)
        own = variables.trainable(policy)
        gradient = flatten.flatten_gradients(inner.gradient(divergence, own), own)
        if np.shape(vector) != gradient.shape:
            raise ValueError(
                f"vector has shape {np.shape(vector)}, but the policy has {len(gradient)} "
                "trainable parameters. flatten_gradients makes one that fits."
            )
        vector = tf.cast(tf.convert_to_tensor(vector), gradient.dtype)
        slope = tf.reduce_sum(gradient * tf.stop_gradient(vector))
    return flatten.flatten_gradients(outer.gradient(slope, own), own) + damping * vector
