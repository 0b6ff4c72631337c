"""The kinds of policy that researchers write, each with spaces that it fits."""

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from gymnasium import spaces
from keras import layers

from rollgrad import policies
from rollgrad._support import global_random
from tests import custom_policies, envs

tfd, tfb = tfp.distributions, tfp.bijectors

VECTOR, CHOICE = spaces.Box(-1.0, 1.0, (6,)), spaces.Discrete(3)
WIDE, UNIT = spaces.Box(-50.0, 50.0, (2,)), spaces.Box(-1.0, 1.0, (2,))
IMAGE_AND_VECTOR = spaces.Dict(image=envs.IMAGE_SPACE, vector=VECTOR)


class LayerNormMLP(policies.Policy):
    def __init__(self, n_actions=2, width=8):
        super().__init__()
        self.body = keras.Sequential(
            [layers.Dense(width), layers.LayerNormalization(), layers.Activation("tanh")]
        )
        self.mean, self.spread = layers.Dense(n_actions), layers.Dense(n_actions, "softplus")

    def get_dist(self, features):
        hidden = self.body(features)
        return tfd.Independent(tfd.Normal(self.mean(hidden), self.spread(hidden) + 0.05), 1)


class BetaHead(policies.Policy):
    def __init__(self, action_space=UNIT):
        super().__init__()
        self.low, self.high = action_space.low, action_space.high
        self.shapes = layers.Dense(2 * len(self.low), "softplus")

    def get_dist(self, features):
        beta = tfd.Beta(*tf.split(self.shapes(features) + 0.3, 2, axis=1))
        stretch = tfb.Shift(self.low)(tfb.Scale(self.high - self.low))
        return tfd.TransformedDistribution(tfd.Independent(beta, 1), stretch)


class Attention(policies.Policy):
    def __init__(self):
        super().__init__()
        self.embed, self.attend = layers.Dense(4, "gelu"), layers.MultiHeadAttention(2, 3)
        self.logits = layers.Dense(3)

    def get_dist(self, features):
        tokens = self.embed(tf.reshape(features, (-1, 3, 2)))
        return tfd.Categorical(self.logits(tf.reduce_mean(tokens + self.attend(tokens, tokens), 1)))


class TwoLayerLSTM(policies.Policy):
    def __init__(self, n_actions=3):
        super().__init__()
        self.cells, self.logits = [layers.LSTMCell(4), layers.LSTMCell(3)], layers.Dense(n_actions)

    def initial_state(self, batch_size):
        return [[tf.zeros((batch_size, cell.units))] * 2 for cell in self.cells]

    def get_dist_and_state(self, features, state):
        after = []
        for cell, own in zip(self.cells, state, strict=True):
            features, own = cell(features, own)
            after.append(own)
        return tfd.Categorical(5 * self.logits(features)), after


class CNN(policies.Policy):
    def __init__(self):
        super().__init__()
        convolve = layers.Conv2D(3, 3, activation="tanh")
        self.body = keras.Sequential(
            [layers.Rescaling(1 / 255), convolve, layers.AveragePooling2D(2), layers.Flatten()]
        )
        self.logits = layers.Dense(3)

    def get_dist(self, features):
        return tfd.Categorical(self.logits(self.body(features)))


class ImageAndVector(CNN):
    def get_dist(self, features):
        image, vector = tf.split(features, [8 * 8 * 3, 6], axis=1)
        seen = self.body(tf.reshape(image, (-1, 8, 8, 3)))
        return tfd.Categorical(self.logits(tf.concat([seen, vector], axis=1)))


class FromOutputs(policies.Policy):
    """Gives `make(outputs)`, for `size` outputs of one dense layer."""

    def __init__(self, make, size):
        super().__init__()
        self.make, self.layer = make, layers.Dense(size)

    def get_dist(self, features):
        return self.make(self.layer(features))


# By name: the policy's class, and its observation and action spaces.
KINDS = {
    "layer_norm": (LayerNormMLP, VECTOR, WIDE),
    "beta": (BetaHead, VECTOR, UNIT),
    "mixture": (custom_policies.GaussianMixture, VECTOR, WIDE),
    "attention": (Attention, VECTOR, CHOICE),
    "two_layer_lstm": (TwoLayerLSTM, VECTOR, CHOICE),
    "cnn": (CNN, envs.IMAGE_SPACE, CHOICE),
    "image_and_vector": (ImageAndVector, IMAGE_AND_VECTOR, CHOICE),
}


def make(name):
    """Returns a policy with seeded weights, and the arguments of an `envs.AnySpaces` for it."""
    global_random.seed(1)
    kind, observation_space, action_space = KINDS[name]
    return kind(), {"observation_space": observation_space, "action_space": action_space}


def assert_same_episodes(found, expected):
    np.testing.assert_array_equal(found.lengths, expected.lengths)
    for name in ("actions", "rewards", "log_probs"):
        ours, theirs = (getattr(each.packed, name) for each in (found, expected))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
