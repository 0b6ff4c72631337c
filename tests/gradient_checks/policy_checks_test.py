"""The checks that need no exact gradient: each passes what is right and fails what is not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import parameterized

from rollgrad import batch_env, gradient_checks, policies, trajectory_collector, wrappers
from rollgrad._support import global_random
from rollgrad.gradient_checks._checks import signal_to_noise
from tests import custom_policies, envs

tfd = tfp.distributions
BOX, DISCRETE = envs.SPACES["box"], envs.SPACES["discrete"]


class HalfStopped(policies.Policy):
    def __init__(self):
        super().__init__()
        self.layer = keras.layers.Dense(3)
        self.offset = self.add_weight(shape=(3,), initializer="zeros", name="offset")

    def get_dist(self, features):
        offset = (self.offset + tf.stop_gradient(self.offset)) / 2
        return tfd.Categorical(self.layer(features) + offset)


class Opaque(tf.Module):
    def __init__(self, limit):
        self.mean, self.limit = tf.Variable([0.5, 0.5], name="mean"), limit
        self.generator = np.random.default_rng(0)

    def __call__(self, features):
        dist = tfd.Independent(tfd.Normal(self.mean + 0 * features, 1.0), 1)
        sample = self.mean.numpy() + self.generator.standard_normal(features.shape, np.float32)
        action = np.clip(sample, -self.limit, self.limit)
        return action, dist.log_prob(action), dist.entropy()


def make_env(actions=DISCRETE):
    global_random.seed(0)
    return batch_env.BatchEnv([envs.AnySpaces(BOX, actions) for _ in range(8)])


def failed(report):
    return [(finding.check, finding.subject.split("/")[-1]) for finding in report.failures]


class PolicyChecksTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("relu", DISCRETE, {"hidden_sizes": (16,), "activation": "relu"}),
        ("squashed", BOX, {"squash": True}),
        ("recurrent", DISCRETE, {"recurrent": "gru", "recurrent_size": 3}),
    )
    @pytest.mark.slow
    def test_right_policy_passes_and_is_left_as_it_was(self, actions, options):
        env = wrappers.Normalize(make_env(actions))
        policy = policies.make_policy(env, **options)
        weights, first = policy.get_weights(), env.reset(seed=0)
        env = wrappers.Normalize(env.env)
        loss_fn = gradient_checks.reinforce_loss(0.9, baseline="leave_one_out", whiten=True)
        report = gradient_checks.check_policy(env, policy, loss_fn, seed=0)
        self.assertTrue(report.passed, report)
        self.assertLen(report.findings, 3 * len(policy.trainable_variables) + 2)
        np.testing.assert_equal(policy.get_weights(), weights)
        np.testing.assert_array_equal(env.reset(seed=0), first)

    @pytest.mark.slow
    def test_half_stopped_gradient_fails_finite_differences(self):
        policy = HalfStopped()
        result = trajectory_collector.collect_trajectories(make_env(), policy, seed=0)
        report = gradient_checks.check_finite_differences(policy, result)
        self.assertEqual(failed(report), [("finite differences", "offset")])
        self.assertAlmostEqual(report.failures[0].error * 0.02, 0.5, delta=0.02)
        self.assertIn("stop_gradient", str(report))
        self.assertLen(report.plot().axes[0].get_yticklabels(), 3)

    @parameterized.named_parameters(
        ("mean_over_all", lambda r, lp, m: tf.reduce_mean(lp * r * m), ["its length"]),
        ("no_masks", lambda r, lp, m: tf.reduce_sum(lp * r), ["its values"]),
        ("unmasked_return", lambda r, lp, m: tf.reduce_sum(lp * m * r.sum(0)), ["its values"]),
        (
            "unmasked_baseline",
            lambda r, lp, m: tf.reduce_sum(lp * m * (r - r.mean())),
            ["its length", "its values"],
        ),
        ("right", lambda r, lp, m: tf.reduce_sum(lp * r * m), []),
    )
    def test_padding(self, loss, expected):
        env = make_env()
        policy = policies.make_policy(env)
        result = trajectory_collector.collect_trajectories(env, policy, seed=0)
        report = gradient_checks.check_padding(policy, result, lambda found: loss(*found[:3]))
        self.assertEqual([subject for _, subject in failed(report)], expected)

    @parameterized.parameters((np.inf, []), (1.0, [("score mean", "mean")]))
    @pytest.mark.slow
    def test_scoring_the_clipped_action_moves_the_scores_mean(self, limit, expected):
        report = gradient_checks.check_policy(make_env(BOX), Opaque(limit), max_steps=2, seed=0)
        self.assertEqual(failed(report), expected)
        self.assertIn("were not checked", str(report))

    @pytest.mark.slow
    def test_unused_variable_is_named(self):
        policy = custom_policies.SoftmaxTable(np.zeros((2, 3)))
        policy.spare = tf.Variable(1.0, name="spare")
        env = make_env()
        report = gradient_checks.check_gradient_flow(
            policy,
            lambda: tf.reduce_sum(trajectory_collector.collect_trajectories(env, policy).log_probs),
        )
        self.assertEqual(failed(report), [("gradient flow", "spare")])
        self.assertNotIn("score_trajectories", str(report))

    @parameterized.parameters((0.0, "gradient of zeros"), (np.nan, "division by zero"))
    def test_useless_gradient_fails(self, value, advice):
        report = gradient_checks.check_gradient_flow([tf.Variable(1.0)], [tf.constant(value)])
        self.assertFalse(report.passed)
        self.assertIn(advice, str(report))

    def test_trajectories_from_outside_the_tape_are_named_with_the_cure(self):
        env, loss_fn = make_env(), gradient_checks.reinforce_loss()
        policy = policies.make_policy(env)
        result = trajectory_collector.collect_trajectories(env, policy, seed=0)
        report = gradient_checks.check_gradient_flow(policy, lambda: loss_fn(result))
        self.assertLen(report.failures, 2)
        self.assertRegex(str(report), "outside the tape.*score_trajectories")
        rescored = gradient_checks.check_gradient_flow(
            policy, lambda: loss_fn(trajectory_collector.score_trajectories(policy, result.batch))
        )
        self.assertTrue(rescored.passed)

    def test_deterministic_policy_is_refused(self):
        env = make_env()
        with self.assertRaisesRegex(ValueError, "deterministic"):
            gradient_checks.check_policy(env, policies.make_policy(env).get_deterministic_copy())


class SignalToNoiseTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_ratio_and_batch_size_of_a_bandit(self):
        # Rewards 0 and 1 at equal odds: an episode's gradient is 0 or twice the mean, so its
        # ratio is 1, and a cosine of 0.99 takes 0.98 / 0.02 = 49 episodes.
        task = gradient_checks.TabularMDP([[[1.0], [1.0]]], [[0.0, 1.0]], horizon=1)
        policy = policies.make_policy(task, layer_arguments={"kernel_initializer": "zeros"})
        report = gradient_checks.measure_signal_to_noise(
            task.make_batch_env(16), policy, batch_sizes=(16, 4), n_trajectories=600, seed=0
        )
        np.testing.assert_array_less(np.abs(report.ratios - [4, 16]), 3 * report.standard_errors)
        np.testing.assert_allclose(report.cosines, np.sqrt([4 / 5, 16 / 17]), atol=0.04)
        self.assertBetween(report.batch_size_for(0.99), 35, 70)
        self.assertIn("A cosine of 0.9 needs about", str(report))
        self.assertEqual(report.plot().axes[0].get_xscale(), "log")

    def test_ratio_is_unbiased_and_its_error_is_honest(self):
        generator = np.random.default_rng(0)
        ratios, errors = np.transpose(
            [signal_to_noise.ratio_and_error(generator.normal(1, 2, (16, 5))) for _ in range(3000)]
        )
        self.assertAlmostEqual(ratios.mean(), 0.25, delta=0.01)
        self.assertBetween(np.sqrt(np.mean(errors**2)) / ratios.std(), 0.95, 1.3)

    @pytest.mark.slow
    def test_no_signal_gives_no_batch_size(self):
        global_random.seed(0)
        env = batch_env.BatchEnv([envs.Counter() for _ in range(4)])
        report = gradient_checks.measure_signal_to_noise(
            env, policies.make_policy(env), batch_sizes=(4,), n_trajectories=80, seed=0
        )
        self.assertIsNone(report.batch_size_for(0.9))
        self.assertIn("lost in the noise", str(report))
