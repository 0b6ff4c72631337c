"""What keeps the trainer's memory in step with the steps changes no result."""

from unittest import mock

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import batch_env, learners, policies, trajectory_collector
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import global_random
from rollgrad.learners import _minibatch_update, padding
from tests import envs
from tests.training.trainer_test import train


class PaddingTest(parameterized.TestCase):
    @hypothesis.given(st.lists(st.integers(1, 70), min_size=1, max_size=9).map(np.array))
    @pytest.mark.slow
    def test_stretches_hold_each_step_once_in_at_most_twice_the_room(self, lengths):
        blocks = padding.by_time(lengths)
        self.assertCountEqual(np.concatenate([b.rows[b.live] for b in blocks]), range(sum(lengths)))
        self.assertLessEqual(sum(block.rows.size for block in blocks), 2 * sum(lengths))

    @parameterized.parameters("none", "mean", "leave_one_out")
    def test_the_packed_loss_is_the_padded_one(self, baseline):
        env = batch_env.make_batch_env(envs.CoinLength, 3, env_kwargs={"lengths": (1, 2, 5, 19)})
        policy, loss_fn = (
            policies.make_policy(env),
            learners.reinforce_loss(0.9, baseline=baseline, entropy_weight=0.1),
        )
        self.enter_context(mock.patch.object(padding, "is_small", lambda _: False))
        with tf.GradientTape(persistent=True) as tape:
            packed = trajectory_collector.Collector(env, policy).packed_episodes(12, seed=0)
            losses = loss_fn(packed), loss_fn(packed.padded())
        for ours, theirs in zip(
            *([x, *tape.gradient(x, policy.trainable_weights)] for x in losses), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)

    @parameterized.parameters("reinforce", "ppo")
    @pytest.mark.slow
    def test_one_long_episode_among_many_is_not_padded(self, algorithm):
        env = batch_env.BatchEnv([envs.Counter(600 if i == 0 else 1) for i in range(500)])
        self.enter_context(mock.patch.object(EpisodeBatch, "pad", side_effect=AssertionError))
        options = {"algorithm": algorithm, "n_trajectories": 500, "iterations": 1}
        self.assertEqual(train(env, **options).metrics[0]["env_steps"], 1099)

    @parameterized.parameters("a2c", "ppo")
    @pytest.mark.slow
    def test_chunks_and_blocks_take_the_steps_of_the_one_graph(self, algorithm):
        def weights():
            global_random.seed(0)
            env = batch_env.BatchEnv([envs.AnySpaces() for _ in "ab"])
            policy = policies.make_policy(env, layer_arguments={"activity_regularizer": "l2"})
            options = {"minibatch_size": 8, "epochs": 2} if algorithm == "ppo" else {}
            options |= {"algorithm": algorithm, "n_trajectories": 6, "iterations": 2}
            result = train(env, policy, optimizer=keras.optimizers.SGD(0.1), **options)
            return [*policy.get_weights(), *result.value_network.get_weights()]

        expected = weights()
        self.enter_context(mock.patch.object(padding, "is_small", lambda _: False))
        self.enter_context(mock.patch.object(_minibatch_update, "_MOST_BYTES_COPIED", 0))
        for ours, theirs in zip(weights(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
