import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from benchmarks import estimator_table, planted_mistakes
from rollgrad import gradient_checks, trajectory_collector
from rollgrad.gradient_checks import check_estimator, reinforce_loss
from tests import custom_policies


def judge(estimates, exact, tolerance=0.1, name="w"):
    return gradient_checks.EstimatorReport(
        np.asarray(estimates),
        np.asarray(exact),
        spans={name: slice(None)},
        n_trajectories=1,
        tolerance=tolerance,
        seed=(0,),
    )


@pytest.mark.slow
class RightEstimatorsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("numpy", estimator_table.whole_return, 0.9),
        ("graph", reinforce_loss(0.9, time_discount=0.9), 0.9),
        ("taped", reinforce_loss(baseline="leave_one_out"), 1.0),
    )
    def test_agrees_with_the_exact_gradient(self, actor, loss_fn, discount):
        actors = set()

        def watched(result):
            actors.add(result.actor)
            return loss_fn(result)

        task = gradient_checks.random_mdp(horizon=3)
        report = check_estimator(watched, task=task, discount=discount, actor=actor, seed=0)
        self.assertEqual((report.verdict, actors), ("consistent", {actor}), report)

    def test_default_check_of_plain_reinforce_is_consistent(self):
        self.assertEqual(check_estimator(reinforce_loss(), seed=0).verdict, "consistent")

    @parameterized.parameters(gradient_checks.LinearQuadratic, gradient_checks.ClippedBandit)
    def test_normal_policy_agrees_with_the_closed_form(self, make_task):
        report = check_estimator(reinforce_loss(baseline="leave_one_out"), task=make_task(), seed=0)
        self.assertEqual(report.verdict, "consistent", report)

    def test_own_policy_agrees(self):
        task = gradient_checks.random_mdp(horizon=2)
        policy = custom_policies.SoftmaxTable(np.zeros((4, 3)))
        report = check_estimator(reinforce_loss(), task=task, policy=policy, seed=0)
        self.assertEqual(report.verdict, "consistent", report)

    def test_seed_in_the_report_repeats_the_check(self):
        options = {"n_trajectories": 4, "n_batches": 3}
        first = check_estimator(reinforce_loss(), **options)
        again = check_estimator(reinforce_loss(), seed=first.seed, **options)
        np.testing.assert_array_equal(first.estimates, again.estimates)
        self.assertEqual(first.verdict, "too few samples")


class MistakesTest(parameterized.TestCase):
    STUDIED = "scoring the clipped action"

    @parameterized.parameters(sorted(planted_mistakes.MISTAKES.keys() - {STUDIED}))
    @pytest.mark.slow
    def test_planted_mistake_is_caught(self, name):
        report = planted_mistakes.MISTAKES[name].check(planted=True, seed=0)
        self.assertEqual(report.verdict, "biased", report)

    @pytest.mark.slow
    def test_study_counts_the_mistake_and_its_correction(self):
        name = self.STUDIED
        *_, row = planted_mistakes.study(1, {name: planted_mistakes.MISTAKES[name]})
        self.assertRegex(row, rf"\| {name} \| 1/1 \| \d+% \| 0/1 \| 1/1 \|")

    @pytest.mark.slow
    def test_table_shows_that_a_sum_scales_by_the_batch_size(self):
        rows = {"mean": estimator_table.row(), "sum": estimator_table.row(reduction="sum")}
        _, _, mean, total = (line.split("|") for line in estimator_table.table(4, 5, rows))
        self.assertAlmostEqual(float(total[3]), 4 * float(mean[3]), delta=0.03)
        self.assertEqual(total[6:], mean[6:])

    @pytest.mark.slow
    def test_dropping_the_time_discount_is_biased(self):
        report = check_estimator(reinforce_loss(0.9), discount=0.9, seed=0)
        self.assertEqual(report.verdict, "biased", report)

    @parameterized.parameters((1.5, "scaled by 1.5"), (-1.0, "sign is wrong"))
    @pytest.mark.slow
    def test_rescaled_gradient_is_biased(self, factor, note):
        exact = gradient_checks.delayed_reward_mdp().exact_gradient
        report = check_estimator(
            gradient_fn=lambda env, policy, seed: -factor * exact(policy), n_batches=20
        )
        self.assertEqual(report.verdict, "biased")
        self.assertAlmostEqual(report.relative_bias, abs(factor - 1))
        self.assertIn(note, str(report))

    def test_collection_outside_the_tape_names_score_trajectories(self):
        def gradient_fn(env, policy, seed):
            result = trajectory_collector.collect_trajectories(env, policy, seed=seed)
            with tf.GradientTape() as tape:
                loss = reinforce_loss()(result)
            return tape.gradient(loss, policy.trainable_variables)

        with self.assertRaisesRegex(ValueError, "outside the tape.*score_trajectories"):
            check_estimator(gradient_fn=gradient_fn)

    def test_estimator_that_trains_the_policy_is_refused_and_undone(self):
        def gradient_fn(env, policy, seed):
            policy.output_layer.bias.assign_add([1.0, 0.0])
            return np.ones(14)

        policy = gradient_checks.delayed_reward_mdp().make_policy()
        with self.assertRaisesRegex(ValueError, "changed the policy's weights"):
            check_estimator(gradient_fn=gradient_fn, policy=policy)
        np.testing.assert_array_equal(policy.output_layer.bias, [0, 0])

    @parameterized.parameters(
        ({"loss_fn": reinforce_loss(reduction="none")}, r"must be a scalar, got shape \(256,\)"),
        ({"loss_fn": lambda result: result.log_probs.numpy().sum()}, "must be a scalar tensor"),
        ({"loss_fn": lambda result: tf.reduce_sum(result.log_probs) * np.nan}, "kernel.* is NaN"),
        ({}, "either loss_fn or gradient_fn"),
        ({"gradient_fn": lambda *_: np.ones(3)}, "a vector of 14 numbers"),
        ({"gradient_fn": lambda *_: [np.ones(2), np.ones((6, 2))]}, "in the order of"),
        ({"loss_fn": sum, "n_batches": 10**8}, "the limit"),
        ({"loss_fn": sum, "task": gradient_checks.random_mdp(n_actions=1)}, "exact gradient is 0"),
    )
    def test_bad_input_is_named(self, arguments, message):
        with self.assertRaisesRegex(ValueError, message):
            check_estimator(**arguments)


class StatisticsTest(parameterized.TestCase):
    def test_figures_by_hand(self):
        report = judge([[2.0, 4.0], [4.0, 4.0]], [3.0, 0.0])
        np.testing.assert_allclose(report.bias, [0, 4])
        found = report.relative_bias, report.variance, report.cosine, report.scale
        np.testing.assert_allclose(found, [4 / 3, 2, 0.6, 1])

    @parameterized.named_parameters(
        ("normal", lambda generator, shape: generator.normal(size=shape)),
        ("skewed", lambda generator, shape: generator.exponential(size=shape) - 1),
        ("rare", lambda generator, shape: generator.poisson(0.05, shape) - 0.05),
        ("seldom", lambda generator, shape: generator.poisson(0.4, shape) - 0.4),
    )
    @pytest.mark.slow
    def test_false_alarms_are_at_most_one_percent_over_all_coordinates(self, draw):
        generator, exact = np.random.default_rng(0), np.ones(30)
        reports = [judge(exact + draw(generator, (24, 30)), exact, 1e-3) for _ in range(1000)]
        self.assertLessEqual(sum(report.verdict == "biased" for report in reports), 10)

    @pytest.mark.slow
    def test_bias_just_past_the_tolerance_is_seldom_called_consistent(self):
        generator = np.random.default_rng(0)
        reports = [judge(generator.normal(1.101, 0.3, (50, 1)), [1.0]) for _ in range(1000)]
        self.assertLessEqual(sum(report.passed for report in reports), 10)

    def test_noise_gives_too_few_samples_and_a_number_that_is_enough(self):
        generator = np.random.default_rng(0)
        report = judge(generator.normal(1, 2, (30, 3)), np.ones(3))
        self.assertEqual(report.verdict, "too few samples")
        advised = int(str(report).split("n_batches=")[1].split(",")[0])
        self.assertTrue(judge(generator.normal(1, 2, (advised, 3)), np.ones(3)).passed)

    def test_report_keeps_a_name_as_text_and_plots_each_coordinate(self):
        report = judge(np.full((20, 2), [2.0, 6.0]), [1.0, 3.0], name="<b>$\\x$")
        self.assertIn("&lt;b&gt;", report._repr_html_())
        self.assertNotIn("<b>", report._repr_html_())
        figure = report.plot()
        np.testing.assert_allclose(figure.axes[0].containers[0][0].get_xydata(), [[1, 2], [3, 6]])
        self.assertStartsWith(figure._repr_png_(), b"\x89PNG")
