"""Games of two players: their exact answers, and the collector's gradients against those."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import evaluation, gradient_checks, learners, objectives, policies, rl_utils
from rollgrad.trajectory_collector import Collector


def random_game(movers, sign):
    """The second player is paid `sign` times what the first is."""
    generator = np.random.default_rng(3)
    transitions, rewards = (
        generator.dirichlet([0.3] * 3, (3, 2, 2)),
        generator.normal(size=(3, 2, 2)),
    )
    return gradient_checks.TabularGame(transitions, [rewards, sign * rewards], 4, movers=movers)


def table_policy(second_choices):
    """Returns a policy that makes choice 1 with these probabilities, by observation."""
    policy = policies.CategoricalPolicy(2)
    policy.build_for([len(second_choices)])
    chances = np.stack([1 - np.array(second_choices), second_choices], axis=1)
    policy.output_layer.set_weights([np.log(chances + 1e-12), np.zeros(2)])
    return policy


def mixed_derivative(function, first, second):
    """Returns the derivative of `function()` by both policies' kernels, as a matrix."""
    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            value = function()
        rows = tf.unstack(tf.reshape(inner.gradient(value, first.output_layer.kernel)[:, 0], [-1]))
    return np.array([outer.gradient(row, second.output_layer.kernel)[:, 0] for row in rows])


class ExactTest(parameterized.TestCase):
    def test_the_returns_of_a_matrix_game_by_hand(self):
        rewards = [[[[1, 2], [3, 4]]], [[[0, 0], [0, 10]]]]
        game = gradient_checks.TabularGame(np.ones((1, 2, 2, 1)), rewards, horizon=3)
        team = {"first": table_policy([0.25]), "second": table_policy([0.5])}
        found = list(game.differentiable_returns(team).values())
        np.testing.assert_allclose(found, [3 * 2, 3 * 1.25], rtol=1e-6)

    def test_uniform_kuhn_poker(self):
        game, uniform = gradient_checks.KuhnPoker(), table_policy([0.5] * 12)
        self.assertAlmostEqual(game.nash_conv(uniform), 11 / 12, 6)
        self.assertAlmostEqual(game.value({"player": uniform}), 1 / 8, 6)

    @parameterized.parameters(0, 0.2, 1 / 3)
    def test_kuhns_own_equilibria(self, bluff):
        choices = [bluff, 0, 3 * bluff, 1 / 3, 0, 1, 0, 1 / 3, 1, 0, bluff + 1 / 3, 1]
        game, policy = gradient_checks.KuhnPoker(), table_policy(choices)
        self.assertAlmostEqual(game.nash_conv(policy), 0, 5)
        self.assertAlmostEqual(game.value(policy), -1 / 18, 5)

    def test_cross_play_by_seat_finds_the_exact_values(self):
        game = gradient_checks.KuhnPoker()
        named = {"bets": table_policy([1] * 12), "half": table_policy([0.5] * 12)}
        seats = dict.fromkeys(game.possible_agents, named)
        report = evaluation.cross_play(
            game.make_batch_env(64), seats, 1500, seed=0, deterministic=False, confidence=0.999
        )
        for (first, second), found in report.results.items():
            exact = game.value({"player_0": named[first], "player_1": named[second]})
            self.assertBetween(exact, *found["player_0"].interval)
            self.assertEqual(found["player_1"].mean, -found["player_0"].mean)
        self.assertRegex(str(report), r"bets +half +0\.\d+ \(0\.\d+ to 0\.\d+\) +-0\.")
        self.assertLen(report.plot().axes[0].get_yticklabels(), 4)


@pytest.mark.slow
class GradientsTest(parameterized.TestCase):
    @parameterized.product(movers=(None, [0, 1, 0]), sign=(1, -1), role=("first", "second"))
    def test_each_roles_gradient_is_consistent(self, movers, sign, role):
        report = gradient_checks.check_estimator(
            learners.reinforce_loss(baseline="leave_one_out"),
            task=random_game(movers, sign).task_of(role),
            seed=0,
        )
        self.assertEqual(report.verdict, "consistent")

    @parameterized.product(movers=(None, [0, 1, 0]), sign=(1, -1))
    def test_so_is_dices_mixed_second_derivative(self, movers, sign):
        game = random_game(movers, sign)
        team = game.make_policies()
        collector = Collector(game.make_batch_env(500), team, seed=0)

        def gain():
            results = collector.episodes(1000)
            rewards, _, masks, _ = results["second"]
            returns = rl_utils.compute_discounted_return(rewards, 1.0, masks)
            baselines = rl_utils.leave_one_out_baseline(returns, masks)
            return -objectives.DiCE().over_world(results, "second", baselines=baselines)

        found = np.array([mixed_derivative(gain, *team.values()) for _ in range(20)])
        exact = mixed_derivative(
            lambda: game.differentiable_returns(team)["second"], *team.values()
        )
        errors = found.std(axis=0, ddof=1) / np.sqrt(20)
        np.testing.assert_array_less(np.abs(found.mean(axis=0) - exact), 4 * errors + 1e-6)
        self.assertLess(np.linalg.norm(errors), 0.15 * np.linalg.norm(exact))


class DiceTest(parameterized.TestCase):
    def gradient(self, **labels):
        """Returns that of the sum of the rewards, by each log-probability."""
        log_probs = tf.Variable(tf.zeros((2, 2)))
        with tf.GradientTape() as tape:
            rewards = [[1, 10], [100, 1000]]
            gain = -objectives.DiCE(reduction="sum")(log_probs, rewards, **labels)
        return tape.gradient(gain, log_probs)

    def test_an_action_answers_for_all_later_rewards_of_its_world(self):
        np.testing.assert_array_equal(self.gradient(), [[101, 1010], [100, 1000]])
        np.testing.assert_array_equal(self.gradient(worlds=[4, 4]), [[1111] * 2, [1100] * 2])

    def test_in_turns_a_reward_depends_on_the_moves_until_the_agents_next(self):
        found = self.gradient(worlds=[4, 4], ticks=[[0, 1], [2, 3]])
        np.testing.assert_array_equal(found, [[1111, 1111], [1110, 1100]])

    def test_a_shared_policy_that_takes_turns_must_give_the_ticks(self):
        env = gradient_checks.KuhnPoker().make_batch_env(2)
        rewards, log_probs, masks, _ = Collector(env, policies.make_policy(env)).episodes()
        for each in (masks, pickle.loads(pickle.dumps(masks))):
            with self.assertRaisesRegex(ValueError, "Pass ticks="):
                objectives.DiCE()(log_probs[:, :2], rewards[:, :2], each[:, :2])

    def test_over_a_world_its_value_has_what_came_before_the_first_turn(self):
        game = random_game([0, 1, 0], 1)
        results = Collector(game.make_batch_env(8), game.make_policies()).episodes(32, seed=0)
        losses = [objectives.DiCE(reduction="none").over_world(results, x) for x in results]
        np.testing.assert_allclose(losses, [-results["first"].rewards.sum(axis=0)] * 2, atol=1e-5)
