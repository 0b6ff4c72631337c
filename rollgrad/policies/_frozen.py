"""A policy at weights of its past, as an opponent."""

from typing import Any

import tensorflow as tf

from rollgrad._tracing import variables
from rollgrad._tracing.protocols import PolicyLike


class FrozenPolicy:
    """Acts in a collector as the policy does now, however that is trained afterwards.

    It copies only the trainable weights, and so costs no tracing. All else is the policy's own,
    and so are the statistics of the batch's wrappers.

    Attributes:
        policy: As given.
        weights: In the order of its `trainable_variables`. You may replace them.
    """

    def __init__(self, policy: PolicyLike) -> None:
        self.policy = policy
        self.weights: list[Any] = [tf.constant(x.numpy()) for x in variables.trainable(policy)]
