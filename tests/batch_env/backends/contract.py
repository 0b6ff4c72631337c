"""What every backend promises. A test class for each mixes this in."""

import functools
import warnings

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

from rollgrad import batch_env, policies, trajectory_collector
from rollgrad._support import global_random, trees
from tests import envs
from tests.trajectory_collector import fragments

collect = trajectory_collector.repeat_collect_trajectories


def cartpole_policy(**options):
    return policies.make_policy(gym.make("CartPole-v1"), **options)


@functools.cache
def recurrent_policy():
    """Shared by the backends, so that it is traced and converted once."""
    global_random.seed(0)
    return cartpole_policy(recurrent="gru", recurrent_size=3)


def assert_same_episodes(found, expected, atol=1e-5):
    def arrays(batch):
        steps = batch.packed.columns() | {"infos": None}  # They hold no numbers to compare.
        return steps, batch.final_observations, batch.terminated, batch.truncated

    np.testing.assert_array_equal(found.lengths, expected.lengths)
    np.testing.assert_array_equal(found.worlds, expected.worlds)
    pairs = zip(trees.leaves(arrays(found)), trees.leaves(arrays(expected)), strict=True)
    for ours, theirs in pairs:
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, atol=atol, rtol=1e-5)


class BackendContract:
    """Needs `make(env_id, n_envs, **options)`, which the class may replace."""

    options = {}
    takes_seeds = True
    seeds_like_serial = True

    def make(self, env, n_envs, **options):
        batch = batch_env.make_batch_env(env, n_envs, **self.options, **options)
        self.addCleanup(batch.close)
        return batch

    def test_stepping_by_hand_never_revives_an_episode(self):
        env = self.make("CartPole-v1", 5)
        with self.assertRaisesRegex(ValueError, "reset"):
            env.step([0] * 5)
        before = env.reset()
        self.assertEqual((before.shape, before.dtype), ((5, 4), np.float32))
        self.assertLen(np.unique(before[:, 0]), 5)
        ended = np.zeros(5, bool)
        for time in range(60):
            # Slot 0 balances longer than those that always push one way.
            step = env.advance([time % 2, 0, 0, 1, 1])
            np.testing.assert_array_equal(step.live, ~ended)
            np.testing.assert_array_equal(step.rewards, ~ended)
            np.testing.assert_array_equal((step.obs == before).all(axis=1), ended)
            self.assertTrue(step.terminated[ended].all())
            before, ended = step.obs, step.terminated
        self.assertTrue(ended[1:].all())
        self.assertTrue((np.abs(before[1:, 2]) > 0.2).all(), "Not the final observations.")

    def test_collected_episodes_follow_the_dynamics(self):
        result = collect(self.make("CartPole-v1", 4), cartpole_policy(), 11, max_steps=20)
        batch = result.batch
        self.assertLen(batch, 11)
        np.testing.assert_array_equal(result.rewards, result.masks)
        reference = gym.make("CartPole-v1").unwrapped
        for episode, length in enumerate(batch.lengths):
            seen = [*batch.observations[:length, episode], batch.final_observations[episode]]
            self.assertLessEqual(np.abs(seen[0]).max(), 0.05)
            reference.reset()
            for time in range(length):
                reference.state = seen[time].astype(float)
                after, _, terminated, *_ = reference.step(batch.actions[time, episode])
                np.testing.assert_allclose(seen[time + 1], after, atol=1e-5)
                self.assertEqual(terminated, time == length - 1 and batch.terminated[episode])
        np.testing.assert_array_equal(batch.truncated, ~batch.terminated)
        self.assertTrue((batch.lengths[batch.truncated] == 20).all())

    def test_time_limit_is_truncation(self):
        env = self.make("Pendulum-v1", 3, max_episode_steps=4)
        batch = collect(env, policies.NormalPolicyFixedStd(1, 0.5), 2).batch
        self.assertEqual(batch.lengths.tolist(), [4, 4])
        self.assertEqual((batch.truncated.all(), batch.terminated.any()), (True, False))

    def test_seeded_batch_repeats_its_sequence_of_new_episodes(self):
        policy = cartpole_policy()
        first, second = (
            [collect(env, policy, 5).batch for _ in range(2)]
            for env in (self.make("CartPole-v1", 5, seed=7) for _ in range(2))
        )
        for ours, theirs in zip(first, second, strict=True):
            assert_same_episodes(ours, theirs, atol=0)
        self.assertFalse(np.isin(first[0].observations[0], first[1].observations[0]).any())

    def test_seed_decides_the_episodes(self):
        env, policy = self.make("CartPole-v1", 4), cartpole_policy(hidden_sizes=(4,))
        with warnings.catch_warnings(action="error", category=UserWarning):
            one, two, again = (collect(env, policy, 9, seed=seed).batch for seed in (1, 2, 1))
        assert_same_episodes(one, again, atol=0)
        self.assertFalse(np.isin(one.observations[0], two.observations[0]).any())
        if self.seeds_like_serial:
            serial = batch_env.make_batch_env("CartPole-v1", 1)
            assert_same_episodes(one, collect(serial, policy, 9, seed=1).batch, atol=1e-3)

    def test_segments_carry_on_and_give_the_serial_stream(self):
        policy, cuts = cartpole_policy(hidden_sizes=(4,)), (7, 1, 20)

        def stream(env, seed):
            collector = trajectory_collector.Collector(env, policy, seed=seed, max_steps=18)
            return [collector.segments(n_steps).batch for n_steps in cuts]

        batches = stream(self.make("CartPole-v1", 3), 1 if self.takes_seeds else None)
        self.assertGreaterEqual(len(fragments.ended_episodes(batches)), 3)
        if self.seeds_like_serial:  # The others can only reset all their slots together.
            self.assertEqual([each.n_steps for each in batches], [3 * n for n in cuts])
        if self.seeds_like_serial and self.takes_seeds:
            serial = stream(batch_env.make_batch_env("CartPole-v1", 3), 1)
            fragments.assert_same_segments(batches, serial, atol=1e-3)

    @pytest.mark.slow
    def test_gradient_equals_per_step_taping_for_a_recurrent_policy(self):
        policy, gradients = recurrent_policy(), []
        for actor in ("auto", "taped"):
            env = self.make("CartPole-v1", 3, seed=0)
            with tf.GradientTape() as tape:
                total = tf.reduce_sum(collect(env, policy, 3, max_steps=12, actor=actor).log_probs)
            gradients.append(tape.gradient(total, policy.output_layer.kernel))
        np.testing.assert_allclose(*gradients, rtol=1e-4, atol=1e-6)

    def test_next_collection_acts_with_new_values(self):
        env = self.make("Pendulum-v1", 4, seed=0)
        policy = policies.NormalPolicyFixedStd(1, 1.0, {"kernel_initializer": "zeros"})

        def actions():
            return collect(env, policy, 4, max_steps=50).batch.actions

        self.assertBetween(actions().std(), 0.8, 1.2)
        policy.set_std(0.01)
        self.assertBetween(actions().std(), 0.008, 0.012)
        policy.output_layer.bias.assign([1.5])
        self.assertBetween(actions().mean(), 1.49, 1.51)
        with policy.evaluation_mode():
            np.testing.assert_array_equal(actions(), 1.5)
        self.assertBetween(actions().std(), 0.008, 0.012)

    def test_step_after_close_is_an_error_and_closing_twice_is_not(self):
        with self.make("CartPole-v1", 2) as env:
            env.reset()
        env.close()
        with self.assertRaisesRegex(ValueError, "closed"):
            env.step([0, 0])


class OwnEnvironmentsContract(BackendContract):
    """For the backends that run the user's own Python environments."""

    def test_every_space_gives_the_serial_episodes(self):
        arguments = {"observation_space": envs.MIXED_SPACE, "action_space": envs.MIXED_SPACE}
        env = self.make(envs.AnySpaces, 4, env_kwargs=arguments)
        serial = batch_env.BatchEnv([envs.AnySpaces(**arguments)])
        policy = policies.make_policy(env)
        for n_episodes in (1, 9):
            found, expected = (collect(e, policy, n_episodes, seed=0).batch for e in (env, serial))
            assert_same_episodes(found, expected)

    def test_multi_agent_batch_gives_the_serial_episodes(self):
        env = self.make(envs.LeavingAgents, 3)
        serial, policy = batch_env.BatchEnv([envs.LeavingAgents]), policies.make_policy(env)
        found, expected = (collect(each, policy, 14, seed=0).batch for each in (env, serial))
        assert_same_episodes(found, expected)
        self.assertLen(np.unique(env.reset()[:, 1]), 3)

    def test_attributes_reach_the_innermost_environment(self):
        env = self.make("CartPole-v1", 3)
        env.set_attr("force_mag", 0.0, indices=[2])
        self.assertEqual(env.get_attr("force_mag", [2, 0]), [0.0, 10.0])
        self.assertEqual((env.force_mag, env[2].unwrapped.force_mag), (10.0, 0.0))
        self.assertEqual(env.env_is_wrapped(gym.wrappers.TimeLimit), [True] * 3)
        self.assertEqual(env.env_method("has_wrapper_attr", "tau", indices=1), [True])
        self.assertFalse(hasattr(env, "no_such_thing"))
        speeds = env.reset()[:, 1]
        pushed = env.step([1, 1, 1])[0][:, 1] - speeds
        np.testing.assert_allclose(pushed, [0.195, 0.195, 0], atol=0.01)

    def test_partial_reset_leaves_the_other_slots_alone(self):
        env = self.make(envs.Counter, 4)
        env.reset()
        env.step([0] * 4)
        np.testing.assert_array_equal(env.reset([3, 0], options={"a": 1}), [[0], [0]])
        self.assertEqual(env.reset_infos[3], {"options": {"a": 1}})
        observations, _, _, infos = env.step([0] * 4)
        self.assertEqual(observations[:, 0].tolist(), [1, 2, 2, 1])
        self.assertEqual([info["time"] for info in infos], [1, 2, 2, 1])

    def test_nan_names_the_environment_the_step_and_the_field(self):
        env = self.make(envs.GoesBad, 3)
        env.set_attr("field", "observation", 2)
        with self.assertRaisesRegex(
            batch_env.NonFiniteError, r"Environment 2 .*observation\['position'\].* step 2"
        ):
            collect(env, policies.make_policy(env), 3)
