"""`rl_utils`, and the REINFORCE loss on top of it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import given, strategies

from rollgrad import objectives, rl_utils

NAN = np.nan
MASKS = [[1, 1], [1, 0]]
REINFORCE = objectives.REINFORCE
fractions = strategies.floats(0, 1, width=32, allow_subnormal=False)


def column(*values):
    return np.array(values)[:, None]


class ReturnsTest(parameterized.TestCase):
    def test_only_a_truncated_episode_bootstraps(self):
        returns = rl_utils.compute_discounted_return(
            np.ones((3, 2)), 0.5, bootstrap_values=[8, NAN], terminated=[False, True]
        )
        np.testing.assert_allclose(tf.transpose(returns), [[2.75, 3.5, 5], [1.75, 1.5, 1]])

    def test_integer_rewards_and_long_episodes(self):
        returns = rl_utils.compute_discounted_return(column(0, 0, 1), 0.9)
        np.testing.assert_allclose(returns, column(0.81, 0.9, 1), rtol=1e-6)
        long = rl_utils.compute_discounted_return(np.ones((2000, 1), int), 0.9)
        np.testing.assert_allclose(long[0], 10, rtol=1e-6)

    @given(
        strategies.lists(strategies.integers(1, 20), min_size=1, max_size=4), fractions, fractions
    )
    @pytest.mark.slow
    def test_returns_and_advantages_equal_their_definitions(self, lengths, discount, gae_lambda):
        masks = np.arange(max(lengths))[:, None] < lengths
        rewards, values = np.where(
            masks, np.random.default_rng(0).normal(size=(2, *masks.shape)), NAN
        )
        finals = np.arange(len(lengths)) + 1.0
        returns, advantages = np.zeros((2, *masks.shape))
        for episode, length in enumerate(lengths):
            own_rewards, own_values = rewards[:length, episode], values[:length, episode]
            deltas = (
                own_rewards + discount * np.append(own_values[1:], finals[episode]) - own_values
            )
            for time in range(length):
                later = np.append(own_rewards[time:], finals[episode])
                returns[time, episode] = later @ discount ** np.arange(len(later))
                weights = (discount * gae_lambda) ** np.arange(length - time)
                advantages[time, episode] = deltas[time:] @ weights
        found = rl_utils.compute_discounted_return(
            rewards, discount, masks, bootstrap_values=finals
        )
        np.testing.assert_allclose(found, returns, atol=1e-5)
        found = rl_utils.compute_discounted_return(
            tf.constant(rewards), discount, masks, bootstrap_values=finals
        )
        np.testing.assert_allclose(found, returns, atol=1e-5)
        found = rl_utils.compute_generalized_advantages(
            rewards, values, discount, gae_lambda, masks, bootstrap_values=finals
        )
        np.testing.assert_allclose(found, advantages, atol=1e-5)

    def test_statistics_skip_the_padding(self):
        self.assertEqual(rl_utils.masked_mean([[1, 3], [8, NAN]], MASKS), 4)
        whitened = rl_utils.masked_whiten([[1, 3], [8, NAN]], MASKS)
        np.testing.assert_allclose(whitened, np.array([[-3, -1], [4, 0]]) / (26 / 3) ** 0.5, 1e-6)
        np.testing.assert_array_equal(rl_utils.masked_whiten(np.full((7, 3), 0.1)), 0)

    @parameterized.parameters(1e-30, 1e-9, 1.0, 1e20, 1e38)
    def test_whitening_gives_the_same_in_any_units(self, unit):
        whitened = rl_utils.masked_whiten(unit * np.array([[1, 2, 3]]))
        np.testing.assert_allclose(whitened, [[-1.224745, 0, 1.224745]], atol=1e-5)

    def test_epsilon_is_added_to_the_variance_as_a_square(self):
        np.testing.assert_allclose(rl_utils.masked_whiten([[-3, 3]], epsilon=4), [[-0.6, 0.6]])

    def test_leave_one_out_averages_the_other_live_episodes(self):
        returns, masks = [[1, 2, 6], [4, NAN, 8], [5, NAN, NAN]], [[1, 1, 1], [1, 0, 1], [1, 0, 0]]
        baseline = rl_utils.leave_one_out_baseline(returns, masks)
        np.testing.assert_allclose(baseline, [[4, 3.5, 1.5], [8, 0, 4], [0, 0, 0]])
        by_world = rl_utils.leave_one_out_baseline(returns, masks, worlds=[7, 7, 3])
        np.testing.assert_allclose(by_world, [[6, 6, 1.5], [8, 0, 4], [0, 0, 0]])

    @parameterized.named_parameters(
        ("return", lambda x, m: rl_utils.compute_discounted_return(x, 0.9, m)),
        ("gae", lambda x, m: rl_utils.compute_generalized_advantages(x, 2 * x, 0.9, 0.8, m)),
        ("mean", rl_utils.masked_mean),
        ("whiten", rl_utils.masked_whiten),
        ("leave_one_out", rl_utils.leave_one_out_baseline),
        (
            "reinforce",
            lambda x, m: REINFORCE(baseline="mean", whiten=True, entropy_weight=1)(
                x, x, m, entropies=x
            ),
        ),
    )
    @pytest.mark.slow
    def test_padding_is_ignored_and_shapes_must_match(self, function):
        signature = [tf.TensorSpec((None, None))] * 2
        results = []
        for call, padding in [
            (function, 0),
            (function, NAN),
            (tf.function(function, signature), NAN),
        ]:
            values = tf.constant([[1.0, 3.0], [8.0, padding]])
            with tf.GradientTape() as tape:
                tape.watch(values)
                total = tf.reduce_sum(tf.exp(call(values, tf.constant(MASKS, tf.float32)) / 10))
            results.append([total, *np.ravel(tape.gradient(total, values))])
        self.assertTrue(np.isfinite(results).all())
        np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-6)
        for shape in [(3, 2, 1), (2, 3), (3, 1)]:
            with self.assertRaises(ValueError) as caught:
                function(np.ones(shape), np.ones((3, 2)))
            self.assertContainsInOrder([str(shape), "(3, 2)"], str(caught.exception))
        with self.assertRaises(tf.errors.InvalidArgumentError):
            tf.function(function, signature)(tf.ones((3, 1)), tf.ones((3, 2)))

    @parameterized.parameters(-0.1, 1.5, NAN)
    def test_discount_outside_the_unit_interval_is_refused(self, discount):
        with self.assertRaisesRegex(ValueError, "discount"):
            rl_utils.compute_discounted_return([[1.0]], discount)
        compiled = tf.function(lambda value: rl_utils.compute_discounted_return([[1.0]], value))
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "discount"):
            compiled(tf.constant(discount))

    def test_bootstrap_values_are_not_broadcast(self):
        with self.assertRaisesRegex(ValueError, r"\(2, 1\).*\(3, 2\)"):
            rl_utils.compute_discounted_return(np.ones((3, 2)), 1, bootstrap_values=np.ones((2, 1)))


class ReinforceTest(parameterized.TestCase):
    def test_advantages_take_the_place_of_returns(self):
        advantages = column(2.5701, 1.59, 0.6, -0.4)
        loss = REINFORCE()(np.full((4, 1), np.log(0.5)), np.ones((4, 1)), advantages=advantages)
        self.assertAlmostEqual(float(loss), 3.02219, places=5)

    @parameterized.parameters(
        ({}, [[2, 1], [3, 0]]),
        ({"reduction": "sum"}, [[4, 2], [6, 0]]),
        ({"reduction": "step_mean"}, [[4 / 3, 2 / 3], [2, 0]]),
        ({"time_discount": 0.5}, [[2, 1], [1.5, 0]]),
        ({"baseline": "leave_one_out"}, [[1, -1], [3, 0]]),
        ({"baseline": "mean"}, [[0.5, -0.5], [0, 0]]),
        ({"baseline": lambda weights, masks: 2.0}, [[1, 0], [2, 0]]),
        ({"whiten": True}, [[0, -0.612372], [0.612372, 0]]),
    )
    def test_gradient_is_minus_the_weights(self, options, weights):
        log_probs = tf.Variable([[-1.0, -2.0], [-3.0, NAN]])
        with tf.GradientTape() as tape:
            loss = REINFORCE(**options)(log_probs, [[4, 2], [6, NAN]], MASKS)
        np.testing.assert_allclose(-tape.gradient(loss, log_probs), weights, atol=1e-6)

    def test_entropy_bonus_and_loss_by_episode(self):
        objective = REINFORCE(entropy_weight=0.5, reduction="none")
        losses = objective(-np.ones((2, 2)), [[4, 2], [6, 9]], MASKS, entropies=[[1, 2], [3, 9]])
        np.testing.assert_allclose(losses, [8, 1])
        with self.assertRaisesRegex(ValueError, "entropies="):
            objective(np.ones((2, 2)), np.ones((2, 2)))

    def test_value_network_gets_no_gradient(self):
        value, log_probs = keras.layers.Dense(1), tf.Variable(tf.ones((3, 2)))
        with tf.GradientTape() as tape:
            values = value(tf.ones((3, 2, 4)))[..., 0]
            loss = REINFORCE(baseline=lambda *_: values)(log_probs, advantages=1 - values)
        self.assertEqual(tape.gradient(loss, value.trainable_variables), [None, None])
