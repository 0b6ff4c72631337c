"""What lasts between the calls of one `Collector`."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import given, strategies

from rollgrad import batch_env, policies, trajectory_collector, wrappers
from rollgrad.trajectory_collector import Collector, EpisodeBatch
from tests import custom_policies, envs
from tests.batch_env.backends.contract import assert_same_episodes, cartpole_policy

collect = trajectory_collector.repeat_collect_trajectories


class CollectorTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_calls_of_any_sizes_join_into_the_episodes_of_the_seed(self):
        env, policy = batch_env.make_batch_env("CartPole-v1", 3), cartpole_policy()

        @given(strategies.lists(strategies.integers(1, 5), min_size=1, max_size=3))
        def check(sizes):
            collector = Collector(env, policy, seed=7, max_steps=12)
            joined = EpisodeBatch.concatenate([collector.act(size) for size in sizes])
            whole = collect(env, policy, sum(sizes), max_steps=12, seed=7)
            assert_same_episodes(joined, whole.batch)

        check()

    def test_a_calls_own_seed_leaves_the_stream_where_it_was(self):
        env, policy = batch_env.make_batch_env("CartPole-v1", 2), cartpole_policy()
        collector = Collector(env, policy, seed=7)
        assert_same_episodes(collector.act(seed=8), collect(env, policy, 2, seed=8).batch)
        assert_same_episodes(collector.act(), collect(env, policy, 2, seed=7).batch)

    def test_an_own_distribution_gets_new_noise_at_each_call_and_repeats(self):
        env, policy = batch_env.BatchEnv([envs.Counter(40)]), custom_policies.SoftmaxTable([[0, 0]])
        first, again = (
            [collector.act().actions for _ in range(2)]
            for collector in (Collector(env, policy, seed=0) for _ in range(2))
        )
        np.testing.assert_array_equal(first, again)
        self.assertFalse(np.array_equal(*first))

    def test_each_call_uses_the_present_weights_and_mode(self):
        policy = policies.CategoricalPolicy(2, {"kernel_initializer": "zeros"})
        collector = Collector(batch_env.BatchEnv([envs.Counter(40)]), policy, seed=0)
        self.assertBetween(collector.act().actions.mean(), 0.2, 0.8)
        policy.output_layer.bias.assign([0, 0.01])
        with policy.evaluation_mode():
            self.assertEqual(collector.act().actions.mean(), 1)

    def test_wrappers_learn_unless_told_not_to(self):
        env = wrappers.Normalize(batch_env.BatchEnv([envs.Counter(3)]))
        for learn, count in ((False, 0), (True, 3)):
            Collector(env, policies.CategoricalPolicy(2), learn=learn).episodes()
            self.assertEqual(env.reward_statistics.count, count)

    @parameterized.parameters("serial", "tensorflow")
    @pytest.mark.slow
    def test_a_record_without_observations_has_the_rest_and_cannot_be_scored(self, backend):
        env, policy = batch_env.make_batch_env("CartPole-v1", 2, backend=backend), cartpole_policy()
        lean, full = (
            Collector(env, policy, seed=0).act(keep_observations=keep) for keep in (False, True)
        )
        self.assertIsNone(lean.observations)
        np.testing.assert_array_equal(lean.actions, full.actions)
        with self.assertRaisesRegex(ValueError, "keep_observations=True"):
            trajectory_collector.score_trajectories(policy, lean)

    def test_mistakes_are_found_before_any_episode(self):
        env = batch_env.BatchEnv([envs.Counter()])
        with self.assertRaisesRegex(ValueError, "does not fit the action space"):
            Collector(env, policies.CategoricalPolicy(3))
        collector = Collector(env, policies.CategoricalPolicy(2))
        with self.assertRaisesRegex(ValueError, "n_episodes must be at least 1"):
            collector.episodes(0)
        with self.assertRaisesRegex(RuntimeError, "inside tf.function"):
            tf.function(collector.episodes, autograph=False)()
        self.assertEmpty(env[0].actions)
