import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import batch_env, gradient_checks, policies, testing, trajectory_collector
from tests.gradient_checks import policy_checks_test


class ScriptedEnvsTest(parameterized.TestCase):
    def test_episodes_are_played_in_turn(self):
        env = batch_env.BatchEnv([testing.ScriptedEnv([5, 6], 1, truncates=True)])
        result = trajectory_collector.repeat_collect_trajectories(env, policies.ZeroPolicy(env), 3)
        np.testing.assert_array_equal(result.rewards, [[5, 1, 5], [6, 0, 6]])
        self.assertTrue(result.batch.truncated.all())
        self.assertEqual((env[0].actions, env[0].n_resets), ([0] * 5, 3))

    def test_step_past_the_end_raises(self):
        env = testing.ScriptedEnv(1)
        env.reset()
        env.step(0)
        with self.assertRaisesRegex(RuntimeError, "reset it"):
            env.step(0)

    def test_reviving_env_says_done_once_and_goes_on(self):
        env = testing.RevivingEnv(2)
        env.reset()
        steps = [env.step(0)[1:3] for _ in range(4)]
        self.assertEqual(steps, [(1, False), (1, True), (1000, False), (1000, False)])

    @parameterized.parameters(
        (spaces.Discrete(3, start=-1), lambda shown: shown + 1, 0.0),
        (spaces.MultiDiscrete([2, 5]), lambda shown: shown + np.array([0, 1]), 0.5),
        (spaces.Box(-1.0, 1.0, (2,)), lambda shown: shown + 0.5, 0.75),
    )
    def test_identity_pays_for_the_observation(self, space, spoil, spoiled_reward):
        env = testing.IdentityEnv(space, length=2)
        first, _ = env.reset(seed=0)
        second, reward, done, *_ = env.step(first)
        self.assertEqual((reward, done), (1, False))
        _, reward, done, *_ = env.step(spoil(second))
        self.assertAlmostEqual(reward, spoiled_reward, places=6)
        self.assertTrue(done)
        np.testing.assert_array_equal(env.reset(seed=0)[0], first)

    @parameterized.parameters(((),), ((0,),), (([],),), (([[1.0]],),))
    def test_bad_script_is_refused(self, episodes):
        with self.assertRaisesRegex(ValueError, "episode"):
            testing.ScriptedEnv(*episodes)


class AssertionsTest(testing.GradientAssertions, parameterized.TestCase):
    def fails(self, message):
        return self.assertRaisesRegex(self.failureException, message)

    def test_estimator_assertions(self):
        task = gradient_checks.delayed_reward_mdp()
        exact = task.exact_gradient(task.make_policy())
        self.assertEstimatorConsistent(gradient_fn=lambda *_: -exact)
        self.assertEstimatorBiased(gradient_fn=lambda *_: -2 * exact)
        with self.fails("Estimator: biased"):
            self.assertEstimatorConsistent(gradient_fn=lambda *_: -2 * exact)
        for assertion in (self.assertEstimatorConsistent, self.assertEstimatorBiased):
            with self.fails("too few samples"):
                assertion(gradient_checks.reinforce_loss(), n_trajectories=2, n_batches=2)

    @pytest.mark.slow
    def test_policy_assertions(self):
        keras.utils.set_random_seed(0)
        env = batch_env.make_batch_env(lambda: testing.IdentityEnv(spaces.Discrete(3), 2), 8)
        policy, faulty = policies.make_policy(env), policy_checks_test.HalfStopped()
        batch = trajectory_collector.collect_trajectories(env, policy, seed=0).batch
        self.assertPolicyPassesChecks(env, policy)
        self.assertScoreHasZeroMean(env, policy, max_steps=1)
        with self.fails("finite differences .*offset +FAILED"):
            self.assertMatchesFiniteDifferences(faulty, batch)
        with self.fails("its length +FAILED"):
            self.assertPaddingIgnored(policy, batch, lambda r: tf.reduce_mean(r.log_probs))
        with self.fails("score_trajectories"):
            self.assertGradientFlows(policy, [None, None])
        options = {"batch_sizes": (32,), "n_trajectories": 640}
        self.assertBatchSizeSuffices(env, policy, batch_size=1000, **options)
        with self.fails("needs about"):
            self.assertBatchSizeSuffices(env, policy, batch_size=1, **options)

    @parameterized.parameters(([1, 0, 1],), ([0, 0, 0],), ([1, 0.5, 0],))
    def test_masks_must_be_ones_and_then_zeros(self, column):
        self.assertMasksValid([[1, 1], [0, 1]])
        with self.fails("Episode 1"):
            self.assertMasksValid(np.transpose([[1, 1, 0], column]))
