"""A learner follows its networks and records as they are now, and not as it first saw them."""

import dataclasses
import gc

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import learners, policies
from rollgrad.trajectory_collector import Collector
from tests.tiny import pay, plain, tfd
from tests.training.trainer_test import train


class Summed(policies.Policy):
    """Its mean is `w + dense(x)`."""

    def __init__(self, **options):
        super().__init__()
        self.w = self.add_weight(shape=(1,), initializer="zeros")
        self.dense = keras.layers.Dense(1, kernel_initializer="zeros", **options)
        self.dense.build((None, 1))

    def get_dist(self, features):
        return tfd.Normal(self.w + self.dense(features), 1.0)


class Age(keras.Model):
    """A recurrent value network whose value is the episode's age."""

    def initial_state(self, batch_size):
        return tf.zeros((batch_size, 1))

    def get_values_and_state(self, features, state):
        return state[:, 0], state + 1


class FrozenLayersTest(parameterized.TestCase):
    OPTIONS = {"n_trajectories": 64, "anneal": False, "learning_rate": 0.01}

    def biases(self, policy, trainable, **options):
        """Sets the layer's flag after each iteration, and returns its bias at those times."""
        seen = []

        def switch(progress):
            seen.append(float(policy.dense.bias[0]))
            policy.dense.trainable = trainable[progress.iteration - 1]

        options |= {"iterations": len(trainable), "callbacks": [switch]}
        train(pay(1, n_slots=8), policy, **self.OPTIONS | options)
        return seen

    @parameterized.parameters("reinforce", "a2c")
    @pytest.mark.slow
    def test_neither_gradients_nor_momentum_move_a_layer_while_it_is_frozen(self, algorithm):
        policy = Summed()
        biases = self.biases(policy, [False, False, True, True], algorithm=algorithm)
        self.assertAlmostEqual(biases[0], 0.01, places=5)  # Adam's first step is its rate.
        self.assertEqual(biases[1:3], [biases[0]] * 2)
        self.assertGreater(biases[3], 0.015)
        self.assertGreater(float(policy.w[0]), 0.035)

    @parameterized.parameters(learners.Reinforce, learners.A2C)
    @pytest.mark.slow
    def test_a_layer_that_was_built_frozen_is_trained_by_the_same_learner_once_thawed(self, kind):
        policy = Summed(trainable=False)
        options = {"learner": kind(policy), "iterations": 1, "n_trajectories": 64}
        train(pay(1, n_slots=8), policy, **options)
        self.assertEqual(float(policy.dense.bias[0]), 0)
        policy.dense.trainable = True
        train(pay(1, n_slots=8), policy, **options)
        self.assertGreater(float(policy.dense.bias[0]), 0.005)

    @pytest.mark.slow
    def test_a_critic_goes_on_learning_while_the_whole_policy_is_frozen(self):
        policy, seen = Summed(), []
        learner = learners.A2C(policy, value_network=keras.layers.Dense(1), anneal=False)

        def freeze(_):
            seen.append((float(policy.w[0]), float(learner.value_network.bias[0])))
            policy.trainable = False

        train(pay(1), policy, learner=learner, iterations=2, callbacks=[freeze])
        self.assertEqual(seen[0][0], seen[1][0])
        self.assertNotEqual(seen[0][1], seen[1][1])


class RecordsAreValuesTest(parameterized.TestCase):
    def test_a_copy_or_a_part_of_a_record_is_estimated_as_the_record_is(self):
        policy = plain()
        collector = Collector(pay(50, n_slots=2), policy, seed=0)
        critic = learners.Critic(policy, collector.spec, Age())

        def values(record):
            return critic.estimate(record, 1.0, 1.0).values.tolist()

        first, second, third, fourth = (collector.segments(3).batch for _ in range(4))
        self.assertEqual(values(first), [0, 1, 2] * 2)
        self.assertEqual(values(second), [3, 4, 5] * 2)
        self.assertEqual(values(dataclasses.replace(second)), [3, 4, 5] * 2)
        self.assertEqual(values(third), [6, 7, 8] * 2)
        self.assertEqual(values(second[1:]), [3, 4, 5])
        self.assertEqual(values(fourth), [9, 10, 11] * 2)


class RepeatedRunsTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_equal_runs_share_one_compilation_and_each_trains_its_own_weights(self):
        options = {"algorithm": "ppo", "segment_steps": 16, "minibatch_size": 2, "epochs": 2}
        trained, sizes = [], []
        for _ in range(5):
            trained.append(train(pay(50), plain(), iterations=1, **options).policy.w.numpy())
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 2**20)
        self.assertNotEqual(trained[0], 0)
        np.testing.assert_array_equal(trained, [trained[0]] * 5)
        # Each compilation keeps over 10 MiB for good.
        self.assertLess(np.median(np.diff(sizes)), 4)
