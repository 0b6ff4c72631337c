r"""A policy of one's own, whose Beta distribution keeps Pendulum's torque within its bounds.

    rollgrad train --env=Pendulum-v1 --policy=examples.beta_policy:BetaPolicy --algorithm=ppo \
        --segment_steps=128 --total_steps=200000 --discount=0.95 --learning_rate=0.002 \
        --out=runs/beta
"""

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from rollgrad import policies

tfd, tfb = tfp.distributions, tfp.bijectors


class BetaPolicy(policies.Policy):
    def __init__(self, action_space):
        super().__init__()
        self.low, self.high = action_space.low, action_space.high
        self.body = keras.Sequential([keras.layers.Dense(64, "tanh") for _ in range(2)])
        self.shapes = keras.layers.Dense(2 * len(self.low), "softplus")

    def get_dist(self, features):
        # Above 1, each shape gives the density a single peak.
        beta = tfd.Beta(*tf.split(1 + self.shapes(self.body(features)), 2, axis=1))
        stretch = tfb.Shift(self.low)(tfb.Scale(self.high - self.low))
        return tfd.TransformedDistribution(tfd.Independent(beta, 1), stretch)
