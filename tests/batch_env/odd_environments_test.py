"""Environments as people really write them, and as other libraries hand them over."""

import functools
import subprocess
import sys
import types

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import adapters, batch_env, datasets, evaluation, policies, training, wrappers
from rollgrad.trajectory_collector import repeat_collect_trajectories as collect
from tests import envs

Mode = gym.vector.AutoresetMode
make = batch_env.make_batch_env


def lengths(env, n_episodes=2, **options):
    return collect(env, policies.make_policy(env), n_episodes, **options).batch.lengths.tolist()


class InfosTest(parameterized.TestCase):
    @parameterized.parameters(
        (None, {}), (types.MappingProxyType({1: 2}), {1: 2}), ([5], {"info": [5]}), ((), {})
    )
    def test_any_info_is_a_dict_at_every_way_in(self, info, expected):
        env = wrappers.EpisodeMonitor(make(lambda: envs.GivesInfo(info)), info_keywords=["x"])
        batch = collect(env, policies.make_policy(env), 1, keep_infos=True).batch
        self.assertEqual(batch.infos, ([expected] * 3,))
        env.reset()
        self.assertEqual((env.reset_infos, env.step([0])[3]), ([expected], [expected]))
        vector_env = adapters.to_gymnasium(env)
        vector_env.reset()
        self.assertContainsSubset(expected, vector_env.step([0])[4])

    def test_an_old_environments_pair_of_numbers_is_still_its_observation(self):
        env = types.SimpleNamespace(
            observation_space=gym.spaces.Box(0.0, 9.0, (2,)),
            action_space=gym.spaces.Discrete(2),
            reset=lambda: (1.0, 2.0),
            step=None,
        )
        self.assertEqual(batch_env.BatchEnv([env]).reset().tolist(), [[1, 2]])

    @parameterized.parameters(([[1], [2, 3]], "uneven shape"), ([None], "must hold numbers"))
    def test_an_observation_that_is_no_array_is_named(self, observation, cause):
        env = envs.Counter()
        env.observe = lambda: observation
        with self.assertRaisesRegex(ValueError, f"Environment 0: The observation.*{cause}"):
            batch_env.BatchEnv([env]).reset()

    @parameterized.parameters(Mode.NEXT_STEP, Mode.SAME_STEP)
    def test_a_vector_environments_list_of_infos_reads_as_its_dict_does(self, mode):
        inner = gym.vector.SyncVectorEnv([envs.Counter] * 2, autoreset_mode=mode)
        env = batch_env.BatchEnv.from_vector_env(gym.wrappers.vector.DictInfoToList(inner))
        batch = collect(env, policies.make_policy(env), 2, keep_infos=True).batch
        self.assertEqual(batch.infos, ([{"time": 1}, {"time": 2}, {"time": 3}],) * 2)
        self.assertEqual(batch.final_observations.tolist(), [[3], [3]])


class SeedsTest(parameterized.TestCase):
    class Inherited:
        """As under gym 0.21, whose base class has a seed method that does nothing."""

        observation_space, action_space = gym.spaces.Box(0.0, 99.0, (1,)), gym.spaces.Discrete(2)
        step = None

        def __init__(self):
            self.np_random = np.random.RandomState()

        def seed(self, seed=None):
            return

        def reset(self):
            return np.float32([self.np_random.randint(9) + self.np_random.rand()])

    class Dropping(envs.AnySpaces):
        def reset(self, **kwargs):
            return super().reset()

    class Forgetting(envs.AnySpaces):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    @parameterized.parameters(Inherited, Dropping, Forgetting)
    def test_an_environment_that_drops_its_seed_is_seeded_all_the_same(self, source):
        env = make(source, 2)
        first, other, again = (env.reset(seed=seed) for seed in (0, 1, 0))
        np.testing.assert_array_equal(first, again)
        self.assertFalse(np.isin(first, other).any())


class MakingTest(parameterized.TestCase):
    @parameterized.parameters(
        (functools.partial(gym.make, "Pendulum-v1"), {"max_episode_steps": 400}),
        ("Pendulum-v1", {"env_kwargs": {"max_episode_steps": 400, "disable_env_checker": True}}),
        ("Pendulum-v1", {"env_kwargs": {"max_episode_steps": 400}, "backend": "tensorflow"}),
    )
    @pytest.mark.slow
    def test_a_time_limit_replaces_the_registered_one(self, source, options):
        self.assertEqual(lengths(make(source, 2, **options)), [400, 400])

    def test_the_limit_may_be_lifted_as_in_gym_make_but_not_given_twice(self):
        env = make("Pendulum-v1", env_kwargs={"max_episode_steps": -1})
        self.assertEqual(lengths(env, 1, max_steps=300), [300])
        with self.assertRaisesRegex(ValueError, "only once"):
            make("Pendulum-v1", max_episode_steps=3, env_kwargs={"max_episode_steps": 4})

    def test_env_kwargs_are_shared_as_in_gym_make_and_the_docstring_gives_the_cure(self):
        first, second = make(envs.CoinLength, 2, env_kwargs={"lengths": [1]})
        self.assertIs(first.lengths, second.lengths)
        self.assertRegex(" ".join(make.__doc__.split()), "values are not copied.*pass a function")

    def test_a_serial_batch_can_be_pickled_in_mid_episode(self):
        env = wrappers.ScaleReward(make(envs.Counter), 2)
        env.reset()
        env.step([0])
        self.assertEqual(cloudpickle.loads(cloudpickle.dumps(env)).step([0])[:2], (2, 2))

    @pytest.mark.slow
    def test_an_entry_point_in_the_main_script_reaches_the_workers(self):
        script = """if True:
            import gymnasium as gym
            from rollgrad import batch_env
            from tests import envs
            class Mine(envs.Counter): pass
            gym.register("Mine-v0", "__main__:Mine", kwargs={"length": 7})
            with batch_env.make_batch_env("Mine-v0", backend="process") as env: print(env.length)
        """
        self.assertEqual(subprocess.check_output([sys.executable, "-c", script]), b"7\n")

    @parameterized.parameters(
        (lambda env, _: make("CartPole-v1", 10**9), "n_envs"),
        (lambda env, _: make("CartPole-v1", backend="process", n_workers=10**6), "n_workers"),
        (lambda env, _: wrappers.FrameStack(env, 10**9), "n_frames"),
        (lambda env, _: policies.make_policy(env, hidden_sizes=[10**9]), "hidden_sizes"),
        (lambda env, policy: collect(env, policy, 10**12), "n_trajectories"),
        (lambda env, policy: evaluation.evaluate_policy(policy, env, 10**12), "n_episodes"),
        (lambda env, policy: datasets.collect(env, policy, n_steps=10**15), "n_steps"),
        (lambda env, policy: training.train(env, policy, eval_episodes=10**12), "eval_episodes"),
    )
    def test_an_impossible_size_is_refused_with_its_limit(self, ask, name):
        env = make(envs.Counter)
        with self.assertRaisesRegex(ValueError, f"{name} is [\\d,]+, but the limit is"):
            ask(env, policies.make_policy(env))


@pytest.mark.extras
class OtherLibrariesTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_an_atari_id_of_the_old_form_needs_no_import(self):
        script = (
            "from rollgrad import batch_env; print(batch_env.make_batch_env('Pong-v4').spec.id)"
        )
        self.assertEqual(subprocess.check_output([sys.executable, "-c", script]), b"Pong-v4\n")

    def test_set_attr_reaches_through_pettingzoos_conversion(self):
        from mpe2 import simple_spread_v4

        env = make(simple_spread_v4.parallel_env)
        env.set_attr("max_cycles", 5)
        self.assertEqual(lengths(env, 3), [5, 5, 5])

    @pytest.mark.slow
    def test_ales_vector_environment_keeps_its_infos_when_a_slot_ends(self):
        from ale_py.vector_env import AtariVectorEnv

        inner = AtariVectorEnv("breakout", 2, autoreset_mode="SameStep", episodic_life=True)
        with batch_env.BatchEnv.from_vector_env(inner) as env:
            env.reset(seed=0)
            while not (step := env.advance([1, 2])).terminated.any():
                pass
        for info in step.infos:
            self.assertIn("lives", info)
            self.assertNotIn("final_obs", info)

    def test_envpool_refuses_lives_and_keeps_a_time_limit_and_renders(self):
        with self.assertRaisesRegex(ValueError, "cannot honour episodic_life"):
            make("Breakout-v5", backend="envpool", env_kwargs={"episodic_life": True})
        with make("CliffWalking-v0", 2, backend="envpool", max_episode_steps=7) as env:
            self.assertEqual(lengths(env, 3), [7, 7, 7])
            with self.assertRaisesRegex(ValueError, "render_mode"):
                env.render()
        with make(
            "CartPole-v1", 2, backend="envpool", env_kwargs={"render_mode": "rgb_array"}
        ) as env:
            env.reset()
            for _ in range(5):
                env.step([0, 1])
            first, second = env.render()
        self.assertEqual(first.shape, (400, 600, 3))
        self.assertTrue((first != second).any())
