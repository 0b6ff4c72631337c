"""What policies declare, and the small things that code around them expects."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, policies, trajectory_collector
from tests import custom_policies, envs
from tests.custom_policies import tfd


class CapabilitiesTest(parameterized.TestCase):
    def test_objects_fit_the_protocols_of_the_methods_that_they_have(self):
        table = custom_policies.SoftmaxTable([[0, 0]])
        self.assertIsInstance(table, policies.FeedForwardPolicy)
        self.assertNotIsInstance(table, (policies.RecurrentPolicy, policies.OpaquePolicy))
        self.assertIsInstance(lambda features: None, policies.OpaquePolicy)
        self.assertEqual(
            custom_policies.RunningSum().capabilities, policies.Capabilities(is_recurrent=True)
        )

    @parameterized.parameters((True, 0), (False, 3))
    @pytest.mark.slow
    def test_a_policy_that_declares_itself_pure_is_not_run_eagerly_again(
        self, is_pure, n_eager_calls
    ):
        calls = []

        class Own(tf.Module):
            capabilities = policies.Capabilities(is_pure=is_pure)
            logits = tf.Variable([0.0, 0.0])

            def get_dist(self, features):
                calls.append(tf.executing_eagerly())
                return tfd.Categorical(0 * features + self.logits)

        collector = trajectory_collector.Collector(batch_env.BatchEnv([envs.Counter(9)]), Own())
        collector.episodes()
        calls.clear()
        for _ in range(3):
            with tf.GradientTape() as tape:
                result = collector.episodes()
        self.assertEqual(calls.count(True), n_eager_calls)
        excess = result.batch.actions.sum() - 4.5
        np.testing.assert_allclose(tape.gradient(result.log_probs, Own.logits), [-excess, excess])

    @parameterized.parameters(("CartPole-v1", False, True), ("Pendulum-v1", True, False))
    def test_the_tuples_of_classes_tell_the_kind_of_action(self, env_id, continuous, discrete):
        policy = policies.make_policy(gym.make(env_id))
        self.assertEqual(isinstance(policy, policies.CONTINUOUS), continuous)
        self.assertEqual(isinstance(policy, policies.DISCRETE), discrete)

    @parameterized.parameters(
        (lambda: policies.NormalPolicyLearnedStd(2, 0.3, hidden_sizes=(3,)),),
        (custom_policies.GaussianMixture,),
    )
    def test_a_copy_starts_equal_and_then_goes_its_own_way(self, make):
        policy, features, actions = make(), [[1.0, 2.0]], [[0.5, -0.5]]
        before = policy.log_prob(features, actions).numpy()
        copy = policy.copy()
        policy.set_weights([weights + 1 for weights in policy.get_weights()])
        self.assertEqual((copy.log_prob(features, actions), copy.deterministic), (before, False))
        self.assertNotEqual(policy.log_prob(features, actions), before)

    def test_a_subclass_with_a_copy_of_its_own_keeps_its_actor_and_its_other_copies(self):
        class Own(policies.CategoricalPolicy):
            def copy(self):
                return self.get_deterministic_copy()

        env, policy = batch_env.BatchEnv([envs.Counter()]), Own(2)
        self.assertEqual(trajectory_collector.collect_trajectories(env, policy).actor, "numpy")
        self.assertTrue(policy.copy().deterministic)
