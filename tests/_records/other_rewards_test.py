"""A record with other rewards, and the observation that followed each step."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest

from rollgrad import batch_env, policies
from rollgrad.trajectory_collector import Collector


def collector(backend="serial"):
    env = batch_env.make_batch_env("CartPole-v1", 2, backend=backend)
    return Collector(env, policies.make_policy(env), seed=0, max_steps=20)


def assert_follow(features, following, masks):
    """CartPole moves the cart and the pole by 0.02 of their speeds."""
    features, following = np.array(features), np.array(following)
    expected = features[..., ::2] + 0.02 * features[..., 1::2]
    np.testing.assert_allclose(following[..., ::2], expected, atol=1e-6)
    assert not following[np.array(masks) == 0].any()


class OtherRewardsTest(absltest.TestCase):
    def test_only_the_rewards_differ(self):
        batch = collector().act(8)
        given = np.where(batch.masks, np.arange(8.0), np.nan)
        for rewards in (given, tf.constant(batch.pack(given))):
            changed = batch.with_rewards(rewards)
            np.testing.assert_array_equal(changed.rewards, batch.masks * np.arange(8))
            np.testing.assert_array_equal(changed.episode_returns, batch.lengths)
        np.testing.assert_array_equal(batch.rewards, batch.masks)

    def test_rewards_that_do_not_fit_are_refused(self):
        batch = collector().act(2)
        with self.assertRaisesRegex(ValueError, "one number for each step"):
            batch.with_rewards(np.zeros((*batch.masks.shape, 2)))
        rewards = np.zeros(batch.masks.shape)
        rewards[3, 1] = np.inf
        with self.assertRaisesRegex(ValueError, r"rewards\[3, 1\] is NaN or infinite"):
            batch.with_rewards(rewards)

    def test_next_features_follow_each_step_of_episodes_and_fragments(self):
        for batch in (collector().act(8), collector().segments(30).batch):
            assert_follow(batch.features(), batch.next_features(), batch.masks)
            self.assertEqual(batch.next_features(packed=True).shape, (batch.n_steps, 4))

    @pytest.mark.slow
    def test_both_work_inside_a_graph(self):
        own = collector("tensorflow")

        @tf.function
        def collect(seed):
            batch = own.episodes(8, seed=seed).batch
            rewards = batch.with_rewards(tf.fill((20, 8), 3)).rewards
            return batch.features(), batch.next_features(), batch.masks, rewards

        *found, rewards = collect(tf.constant([0, 0]))
        assert_follow(*found)
        np.testing.assert_array_equal(rewards, 3 * found[2])
