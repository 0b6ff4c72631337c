import numpy as np
from absl.testing import absltest
from gymnasium.utils import seeding as gym_seeding
from hypothesis import given, strategies

from rollgrad._support import seeding

words = strategies.integers(0, 2**32 - 1)
seeds = strategies.lists(strategies.integers(0, 2**100), min_size=1, max_size=4).map(tuple)


class SeedingTest(absltest.TestCase):
    @given(seeds, strategies.lists(words, min_size=1, max_size=5))
    def test_episode_gets_the_stream_of_numpys_seed_sequence(self, seed, episodes):
        starts = seeding.start_episodes(seed, episodes)
        for episode, (reset_seed, generator) in zip(episodes, starts, strict=True):
            bits = np.random.PCG64(
                np.random.SeedSequence(seeding.entropy(seed), spawn_key=[episode])
            )
            self.assertEqual(reset_seed, bits.random_raw() >> 33)
            self.assertEqual(generator.bit_generator.state, bits.state)

    @given(strategies.lists(words, min_size=1, max_size=5))
    def test_reset_generators_are_gymnasiums(self, reset_seeds):
        found = [generator.random() for generator in seeding.reset_generators(reset_seeds)]
        self.assertEqual(found, [gym_seeding.np_random(seed)[0].random() for seed in reset_seeds])

    def test_long_run_of_episodes_shares_no_seed(self):
        self.assertLen(set(seeding.reset_seeds(0, range(2000))), 2000)
