"""What a user changes through a batch takes effect, or is refused by name."""

import re

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized
from gymnasium import spaces
from gymnasium.spaces import Discrete

from rollgrad import batch_env, policies, wrappers
from rollgrad.trajectory_collector import Collector
from tests import envs
from tests.tiny import pay


def make(space, **options):
    kwargs = {"action_space": space}
    return batch_env.make_batch_env(envs.Reconfigured, 2, env_kwargs=kwargs, **options)


def actions_of(env, policy=None):
    return Collector(env, policy or policies.make_policy(env), seed=0).act().packed.actions


class ActionSpaceTest(parameterized.TestCase):
    def assert_follows(self, env):
        env.env_method("configure", Discrete(5))
        env.reset()
        self.assertEqual(env.action_space, Discrete(5))
        env.step([4, 4])
        self.assertEqual(set(actions_of(env)), set(range(5)))
        wide = policies.make_policy(env)
        env.env_method("configure", Discrete(2))
        with self.assertRaisesRegex(ValueError, r"was Discrete\(5\), but is now Discrete\(2\)"):
            actions_of(env, wide)
        with self.assertRaisesRegex(ValueError, r"space Discrete\(2\).* is for Discrete\(5\)"):
            actions_of(env, wide)
        self.assertEqual(set(actions_of(env)), {0, 1})

    def test_actions_come_from_the_space_that_the_environment_has_now(self):
        self.assert_follows(wrappers.FrameStack(make(Discrete(2)), 2))

    def test_so_they_do_in_a_joined_batch_and_in_a_vector_environment(self):
        def one():
            return envs.Reconfigured(Discrete(2))

        parts = [batch_env.BatchEnv([one]) for _ in "ab"]
        self.assert_follows(batch_env.BatchEnv.concatenate(parts))
        self.assert_follows(batch_env.BatchEnv.from_vector_env(gym.vector.SyncVectorEnv([one] * 2)))

    @pytest.mark.slow
    def test_so_they_do_in_workers(self):
        self.assert_follows(self.enter_context(make(Discrete(2), backend="process", n_workers=2)))

    @parameterized.parameters(
        (spaces.Box(-1, 1, (1,)), spaces.Box(0, 0.5, (1,))),
        (spaces.MultiDiscrete([3, 3]), spaces.MultiDiscrete([3, 2])),
        (Discrete(2), Discrete(2, start=1)),
        (spaces.Dict(a=Discrete(3)), spaces.Dict(a=Discrete(2))),
    )
    def test_an_older_collector_names_both_spaces_and_a_new_one_fits(self, old, new):
        env = make(old)
        collector = Collector(env, policies.make_policy(env))
        env.env_method("configure", new, at_once=True)
        with self.assertRaisesRegex(ValueError, re.escape(f"was {old}, but is now {new}")):
            collector.act()
        self.assertEqual(Collector(env, policies.make_policy(env)).act().n_steps, 80)

    def test_a_space_that_is_changed_in_place_is_noticed(self):
        env = make(Discrete(5))
        env[0].action_space.n = np.int64(2)
        with self.assertRaisesRegex(ValueError, r"was Discrete\(5\), but is now Discrete\(2\)"):
            actions_of(env)

    def test_environments_that_come_to_differ_are_refused(self):
        env = make(Discrete(2))
        env.env_method("configure", Discrete(5), indices=[1])
        with self.assertRaisesRegex(ValueError, "all environments of the batch the same"):
            env.reset()


class WritesTest(parameterized.TestCase):
    @parameterized.parameters((lambda env: env,), (wrappers.EpisodeMonitor,))
    def test_a_write_that_the_environments_would_not_see_points_to_set_attr(self, wrap):
        env = wrap(pay(5))
        with self.assertRaisesRegex(AttributeError, r"set_attr\('length', value\)"):
            env.length = 3
        self.assertEqual(env.length, 5)

    def test_a_wrapper_sets_its_own_attributes_but_not_those_of_one_inside_it(self):
        class Shortened(wrappers.BatchWrapper):
            def __init__(self, env):
                super().__init__(env)
                self.length = 2

        inner = Shortened(pay(5))
        inner.length = 3
        self.assertEqual((inner.length, inner.get_attr("length")), (3, [5]))
        with self.assertRaisesRegex(AttributeError, "belongs to the Shortened inside"):
            wrappers.CheckFinite(inner).length = 4

    def test_a_name_that_some_environment_lacks_is_refused_and_set_on_none(self):
        env = pay(5, n_slots=2)
        with self.assertRaisesRegex(AttributeError, "No layer of Pay has an attribute 'lenght'"):
            env.set_attr("lenght", 3)
        env[0].bonus = 0
        with self.assertRaisesRegex(AttributeError, "'bonus'"):
            env.set_attr("bonus", 1)
        self.assertEqual(env[0].bonus, 0)


@pytest.mark.extras
class EnvPoolTest(parameterized.TestCase):
    def test_a_terminal_state_on_the_last_step_is_terminated(self):
        with batch_env.make_batch_env(
            "CartPole-v1", 32, backend="envpool", seed=0, max_episode_steps=9
        ) as env:
            env.reset()
            *_, last = (env.advance(np.ones(32, int)) for _ in range(9))
        has_fallen = np.abs(last.obs[:, 2]) > 0.20944
        self.assertEqual((has_fallen & last.live).sum(), 14)
        np.testing.assert_array_equal(last.terminated, has_fallen)
        np.testing.assert_array_equal(last.truncated, last.live)

    @parameterized.parameters((5, 1 - 0.9 * 5 / 5), (None, 1 - 0.9 * 5 / 100))
    def test_minigrids_pay_is_that_of_the_limit_that_was_asked_for(self, limit, expected):
        options = {"backend": "envpool", "max_episode_steps": limit}
        with batch_env.make_batch_env("MiniGrid-Empty-5x5-v0", **options) as env:
            env.reset()
            *_, last = (env.advance([action]) for action in (2, 2, 1, 2, 2))
        self.assertTrue(last.terminated[0])
        self.assertAlmostEqual(last.rewards[0], expected, 6)

    def test_a_tasks_own_limit_still_truncates(self):
        with batch_env.make_batch_env("Pendulum-v1", backend="envpool") as env:
            batch = Collector(env, policies.make_policy(env)).act()
        self.assertEqual((*batch.lengths, *batch.terminated, *batch.truncated), (200, False, True))
