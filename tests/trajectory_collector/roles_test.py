"""Several policies in one world: roles, turns, late agents, pools and a world's state."""

import importlib
import warnings

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies

from rollgrad import adapters, batch_env, learners, objectives, policies, wrappers
from rollgrad._support import global_random
from rollgrad.trajectory_collector import Collector, collect_trajectories, score_trajectories
from tests import tiny
from tests.trajectory_collector import fragments

pytestmark = pytest.mark.extras
COLUMNS = ("observations", "actions", "rewards", "raw_rewards", "log_probs", "ticks", "lengths")
COLUMNS += ("worlds", "terminated", "final_observations", "episode_returns", "first_steps")


def make(name, n_envs=2, *, backend="serial", world_state=False, roles=None, **arguments):
    kind = getattr(importlib.import_module("tests.worlds"), name)
    options = {"backend": backend, "world_state": world_state, "roles": roles}
    return batch_env.make_batch_env(kind, n_envs, env_kwargs=arguments, **options)


def wrapped(env):
    return wrappers.FrameStack(wrappers.Normalize(env), 2)


def new_team(env, **options):
    global_random.seed(0)
    return policies.make_policies(env, **options)


def choosing(choice, n_choices=2):
    """Returns a policy that makes this choice wherever it may, and else the lowest that it may."""
    logits = np.float32(100 * (np.arange(n_choices) == choice) - 40 * np.arange(n_choices))
    return tiny.Own(lambda w, x: tiny.tfd.Categorical(logits + w + 0 * x[:, :1]))


def assert_same(found, expected):
    assert list(found) == list(expected)
    for role in expected:
        batches = [getattr(each[role], "batch", each[role]) for each in (found, expected)]
        np.testing.assert_array_equal(batches[0].agents, batches[1].agents)
        fragments.assert_close(*(tuple(getattr(x, y) for y in COLUMNS) for x in batches), atol=1e-4)


def check_backend(make_env, name, arguments, unit, recurrent):
    """Holds a backend's records and gradients to those of per-step taping on the serial one."""
    serial = wrapped(make(name, 3, **arguments))
    team, found = new_team(serial, recurrent=recurrent), []
    for env, actor in ((wrapped(make_env(name, 3, **arguments)), "auto"), (serial, "taped")):
        with env, tf.GradientTape() as tape:
            collector = Collector(env, team, seed=0, actor=actor)
            for size in (3, 5):
                collector.set_state(collector.get_state())
                results = getattr(collector, unit)(size)
            loss = sum(tf.reduce_sum(x.log_probs * x.rewards) for x in results.values())
        found.append((results, tape.gradient(loss, [x.trainable_variables for x in team.values()])))
    assert_same(found[0][0], found[1][0])
    for ours, theirs in zip(*(tf.nest.flatten(each[1]) for each in found), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


class RolesTest(parameterized.TestCase):
    def test_a_role_is_a_name_without_its_number_unless_another_is_given(self):
        self.assertEqual(make("Hunt").roles, ("hunter", "prey"))
        self.assertEqual(make("Hunt", roles={"hunter_1": "dog"}).roles, ("hunter", "prey", "dog"))
        self.assertEqual(batch_env.make_batch_env("CartPole-v1").roles, ())

    def test_each_role_has_its_own_spaces_and_columns(self):
        env = make("Hunt")
        results = Collector(env, new_team(env)).episodes(3, seed=0)
        hunter, prey = results["hunter"].batch, results["prey"].batch
        np.testing.assert_array_equal(hunter.agents, ["hunter_0", "hunter_1"] * 3)
        np.testing.assert_array_equal(hunter.worlds, [0, 0, 1, 1, 2, 2])
        np.testing.assert_array_equal(prey.worlds, [0, 1, 2])
        np.testing.assert_array_equal(hunter.lengths.reshape(3, 2), prey.lengths[:, None] - [0, 1])
        np.testing.assert_array_equal(hunter.rewards, hunter.actions)
        np.testing.assert_allclose(prey.rewards, -(prey.actions[..., 0] ** 2), rtol=1e-6)
        np.testing.assert_array_equal(prey.ticks, prey.observations[..., 0])

    def test_one_policy_in_every_role_gives_the_episodes_of_a_shared_one(self):
        env = make("EqualHunt")
        policy = policies.make_policy(env)
        shared = Collector(env, policy).act(12, seed=0)
        found = Collector(env, {"hunter": policy, "prey": policy}).act(4, seed=0)
        is_prey = shared.agents == "prey"
        assert_same(found, {"hunter": shared[~is_prey], "prey": shared[is_prey]})

    def test_each_role_has_a_normaliser_of_its_own_steps(self):
        env = wrappers.Normalize(make("Hunt"))
        batches = Collector(env, new_team(env), learn=["hunter"]).act(4)
        seen = batches["hunter"].n_steps + 8
        self.assertAlmostEqual(env.of_role("hunter").n_observations_seen, seen, 2)
        self.assertLess(env.of_role("prey").n_observations_seen, 1)

    def test_freezing_the_batchs_normaliser_freezes_those_of_the_roles(self):
        env = wrappers.Normalize(make("Hunt"))
        env.of_role("prey")
        env.freeze()
        self.assertEqual([env.of_role(role).frozen for role in env.roles], [True, True])
        with self.assertRaisesRegex(ValueError, "Each role has its own statistics"):
            env.save_statistics(self.create_tempfile())

    @parameterized.parameters(
        ("Hunt", {"joins_at": 2}, "episodes", None),
        ("Hunt", {"joins_at": 2}, "segments", "gru"),
        ("Script", {"orders": ("aab", "a", "babba")}, "episodes", "gru"),
        ("Script", {"orders": ("aab", "a", "babba")}, "segments", None),
    )
    @pytest.mark.slow
    def test_workers_give_the_episodes_and_gradients_of_taping(self, *case):
        check_backend(lambda *a, **k: make(*a, backend="process", **k), *case)

    @parameterized.parameters(0, 2)
    def test_segments_are_the_whole_episodes_in_pieces(self, joins_at):
        env = wrappers.FrameStack(make("Hunt", joins_at=joins_at), 2)
        team, pieces = new_team(env), {}
        collector = Collector(env, team, seed=0)
        for size in (1, 3, 2, 5, 4):
            for batch in (each.batch for each in collector.segments(size).values()):
                for column in map(batch.__getitem__, range(len(batch))):
                    pieces.setdefault((column.worlds[0], column.agents[0]), []).append(column)
        for batch in Collector(env, team, seed=0).act(4).values():
            for column in map(batch.__getitem__, range(len(batch))):
                own = pieces[column.worlds[0], column.agents[0]]
                for name in ("observations", "actions", "rewards", "ticks"):
                    joined = np.concatenate([getattr(each, name) for each in own])
                    np.testing.assert_allclose(joined, getattr(column, name), atol=1e-5)
                np.testing.assert_allclose(own[-1].episode_returns, column.episode_returns, 1e-5)

    @parameterized.parameters("episodes", "segments")
    def test_with_a_shared_policy_too_an_agent_may_join_late(self, unit):
        env = make("EqualHunt", 1, joins_at=2)
        batch = getattr(Collector(env, policies.make_policy(env), seed=0), unit)(3).batch
        np.testing.assert_array_equal(batch.agents, ["hunter_0", "prey", "hunter_1"])
        np.testing.assert_array_equal(
            [batch.ticks[0], batch.observations[0, :, 0]], [[0, 2, 0]] * 2
        )

    def test_a_monitor_hears_of_each_agents_own_turns(self):
        heard = []

        class Listening(wrappers.BatchWrapper):
            def episodes_ended(self, episodes):
                heard.extend((each.slot, each.length, each.raw_return) for each in episodes)

        env = Listening(make("Script", 1))
        Collector(env, new_team(env)).act(1)
        self.assertCountEqual(heard, [(0, 2, 111), (1, 1, 111)])

    def test_weights_stand_in_for_one_roles(self):
        team = {"a": choosing(0), "b": choosing(0)}
        weights = {"b": [tf.zeros(1)]}
        with tf.GradientTape() as tape:
            tape.watch(weights)
            log_probs = Collector(make("Script"), team).episodes(weights=weights)["b"].log_probs
        of_given, of_own = tape.gradient(log_probs, [weights["b"][0], team["b"].w])
        self.assertEqual((of_given is None, of_own is None), (False, True))

    def test_groups_count_worlds(self):
        env = make("Hunt")
        collector = Collector(env, new_team(env))
        prey = collector.act(4, group_size=2)["prey"]
        np.testing.assert_array_equal(prey.groups, [0, 0, 1, 1])
        np.testing.assert_array_equal(prey.observations[0, ::2], prey.observations[0, 1::2])
        with self.assertRaisesRegex(
            ValueError, "3 worlds are no multiple of group_size=2. Ask for 4"
        ):
            collector.act(3, group_size=2)

    @parameterized.parameters(
        (lambda team: {"hunter": team["hunter"]}, "The role 'prey' has no policy"),
        (lambda team: team | {"wolf": team["prey"]}, "a policy for 'wolf', but the roles are"),
        (lambda team: team | {"prey": team["hunter"]}, "The role 'prey': This policy was built"),
        (lambda team: team | {"prey": []}, "The role 'prey': its pool is empty"),
        (lambda team: team["prey"], "equal spaces. Give each role its own"),
    )
    def test_policies_that_do_not_fit_the_roles_are_refused(self, change, text):
        env = make("Hunt")
        with self.assertRaisesRegex(ValueError, text):
            Collector(env, change(new_team(env)))

    def test_agents_of_one_role_need_equal_spaces(self):
        with self.assertRaisesRegex(ValueError, "Both have the role 'hunter'"):
            new_team(make("Hunt", roles={"prey": "hunter"}))

    def test_a_role_cannot_act_alone(self):
        view = make("Hunt").of_role("prey")
        for attempt in (view.reset, lambda: Collector(view, policies.make_policy(view))):
            with self.assertRaisesRegex(ValueError, "'prey' cannot act without the others"):
                attempt()

    def test_a_wrapper_that_changes_actions_is_refused(self):
        class Flipping(wrappers.BatchWrapper):
            class Own(wrappers.Stage):
                def step(self, slots, actions):
                    return self.inner.step(slots, 1 - actions)

            def stage_factory(self):
                return self.Own

        env = Flipping(make("Script"))
        with self.assertRaisesRegex(ValueError, "A batch wrapper changes the actions"):
            Collector(env, new_team(env)).act()


class TurnsTest(parameterized.TestCase):
    @hypothesis.given(strategies.lists(strategies.text("ab", min_size=1, max_size=6), min_size=1))
    @hypothesis.settings(max_examples=25, deadline=None, derandomize=True)
    def test_a_turn_is_paid_all_until_the_next_and_no_reward_is_lost(self, orders):
        env = wrappers.ScaleReward(make("Script"), 2)
        collector = Collector(env, policies.make_policy(env), step_infos=["time"])
        batch = collector.act(2 * len(orders), options=[{"order": each} for each in orders])
        for column, agent in enumerate(batch.agents):
            order, length = orders[column // 2], batch.lengths[column]
            ticks = [tick for tick, each in enumerate(order) if each == agent]
            ends = [*ticks[1:], len(order)][: len(ticks)]
            paid = [2 * (10**end - 10**tick) // 9 for tick, end in zip(ticks, ends, strict=True)]
            np.testing.assert_array_equal(batch.ticks[:length, column], ticks)
            np.testing.assert_array_equal(batch.rewards[:length, column], paid)
            np.testing.assert_array_equal(batch.step_infos["time"][:length, column], ends)
            self.assertEqual(batch.episode_returns[column], int("1" * len(order)))

    def test_max_steps_counts_an_agents_own_turns_and_pays_those_who_wait(self):
        env = make("Script", 1, orders=("ababab",))
        batch = Collector(env, policies.make_policy(env), max_steps=2).act(2)
        np.testing.assert_array_equal(batch.rewards, [[11, 110], [1100, 1000]])
        np.testing.assert_array_equal(batch.final_observations, [[4], [4]])
        self.assertTrue(batch.truncated.all())

    def test_a_segment_plays_its_games_to_their_ends(self):
        env = make("Script", 1)
        collector = Collector(env, new_team(env), seed=0)
        for n_steps, worlds in ((4, [0, 1]), (3, [2])):
            batch = collector.segments(n_steps)["b"].batch
            np.testing.assert_array_equal(batch.worlds, worlds)
            self.assertFalse(batch.has_fragments)

    def test_a_role_that_never_gets_a_turn_is_named(self):
        env = make("Script", orders=("aa",))
        with self.assertRaisesRegex(ValueError, "The role 'b' got no turn"):
            Collector(env, new_team(env)).act(4)

    @parameterized.parameters(None, "gru")
    @pytest.mark.slow
    def test_columns_without_turns_change_no_estimate(self, recurrent):
        env, orders = make("Script"), ("a", "abb", "a", "a", "bab", "aa")
        team = new_team(env, recurrent=recurrent)
        batch = Collector(env, team).act(6, options=[{"order": x} for x in orders])["b"]
        np.testing.assert_array_equal(batch.lengths, [0, 2, 0, 0, 2, 0])
        critic = learners.Critic(team["b"], batch.spec)

        def computed(record):
            parts = learners.minibatches(record, team["b"], size=1)
            scores = record.pack(score_trajectories(team["b"], record).log_probs)
            self.assertEqual((min(map(len, parts)) > 0, sum(map(len, parts))), (True, 4))
            return (
                scores,
                critic.estimate(record, 0.9, 0.9).targets,
                record.next_features(packed=True),
            )

        fragments.assert_close(computed(batch), computed(batch[[1, 4]]), atol=1e-4)

    def test_an_action_answers_for_the_divergence_of_a_later_turn_in_the_same_row(self):
        env = make("Script", 1, orders=("aab",))
        masks = Collector(env, policies.make_policy(env)).episodes().masks
        log_probs = tf.Variable([[1.0, 100], [10, 0]])
        with tf.GradientTape() as tape:
            penalty = objectives.KLPenalty(baseline=None, reduction="sum")
            loss = penalty(log_probs, np.zeros((2, 2)), masks)
        np.testing.assert_array_equal(tape.gradient(loss, log_probs)[:, 0], [111, 110])

    def test_other_trainers_are_told_that_they_cannot_take_turns(self):
        with self.assertRaisesRegex(ValueError, "take turns"):
            adapters.to_gymnasium(make("Script"))


class ClassicGamesTest(parameterized.TestCase):
    def game(self, name):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return importlib.import_module(f"pettingzoo.classic.{name}").env

    def test_the_loser_is_paid_though_the_winner_moved_last(self):
        env = batch_env.make_batch_env(self.game("tictactoe_v3"))
        result = collect_trajectories(env, choosing(0, 9))
        np.testing.assert_array_equal(result.batch.lengths, [4, 3])
        np.testing.assert_array_equal(result.rewards.T, [[0, 0, 0, 1], [0, 0, -1, 0]])

    @parameterized.parameters("tictactoe_v3", "connect_four_v3", "leduc_holdem_v4")
    @pytest.mark.slow
    def test_each_agent_gets_what_a_loop_over_agent_iter_gives(self, name):
        seeds = []

        def noting():
            env = self.game(name)()
            reset = env.reset
            env.reset = lambda seed, options: (seeds.append(seed), reset(seed, options))
            return env

        env, plain = batch_env.make_batch_env(noting, 3), self.game(name)()
        batch = Collector(env, new_team(env)).act(30, seed=0)["player"]
        self.assertEqual(batch.lengths.min() == 0, "leduc" in name)
        for world, seed in enumerate(seeds):
            plain.reset(seed=seed)
            turns, totals = dict.fromkeys(plain.agents, 0), dict.fromkeys(plain.agents, 0)
            for agent in plain.agent_iter():
                column, turn = 2 * world + plain.possible_agents.index(agent), turns[agent]
                seen, reward, terminated, _, _ = plain.last()
                turns[agent], totals[agent] = turn + 1, totals[agent] + reward
                if turn:
                    self.assertEqual(batch.rewards[turn - 1, column], reward)
                if terminated:
                    found = batch.lengths[column], batch.episode_returns[column]
                    self.assertEqual(found, (turn, totals[agent]))
                    plain.step(None)
                    continue
                found = batch.observations["observation"][turn, column]
                np.testing.assert_array_equal(found, seen["observation"])
                np.testing.assert_array_equal(batch.action_masks[turn, column], seen["action_mask"])
                plain.step(batch.actions[turn, column])


class PoolsTest(parameterized.TestCase):
    def test_the_first_entry_takes_a_random_seat_and_only_its_columns_come_back(self):
        env = make("EqualHunt", 8)
        pools = {
            "hunter": [choosing(1), choosing(0), choosing(0), choosing(0)],
            "prey": choosing(0),
        }
        batch = Collector(env, pools).act(400, seed=0)["hunter"]
        np.testing.assert_array_equal(batch.packed.actions, 1)
        np.testing.assert_array_equal(np.unique(batch.worlds), np.arange(400))
        self.assertAlmostEqual(len(batch) / 400, 1.25, delta=0.07)  # It draws the other in 1 of 4.
        self.assertAlmostEqual(np.mean(batch.agents == "hunter_0"), 0.5, delta=0.07)

    def test_a_single_seat_draws_from_its_pool_whatever_the_batchs_size(self):
        pools = {"a": choosing(0), "b": [choosing(1), choosing(0)]}
        found = [Collector(make("Script", n), pools).act(200, seed=0) for n in (3, 8)]
        assert_same(*found)
        self.assertEqual(len(found[0]["a"]), 200)
        self.assertAlmostEqual(len(found[0]["b"]), 100, delta=20)

    def test_a_frozen_policy_keeps_the_weights_that_it_was_made_with(self):
        env = make("Script")
        policy = policies.make_policy(env)
        policy.output_layer.bias.assign([50, 0])
        team = {"a": policy, "b": policies.FrozenPolicy(policy)}
        policy.output_layer.bias.assign([0, 50])
        batches = Collector(env, team).act(8)
        self.assertEqual([set(x.packed.actions) for x in batches.values()], [{1}, {0}])


class WorldStateTest(parameterized.TestCase):
    @parameterized.parameters("Hunt", "EqualHunt")
    def test_only_critics_get_it(self, name):
        env = make(name, world_state=True)
        policy = new_team(env) if name == "Hunt" else policies.make_policy(env)
        batch = Collector(env, policy).act(3)
        batch = (batch["hunter"] if name == "Hunt" else batch)[0]
        left = batch.lengths[0] - np.arange(batch.lengths[0])
        self.assertEqual(batch.features().shape[-1], 2)
        expected = np.column_stack([batch.packed.observations, left])
        np.testing.assert_array_equal(batch.critic_features(packed=True), expected)
        self.assertEqual(float(batch.final_critic_features()[0, 2]), 0)

    def test_a_world_without_one_is_refused(self):
        with self.assertRaisesRegex(ValueError, r"needs a method state\(\)"):
            make("Script", world_state=True)
