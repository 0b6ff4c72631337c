import numpy as np
import pytest
from absl.testing import parameterized

from examples import (
    kuhn_poker,
    opponent_awareness,
    pistonball,
    simple_spread,
    simple_tag,
    stable_baselines,
)


@pytest.mark.slow
class EcosystemExamplesTest(parameterized.TestCase):
    @parameterized.parameters(("ppo", 512), ("ddpg", 128), ("trpo", 512))
    def test_stable_baselines_takes_steps(self, algorithm, n_steps):
        model, mean_return = stable_baselines.train(algorithm, n_steps, backend="serial")
        self.assertEqual(model.num_timesteps, n_steps)
        self.assertGreater(model._n_updates, 0)
        self.assertTrue(np.isfinite(mean_return))

    def test_shared_policy_beats_a_random_one_on_simple_spread(self):
        random, trained = simple_spread.train(iterations=14, n_episodes=300)
        self.assertGreater(trained.interval[0], random.interval[1])

    def test_pistonball_trains_on_stacked_frames(self):
        space, metrics = pistonball.train(iterations=2, n_pistons=4, max_steps=4)
        self.assertEqual((space.shape, space.dtype), ((3, 42, 42), np.uint8))
        self.assertEqual([row["env_steps"] for row in metrics], [32, 64])

    def test_simple_tag_reports_both_roles_in_every_pairing(self):
        report = simple_tag.main(iterations=1, n_worlds=4, backend="serial")
        self.assertLen(report.results, 4)
        sizes = {role: len(x.returns) for role, x in report["trained", "untrained"].items()}
        self.assertEqual(sizes, {"adversary": 12, "agent": 4})

    def test_a_few_hands_of_self_play_halve_what_a_best_response_wins(self):
        self.assertLess(kuhn_poker.main(n_hands=30_000)[0], 11 / 24)

    def test_only_learners_that_are_aware_of_each_other_come_to_cooperate(self):
        found = opponent_awareness.main(iterations=30)
        self.assertLess(found["naive"], -1.9)
        self.assertGreater(found["aware"], -1.5)
