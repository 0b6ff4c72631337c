"""The statistics of `compare`, against hand arithmetic and closed forms."""

import math

import numpy as np
import pytest
from absl.testing import parameterized
from hypothesis import given, settings, strategies

from rollgrad import studies

SCORES = strategies.lists(strategies.integers(-50, 50), min_size=2, max_size=12)


def compare(runs, **options):
    return studies.compare(runs, **{"n_resamples": 200, **options})


class StatisticsTest(parameterized.TestCase):
    def test_one_task_by_hand(self):
        found = compare({"a": [100, 1, 2, 3, 4, 9, 6, -20]})
        self.assertEqual(found.iqm["a"], (2 + 3 + 4 + 6) / 4)
        self.assertEqual(found.mean["a"], 105 / 8)
        self.assertEqual(found.median["a"], 3.5)

    def test_several_tasks_by_hand(self):
        found = compare({"a": [[0, 10, 1], [2, 30, 3], [4, 20, 11]]})  # The means are 2, 20 and 5.
        self.assertEqual((found.mean["a"], found.median["a"]), (9, 5))
        self.assertEqual(found.iqm["a"], (2 + 3 + 4 + 10 + 11) / 5)

    def test_probability_of_improvement_counts_pairs_within_a_task_and_halves_ties(self):
        found = compare({"a": {"x": [1, 3], "y": [0, 0]}, "b": {"y": [5, 6, 7], "x": [0, 1]}})
        self.assertEqual(found.probability_of_improvement("a", "b"), (3.5 / 4 + 0) / 2)

    def test_profiles_weigh_each_task_the_same(self):
        profiles = compare({"a": {"x": [1, 2, 3, 4], "y": [0, 9]}}).profiles([-1, 0, 2, 9])
        np.testing.assert_allclose(profiles.shares["a"], [1, 0.75, 0.5, 0])

    @parameterized.parameters(([0, 2], 12.706), ([0, 1, 2], 4.303), ([0, 1] * 10, 2.093))
    def test_interval_of_a_mean_is_students(self, scores, t):
        low, high = studies.compare({"a": scores}).mean["a"].interval
        reach = t * np.std(scores, ddof=1) / np.sqrt(len(scores))
        np.testing.assert_allclose([np.mean(scores) - low, high - np.mean(scores)], reach, 2e-4)

    @parameterized.parameters(([0, 1, 2], 2.776 * (2 / 3) ** 0.5), ([7, 7, 7], 4.303 / 3**0.5))
    def test_interval_over_tasks_is_welchs(self, other, reach_of_sum):
        found = studies.compare({"a": {"x": [0, 1, 2], "y": other}}, n_resamples=100_000).mean["a"]
        np.testing.assert_allclose([found - found.low, found.high - found], reach_of_sum / 2, 0.01)

    @parameterized.parameters((2, 1), (3, 1), (5, 1), (10, 1), (3, 4))
    @pytest.mark.slow
    def test_intervals_of_few_runs_hold_the_truth(self, n_runs, n_tasks):
        sets = np.random.default_rng(0).normal(size=(1000, n_runs, n_tasks))
        found = compare(dict(enumerate(sets)), n_resamples=500)
        for column in (found.iqm, found.mean, found.median):
            self.assertBetween(
                np.mean([x.low <= 0 <= x.high for x in column.values()]), 0.93, 0.995
            )

    def test_a_clean_sweep_of_few_runs_has_the_bound_of_clopper_and_pearson(self):
        found, bound = compare({"a": [4, 5, 6], "b": [1, 2, 3]}), 0.025 ** (1 / 3)
        np.testing.assert_allclose(found.probability_of_improvement("a", "b").interval, (bound, 1))
        np.testing.assert_allclose(
            found.profiles([0, 9]).intervals["a"], [[bound, 0], [1, 1 - bound]]
        )

    @parameterized.parameters((3, 2), (5, 7), (10, 3))
    @pytest.mark.extras
    def test_figures_are_those_of_rliable(self, n_runs, n_tasks):
        from rliable import metrics

        a, b = np.random.default_rng(n_runs).integers(0, 9, (2, n_runs, n_tasks)) / 4
        found = compare({"a": a, "b": b})
        self.assertAlmostEqual(found.iqm["a"], metrics.aggregate_iqm(a))
        self.assertAlmostEqual(found.mean["a"], metrics.aggregate_mean(a))
        self.assertAlmostEqual(found.median["a"], metrics.aggregate_median(a))
        chance = metrics.probability_of_improvement(a, b)
        self.assertAlmostEqual(found.probability_of_improvement("a", "b"), chance)

    def test_intervals_are_those_of_rliable_widened_for_the_few_runs(self):
        # As rliable 1.2.0 gives them, whose bootstrap does not import beside pandas 3. Student's t
        # with 9 degrees of freedom, and the variance that a resample of 10 loses, add up to 22%.
        places = np.arange(30).reshape(10, 3)
        found = studies.compare({"a": places**2 % 17 / 10, "b": places**3 % 13 / 10})
        ours = [each["a"].interval for each in (found.iqm, found.mean, found.median)]
        ours.append(found.probability_of_improvement("a", "b").interval)
        theirs = [(0.4938, 1.1125), (0.6067, 1.0067), (0.56, 1.06), (0.5117, 0.7867)]
        for (low, high), (their_low, their_high) in zip(ours, theirs, strict=True):
            self.assertTrue(low <= their_low and their_high <= high)
            self.assertLess((high - low) / (their_high - their_low), 1.22)

    def test_runs_are_resampled_within_their_task(self):
        found = compare({"a": [[0, 100]] * 5})
        self.assertEqual(found.mean["a"].interval, (50, 50))

    def test_normalising_comes_before_a_failed_runs_score(self):
        runs = {"a": {"x": [10, 30, math.nan], "y": [-1, -3, -2]}}
        found = compare(runs, normalize={"x": (10, 50), "y": (-3, -1)}, failed_score=-1)
        np.testing.assert_equal(found.scores["a"], {"x": [0, 0.5, -1], "y": [1, 0, 0.5]})
        self.assertIn("counts as -1", repr(found))

    def test_a_failed_run_is_counted_in_every_format(self):
        found = compare({"a": [1, 3, math.nan]})
        self.assertEqual((found.mean["a"], found.n_missing["a"]), (2, 1))
        for text in (repr(found), found.to_markdown(), found.to_latex(), found.to_html()):
            self.assertRegex(text, "(?s)(?=.*2 of 3)(?=.*leave out the runs)")
        self.assertIn("\na,3,1,", found.to_csv())
        self.assertEqual(found.plot().axes[0].get_yticklabels()[0].get_text(), "a (1 missing)")

    def test_a_label_that_has_lost_a_whole_task_has_only_a_profile(self):
        found = compare({"a": [[1, math.nan], [2, math.nan]], "b": [[1, 5], [2, 6]]})
        self.assertTrue(math.isnan(found.iqm["a"]))
        self.assertTrue(math.isnan(found.probability_of_improvement("b", "a")))
        self.assertEqual(found.profiles([0]).shares["a"], [0.5])

    @parameterized.parameters((1, True), (9, True), (10, False))
    def test_too_few_seeds_are_said_to_be(self, n_seeds, is_said):
        found = compare({"a": range(n_seeds)})
        self.assertEqual("Too few seeds" in repr(found), is_said)
        self.assertEqual(math.isnan(found.iqm["a"].low), n_seeds == 1)

    @settings(max_examples=15)
    @given(SCORES, SCORES, strategies.randoms(use_true_random=False))
    @pytest.mark.slow
    def test_order_scale_and_sides_change_the_figures_as_they_should(self, a, b, random):
        found = compare({"a": a, "b": b, "moved": [2 * x + 1 for x in random.sample(a, len(a))]})
        for column in (found.iqm, found.mean, found.median):
            ours, moved = ([column[name], *column[name].interval] for name in ("a", "moved"))
            np.testing.assert_allclose(moved, 2 * np.array(ours) + 1, atol=1e-9)
            self.assertTrue(max(min(a), ours[1]) <= ours[0] <= min(max(a), ours[2]))
        pairs = np.mean([(x > y) + (x == y) / 2 for x in a for y in b])
        self.assertAlmostEqual(found.probability_of_improvement("a", "b"), pairs)
        self.assertAlmostEqual(found.probability_of_improvement("b", "a"), 1 - pairs)

    @parameterized.parameters(
        ({}, {}, "one or more labels"),
        ([1, 2], {}, "must be a dict"),
        ({"a": []}, {}, "no runs"),
        ({"a": [1, math.inf]}, {}, "infinite"),
        ({"a": [[1, 2], [3]]}, {}, r"\[runs, tasks\]"),
        ({"a": np.zeros(20_001)}, {}, "20,000"),
        ({"a": [[1, 2]], "b": [[1, 2, 3]]}, {}, "the same ones"),
        ({"a": {"x": [1]}}, {"normalize": {"y": (0, 1)}}, "for the task 'x'"),
        ({"a": [1]}, {"confidence": 95}, "confidence"),
        ({"a": [1]}, {"n_resamples": 10**7}, "n_resamples"),
        ({"a": [1]}, {"failed_score": math.nan}, "failed_score"),
    )
    def test_bad_input_is_refused(self, runs, options, cause):
        with self.assertRaisesRegex(ValueError, cause):
            compare(runs, **options)
