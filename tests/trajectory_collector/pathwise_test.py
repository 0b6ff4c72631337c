"""Rewards that are differentiable through the samples and the dynamics."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from scipy import stats

from rollgrad import batch_env, gradient_checks, native_envs, param_utils, policies, wrappers
from rollgrad._distributions import distributions, reparameterizing
from rollgrad._support import global_random
from rollgrad.trajectory_collector import Collector, collect_trajectories
from tests import tiny
from tests.tiny import tfb, tfd


class Growing(native_envs.NativeEnv):
    """`next = gain * state + action`, which it pays. It ends after as many steps as its options."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-99, 99, (1,))

    def __init__(self, gain=2.0):
        self.gain = tf.Variable(gain)

    def reset_from_noise(self, noise, options=None):
        return tf.tile([[1.0, (options or {}).get("steps", 3.0)]], (noise.shape[0], 1))

    def step(self, states, actions, noise):
        place, left = self.gain * states[:, 0] + actions[:, 0], states[:, 1] - 1
        # Past the end, this is NaN and so is its slope.
        paid = place + 0 * tf.sqrt(left + 0.5 + 0 * place)
        return tf.stack([place, left], 1), paid, left <= 0


def native(source, n_slots=2, **options):
    return batch_env.make_batch_env(source, n_slots, backend="tensorflow", **options)


def compiled(function, mode):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla")


def flat(gradients):
    return gradient_checks.flatten_gradients(gradients).numpy()


class SamplesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("normal", lambda w: tfd.Normal(w[0], w[1]), lambda w: stats.norm(w[0], w[1])),
        ("uniform", lambda w: tfd.Uniform(-w[0], w[1]), lambda w: stats.uniform(-w[0], w.sum())),
        ("gamma", lambda w: tfd.Gamma(w[0], 1 / w[1]), lambda w: stats.gamma(w[0], scale=w[1])),
        ("beta", lambda w: tfd.Beta(w[0], w[1]), lambda w: stats.beta(w[0], w[1])),
        (
            "log_normal",
            lambda w: tfd.LogNormal(w[0], w[1]),
            lambda w: stats.lognorm(w[1], scale=np.exp(w[0])),
        ),
        (
            "multivariate",
            lambda w: tfd.MultivariateNormalDiag(w[:1], w[1:]),
            lambda w: stats.norm(w[0], w[1]),
        ),
    )
    def test_an_action_moves_as_its_quantile_does(self, ours, theirs):
        w = np.array([1.5, 0.8])
        weights = tf.Variable(w, dtype=tf.float32)
        action, unsquashed = distributions.choose(ours(weights + 0), False, [0, 1])
        with tf.GradientTape() as tape:
            moving = reparameterizing.action_of(ours(weights + 0), action, unsquashed, False)
        np.testing.assert_array_equal(moving, action)
        quantile = theirs(w).cdf(np.ravel(action)[0])
        expected = [
            (theirs(w + step).ppf(quantile) - theirs(w - step).ppf(quantile)) / 2e-5
            for step in 1e-5 * np.eye(2)
        ]
        found = tf.convert_to_tensor(tape.gradient(moving, weights))
        np.testing.assert_allclose(found, expected, rtol=2e-3)

    def test_a_tanh_that_has_rounded_to_its_bound_has_a_finite_gradient(self):
        mean = tf.Variable(20.0)
        with tf.GradientTape() as tape:
            dist = tfd.TransformedDistribution(tfd.Normal(mean, 1.0), tfb.Tanh())
            action = reparameterizing.action_of(dist, tf.ones(()), tf.constant(20.0), False)
        self.assertEqual(float(tape.gradient(action, mean)), 0)

    def test_so_has_a_beta_that_has(self):
        shapes = tf.Variable([0.05, 0.05])
        with tf.GradientTape() as tape:
            dist = tfd.Beta(shapes[0], shapes[1])
            logits = tf.constant([-200.0, 200])
            actions = reparameterizing.action_of(dist, tf.sigmoid(logits), logits, False)
        np.testing.assert_allclose(
            tf.convert_to_tensor(tape.gradient(actions, shapes)), 0, atol=1e-6
        )

    def test_a_mixture_is_refused(self):
        dist = tfd.MixtureSameFamily(tfd.Categorical([0.0, 1]), tfd.Normal([0.0, 1], 1.0))
        with self.assertRaisesRegex(ValueError, "samples of a MixtureSameFamily"):
            reparameterizing.action_of(dist, tf.zeros(()), None, False)


@pytest.mark.slow
class PathwiseTest(parameterized.TestCase):
    @parameterized.parameters("eager", "graph", "xla")
    @pytest.mark.any_version
    def test_episodes_of_unequal_lengths_have_the_gradient_by_hand(self, mode):
        env = native(Growing, max_episode_steps=4)
        (gain,) = env.get_attr("gain", [0])
        policy = tiny.Own(lambda w, x: tfd.Deterministic(w + 0 * x[:, :1]))
        collector = Collector(env, policy, max_steps=4)

        def run(seed):
            with tf.GradientTape() as tape:
                options = [{"steps": 1.0}, {"steps": 3.0}]
                rewards = collector.episodes(seed=seed, options=options, pathwise=True).rewards
            return rewards[:3], tape.gradient(rewards, [policy.w, gain])

        rewards, (of_action, of_gain) = compiled(run, mode)(tf.constant([0, 0]))
        np.testing.assert_array_equal(rewards, [[2, 2], [0, 4], [0, 8]])
        np.testing.assert_array_equal(of_action, [1 + (1 + 3 + 7)])
        self.assertEqual(float(of_gain), 1 + (1 + 4 + 12))

    def test_an_unstable_system_is_differentiated_where_it_was(self):
        """Replayed without its feedback, the rounding of the first step would grow by 3**60."""
        env = native(lambda: Growing(3.0))
        policy = tiny.Own(lambda w, x: tfd.Normal(w - 3 * x[:, :1], 0.1))
        with tf.GradientTape() as tape:
            result = Collector(env, policy).episodes(options=[{"steps": 60.0}] * 2, pathwise=True)
            loss = tf.reduce_sum(result.rewards**2)
        expected = 2 * result.batch.rewards.sum()
        np.testing.assert_allclose(tape.gradient(loss, policy.w), [expected], rtol=1e-4)

    @parameterized.parameters(
        ({}, False), ({"recurrent": "gru", "squash": True}, False), ({}, True)
    )
    def test_behind_wrappers_it_equals_finite_differences(self, options, deterministic):
        global_random.seed(0)
        env = native("Pendulum-v1", max_episode_steps=6)
        env = wrappers.FrameStack(wrappers.Normalize(wrappers.ScaleReward(env, 0.5)), 2)
        policy = policies.make_policy(env, hidden_sizes=(4,), init_std=0.3, **options)
        Collector(env, policy, seed=0).act(16)
        collector = Collector(env, policy, learn=False, deterministic=deterministic)
        own, start = policy.trainable_variables, param_utils.get_flat_params(policy).numpy()
        with tf.GradientTape() as tape:
            result = collector.episodes(4, seed=1, group_size=2, pathwise=True)
        gradient = gradient_checks.flatten_gradients(
            tape.gradient(result.rewards, own), own
        ).numpy()
        np.testing.assert_array_equal(
            result.rewards, collector.act(4, seed=1, group_size=2).rewards
        )

        def total(shift):
            param_utils.set_flat_params(policy, start + shift)
            return collector.act(4, seed=1, group_size=2).rewards.sum(dtype=float)

        step = 0.01 * gradient / np.linalg.norm(gradient)
        np.testing.assert_allclose((total(step) - total(-step)) / 2, gradient @ step, rtol=0.01)

    def test_it_uses_the_statistics_that_acted_and_not_those_learned_since(self):
        global_random.seed(0)
        policy = policies.make_policy(native("Pendulum-v1"))

        def gradient(learn):
            env = wrappers.Normalize(native("Pendulum-v1", max_episode_steps=6))
            with tf.GradientTape() as tape:
                result = Collector(env, policy, seed=0, learn=learn).episodes(pathwise=True)
            return flat(tape.gradient(result.rewards, policy.trainable_variables))

        np.testing.assert_array_equal(gradient(True), gradient(False))

    def test_given_weights_get_the_gradient_and_a_second_derivative(self):
        policy = tiny.Own(lambda w, x: tfd.Deterministic(w**2 + 0 * x[:, :1]))
        weight = tf.constant([3.0])
        with tf.GradientTape() as outer:
            outer.watch(weight)
            with tf.GradientTape() as inner:
                inner.watch(weight)
                env = native(Growing, 1)
                rewards = collect_trajectories(env, policy, weights=[weight], pathwise=True).rewards
            first = inner.gradient(rewards, weight)
        np.testing.assert_array_equal([first, outer.gradient(first, weight)], [[66], [22]])

    def test_linear_quadratic_has_the_same_episodes_on_both_backends(self):
        task = gradient_checks.LinearQuadratic(state_cost=[[1, 0.5], [0, 2]])
        policy = task.make_policy()
        batches = task.make_batch_env(3), task.make_batch_env(2, backend="tensorflow"), native(task)
        expected, *others = (Collector(each, policy).act(5, seed=0) for each in batches)
        for found in others:
            np.testing.assert_allclose(found.rewards, expected.rewards, rtol=1e-4)
            np.testing.assert_array_equal(found.truncated, expected.truncated)

    def test_on_linear_quadratic_the_compiled_gradient_is_consistent(self):
        task = gradient_checks.LinearQuadratic()
        policy, env = task.make_policy(), task.make_batch_env(256, backend="tensorflow")

        @tf.function(jit_compile=True)
        def gradient(seed):
            with tf.GradientTape() as tape:
                result = collect_trajectories(env, policy, 3, seed=seed, pathwise=True)
                loss = -tf.reduce_sum(result.rewards) / 256
            return tape.gradient(loss, policy.trainable_variables)

        report = gradient_checks.check_estimator(
            gradient_fn=lambda _, __, seed: gradient(tf.constant([0, seed], tf.int64)),
            task=task,
            policy=policy,
            env=env,
            n_batches=200,
            tolerance=0.03,
            seed=0,
        )
        self.assertEqual(report.verdict, "consistent")

    @parameterized.product(
        [
            {
                "task": "CartPole-v1",
                "backend": "tensorflow",
                "text": "actions in Discrete.* discrete",
            },
            {
                "task": "Pendulum-v1",
                "backend": "serial",
                "text": 'not made with backend="tensorflow"',
            },
        ],
        mode=("eager", "graph"),
    )
    def test_what_cannot_be_differentiated_is_refused(self, task, backend, text, mode):
        env = batch_env.make_batch_env(task, backend=backend)
        collector = Collector(env, policies.make_policy(env))
        with self.assertRaisesRegex(ValueError, f"pathwise=True .*{text}"):
            compiled(lambda x: collector.episodes(seed=x, pathwise=True), mode)(tf.constant([0, 0]))

    def test_a_subclass_with_other_dynamics_is_not_run_as_its_base(self):
        class Other(gradient_checks.LinearQuadratic):
            def step(self, action):
                return super().step(-action)

        with self.assertRaisesRegex(ValueError, "Other has a reset or a step of its own"):
            native(Other)
