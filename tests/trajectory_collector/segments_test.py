import functools
import warnings
from unittest import mock

import gymnasium as gym
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import batch_env, evaluation, policies, testing, trajectory_collector, wrappers
from rollgrad._acting import replay
from rollgrad._support import global_random
from rollgrad.trajectory_collector import Collector
from tests import envs, own_policies
from tests.trajectory_collector import fragments
from tests.wrappers import helpers

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=4)
CUTS = st.lists(st.integers(1, 15), min_size=1, max_size=5)


class Wandering(envs.CoinLength):
    """Its observations and rewards depend on its seed and on all the actions so far."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, **arguments):
        self.place = 0.0
        return super().reset(**arguments)

    def step(self, action):
        self.place = 0.9 * self.place + np.sum(action) - self.np_random.random()
        self.reward = self.place
        return super().step(action)

    def observe(self):
        return np.float32([self.time / 10, self.place])


def wandering(n_slots, lengths=(3, 11), action_space=None, **options):
    env_kwargs = {"lengths": lengths, "action_space": action_space}
    return batch_env.make_batch_env(Wandering, n_slots, env_kwargs=env_kwargs, **options)


class RemembersFrom(policies.Policy):
    """Its first state is learned."""

    def __init__(self):
        super().__init__()
        self.cell, self.logits = keras.layers.SimpleRNNCell(3), keras.layers.Dense(2)
        self.first = self.add_weight((1, 3), "random_normal")

    def initial_state(self, batch_size):
        return tf.tile(10 * self.first, (batch_size, 1))

    def get_dist_and_state(self, features, state):
        hidden, (state,) = self.cell(features, [state])
        return own_policies.tfd.Categorical(self.logits(hidden)), state


@functools.cache
def shared(kind):
    global_random.seed(0)
    return RemembersFrom() if kind == "recurrent" else policies.make_policy(wandering(1))


def cut_up(env, policy, cuts, **options):
    collector = Collector(env, policy, seed=0, **options)
    return [collector.segments(n_steps).batch for n_steps in cuts]


class StreamTest(parameterized.TestCase):
    def test_fragments_by_hand(self):
        env = batch_env.BatchEnv([testing.ScriptedEnv([1, 2, 3], [4]), testing.ScriptedEnv(9)])
        collector = Collector(env, policies.make_policy(env), max_steps=6)
        collector.segments(2)
        rewards, _, masks, _ = result = collector.segments(5)
        batch = result.batch
        np.testing.assert_array_equal(rewards[:3, :3].T, [[3, 0, 0], [4, 0, 0], [1, 2, 3]])
        self.assertEqual(masks.sum(axis=0).tolist(), [1, 1, 3, 4, 1])
        self.assertEqual(batch.slots.tolist(), [0, 0, 0, 1, 1])
        self.assertEqual(batch.first_steps.tolist(), [2, 0, 0, 2, 0])
        self.assertEqual(batch.episode_returns.tolist(), [6, 4, 6, 6, 1])
        self.assertEqual(batch.terminated.tolist(), [True, True, True, False, False])
        self.assertEqual(batch.truncated.tolist(), [False, False, False, True, False])
        self.assertEqual(batch.cut.tolist(), [False, False, False, False, True])
        self.assertEqual(batch.final_observations[:, 0].tolist(), [3, 1, 3, 6, 1])

    @hypothesis.given(LENGTHS, st.integers(1, 4), CUTS, st.integers(1, 13))
    @pytest.mark.slow
    def test_fragments_join_into_the_episodes_of_an_uncut_stream(
        self, lengths, n_slots, cuts, max_steps
    ):
        policy, options = shared("dense"), {"max_steps": max_steps}
        batches = cut_up(wandering(n_slots, lengths), policy, cuts, **options)
        self.assertEqual([each.n_steps for each in batches], [n * n_slots for n in cuts])
        for batch in batches:  # The observation tells the age, so no column holds two episodes.
            times, columns = batch.step_indices
            ages = batch.first_steps[columns] + times
            np.testing.assert_allclose(batch.packed.observations[:, 0], ages / 10, rtol=1e-6)
        whole = Collector(wandering(1, lengths), policy, seed=0, **options).act
        n_ended = fragments.assert_join_into(batches, whole, n_slots)
        (uncut,) = cut_up(wandering(n_slots, lengths), policy, [sum(cuts)], **options)
        self.assertEqual(n_ended, (~uncut.cut).sum())

    @hypothesis.settings(max_examples=15)
    @hypothesis.given(LENGTHS, st.integers(1, 3), CUTS)
    @hypothesis.example([130, 7], 2, [45, 101])  # Long enough for the compiled scan.
    @pytest.mark.slow
    def test_a_recurrent_policy_scores_a_fragment_as_inside_its_episode(
        self, lengths, n_slots, cuts
    ):
        policy = shared("recurrent")
        batches = cut_up(wandering(n_slots, lengths), policy, cuts)
        numbers = np.concatenate([each.worlds for each in batches])
        whole = Collector(wandering(1, lengths), policy, seed=0).episodes(numbers.max() + 1)
        joined = trajectory_collector.EpisodeBatch.concatenate(batches)
        order = np.random.default_rng(0).permutation(len(joined))
        scored = trajectory_collector.score_trajectories(policy, joined[order])
        for column, number in enumerate(numbers[order]):
            first, length = scored.batch.first_steps[column], scored.batch.lengths[column]
            expected = whole.log_probs[first : first + length, number]
            np.testing.assert_allclose(scored.log_probs[:length, column], expected, atol=1e-5)

    @pytest.mark.slow
    def test_gradient_equals_per_step_taping_and_stops_at_a_cut(self):
        policy, gradients = shared("recurrent"), {}
        for actor in ("graph", "taped"):
            collector = Collector(wandering(3, (9, 11)), policy, seed=0, actor=actor)
            collector.segments(2)
            for n_steps in (3, 8):
                with tf.GradientTape() as tape:
                    result = collector.segments(n_steps)
                    total = tf.reduce_sum(result.log_probs * result.rewards + result.entropies)
                gradients[actor, n_steps] = tape.gradient(total, policy.trainable_variables)
        for n_steps in (3, 8):
            for ours, theirs in zip(
                *(gradients[a, n_steps] for a in ("graph", "taped")), strict=True
            ):
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
        # The learned first state counts only where an episode starts.
        self.assertEqual([np.any(gradients["graph", n][0]) for n in (3, 8)], [False, True])

    @parameterized.parameters(
        ("beta", None),  # Its noise comes in blocks.
        ("unknown", "sampled by TensorFlow"),
        ("opaque", None),
    )
    @pytest.mark.slow
    def test_any_policy_gives_one_stream_however_it_is_cut_or_resumed(self, kind, warning):
        laplace = own_policies.FromOutputs(lambda x: own_policies.tfd.Laplace(x, 1.0), 2)
        normal = policies.NormalPolicyFixedStd(2, 1.0)
        policy = {
            "beta": own_policies.BetaHead(),
            "unknown": laplace,
            "opaque": lambda x: normal(x),
        }
        make = functools.partial(
            wandering, 2, (5, 70) if kind == "beta" else (2, 5), own_policies.UNIT
        )
        cuts = [30, 41, 9] if kind == "beta" else [2, 1, 3]
        self.enter_context(warnings.catch_warnings(action="error", category=RuntimeWarning))
        warnings.filterwarnings("ignore", f".*{warning}")
        batches, state = [], {}
        for n_steps in cuts:
            collector = Collector(make(), policy[kind], seed=0)
            collector.set_state(state)
            batches.append(collector.segments(n_steps).batch)
            state = collector.get_state()
        fragments.assert_same_segments(batches, cut_up(make(), policy[kind], cuts))
        found, expected = map(
            fragments.ended_episodes, (batches, cut_up(make(), policy[kind], [sum(cuts)]))
        )
        self.assertNotEmpty(expected)
        fragments.assert_close({key: found[key] for key in expected}, expected, atol=1e-6)

    def test_a_task_that_never_ends_is_never_reset(self):
        env = batch_env.BatchEnv([envs.Counter(-1)])
        batches = cut_up(env, policies.make_policy(env), [900] * 3)
        self.assertEqual([each.first_steps.tolist() for each in batches], [[0], [900], [1800]])
        self.assertEqual((env[0].n_resets, batches[-1].episode_returns[0]), (1, 2700))

    def test_agents_that_left_wait_for_their_world(self):
        env = batch_env.make_batch_env(envs.LeavingAgents, 2)
        policy = policies.make_policy(env)
        batches = cut_up(env, policy, [2, 2, 3])
        self.assertEqual([each.n_steps for each in batches], [2 * 5, 2 * 4, 2 * 6])
        self.assertEqual(batches[0].worlds.tolist(), [0, 0, 0, 1, 1, 1])
        self.assertEqual(
            fragments.assert_join_into(batches, Collector(env, policy, seed=0).act, 6), 14
        )

    @parameterized.parameters("info", "step_info", "method", "observation")
    def test_action_masks_carry_over(self, where):
        env = batch_env.make_batch_env(envs.OneAllowed, 3, env_kwargs={"where": where})
        policy = policies.make_policy(env)
        batches = cut_up(env, policy, [1, 4, 7])
        self.assertGreater(
            fragments.assert_join_into(batches, Collector(env, policy, seed=0).act, 3), 3
        )

    def test_whole_episodes_and_new_streams_repeat_no_earlier_episode(self):
        env = batch_env.make_batch_env("CartPole-v1", 2)
        collector = Collector(env, policies.make_policy(env), seed=0, max_steps=3)
        batches = [collector.segments(7).batch, collector.act(3)]
        with self.assertWarnsRegex(RuntimeWarning, "something else has reset"):
            batches.append(collector.segments(4).batch)
        firsts = np.concatenate([each.observations[0, :, 0] for each in batches])
        self.assertLen(set(firsts), 6 + 3 + 4)

    @parameterized.parameters(
        (0, ValueError), (-1, ValueError), (2.5, TypeError), (10**9, ValueError)
    )
    def test_bad_length_is_refused_and_the_stream_goes_on(self, n_steps, error):
        collector = Collector(wandering(2, (9,)), shared("dense"))
        collector.segments(2)
        with self.assertRaisesRegex(error, "steps"):
            collector.segments(n_steps)
        self.assertEqual(collector.segments(1).batch.first_steps.tolist(), [2, 2])


class DisturbanceTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("reset", lambda env, _: env.reset(), [0, 0]),
        ("collection", trajectory_collector.collect_trajectories, [0, 0]),
        ("other_segments", lambda env, policy: Collector(env, policy).segments(1), [0, 0]),
        ("method", lambda env, _: env.env_method("reset", indices=1), [0, 0]),
        ("one_by_hand", lambda env, _: env[1].reset(), [3, 0]),
        (
            "one_evaluated",
            lambda env, policy: evaluation.evaluate_policy(policy, env[0], 1),
            [0, 3],
        ),
    )
    def test_it_warns_and_never_joins_two_episodes(self, disturb, first_steps):
        monitor = wrappers.EpisodeMonitor(
            batch_env.make_batch_env("Pendulum-v1", 2, max_episode_steps=8)
        )
        policy = policies.NormalPolicyFixedStd(1, 1.0)
        collector = Collector(monitor, policy, seed=0)
        collector.segments(3)
        disturb(monitor, policy)
        with self.assertWarnsRegex(RuntimeWarning, "something else has reset"):
            batch = collector.segments(3).batch
        self.assertEqual(batch.first_steps.tolist(), first_steps)
        self.assertEqual((batch.earlier_returns != 0).tolist(), [each > 0 for each in first_steps])
        self.assertContainsSubset(monitor.episode_lengths, [8])

    def test_a_failed_call_is_made_again_from_where_it_began(self):
        def make(fault):
            once = self.create_tempdir().full_path + "/failed"
            return batch_env.make_batch_env(
                envs.Faulty, 2, env_kwargs={"fault": fault, "once": once}
            )

        policy = policies.make_policy(make(None))
        collector = Collector(make("step"), policy, seed=0)
        batches = [collector.segments(1).batch]
        with self.assertRaises(KeyError):
            collector.segments(5)
        batches.append(collector.segments(5).batch)
        fragments.assert_same_segments(batches, cut_up(make(None), policy, [1, 5]))

    @pytest.mark.slow
    def test_a_lost_worker_replays_its_episodes(self):
        def around(env):
            return wrappers.FrameStack(wrappers.Normalize(wrappers.EpisodeMonitor(env)), 2)

        here = around(batch_env.make_batch_env(envs.Faulty, 3))
        policy, cuts = policies.make_policy(here, recurrent="gru", recurrent_size=2), [3, 2, 6, 3]
        options = {"backend": "process", "n_workers": 2, "max_restarts": 1}
        env = around(self.enter_context(batch_env.make_batch_env(envs.Faulty, 3, **options)))
        collector = Collector(env, policy, seed=0)
        batches = [collector.segments(n_steps).batch for n_steps in cuts[:2]]
        env.set_attr("once", self.create_tempdir().full_path + "/killed")
        env.set_attr("fault", "kill", 1)
        with self.assertWarnsRegex(RuntimeWarning, "A new one takes over"):
            batches += [collector.segments(n_steps).batch for n_steps in cuts[2:]]
        fragments.assert_same_segments(batches, cut_up(here, policy, cuts), atol=1e-6)
        self.assertCountEqual(env.episode_returns, here.episode_returns)

    @parameterized.parameters("unseeded", "too old")
    def test_episodes_that_cannot_be_replayed_start_afresh(self, cause):
        self.enter_context(mock.patch.object(replay, "MOST_STEPS", 3))
        kinds = [envs.GlobalNoise if cause == "unseeded" else functools.partial(envs.Counter, 9)]
        kinds.append(functools.partial(envs.Counter, 3))
        policy = policies.make_policy(envs.Counter())
        before, after = (Collector(batch_env.BatchEnv(kinds), policy, seed=0) for _ in "ab")
        before.segments(4)
        after.set_state(before.get_state())
        with self.assertWarnsRegex(RuntimeWarning, "1 open episodes .* replayed"):
            self.assertEqual(after.segments(1).batch.first_steps.tolist(), [0, 1])

    def test_what_is_kept_for_a_replay_stays_bounded(self):
        self.enter_context(mock.patch.object(replay, "MOST_STEPS", 50))
        env = batch_env.BatchEnv([envs.Counter(-1), envs.Counter(7)])
        collector, kept = Collector(env, policies.make_policy(env)), []
        for _ in range(10):
            collector.segments(10)
            kept.append(collector.get_state()["actions/0"].shape[1])
        self.assertEqual(kept, [10, 20, 30, 40, 50, 60 % 7, 70 % 7, 80 % 7, 90 % 7, 100 % 7])

    def test_a_state_that_lacks_any_array_is_refused_and_the_stream_goes_on(self):
        collector = Collector(wandering(2, (9,)), shared("recurrent"), actor="taped")
        collector.segments(2)
        state = collector.get_state()
        self.assertContainsSubset(["observations/0", "raw_observations/0", "memory/0"], state)
        for name in state:
            rest = {key: state[key] for key in state.keys() - {name}}
            changed = [state[name][:1]]
            if name.startswith(("counts", "actions")):
                changed += [state[name] + 0.5] + [state[name] - 9] * name.startswith("counts")
            for damaged in (rest, *({**rest, name: each} for each in changed)):
                with self.subTest(name), self.assertRaisesRegex(ValueError, "damaged"):
                    collector.set_state(damaged)
        self.assertEqual(collector.segments(1).batch.first_steps.tolist(), [2, 2])


class WrappersTest(parameterized.TestCase):
    def test_frame_stack_carries_over_and_monitor_logs_whole_episodes(self):
        monitor = wrappers.EpisodeMonitor(wandering(3))
        env = wrappers.CheckFinite(wrappers.FrameStack(wrappers.ScaleReward(monitor, 0.5), 3))
        policy = policies.make_policy(env)
        batches = cut_up(env, policy, [2, 9, 1, 6], max_steps=7)
        whole = Collector(env, policy, seed=0, max_steps=7, learn=False).act
        self.assertLen(monitor.episode_returns, fragments.assert_join_into(batches, whole, 3))
        self.assertEqual(set(monitor.episode_lengths), {3, 7})
        returns = np.concatenate([each.episode_returns[~each.cut] for each in batches])
        np.testing.assert_allclose(sorted(monitor.episode_returns), sorted(returns))

    def test_normalize_counts_each_step_once_and_applies_its_latest_statistics(self):
        env = wrappers.Normalize(batch_env.BatchEnv([envs.Counter(-1)]), discount=0.5)
        _, second = cut_up(env, policies.make_policy(env), [2, 2])
        self.assertEqual(
            (env.observation_statistics.count, env.observation_statistics.mean), (5, 2)
        )
        np.testing.assert_allclose(env.reward_statistics.mean, np.mean([1, 1.5, 1.75, 1.875]))
        # The first was given before the cut. After it, the statistics are those of 0, 1 and 2.
        np.testing.assert_allclose(
            second.packed.observations[:, 0], [2, 2 / (2 / 3) ** 0.5], rtol=1e-6
        )

    def test_an_own_stage_takes_over_a_changed_setting(self):
        scaled = helpers.Scaled(batch_env.BatchEnv([envs.Counter(-1)]), 1)
        env = wrappers.FrameStack(scaled, 2)
        collector = Collector(env, policies.make_policy(env))
        collector.segments(2)
        scaled.factor = 10.0
        self.assertEqual(
            collector.segments(2).batch.packed.observations.tolist(), [[1, 2], [2, 30]]
        )
