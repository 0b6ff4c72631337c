"""What users of Keras expect of optimisers and layers holds in the trainer, or they are told."""

import pathlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, policies, training
from tests import envs
from tests.training import runs
from tests.training.trainer_test import PaysForOne, own_loss, train

SGD = keras.optimizers.SGD
ONES = {"bias_initializer": "ones", "kernel_initializer": "zeros"}


def bias_after(optimizer, reward_scale=None, layer=ONES, **options):
    """With a `reward_scale` of 0, the policy gradient is 0."""
    source = PaysForOne if reward_scale is None else lambda: envs.Counter(1, reward_scale)
    env = batch_env.make_batch_env(source, 2)
    policy = policies.make_policy(env, layer_arguments=layer)
    train(env, policy, optimizer=optimizer, **{"iterations": 1, **options})
    return policy.output_layer.bias.numpy()


@pytest.mark.slow
class OptimizersTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: keras.optimizers.LossScaleOptimizer(SGD(0.01)), {}),
        (lambda: SGD(0.01, loss_scale_factor=1024), {"max_gradient_norm": 0.1}),
        (lambda: keras.optimizers.LossScaleOptimizer(SGD(0.01)), {"algorithm": "a2c"}),
    )
    def test_a_scaled_loss_gives_the_step_of_the_plain_optimiser(self, make, options):
        expected = bias_after(SGD(0.01), **options) - 1
        self.assertGreater(abs(expected[0]), 5e-4)
        np.testing.assert_allclose(bias_after(make(), **options) - 1, expected, rtol=1e-3)

    def test_a_scale_that_overflows_is_lowered_and_is_no_divergence(self):
        optimizer = keras.optimizers.LossScaleOptimizer(SGD(0.01), initial_scale=2.0**127)
        loss_fn = lambda each: 1e3 * own_loss(each)  # noqa: E731
        np.testing.assert_array_equal(bias_after(optimizer, loss_fn=loss_fn), 1)
        self.assertEqual(optimizer.dynamic_scale.numpy(), 2.0**126)

    def test_the_run_ends_on_the_moving_average_and_resumes_from_the_raw_weights(self):
        whole, parts = (pathlib.Path(self.create_tempdir()) for _ in range(2))
        seen = []

        def run(out, iterations, *callbacks):
            optimizer = SGD(1.0, use_ema=True, ema_momentum=0.75)
            options = {"out": out, "resume": True, "callbacks": callbacks}
            return bias_after(optimizer, iterations=iterations, **options)

        found = run(whole, 3, lambda each: seen.append(each.policy.output_layer.bias.numpy()))
        expected = 0.75 * (0.75 * seen[0] + 0.25 * seen[1]) + 0.25 * seen[2]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
        saved = training.load_policy(whole / "policy.keras")
        np.testing.assert_array_equal(saved.output_layer.bias, found)
        run(parts, 2)
        run(parts, 3)
        runs.assert_same_run(parts, whole)


@pytest.mark.slow
class LayersTest(parameterized.TestCase):
    # The derivative of 0.25 * bias**2 at 1 is 0.5. The output is the bias, for an input of 0.
    @parameterized.product(
        kind=("bias_regularizer", "activity_regularizer"),
        options=({}, {"loss_fn": own_loss}, {"algorithm": "a2c"}),
    )
    def test_a_regulariser_joins_the_loss(self, kind, options):
        layer = {**ONES, kind: keras.regularizers.L2(0.25)}
        found = bias_after(SGD(1.0), 0.0, layer, max_gradient_norm=np.inf, **options)
        np.testing.assert_allclose(found, 0.5, rtol=1e-6)

    def test_a_value_networks_regulariser_joins_it_too(self):
        critic = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
        bias_after(SGD(1.0), algorithm="a2c", value_network=critic, max_gradient_norm=np.inf)
        np.testing.assert_allclose(critic.kernel, 1 - 2 * 0.01, rtol=1e-6)

    @parameterized.parameters(
        (keras.layers.BatchNormalization, "statistics of batch_n.* stay frozen.*training=False"),
        (lambda **options: keras.layers.Dropout(0.5, **options), "dropout.* will do nothing"),
    )
    def test_a_layer_that_needs_training_mode_warns_unless_it_is_frozen(self, make, message):
        env = batch_env.make_batch_env(PaysForOne)

        def run(trainable):
            network = keras.Sequential([make(trainable=trainable)])
            train(env, policies.make_policy(env, network=network), iterations=2)

        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            run(trainable=True)
            run(trainable=False)
        (warning,) = [each for each in caught if each.category is UserWarning]
        self.assertRegex(str(warning.message), message)

    def test_a_critic_inside_the_loss_is_named_once_unless_the_policy_holds_it(self):
        critic = keras.layers.Dense(1, name="critic")

        def loss_fn(each):
            return own_loss(each) + tf.reduce_mean((critic(each.batch.features()) - 3) ** 2)

        class WithCritic(policies.CategoricalPolicy):
            def __init__(self):
                super().__init__(2)
                self.critic = critic

        env = batch_env.make_batch_env(PaysForOne)
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            train(env, loss_fn=loss_fn, iterations=2)
            train(env, WithCritic(), loss_fn=loss_fn, iterations=2)
        (warning,) = [each for each in caught if each.category is UserWarning]
        self.assertRegex(
            str(warning.message), "critic/kernel.*critic/bias.*attribute of the policy"
        )
        self.assertGreater(critic.bias[0], 0)


@pytest.mark.slow
class MinibatchesTest(parameterized.TestCase):
    @parameterized.parameters((257, [129, 128]), (100, [100]))
    def test_each_step_counts_once_in_a_pass(self, n_steps, sizes):
        seen = []

        class Noting(keras.layers.Dense):
            def call(self, inputs):
                note = tf.numpy_function(lambda x: seen.append(x.ravel()) or x, [inputs], "float32")
                return super().call(tf.reshape(note, (-1, 1)))

        env = batch_env.BatchEnv([envs.Counter(n_steps)])
        options = {"algorithm": "ppo", "epochs": 1, "n_trajectories": 1, "iterations": 1}
        train(env, value_network=Noting(1), **options)
        minibatches = seen[-len(sizes) :]
        self.assertEqual(list(map(len, minibatches)), sizes)
        self.assertCountEqual(np.concatenate(minibatches), range(n_steps))
