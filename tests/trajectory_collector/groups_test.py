"""Several episodes from one start, and reset options for each start."""

import gymnasium as gym
import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies

from rollgrad import batch_env, native_envs, policies, rl_utils, trajectory_batch_stats
from rollgrad.trajectory_collector import Collector, EpisodeBatch, collect_trajectories
from tests import envs

OPTIONS = [{"path": [10.0]}, None, {"path": [30.0]}]


class Drift(native_envs.NativeEnv):
    """It moves by its noise alone, and pays the action."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)
    max_episode_steps, noise_size, reset_noise_size = 6, 1, 1

    def reset_from_noise(self, noise, options=None):
        return noise + (options["path"].pop() if options else 0)

    def step(self, states, actions, noise):
        return states + noise, tf.cast(actions, tf.float32), states[:, 0] < 0


def in_graph(collector, function, *arguments, **options):
    collect = lambda seed: function(collector.episodes(*arguments, seed=seed, **options))  # noqa: E731
    return tf.function(collect)(tf.constant([0, 1]))


class GroupsTest(parameterized.TestCase):
    def collector(self, source="CartPole-v1", n_slots=3, backend="serial", **options):
        env = self.enter_context(batch_env.make_batch_env(source, n_slots, backend=backend))
        policy = policies.make_policy(env)
        for variable in policy.trainable_variables:
            variable.assign(0 * variable)
        return Collector(env, policy, **options)

    def test_a_group_starts_as_its_first_episode_would_and_acts_by_itself(self):
        plain = self.collector(seed=0).act(16)
        collector = self.collector(seed=0)
        for first in (0, 8):
            batch = collector.act(8, group_size=4)
            np.testing.assert_array_equal(batch.groups, [0, 0, 0, 0, 1, 1, 1, 1])
            expected = plain.observations[0, [first] * 4 + [first + 4] * 4]
            np.testing.assert_array_equal(batch.observations[0], expected)
            np.testing.assert_array_equal(batch.actions[:8], plain.actions[:8, first : first + 8])
        self.assertIsNone(plain.groups)

    @hypothesis.given(*[strategies.integers(1, 4)] * 3)
    @hypothesis.settings(max_examples=15, deadline=None, derandomize=True)
    def test_any_batch_gives_one_start_to_each_group(self, n_slots, n_groups, size):
        batch = self.collector(n_slots=n_slots).act(n_groups * size, seed=0, group_size=size)
        starts = batch.observations[0].reshape(n_groups, size, -1)
        np.testing.assert_array_equal(starts, starts[:, :1].repeat(size, axis=1))
        self.assertLen(np.unique(starts[:, 0], axis=0), n_groups)

    def test_a_group_that_does_not_share_its_start_is_warned_of(self):
        class Unseeded(envs.Counter):
            def reset(self, *, seed=None, options=None):
                observation, info = super().reset(seed=seed)
                return 0 * observation + np.float32(np.random.random()), info  # noqa: NPY002

        with self.assertWarnsRegex(UserWarning, "same reset seed, but different first obs"):
            self.collector(Unseeded).act(4, group_size=2)

    @parameterized.parameters(
        ("serial", 5, "parent"), ("process", 4, "workers"), ("tensorflow", 2, "parent")
    )
    @pytest.mark.slow
    def test_the_episodes_are_the_same_on_each_backend(self, backend, n_slots, scoring):
        expected = self.collector().act(9, seed=1, group_size=3)
        collector = self.collector(n_slots=n_slots, backend=backend, scoring=scoring)
        result = collector.episodes(9, seed=1, group_size=3)
        np.testing.assert_allclose(result.batch.observations, expected.observations, atol=1e-4)
        np.testing.assert_array_equal(result.masks.groups, [0, 0, 0, 1, 1, 1, 2, 2, 2])

    @parameterized.product(backend=("serial", "process"), group_size=(1, 2))
    @pytest.mark.slow
    def test_each_environment_gets_its_own_copy_of_its_options(self, backend, group_size):
        class Placed(envs.Counter):
            def reset(self, *, seed=None, options=None):
                observation, info = super().reset(seed=seed)
                return 0 * observation + (options["path"].pop() if options else 0), info

        env = self.enter_context(batch_env.make_batch_env(Placed, 3 * group_size, backend=backend))
        policy = policies.make_policy(env)
        result = collect_trajectories(env, policy, group_size=group_size, options=OPTIONS)
        expected = np.repeat([10, 0, 30], group_size)
        np.testing.assert_array_equal(result.batch.observations[0, :, 0], expected)

    @parameterized.parameters("xla", "numpy", "in a graph")
    @pytest.mark.slow
    def test_a_native_group_shares_its_options_and_its_noise(self, actor):
        options = {"group_size": 8, "options": OPTIONS}
        read = lambda result: (result.batch.observations, result.batch.actions)  # noqa: E731
        if actor == "in a graph":
            found = in_graph(self.collector(Drift, 3, "tensorflow"), read, 24, **options)
        else:
            collector = self.collector(Drift, 3, "tensorflow", actor=actor, seed=0)
            found = read(collector.episodes(24, **options))
        seen, actions = (np.array(each)[:6].reshape(6, 3, 8) for each in found)
        np.testing.assert_array_equal(np.floor(seen[0, :, 0]), [10, 0, 30])
        self.assertFalse(np.ptp(seen, axis=2).any())
        self.assertTrue(np.ptp(np.diff(seen, axis=0), axis=1).all())
        self.assertTrue(np.ptp(actions, axis=2).any(axis=0).all())

    @pytest.mark.slow
    def test_in_a_graph_the_groups_follow_slices_and_casts(self):
        def baseline(result):
            masks = tf.cast(result.masks[:1], tf.bool)[:, 1:]
            return rl_utils.leave_one_out_baseline([[1.0, 2, 4, 8, 16]], masks)

        found = in_graph(self.collector(Drift, 3, "tensorflow"), baseline, 6, group_size=3)
        np.testing.assert_array_equal(found, [[2, 1, 12, 10, 6]])

    def test_the_masks_bring_the_groups_to_baselines_and_standard_errors(self):
        batch = self.collector().act(6, group_size=3)
        found = rl_utils.leave_one_out_baseline([[1.0, 2, 4, 8, 16]], batch.masks[:1, 1:])
        np.testing.assert_array_equal(found, [[2, 1, 12, 10, 6]])
        # The groups' means are 2 and 8.
        summary = trajectory_batch_stats.reward_summaries([[1, 2, 3, 7, 8, 9]], batch.masks[:1])
        self.assertAlmostEqual(summary["stderr_trajectory_reward"], 3)

    def test_groups_follow_selections_and_stay_apart_when_joined(self):
        batch = self.collector().act(4, group_size=2)
        joined = EpisodeBatch.concatenate([batch[1:], batch])
        np.testing.assert_array_equal(joined.groups, [0, 1, 1, 2, 2, 3, 3])

    @pytest.mark.slow
    @pytest.mark.extras
    def test_a_group_of_a_multi_agent_task_is_made_of_worlds(self):
        from mpe2 import simple_spread_v4

        collector = self.collector(simple_spread_v4.parallel_env, 3)
        batch = collector.act(12, group_size=2)
        seen = batch.observations[0].reshape(2, 2, -1)
        np.testing.assert_array_equal(seen[:, 0], seen[:, 1])
        self.assertFalse(np.array_equal(*seen))
        found = rl_utils.leave_one_out_baseline([np.arange(12.0)], batch.masks[:1])
        np.testing.assert_array_equal(found[0], np.repeat([4, 1, 10, 7], 3))
        with self.assertRaisesRegex(ValueError, "group_size=2 times the 3 agents.*Ask for 12"):
            collector.act(8, group_size=2)

    @parameterized.parameters(
        ({"group_size": 4}, ValueError, "6 episodes are no multiple of group_size=4. Ask for 8"),
        ({"group_size": 0}, ValueError, "group_size"),
        ({"group_size": 3, "options": [{}] * 6}, ValueError, "needs 2: one for each group"),
        ({"options": [{}]}, ValueError, "needs 6: one for each episode"),
        ({"options": {"map": 3}}, TypeError, "options must be a list"),
    )
    def test_bad_arguments_are_refused(self, options, error, text):
        with self.assertRaisesRegex(error, text):
            self.collector().act(6, **options)

    def test_a_batch_that_cannot_start_each_episode_as_asked_refuses(self):
        vectorised = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
        env = self.enter_context(batch_env.BatchEnv.from_vector_env(vectorised))
        collector = Collector(env, policies.make_policy(env))
        with self.assertRaisesRegex(ValueError, "cannot give each episode its own"):
            collector.act(group_size=2)
        with self.assertRaisesRegex(ValueError, "all its members with the same options"):
            collector.act(options=[{"low": 0}, {}])
        native = self.collector(backend="tensorflow", actor="numpy")
        with self.assertRaisesRegex(ValueError, "CartPole.reset takes no options"):
            native.act(1, options=[{"low": 0}])
