"""A loaded run's environments have what its factory set, and nothing else of the old ones."""

import datetime
import itertools
import os
import time
import types
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, training
from tests import envs
from tests.training.seeds_and_stops_test import train


class Simulator(envs.Counter):
    handles, clock = itertools.count(), str

    def __init__(self, size=1):
        super().__init__()
        self.client, self.owner = next(self.handles), os.getpid()
        self.friction, self.area = np.random.default_rng().random(), size**2
        self.config, self.walls = types.SimpleNamespace(wind=0.0), np.zeros(2)
        self.began = self.end = self.clock()
        self.shaping, self.terrain = abs, np.zeros(10**5)


gym.register("Simulator-v0", Simulator)


def made(env_id="Simulator-v0", **settings):
    env = gym.make(env_id, max_episode_steps=3)
    vars(env.unwrapped).update(settings)
    return env


def windy():
    env = made(walls=np.ones(2), friction=0.5)
    env.unwrapped.config.wind = 2.0
    return env


def played():
    env = made(reward=2.0)
    env.reset(seed=0)
    env.step(0)
    return env


def weightless(env=None):
    env = env or gym.make("Pendulum-v1", max_episode_steps=3)
    env.unwrapped.g = 0.0
    return env


def pendulums(*gravities):
    return [lambda g=g: made("Pendulum-v1", g=g) for g in gravities]


class FactoryTest(parameterized.TestCase):
    def save(self, env):
        self.out = self.create_tempdir().full_path
        with env:
            train(env, iterations=1, n_trajectories=2, max_steps=3, out=self.out)

    def load(self, n_envs=3, **options):
        return self.enter_context(training.load_run(self.out, n_envs=n_envs, **options)).env

    @parameterized.parameters(
        (lambda: batch_env.make_batch_env(weightless, 1), [0, 0, 0]),
        (lambda: batch_env.make_batch_env("Pendulum-v1", 2, wrappers=[weightless]), [0, 0, 0]),
        (lambda: batch_env.BatchEnv(pendulums(10.0, 2.0)), [10, 2, 10]),
        (lambda: batch_env.BatchEnv([each() for each in pendulums(1.0, 2.0)]), [1, 2, 1]),
    )
    def test_what_a_factory_or_the_caller_set_is_set_again(self, make_env, expected):
        self.save(make_env())
        self.assertEqual(self.load().get_attr("g"), expected)

    @pytest.mark.slow
    def test_also_from_and_to_workers_whose_handles_are_their_own(self):
        self.save(batch_env.make_batch_env(windy, 2, backend="process", n_workers=2))
        env = self.load(2, backend="process", n_workers=1)
        np.testing.assert_equal(env.get_attr("walls"), np.ones((2, 2)))
        self.assertEqual(env.get_attr("client"), [0, 1])
        self.assertEqual(env.get_attr("owner"), env.batch_core.apply(None, lambda _: os.getpid()))

    def test_set_attr_comes_after_the_factory_and_the_caller_last(self):
        env = batch_env.make_batch_env(weightless, 2)
        env.set_attr("g", 1.0, indices=1)
        self.save(env)
        self.assertEqual(self.load().get_attr("g"), [0, 1, 0])
        self.assertEqual(self.load(env_kwargs={"g": 5.0}).get_attr("g"), [5, 5, 5])

    def test_arrays_configurations_and_fixed_draws_count_and_new_arguments_take_effect(self):
        self.save(batch_env.make_batch_env(windy, 2))
        env = self.load(1, env_kwargs={"size": 3})[0].unwrapped
        found = env.walls.tolist(), env.config.wind, env.friction, env.area
        self.assertEqual(found, ([1, 1], 2, 0.5, 9))

    @parameterized.parameters((made, 1, 1), (made, 2, 1), (played, 2, 2))
    def test_episodes_draws_and_handles_are_no_settings(self, factory, n_slots, reward):
        before = next(Simulator.handles)
        self.save(batch_env.make_batch_env(factory, n_slots))
        after = next(Simulator.handles)
        self.assertEqual(after - before - 1, n_slots)  # Training made no other copy.
        env = self.load()
        self.assertEqual(env.get_attr("client"), [after + 1, after + 2, after + 3])
        self.assertLen(set(env.get_attr("friction")), 3)
        found = [env.get_attr(name, 0)[0] for name in ("time", "n_resets", "actions", "reward")]
        self.assertEqual(found, [0, 0, [], reward])

    @parameterized.parameters(
        ("shaping", lambda reward: 0), ("config", object()), ("terrain", np.ones(10**5))
    )
    def test_what_no_file_can_hold_is_named(self, name, value):
        self.save(batch_env.make_batch_env(lambda: made(**{name: value}), 2))
        with self.assertRaisesRegex(ValueError, f"{name} was set.*a batch"):
            self.load()
        self.assertLen(self.load(None, env=batch_env.make_batch_env(made, 1)), 1)

    @parameterized.parameters(
        lambda: time.strftime("logs/%Y%m%d-%H%M%S"),
        lambda: time.strftime("%d.%m.%Y"),
        lambda: time.strftime("%b%d_%H-%M-%S"),
        lambda: f"run-{int(time.time())}.csv",
        lambda: int(time.time() * 1000),
        time.asctime,
        datetime.date.today,
    )
    def test_a_constructors_timestamp_is_no_setting_but_a_factorys_date_is(self, now):
        today = time.strftime("prices-%Y-%m-%d.csv")
        with mock.patch.object(Simulator, "clock", staticmethod(now)):
            self.save(batch_env.make_batch_env(lambda: made(data=today, end="2020-02-03"), 2))
        with mock.patch.object(Simulator, "clock", staticmethod(lambda: f"later, {today}")):
            env = self.load(1)[0].unwrapped
        self.assertEqual((env.began, env.data, env.end), (f"later, {today}", today, "2020-02-03"))

    def test_what_was_in_memory_before_a_buffer_of_frames_is_no_setting(self):
        self.save(batch_env.make_batch_env(lambda: made(obs_buffer=np.ones(10**5)), 2))
        self.assertEmpty(self.load(1).batch_core.changes().settings)

    @pytest.mark.extras
    def test_the_physics_of_a_mujoco_model_are_set_again(self):
        def on_the_moon():
            env = gym.make("Hopper-v5")
            env.unwrapped.model.opt.gravity[2], env.unwrapped.model.body_mass[1] = -1.6, 7.0
            return env

        self.save(batch_env.make_batch_env(on_the_moon, 1))
        model = self.load(1)[0].unwrapped.model
        self.assertEqual((model.opt.gravity[2], model.body_mass[1]), (-1.6, 7.0))

    def test_a_new_argument_alone_makes_no_other_copies(self):
        self.save(batch_env.make_batch_env(lambda: gym.make("Pendulum-v1"), 1))
        with mock.patch.object(gym, "make", wraps=gym.make) as make:
            self.load(1, env_kwargs={"render_mode": "rgb_array"})
        self.assertEqual(make.call_count, 1)

    @parameterized.parameters("HalfCheetah-v5", "CartPole-v1", "Taxi-v4", "FrozenLake-v1")
    @pytest.mark.extras
    def test_an_ordinary_factory_has_set_nothing(self, env_id):
        self.save(batch_env.make_batch_env(lambda: gym.make(env_id, render_mode="rgb_array"), 2))
        self.assertEmpty(self.load(1).batch_core.changes().settings)
