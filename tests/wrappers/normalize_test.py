import pathlib

import gymnasium as gym
import hypothesis
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import batch_env, wrappers
from tests import envs
from tests.wrappers.helpers import collect

DATA = pathlib.Path(__file__).parents[1] / "data"


def short_and_long(**options):
    return wrappers.Normalize(batch_env.BatchEnv([envs.Counter(1), envs.Counter(3)]), **options)


class MomentsTest(parameterized.TestCase):
    @hypothesis.given(st.lists(st.lists(st.floats(-1e3, 1e3), max_size=5), min_size=1, max_size=5))
    def test_merging_parts_gives_the_moments_of_the_whole(self, parts):
        whole = [value for part in parts for value in part]
        hypothesis.assume(whole)
        merged = wrappers.Moments.empty(())
        for part in parts:
            merged = merged.merge(wrappers.Moments.of(np.array(part)))
        self.assertLen(whole, merged.count)
        np.testing.assert_allclose(merged.mean, np.mean(whole), atol=1e-9)
        np.testing.assert_allclose(merged.variance, np.var(whole), atol=1e-7)

    def test_a_nan_does_not_poison_the_moments(self):
        moments = wrappers.Moments.of(np.array([[1.0, 0.0], [np.nan, 9.0], [3.0, 0.0]]))
        self.assertEqual((moments.count, moments.mean.tolist()), (2, [2.0, 0.0]))


class NormalizeTest(parameterized.TestCase):
    @parameterized.parameters("collected", "by hand")
    def test_statistics_count_only_live_steps(self, how):
        env = short_and_long(discount=0.5)
        if how == "collected":
            collect(env, 2)
        else:
            env.reset()
            for _ in range(3):
                env.step([0, 0])
        # The discounted sums are 1 and 1, 1.5, 1.75; the observations 0, 1 and 0, 1, 2, 3.
        self.assertEqual(env.reward_statistics.count, 4)
        self.assertAlmostEqual(float(env.reward_statistics.mean), 5.25 / 4)
        self.assertEqual(env.observation_statistics.count, 6)
        np.testing.assert_allclose(env.observation_statistics.mean, [7 / 6])

    def test_statistics_are_frozen_during_a_collection_and_merged_after_it(self):
        env = wrappers.Normalize(batch_env.BatchEnv([envs.Counter(2, reward=4.0)]), discount=1.0)
        first, second = collect(env, 2), collect(env, 1)
        np.testing.assert_allclose(first.packed.observations[:, 0], [0, 1, 0, 1])
        np.testing.assert_allclose(first.packed.rewards, [4, 4, 4, 4])
        # Observations 0, 1, 2 have variance 2/3, and sums 4, 8 have standard deviation 2.
        np.testing.assert_allclose(second.packed.observations[:, 0], [-(1.5**0.5), 0], rtol=1e-6)
        np.testing.assert_allclose(second.final_observations, [[1.5**0.5]], rtol=1e-6)
        np.testing.assert_allclose(second.packed.rewards, [2, 2])
        np.testing.assert_array_equal(second.packed.raw_rewards, [4, 4])

    def test_by_hand_a_step_counts_before_it_is_normalised(self):
        env = wrappers.Normalize(batch_env.BatchEnv([envs.Counter(2, reward=4.0)]), discount=1.0)
        env.reset()
        env.step([0])
        observations, rewards, _, _ = env.step([0])
        np.testing.assert_allclose([observations[0, 0], rewards[0]], [1.5**0.5, 2], rtol=1e-6)

    def test_a_long_collection_counts_every_step_once(self):
        env = wrappers.Normalize(batch_env.BatchEnv([envs.Counter(700)]))
        collect(env, 1, max_steps=1000)
        self.assertEqual(env.reward_statistics.count, 700)
        np.testing.assert_allclose(env.observation_statistics.variance, [np.var(range(701))])

    def test_a_partial_reset_restarts_only_that_slots_sum(self):
        env = short_and_long(discount=1.0)
        env.reset()
        env.step([0, 0])
        env.reset([0])
        env.step([0, 0])
        self.assertEqual(env.reward_statistics.mean, np.mean([1, 1, 1, 2]))

    def test_values_are_clipped_and_the_raw_ones_stay_in_reach(self):
        env = short_and_long(clip_observations=1.5, clip_rewards=0.25)
        env.freeze()
        env.reset()
        env.step([0, 0])
        observations, rewards, _, _ = env.step([0, 0])
        np.testing.assert_allclose(observations, [[1], [1.5]])
        np.testing.assert_array_equal(rewards, [0, 0.25])
        np.testing.assert_array_equal(env.raw_observations, [[1], [2]])
        np.testing.assert_array_equal(env.raw_rewards, [0, 1])

    def test_freezing_holds_until_it_is_undone(self):
        env = short_and_long()
        env.freeze()
        collect(env, 2)
        self.assertEqual(env.reward_statistics.count, 0)
        env.freeze(False)
        collect(env, 2)
        self.assertEqual(env.reward_statistics.count, 4)

    def test_unnormalize_undoes_normalize(self):
        env = short_and_long()
        collect(env, 2)
        normalized = env.normalize_observations([[7 / 6], [3.0]])
        self.assertAlmostEqual(normalized[0, 0], 0.0)
        np.testing.assert_allclose(env.unnormalize_observations(normalized), [[7 / 6], [3]], 1e-6)

    def test_choices_and_images_pass_unchanged(self):
        space = gym.spaces.Dict(mixed=envs.MIXED_SPACE, image=envs.IMAGE_SPACE)
        raw = batch_env.BatchEnv([envs.AnySpaces(space)])
        env = wrappers.Normalize(raw)
        collect(env, 5)
        found, expected = (collect(each, 2).packed.observations for each in (env, raw))
        self.assertEqual(found["image"].dtype, np.uint8)
        np.testing.assert_array_equal(found["image"], expected["image"])
        np.testing.assert_array_equal(found["mixed"]["tools"][1], expected["mixed"]["tools"][1])
        self.assertFalse(np.allclose(found["mixed"]["arm"], expected["mixed"]["arm"]))

    def test_saved_statistics_load_into_another_wrapper(self):
        path = self.create_tempdir().full_path + "/statistics.npz"
        env, other = short_and_long(), short_and_long()
        collect(env, 2)
        env.save_statistics(path)
        other.load_statistics(path)
        np.testing.assert_array_equal(collect(other, 2).rewards, collect(env, 2).rewards)
        with self.assertRaisesRegex(ValueError, "statistics.npz.*another normaliser"):
            wrappers.Normalize(batch_env.make_batch_env("CartPole-v1")).load_statistics(path)

    def test_version_1_statistics_still_load(self):
        env = short_and_long()
        env.load_statistics(DATA / "statistics-v1.npz")
        self.assertEqual(env.reward_statistics.count, 4)
        np.testing.assert_allclose(env.observation_statistics.mean, [7 / 6])

    @parameterized.parameters({"discount": 2}, {"clip_rewards": 0}, {"clip_observations": -1})
    def test_bad_settings_are_named(self, **options):
        with self.assertRaisesRegex(ValueError, next(iter(options))):
            short_and_long(**options)
