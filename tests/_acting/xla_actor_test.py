"""On backend="tensorflow" a collection is compiled unasked, or a warning says why it is not."""

import warnings
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import env_spec, policies, wrappers
from rollgrad._acting import graph_executor, graph_feed
from rollgrad.trajectory_collector import Collector
from tests import tiny
from tests.native_envs.native_envs_test import RandomWalk, make
from tests.own_policies import tfd
from tests.trajectory_collector import fragments
from tests.trajectory_collector.compiled_test import Drift
from tests.wrappers import helpers


def normal():
    return tiny.Own(lambda w, x: tfd.Normal(w - x, 1.0))


class Doubling(env_spec.EnvSpec):
    def convert_obs_gym_to_tf(self, observations):
        return 2 * super().convert_obs_gym_to_tf(observations)


class OnlyLeft(RandomWalk):
    def action_masks(self):
        return np.arange(self.action_space.n) == 0


class Blinding(Drift):
    """Its first number is infinite from an episode's second step on."""

    def reset_from_noise(self, noise):
        return 0 * noise

    def step(self, states, actions, noise):
        first = tf.where(states[:, :1] > 0, np.inf, 1.0)
        return tf.concat([first, noise], 1), noise[:, 0], noise[:, 0] > 1


class XlaActorTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings(action="error", category=RuntimeWarning))

    @pytest.mark.slow
    def test_an_own_policy_is_compiled_under_watchers_and_they_see_the_same(self):
        policy, found = normal(), []
        for actor in ("auto", "graph"):
            monitor = wrappers.EpisodeMonitor(make(Drift, 3), info_keywords=["won"])
            options = {"info_keywords": ["won"], "keep_infos": True, "actor": actor}
            collector = Collector(wrappers.CheckFinite(monitor), policy, seed=0, **options)
            results = [collector.segments(n_steps) for n_steps in (7, 5)]
            self.assertEqual({x.actor for x in results}, {"xla" if actor == "auto" else actor})
            self.assertTrue(np.isnan(results[0].batch.final_infos["won"]).all())
            self.assertEqual(results[0].batch.infos[0][0], {})
            episodes = list(zip(monitor.episode_returns, monitor.episode_lengths, strict=True))
            found.append(([x.batch[:] for x in results], episodes))
        self.assertGreater(len(found[0][1]), 3)
        np.testing.assert_allclose(found[0][1], found[1][1], atol=1e-4)
        for ours, theirs in zip(found[0][0], found[1][0], strict=True):
            fragments.assert_close(ours.actions, theirs.actions, atol=1e-4)

    @pytest.mark.slow
    def test_a_distribution_without_a_head_is_compiled_and_has_the_right_gradient(self):
        policy = tiny.Own(lambda w, x: tfd.Logistic(w + 0 * x, 1.0))
        collector = Collector(make(Drift, 2), policy, seed=0)
        with tf.GradientTape() as tape:
            result = collector.episodes(400)
        self.assertEqual(result.actor, "xla")
        actions = result.batch.packed.actions
        self.assertGreater(len(np.unique(actions)), 0.99 * actions.size)  # No noise is used twice.
        self.assertAlmostEqual(actions.std(), np.pi / 3**0.5, delta=0.1)
        gradient = tape.gradient(result.log_probs, policy.w)
        np.testing.assert_allclose(gradient, [np.tanh(actions / 2).sum()], atol=1e-2)

    @pytest.mark.slow
    def test_an_infinity_that_a_wrapper_would_hide_is_named(self):
        for mode in ("raise", "warn"):
            env = wrappers.Normalize(make(Blinding, 2, on_nonfinite=mode), rewards=False)
            env.freeze()
            collector = Collector(env, normal(), seed=0, actor="xla")
            expect = self.assertRaisesRegex if mode == "raise" else self.assertWarnsRegex
            kind = ValueError if mode == "raise" else RuntimeWarning
            with expect(kind, r"Environment 0 gave a non-finite observation \(inf\) at step 2"):
                collector.segments(4)

    @parameterized.named_parameters(
        ("stage", lambda: (helpers.Scaled(make(Drift), 2), normal()), "Scaled has no graph_stage"),
        ("spec", lambda: (e := make(Drift), normal(), Doubling(e)), "EnvSpec has conversions"),
        ("callable", lambda: (make(Drift), normal().__call__), "no get_dist"),
        ("masks", lambda: (e := make(OnlyLeft), policies.make_policy(e)), "action_masks"),
    )
    @pytest.mark.slow
    def test_whatever_switches_it_off_warns_once_with_the_cause(self, arguments, cause):
        collector = Collector(*arguments(), max_steps=2)
        with self.assertWarnsRegex(RuntimeWarning, f"not compiled by XLA.*{cause}"):
            self.assertNotEqual(collector.episodes().actor, "xla")
        collector.episodes()

    @pytest.mark.slow
    def test_an_operation_that_xla_lacks_is_named_and_the_episodes_are_the_same(self):
        def rounded(x):
            return tf.strings.to_number(tf.as_string(tf.stop_gradient(x), precision=3))

        policy = tiny.Own(lambda w, x: tfd.Normal(w - rounded(x), 1.0))
        warnings.filterwarnings("ignore", ".*ONNX Runtime cannot run it")
        env = make(Drift, 2)
        with self.assertWarnsRegex(RuntimeWarning, "XLA cannot run it.*AsString"):
            found = Collector(env, policy, seed=0).segments(4)
        expected = Collector(make(Drift, 2), policy, seed=0, actor="taped").segments(4)
        fragments.assert_same_segments([found.batch], [expected.batch], atol=1e-5)
        with self.assertRaisesRegex(ValueError, "'xla' actor cannot run here.*AsString"):
            Collector(env, policy, actor="xla").episodes()

    @pytest.mark.slow
    def test_fewer_ticks_for_large_logs_give_the_same_episodes_and_changes_warn(self):
        env = make(Drift, 3)
        policy = policies.make_policy(env)
        expected = Collector(env, policy, actor="numpy").act(seed=0)
        for pay in (2.0, 3.0, 4.0, 1.0):
            env.set_attr("pay", pay)
            Collector(env, policy, actor="numpy").act()
        self.enter_context(mock.patch.object(graph_executor, "_MOST_BYTES", 200))
        with self.assertWarnsRegex(RuntimeWarning, "keep changing.*tf.Variable"):
            found = Collector(env, policy).act(seed=0)
        self.assertGreater(expected.lengths.max(), 4)
        fragments.assert_same_segments([found], [expected], atol=1e-5)

    def test_a_stage_from_a_mixin_is_not_compiled_as_the_base_class(self):
        class Halves:
            def stage_factory(self):
                return helpers.Halving

        class Mixed(Halves, wrappers.ScaleReward):
            pass

        env = Mixed(make(Drift), 2.0)
        with self.assertWarnsRegex(RuntimeWarning, "Mixed has no graph_stage"):
            Collector(env, policies.make_policy(env), max_steps=1).act()

    def test_stored_episodes_go_on_with_the_actor_that_began_them(self):
        env = make(Drift, 2)
        policy = policies.make_policy(env)
        before, after = (Collector(env, policy, seed=0, actor=x) for x in ("numpy", "auto"))
        before.segments(2)
        after.set_state(before.get_state())
        expected = before.segments(3).batch
        with self.assertWarnsRegex(RuntimeWarning, "began on another actor"):
            fragments.assert_same_segments([after.segments(3).batch], [expected])


class Unlucky(Drift):
    """An episode takes one step, and one in twenty begins with a NaN."""

    def reset_from_noise(self, noise):
        return tf.where(noise[:, :1] < 0.05, np.nan, noise)

    def step(self, states, actions, noise):
        return 0 * actions, noise[:, 0], noise[:, 0] < 2


class Placed(Drift):
    start = 0.0

    def reset_from_noise(self, noise):
        return 0 * noise + self.start


@pytest.mark.slow
class QueuesTest(parameterized.TestCase):
    """In a segment the compiled loop goes on to each slot's next episodes by itself."""

    def wrapped(self, n_slots):
        return wrappers.FrameStack(wrappers.Normalize(make(Drift, n_slots)), 2)

    @parameterized.named_parameters(
        ("with_spares", {}),
        ("without_spares", {"_FEW_LANES": 0}),
        ("too_short", {"_MOST_NUMBERS": 0}),
    )
    def test_the_episodes_and_statistics_are_those_of_the_python_executor(self, limits):
        for name, value in limits.items():
            self.enter_context(mock.patch.object(graph_feed, name, value))
        policy, found, states = policies.make_policy(self.wrapped(1)), [], []
        for actor in ("xla", "numpy"):
            env = wrappers.EpisodeMonitor(self.wrapped(3))
            collector = Collector(env, policy, seed=0, max_steps=6, actor=actor)
            found.append([collector.segments(n_steps).batch for n_steps in (32, 17, 32, 30)])
            states.append((env.env.env.get_state(), np.array(env.episode_lengths)))
        self.assertTrue(found[0][1].terminated.any() and found[0][1].truncated.any())
        fragments.assert_same_segments(*found, atol=1e-4)
        fragments.assert_close(*states, atol=1e-4)

    def test_a_segment_of_many_episodes_takes_a_call_or_two(self):
        env = make(Drift, 4)
        collector = Collector(env, policies.make_policy(env), seed=0)
        collector.segments(64)
        own = graph_executor.GraphExecutor._run
        with mock.patch.object(graph_executor.GraphExecutor, "_run", autospec=True) as run:
            run.side_effect = own
            batches = [collector.segments(64).batch for _ in range(10)]
        self.assertGreater(sum(map(len, batches)), 10 * 4 * 12)
        self.assertLessEqual(run.call_count, 20)

    def test_a_collector_that_is_made_again_rounds_its_statistics_the_same(self):
        policy, ends = policies.make_policy(self.wrapped(1)), []
        for is_made_again in (False, True):
            env = self.wrapped(3)
            collector = Collector(env, policy, seed=0)
            for _ in range(4):
                if is_made_again:
                    state, collector = collector.get_state(), Collector(env, policy, seed=0)
                    collector.set_state(state)
                batch = collector.segments(32).batch
            ends.append((batch.packed.observations, env.env.get_state()))
        np.testing.assert_equal(*ends)

    def test_an_episode_starts_as_the_task_is_when_its_turn_comes(self):
        env, start = make(Placed, 2), tf.Variable(1.0)
        env.set_attr("start", start)
        collector = Collector(env, policies.make_policy(env), seed=0)
        for _ in range(2):
            collector.segments(32)
        start.assign(5.0)
        batch = collector.segments(32).batch
        firsts = batch.observations[0, batch.first_steps == 0, 0]
        # An episode that ended at the last tick has had its successor's reset already.
        self.assertLessEqual(np.count_nonzero(firsts != 5), 2)
        self.assertGreater(len(firsts), 8)

    def test_a_nan_at_a_later_reset_is_named_as_the_python_executor_names_it(self):
        messages = []
        for actor in ("xla", "numpy"):
            env = make(Unlucky, 1)
            env.set_attr("max_episode_steps", 1)
            collector = Collector(env, policies.make_policy(env), seed=0, actor=actor)
            collector.segments(1)
            with self.assertRaisesRegex(ValueError, "non-finite observation") as caught:
                collector.segments(128)
            messages.append(str(caught.exception))
        self.assertEqual(*messages)
