"""Baselines inside groups, and `KLPenalty`, against exact answers."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import gradient_checks, objectives, rl_utils
from rollgrad.trajectory_collector import collect_trajectories


def sequences(length):
    return np.array(list(itertools.product((0, 1), repeat=length)))


def log_prob(logits, actions):
    return tf.math.log_sigmoid(logits * (2.0 * actions - 1))


class GroupBaselinesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("leave_one_out", False, 0.1, 1.0),
        ("mean", False, 0.1, 0.875),
        ("mean", True, 0.5, 1.8557),
        ("mean", True, 0.1, 2.3277),
    )
    def test_the_expected_gradient_over_every_group_of_8(self, baseline, divides, rate, factor):
        rewards = sequences(8).astype(float)
        chances = np.prod(np.where(rewards, rate, 1 - rate), axis=1)
        spreads = np.where(rewards.std(axis=1) * divides > 0, rewards.std(axis=1), 1)
        logit = tf.Variable(np.log(rate / (1 - rate)))
        with tf.GradientTape() as tape:
            losses = objectives.REINFORCE(baseline=baseline, reduction="none")(
                log_prob(logit, rewards.reshape(1, -1)),
                (rewards / spreads[:, None]).reshape(1, -1),
                groups=np.arange(256).repeat(8),
            )
            gain = -tf.reduce_sum(losses * chances.repeat(8)) / 8
        self.assertAlmostEqual(float(tape.gradient(gain, logit)) / (rate * (1 - rate)), factor, 4)

    @pytest.mark.slow
    def test_where_starts_differ_widely_groups_keep_the_mean_and_lower_the_variance(self):
        stays = np.eye(3)[:, None].repeat(2, axis=1)
        rewards = [[0, 1], [11, 10], [20, 22]]
        task = gradient_checks.TabularMDP(stays, rewards, horizon=2, start=np.ones(3) / 3)

        def check(group_size):
            def gradient(env, policy, seed):
                with tf.GradientTape() as tape:
                    rewards, log_probs, masks, _ = collect_trajectories(
                        env, policy, seed=seed, group_size=group_size
                    )
                    returns = rl_utils.compute_discounted_return(rewards, 1.0, masks)
                    loss = objectives.REINFORCE(baseline="leave_one_out")(log_probs, returns, masks)
                return tape.gradient(loss, policy.trainable_variables)

            return gradient_checks.check_estimator(
                gradient_fn=gradient, task=task, n_batches=100, seed=0
            )

        grouped = check(8)
        self.assertEqual(grouped.verdict, "consistent")
        self.assertLess(grouped.variance, check(None).variance / 10)


class KLPenaltyTest(parameterized.TestCase):
    """The state is the previous action, and there are three steps."""

    def setUp(self):
        super().setUp()
        self.logits, self.reference = tf.Variable([0.3, -0.8], dtype=tf.float64), np.array([0, 2.0])
        self.actions = sequences(3).T
        self.states = np.concatenate([np.zeros((1, 8), int), self.actions[:-1]])

    def scores(self):
        tables = self.logits, self.reference
        return [log_prob(tf.gather(each, self.states), self.actions) for each in tables]

    def exact(self):
        with tf.GradientTape() as tape:
            ours, theirs = (tf.reduce_sum(each, axis=0) for each in self.scores())
            value = tf.reduce_sum(tf.exp(ours) * (ours - theirs))
        return value, tf.convert_to_tensor(tape.gradient(value, self.logits))

    def expected(self, losses_of):
        with tf.GradientTape() as tape:
            ours, theirs = self.scores()
            chances = tf.stop_gradient(tf.exp(tf.reduce_sum(ours, axis=0)))
            value = tf.reduce_sum(chances * losses_of(ours, theirs))
        return value, tf.convert_to_tensor(tape.gradient(value, self.logits))

    def assert_exact(self, losses_of):
        for found, exact in zip(self.expected(losses_of), self.exact(), strict=True):
            np.testing.assert_allclose(found, exact, rtol=1e-10)

    def test_its_value_and_gradient_are_exact_in_expectation(self):
        self.assert_exact(objectives.KLPenalty(baseline=None, reduction="none"))

    def test_so_they_are_with_its_baseline_from_a_second_episode(self):
        def losses_of(*scores):
            pairs = [tf.stack([x, tf.repeat(x[:, 5:6], 8, axis=1)], axis=2) for x in scores]
            flat = (tf.reshape(each, (3, 16)) for each in pairs)
            return objectives.KLPenalty(reduction="none")(*flat, groups=np.arange(16) // 2)[::2]

        self.assert_exact(losses_of)

    def test_an_action_answers_for_the_later_steps_of_other_agents(self):
        def losses_of(*scores):
            # One agent takes the first step, and another the rest.
            own = np.array([[1, 0], [0, 1], [0, 1]])[:, None]
            flat = (tf.reshape(each[:, :, None] * own, (3, 16)) for each in scores)
            penalty = objectives.KLPenalty(baseline=None, reduction="none")
            return tf.reduce_sum(tf.reshape(penalty(*flat, worlds=np.arange(16) // 2), (8, 2)), 1)

        self.assert_exact(losses_of)

    def test_the_shortcut_that_drops_later_steps_is_biased(self):
        _, gradient = self.expected(
            lambda ours, theirs: tf.reduce_sum(ours * tf.stop_gradient(ours - theirs), axis=0)
        )
        exact = self.exact()[1]
        self.assertGreater(np.linalg.norm(gradient - exact), 0.3 * np.linalg.norm(exact))

    def test_padding_counts_for_nothing(self):
        ours, theirs = [[-1.0, -1], [-2, np.nan]], [[-2.0, -4], [-4, np.nan]]
        self.assertEqual(float(objectives.KLPenalty()(ours, theirs, [[1, 1], [1, 0]])), 3)
