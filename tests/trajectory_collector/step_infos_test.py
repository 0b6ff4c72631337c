"""Entries of each step's info, as columns of the record."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, native_envs, policies, wrappers
from rollgrad.trajectory_collector import Collector
from tests import envs


class Costly(envs.Counter):
    """An action costs its number. The vector is one buffer, which each step changes."""

    def __init__(self, later=None):
        super().__init__(length=3)
        self.vector, self.later = np.zeros(2), later

    def reset(self, **arguments):
        self.vector[:] = 0
        return super().reset(**arguments)

    def step(self, action):
        self.vector += 1, 10
        info = {"cost": int(action), "vector": self.vector}
        is_spoilt = self.later is not None and self.vector[0] == 2
        return *super().step(action)[:4], self.later if is_spoilt else info


class StepInfosTest(parameterized.TestCase):
    def collector(self, backend="serial", later=None, **options):
        env = batch_env.make_batch_env(Costly, 2, backend=backend, env_kwargs={"later": later})
        self.addCleanup(env.close)
        policy = policies.make_policy(env)
        return Collector(env, policy, seed=0, step_infos=["cost", "vector"], **options)

    @parameterized.parameters(("serial", "parent"), ("process", "parent"), ("process", "workers"))
    @pytest.mark.slow
    def test_each_step_has_its_own_entries(self, backend, scoring):
        collector = self.collector(backend, scoring=scoring)
        for batch in (collector.episodes(5).batch[1:], collector.segments(5).batch):
            np.testing.assert_array_equal(batch.step_infos["cost"], batch.actions)
            ages = (1 + np.arange(3))[:, None] * batch.masks
            np.testing.assert_array_equal(batch.step_infos["vector"], ages[..., None] * [1, 10])

    @parameterized.parameters(
        ({"other": 1}, r"Environment 0: step_infos names 'cost'.*only \['other'\]"),
        ({"cost": None}, r"info\['cost'\] is None"),
        ({"cost": "1.5"}, r"info\['cost'\] is '1.5'"),
        ({"cost": [1, 2]}, "numbers of one shape"),
    )
    def test_an_entry_that_is_missing_or_unfit_is_an_error(self, later, text):
        with self.assertRaisesRegex(ValueError, text):
            self.collector(later=later).act()


class NativeCostly(native_envs.NativeEnv):
    """As `Costly`, but choosing 1 also ends the episode from its second step on."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    max_episode_steps = 3

    def __init__(self, infos=None):
        self.infos = infos

    def reset_from_noise(self, noise):
        return tf.zeros((noise.shape[0], 1))

    def step(self, states, actions, noise):
        states += 1
        infos = {"cost": actions, "vector": states * [1, 10], "age": states[:, 0]}
        ends = (actions == 1) & (states[:, 0] > 1)
        return states, states[:, 0], ends, infos if self.infos is None else self.infos


class Listening(wrappers.BatchWrapper):
    info_keywords = ("age", "absent")

    def __init__(self, env):
        super().__init__(env)
        self.heard = []

    def episodes_ended(self, episodes):
        self.heard += episodes


@pytest.mark.slow
class NativeInfosTest(parameterized.TestCase):
    def collector(self, infos=None, step_infos=("cost", "vector"), **options):
        env = Listening(batch_env.make_batch_env(NativeCostly(infos), 4, backend="tensorflow"))
        return Collector(env, policies.make_policy(env), step_infos=step_infos, **options)

    def assert_entries(self, step_infos, actions, masks, heard):
        np.testing.assert_array_equal(step_infos["cost"], actions)
        ages = (1 + np.arange(len(masks)))[:, None] * masks
        np.testing.assert_array_equal(step_infos["vector"], ages[..., None] * [1, 10])
        self.assertEqual({each.length for each in heard}, {2, 3})
        for episode in heard:
            self.assertEqual(episode.info, {"age": episode.length, "absent": None})

    @parameterized.product(actor=("xla", "numpy"), unit=("episodes", "segments"))
    def test_they_reach_the_record_and_the_wrappers(self, actor, unit):
        collector = self.collector(actor=actor, seed=0, keep_infos=True, info_keywords=["age"])
        batch = getattr(collector, unit)(16).batch
        self.assert_entries(batch.step_infos, batch.actions, batch.masks, collector.env.heard)
        ages = np.where(batch.cut, np.nan, batch.lengths)
        np.testing.assert_array_equal(batch.final_infos["age"], ages)
        self.assertEqual([info["age"] for info in batch.infos[0]][:2], [1, 2])

    def test_inside_a_function_they_are_tensors(self):
        collector = self.collector(max_steps=5)

        @tf.function
        def collect(seed):
            batch = collector.episodes(16, seed=seed).batch
            return batch.step_infos, batch.actions, batch.masks

        found = tf.nest.map_structure(np.asarray, collect(tf.constant([0, 0])))
        self.assert_entries(*found, collector.env.heard)

    @parameterized.product(
        [
            {"infos": {}, "text": r"step_infos names 'cost', but a step's info has only \[\]"},
            {"infos": {"cost": 1.0}, "text": "gave the info 'cost' as 1.0.*first axis"},
            {"infos": False, "text": "may add a dict of infos"},
        ],
        actor=("xla", "numpy"),
    )
    def test_an_entry_that_is_missing_or_unfit_is_an_error(self, infos, text, actor):
        with self.assertRaisesRegex(ValueError, text):
            self.collector(infos, actor=actor).act()
