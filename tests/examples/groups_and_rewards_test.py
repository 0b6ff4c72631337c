"""The examples of groups, second rewards and pathwise gradients do what they say."""

import numpy as np
import pytest
from absl.testing import absltest

from examples import curiosity, lagrangian_ppo, pathwise, routing


@pytest.mark.slow
class ExamplesTest(absltest.TestCase):
    def test_a_tour_is_paid_its_length_with_the_way_home(self):
        env = routing.Tour()
        cities = env.reset(seed=0)[0][:, 1:3]
        rewards = [env.step(city)[1] for city in range(1, routing.N_CITIES)]
        length = np.linalg.norm(cities - np.roll(cities, 1, axis=0), axis=1).sum()
        np.testing.assert_allclose(rewards, [0] * 18 + [-length], rtol=1e-5)

    def test_routing_soon_beats_the_nearest_neighbour(self):
        self.assertBetween(routing.main(iterations=40), 3.8, 4.45)

    def test_the_budget_is_spent_at_the_price_that_makes_both_actions_equal(self):
        means = lagrangian_ppo.main()
        self.assertAlmostEqual(means["mean_return"], 14, delta=0.1)
        self.assertAlmostEqual(means["multiplier"], 1, delta=0.05)

    def test_only_the_curious_learner_finds_the_end_of_the_corridor(self):
        returns = curiosity.main()
        self.assertLess(returns["plain"], 0.1)
        self.assertGreater(returns["curious"], 0.9)

    def test_the_pathwise_gradient_has_less_variance_but_misses_a_jump(self):
        smooth, jump = pathwise.main().values()
        for report in (smooth["pathwise"], smooth["score function"], jump["score function"]):
            self.assertEqual(report.verdict, "consistent")
        self.assertLess(smooth["pathwise"].variance, smooth["score function"].variance / 4)
        self.assertEqual(jump["pathwise"].verdict, "biased")
        np.testing.assert_array_equal(jump["pathwise"].estimates, 0)
        np.testing.assert_allclose(jump["pathwise"].exact_gradient, [0, 0.3989 / 0.5], atol=1e-4)
