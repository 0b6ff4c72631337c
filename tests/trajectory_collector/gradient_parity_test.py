"""Acting and then scoring gives the gradient of per-step taping, for every kind of policy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import (
    batch_env,
    env_spec,
    objectives,
    param_utils,
    policies,
    rl_utils,
    trajectory_collector,
)
from rollgrad._support import global_random
from tests import custom_policies, envs
from tests.own_policies import FromOutputs, tfd

BOX, DISCRETE = envs.SPACES["box"], envs.SPACES["discrete"]


def built_in(**options):
    return lambda spec: policies.make_policy(spec, **options)


def with_dropout(spec):
    layers = keras.layers
    network = keras.Sequential([layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.5)])
    return policies.make_policy(spec, network=network)


def table(spec):
    return custom_policies.SoftmaxTable(np.arange(12).reshape(4, 3) % 5 / 5)


def normal_diag(spec):
    return FromOutputs(lambda x: tfd.MultivariateNormalDiag(x[:, :2], tf.exp(x[:, 2:])), 4)


def gradient_of(env, policy, **options):
    with tf.GradientTape() as tape:
        result = trajectory_collector.repeat_collect_trajectories(env, policy, 7, seed=3, **options)
        returns = rl_utils.compute_discounted_return(result.rewards, 0.9, result.masks)
        loss = objectives.REINFORCE(entropy_weight=0.3)(
            result.log_probs, returns, result.masks, entropies=result.entropies
        )
    return result, tape.gradient(loss, policy.trainable_variables)


@pytest.mark.slow
class GradientParityTest(parameterized.TestCase):
    def assert_parity(self, env, policy, actor):
        fast, fast_gradients = gradient_of(env, policy)
        taped, taped_gradients = gradient_of(env, policy, actor="taped")

        self.assertEqual((fast.actor, taped.actor), (actor, "taped"))
        np.testing.assert_allclose(fast.rewards, taped.rewards, atol=1e-4)
        np.testing.assert_allclose(fast.log_probs, taped.log_probs, atol=1e-4)
        np.testing.assert_allclose(fast.entropies, taped.entropies, atol=1e-4)
        for gradient in fast_gradients:
            self.assertIsInstance(gradient, tf.Tensor)
        found, expected = map(param_utils.get_flat_params, (fast_gradients, taped_gradients))
        self.assertGreater(np.linalg.norm(expected), 1e-2)
        self.assertLess(np.linalg.norm(found - expected), 1e-4 * np.linalg.norm(expected))

    def test_a_recurrent_policys_episodes_may_grow_long_after_a_gradient(self):
        env = batch_env.make_batch_env("MountainCar-v0", 7)
        policy = custom_policies.RunningSum()
        gradient_of(env, policy, max_steps=3)
        found, expected = (
            param_utils.get_flat_params(gradient_of(env, policy, max_steps=40, actor=actor)[1])
            for actor in ("auto", "taped")
        )
        self.assertLess(np.linalg.norm(found - expected), 1e-4 * np.linalg.norm(expected))

    @parameterized.named_parameters(
        ("linear", BOX, DISCRETE, built_in(softmax_temperature=0.5), "numpy"),
        ("fixed_std", BOX, BOX, lambda _: policies.NormalPolicyFixedStd(2, 0.5), "numpy"),
        ("learned_std", BOX, BOX, built_in(hidden_sizes=(8, 8), per_dimension_std=True), "numpy"),
        ("squashed", BOX, spaces.Box(0.0, 5.0, (2,)), built_in(squash=True, init_std=9), "numpy"),
        ("other_activation", BOX, BOX, built_in(hidden_sizes=(4,), activation="gelu"), "graph"),
        ("keras_network", BOX, DISCRETE, with_dropout, "graph"),
        ("cnn", envs.IMAGE_SPACE, DISCRETE, built_in(), "graph"),
        ("lstm", BOX, DISCRETE, built_in(recurrent="lstm", recurrent_size=5), "graph"),
        ("normal_diag", BOX, BOX, normal_diag, "graph"),
        ("mixture", BOX, BOX, lambda _: custom_policies.GaussianMixture(), "graph"),
        ("softmax_table", spaces.Discrete(4), DISCRETE, table, "graph"),
        ("own_recurrent", BOX, DISCRETE, lambda _: custom_policies.RunningSum(), "graph"),
        ("joint", BOX, envs.SPACES["tuple"], lambda _: custom_policies.Autoregressive(), "graph"),
        ("bare_normal", BOX, BOX, lambda _: custom_policies.BareNormal(), "graph"),
        *(
            (f"{name}_spaces", space, space, built_in(), "numpy")
            for name, space in envs.SPACES.items()
        ),
    )
    def test_gradient_equals_per_step_taping(self, observations, actions, make_policy, actor):
        global_random.seed(0)
        env = batch_env.BatchEnv([envs.AnySpaces(observations, actions) for _ in range(3)])
        self.assert_parity(env, make_policy(env_spec.EnvSpec(env)), actor)

    def test_gradient_with_action_masks_equals_per_step_taping(self):
        env = batch_env.make_batch_env("Taxi", 3, max_episode_steps=5)
        self.assert_parity(env, policies.make_policy(env), "numpy")

    def test_second_derivative_matches_finite_differences(self):
        global_random.seed(0)
        env = batch_env.BatchEnv([envs.AnySpaces()])
        policy = policies.make_policy(env, hidden_sizes=(3,))
        batch = trajectory_collector.repeat_collect_trajectories(env, policy, 4, seed=0).batch
        variables = policy.trainable_variables
        start = param_utils.get_flat_params(variables).numpy()
        direction = np.random.default_rng(0).normal(size=start.shape).astype(np.float32)

        def gradient():
            with tf.GradientTape() as tape:
                scored = trajectory_collector.score_trajectories(policy, batch)
                total = tf.reduce_sum(scored.log_probs + scored.entropies)
            return param_utils.get_flat_params(tape.gradient(total, variables))

        with tf.GradientTape() as tape:
            slope = tf.reduce_sum(gradient() * direction)
        product = param_utils.get_flat_params(tape.gradient(slope, variables))
        ends = []
        for sign in (1, -1):
            param_utils.set_flat_params(policy, start + sign * 1e-3 * direction)
            ends.append(gradient())
        expected = (ends[0] - ends[1]) / 2e-3
        self.assertLess(np.linalg.norm(product - expected), 1e-2 * np.linalg.norm(expected))
