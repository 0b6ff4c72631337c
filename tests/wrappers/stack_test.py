"""Wrappers together: their attributes, the factory's arguments, and workers."""

import pathlib

import numpy as np
import pytest
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import batch_env, wrappers
from tests import envs
from tests.wrappers.helpers import collect


class AttributesTest(parameterized.TestCase):
    def test_an_attribute_is_found_on_the_one_layer_that_has_it(self):
        inner = wrappers.Normalize(batch_env.BatchEnv([envs.Counter(7)]))
        env = wrappers.CheckFinite(wrappers.FrameStack(inner, 2))
        env.freeze()
        self.assertEqual((inner.frozen, env.n_frames, env.length), (True, 2, 7))
        self.assertFalse(hasattr(env, "missing"))

    def test_an_attribute_of_two_wrappers_is_an_error(self):
        env = wrappers.ScaleReward(batch_env.make_batch_env(envs.Counter, reward_scale=2), 3)
        with self.assertRaisesRegex(AttributeError, "ScaleReward and ScaleReward each define"):
            _ = wrappers.CheckFinite(env).reward_scale

    def test_a_single_environment_is_refused(self):
        with self.assertRaisesRegex(TypeError, r"BatchEnv\(\[env\]\)"):
            wrappers.Normalize(envs.Counter())


class CheckFiniteTest(parameterized.TestCase):
    def make(self, mode):
        env = batch_env.BatchEnv([envs.GoesBad(), envs.GoesBad("reward")], on_nonfinite="ignore")
        return wrappers.CheckFinite(env, mode)

    def step_twice(self, env):
        env.reset()
        env.step([0, 0])
        env.step([0, 0])

    @parameterized.parameters(True, False)
    def test_it_raises_or_warns_with_the_slot_the_field_and_the_step(self, by_hand):
        run = self.step_twice if by_hand else lambda env: collect(env, 2)
        with self.assertRaisesRegex(batch_env.NonFiniteError, "Environment 1 .*reward.* step 2"):
            run(self.make("raise"))
        with self.assertWarnsRegex(RuntimeWarning, "Environment 1 .*reward.* step 2"):
            run(self.make("warn"))


class FactoryTest(parameterized.TestCase):
    def test_reward_scale_leaves_raw_rewards_and_the_monitor_alone(self):
        folder = pathlib.Path(self.create_tempdir())
        env = batch_env.make_batch_env(
            envs.Counter, 2, reward_scale=0.5, monitor_dir=folder, start_index=4
        )
        batch = collect(env, 2)
        self.assertEqual((batch.rewards.sum(), batch.raw_rewards.sum()), (3, 6))
        self.assertEqual(env.episode_returns, [3, 3])
        self.assertCountEqual(
            [p.name for p in folder.iterdir()], ["4.monitor.csv", "5.monitor.csv"]
        )

    def test_parts_of_a_job_share_a_seed_but_no_stream(self):
        first, again, other = (
            batch_env.make_batch_env("CartPole-v1", 2, seed=0, start_index=index).reset()
            for index in (2, 2, 0)
        )
        np.testing.assert_array_equal(first, again)
        self.assertFalse(np.isin(first, other).any())

    def test_dict_observations_are_flattened_as_gymnasium_does(self):
        def make(space, flatten):
            kwargs = {"observation_space": space}
            return batch_env.make_batch_env(
                envs.AnySpaces, env_kwargs=kwargs, flatten_dict_observations=flatten
            )

        single, _ = envs.AnySpaces(envs.MIXED_SPACE).reset(seed=5)
        (flat,) = make(envs.MIXED_SPACE, True).reset(seed=[5])
        np.testing.assert_array_equal(flat, spaces.flatten(envs.MIXED_SPACE, single))
        self.assertEqual(make(envs.IMAGE_SPACE, True).observation_space, envs.IMAGE_SPACE)

    @parameterized.parameters({"reward_scale": 0}, {"start_index": -1})
    def test_bad_arguments_are_named(self, **options):
        with self.assertRaisesRegex(ValueError, next(iter(options))):
            batch_env.make_batch_env(envs.Counter, **options)


@pytest.mark.slow
class WorkersTest(parameterized.TestCase):
    def results(self, **backend):
        folder = pathlib.Path(self.create_tempdir())
        with batch_env.make_batch_env(
            "CartPole-v1", 4, monitor_dir=folder, reward_scale=2, **backend
        ) as base:
            env = wrappers.CheckFinite(wrappers.Normalize(wrappers.FrameStack(base, 2)))
            collect(env, 9, seed=1)
            batch = collect(env, 9, seed=2)
            self.assertLen(list(folder.iterdir()), 4)
            return {
                "observations": batch.packed.observations,
                "rewards": batch.packed.rewards,
                "count": env.reward_statistics.count,
                "variance": env.observation_statistics.variance,
                "monitored": sorted(env.episode_returns),
                "by hand": env.reset([3, 0], seed=0),
            }

    def test_whole_episode_workers_give_the_serial_results(self):
        found, expected = self.results(backend="process", n_workers=2), self.results()
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-6, atol=1e-6, err_msg=name)
