"""Policies as a researcher writes them, and the built-in ones beside them."""

import keras
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

from rollgrad import policies

tfd, tfb = tfp.distributions, tfp.bijectors
WIDTH = 64


def layer_norm_body():
    def block():
        return layers.Dense(WIDTH), layers.LayerNormalization(), layers.Activation("tanh")

    return keras.Sequential([*block(), *block()])


class LayerNormActor(policies.Policy):
    """As `LayerNormMLP`, with the one learned spread that Stable-Baselines3 has."""

    def __init__(self, n_actions):
        super().__init__()
        self.body, self.head = layer_norm_body(), layers.Dense(n_actions)
        self.log_std = self.add_weight((n_actions,), "zeros")

    def get_dist(self, features):
        return tfd.Independent(tfd.Normal(self.head(self.body(features)), tf.exp(self.log_std)), 1)


class LayerNormChooser(policies.Policy):
    def __init__(self, n_choices):
        super().__init__()
        self.body, self.head = layer_norm_body(), layers.Dense(n_choices)

    def get_dist(self, features):
        return tfd.Categorical(self.head(self.body(features)))


class LSTMValues(keras.Model):
    """A value network with the layers of the built-in LSTM policy."""

    def __init__(self):
        super().__init__()
        self.body = keras.Sequential([layers.Dense(WIDTH, "tanh") for _ in range(2)])
        self.cell, self.head = layers.LSTMCell(WIDTH), layers.Dense(1)

    def initial_state(self, batch_size):
        return [tf.zeros((batch_size, WIDTH))] * 2

    def get_values_and_state(self, features, state):
        hidden, state = self.cell(self.body(features), state)
        return self.head(hidden), state


class LayerNormMLP(policies.Policy):
    """Two layers of Dense, LayerNorm and tanh, and a Normal whose spread depends on the state."""

    def __init__(self, spec):
        super().__init__()
        self.body = layer_norm_body()
        self.head = layers.Dense(2 * spec.total_sampled_act_dim)

    def get_dist(self, features):
        mean, spread = tf.split(self.head(self.body(features)), 2, axis=1)
        return tfd.Independent(tfd.Normal(mean, tf.nn.softplus(spread) + 1e-3), 1)


class BetaHead(policies.Policy):
    def __init__(self, spec):
        super().__init__()
        self.low, self.high = spec.action_space.low, spec.action_space.high
        self.body = keras.Sequential([layers.Dense(WIDTH, "tanh") for _ in range(2)])
        self.head = layers.Dense(2 * spec.total_sampled_act_dim, "softplus")

    def get_dist(self, features):
        beta = tfd.Beta(*tf.split(self.head(self.body(features)) + 1, 2, axis=1))
        stretch = tfb.Shift(self.low)(tfb.Scale(self.high - self.low))
        return tfd.TransformedDistribution(tfd.Independent(beta, 1), stretch)


class GRU(policies.Policy):
    def __init__(self, spec):
        super().__init__()
        self.cell, self.head = layers.GRUCell(WIDTH), layers.Dense(spec.total_sampled_act_dim)
        self.log_std = self.add_weight((spec.total_sampled_act_dim,), "zeros")

    def initial_state(self, batch_size):
        return tf.zeros((batch_size, WIDTH))

    def get_dist_and_state(self, features, state):
        hidden, (state,) = self.cell(features, [state])
        return tfd.Independent(tfd.Normal(self.head(hidden), tf.exp(self.log_std)), 1), state


MAKERS = {
    "built-in": lambda spec: policies.make_policy(spec, hidden_sizes=(WIDTH, WIDTH)),
    "built-in GRU": lambda spec: policies.make_policy(spec, recurrent="gru", recurrent_size=WIDTH),
    "own LayerNorm": lambda spec: LayerNormActor(spec.total_sampled_act_dim),
    "own MLP": LayerNormMLP,
    "own Beta": BetaHead,
    "own GRU": GRU,
}
