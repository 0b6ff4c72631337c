"""What the tests of `scoring="workers"` share on both backends."""

import functools

import keras
import numpy as np
import tensorflow as tf

from rollgrad import batch_env, objectives, param_utils, policies, rl_utils
from rollgrad._support import global_random
from rollgrad.trajectory_collector import Collector
from tests import envs, own_policies
from tests.own_policies import tfd


class Dense(policies.Policy):
    """Its gradient is its own, which a pickled graph would lose."""

    def __init__(self):
        super().__init__()
        self.logits, self.unused = keras.layers.Dense(3), self.add_weight((), "ones")

    def get_dist(self, features):
        doubling = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: 2 * upstream))
        return tfd.Categorical(doubling(self.logits(features[:, 0, 0] / 255)))


class Recurrent(policies.Policy):
    def __init__(self):
        super().__init__()
        self.cell, self.start = keras.layers.SimpleRNNCell(3), self.add_weight((1, 3), "ones")

    def initial_state(self, batch_size):
        return tf.tile(self.start, (batch_size, 1))

    def get_dist_and_state(self, features, state):
        hidden, _ = self.cell(features[:, 0, 0] / 255, [0.5 * state])
        return tfd.Categorical(2 * hidden), hidden


@functools.cache
def policy_of(kind):
    """They are shared, so that each is traced once."""
    global_random.seed(0)
    policy = {"dense": Dense, "cnn": own_policies.CNN, "recurrent": Recurrent}[kind]()
    policy.build_for(envs.IMAGE_SPACE.shape)
    return policy


def loss_of(result, entropy_weight=0.3):
    returns = rl_utils.compute_discounted_return(result.rewards, 0.9, result.masks)
    objective = objectives.REINFORCE(
        baseline="leave_one_out", whiten=True, entropy_weight=entropy_weight
    )
    return objective(result.log_probs, returns, result.masks, entropies=result.entropies)


def taped(env, policy, scoring, n_episodes=11, seed=0):
    """Returns a result, and a function for the gradient of its loss."""
    with tf.GradientTape(persistent=True) as tape:
        result = Collector(env, policy, scoring=scoring).episodes(n_episodes, seed=seed)
        loss = loss_of(result)
    return result, lambda: tape.gradient(loss, policy.trainable_variables)


def assert_same_gradient(found, expected):
    assert [each is None for each in found] == [each is None for each in expected]
    found, expected = (
        param_utils.get_flat_params([each for each in gradients if each is not None])
        for gradients in (found, expected)
    )
    assert np.linalg.norm(expected) > 1e-2
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def in_parent(policy, **options):
    return taped(batch_env.make_batch_env(envs.Pictures, 4), policy, "parent", **options)
