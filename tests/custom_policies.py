"""Policies as users write them."""

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from rollgrad import policies

tfd = tfp.distributions


class GaussianMixture(policies.Policy):
    def __init__(self, size=2, **kwargs):
        super().__init__(**kwargs)
        self.size = size
        self.weigh = keras.layers.Dense(3)
        self.centre = keras.layers.Dense(3 * size)

    def get_dist(self, features):
        means = tf.reshape(self.centre(features), (-1, 3, self.size))
        components = tfd.Independent(tfd.Normal(means, 0.5), 1)
        return tfd.MixtureSameFamily(tfd.Categorical(self.weigh(features)), components)


class SoftmaxTable(tf.Module):
    def __init__(self, logits):
        self.table = tf.Variable(logits, dtype=tf.float32)

    def get_dist(self, features):
        return tfd.Categorical(features @ self.table)


class RunningSum(policies.Policy):
    """Recurrent, with a learned initial state."""

    def __init__(self):
        super().__init__()
        self.start = self.add_weight(shape=(1, 3), initializer="random_normal")
        self.embed = keras.layers.Dense(3)

    def initial_state(self, batch_size):
        return {"sum": tf.tile(self.start.value, (batch_size, 1))}

    def get_dist_and_state(self, features, state):
        total = tf.tanh(state["sum"] + self.embed(features))
        return tfd.Categorical(total), {"sum": total}


class Autoregressive(policies.Policy):
    """For Tuple(Discrete(2), Box((1,))): the second part depends on the first."""

    def __init__(self):
        super().__init__()
        self.layer = keras.layers.Dense(3)

    def get_dist(self, features):
        outputs = self.layer(features)

        def amount(choice):
            mean = outputs[:, 2:] + tf.cast(choice, tf.float32)[..., None]
            return tfd.Independent(tfd.Normal(mean, 1.0), 1)

        return tfd.JointDistributionSequential([tfd.Categorical(outputs[:, :2]), amount])


class BareNormal(policies.Policy):
    """Returns a Normal without `Independent`, and a reparameterised one at that."""

    def __init__(self):
        super().__init__()
        self.layer = keras.layers.Dense(2)
        self.log_std = self.add_weight(shape=(2,), initializer="zeros")

    def get_dist(self, features):
        return tfd.Normal(self.layer(features), tf.exp(self.log_std))
