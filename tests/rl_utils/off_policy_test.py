import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import given
from hypothesis import strategies as st

from rollgrad import objectives, rl_utils

NAN = np.nan
MASKS = [[1, 1], [1, 1], [1, 0]]
LOG_RATIOS = np.log([[2, 0.5], [3, 4], [0.5, NAN]])
ZEROS = np.zeros((3, 2))


class ImportanceWeightsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({}, [[2, 0.5], [6, 2], [3, 0]]),
        ({"per": "episode"}, [[3, 2], [3, 2], [3, 0]]),
        ({"max_weight": 2.5}, [[2, 0.5], [2.5, 2], [2.5, 0]]),
    )
    def test_by_hand_eagerly_and_traced(self, options, expected):
        for function in (rl_utils.importance_weights, tf.function(rl_utils.importance_weights)):
            weights = function(tf.constant(LOG_RATIOS - 1, "float32"), ZEROS - 1, MASKS, **options)
            np.testing.assert_allclose(weights, expected, rtol=1e-6)

    @parameterized.parameters(({"per": "step"}, "per must be"), ({"max_weight": 0}, "above 0"))
    def test_bad_options_are_named(self, options, cause):
        with self.assertRaisesRegex(ValueError, cause):
            rl_utils.importance_weights(ZEROS, ZEROS, **options)


class VTraceTest(parameterized.TestCase):
    @given(st.integers(0, 2**32), st.integers(1, 9), st.sampled_from([0.5, 1.0, np.inf]))
    @pytest.mark.slow
    def test_it_follows_the_papers_recursion(self, seed, n_steps, max_ratio):
        generator = np.random.default_rng(seed)
        rewards, values, log_ratios = generator.normal(size=(3, n_steps, 3))
        lengths, finals = generator.integers(1, n_steps + 1, 3), generator.normal(size=3)
        masks, terminated = np.arange(n_steps)[:, None] < lengths, [True, False, False]
        targets, advantages = np.zeros((2, n_steps, 3))
        for column, length in enumerate(lengths):
            next_value = next_target = 0 if terminated[column] else finals[column]
            for place in ((time, column) for time in reversed(range(length))):
                ratio = np.exp(log_ratios[place])
                rho, trace = min(max_ratio, ratio), 0.8 * min(1.2, ratio)
                delta = rho * (rewards[place] + 0.9 * next_value - values[place])
                targets[place] = values[place] + delta + 0.9 * trace * (next_target - next_value)
                advantages[place] = rho * (rewards[place] + 0.9 * next_target - values[place])
                next_value, next_target = values[place], targets[place]
        found = rl_utils.compute_vtrace(
            *(np.where(masks, each, NAN) for each in (rewards, values, log_ratios, 0 * values)),
            *(0.9, masks),
            bootstrap_values=finals,
            terminated=terminated,
            trace_decay=0.8,
            max_ratio=max_ratio,
            max_trace=1.2,
        )
        np.testing.assert_allclose(found, (targets, advantages), rtol=1e-4, atol=1e-4)


class DiCETest(parameterized.TestCase):
    def test_its_value_is_minus_the_return_and_its_gradient_that_of_reinforce(self):
        log_probs = tf.constant(LOG_RATIOS, "float32")
        rewards, baselines = [[1, 2], [2, 4], [4, NAN]], [[1, 0], [1, 0], [1, NAN]]
        with tf.GradientTape() as tape:
            tape.watch(log_probs)
            loss = objectives.DiCE(discount=0.5)(log_probs, rewards, MASKS, baselines=baselines)
        self.assertAlmostEqual(float(loss), -(3 + 4) / 2)
        expected = [[3 - 1, 4], [2 - 0.5, 2], [1 - 0.25, 0]]
        np.testing.assert_allclose(tape.gradient(loss, log_probs), np.divide(expected, -2))
