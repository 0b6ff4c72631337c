"""The eager policy is the truth: no trace outlives a change to the code that it stands for."""

import dataclasses
import warnings

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import batch_env, evaluation, learners, native_envs, policies, training, wrappers
from rollgrad._support import global_random
from rollgrad.trajectory_collector import Collector, score_trajectories
from tests.envs import Pay
from tests.own_policies import tfd
from tests.tiny import Own, pay

LIMIT = 50


class Config:
    """A plain class, in which a change shows in none of the policy's own attributes."""

    def __init__(self, **values):
        vars(self).update(values)


def scaled(k):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda up: k * up))


def normal(mean):
    """Returns a policy whose mean is `mean(w, x)`."""
    return Own(lambda w, x: tfd.Normal(mean(w, x), 1.0))


def gradient_and_actions(policy, env=None, **options):
    with tf.GradientTape() as tape:
        result = Collector(env or pay(1), policy, seed=0, **options).episodes(4)
    gradient = tape.gradient(result.log_probs, policy.w)
    return 0.0 if gradient is None else gradient[0], result.batch.actions.sum()


def evaluated(policy, env):
    return evaluation.evaluate_policy(policy, env, seed=0).mean


@pytest.mark.slow
@pytest.mark.any_version
class GradientTest(parameterized.TestCase):
    def test_policies_with_equal_outputs_keep_their_own_custom_gradients(self):
        found = []
        for k in (1.0, 0.1):
            global_random.seed(0)
            policy = policies.CategoricalPolicy(2, hidden_sizes=(1,), activation=scaled(k))
            with tf.GradientTape(persistent=True) as tape:
                result = Collector(pay(3, spaces.Discrete(2)), policy, seed=0).episodes(4)
                eager = policy.log_prob(result.batch.features(), result.batch.actions)
            kernel = policy.hidden_layers[0].kernel
            found.append(float(tape.gradient(result.log_probs, kernel)[0, 0]))
            self.assertAlmostEqual(found[-1], float(tape.gradient(eager, kernel)[0, 0]), 5)
        self.assertGreater(abs(found[0]), 0.01)
        self.assertAlmostEqual(found[1] / found[0], 0.1, 5)

    @parameterized.parameters(False, True)
    def test_an_attribute_that_only_a_custom_gradient_reads_counts(self, is_pure):
        class Reversing(tf.Module):
            capabilities = policies.Capabilities(is_pure=is_pure)

            def __init__(self):
                self.w = tf.Variable([0.0])

            def get_dist(self, x):
                return tfd.Normal(scaled(self.k)(self.w + 0 * x), 1.0)

        policy = Reversing()
        for policy.k in (1.0, -1.0):
            gradient, total = gradient_and_actions(policy)
            self.assertAlmostEqual(total, 1.628, 3)
            self.assertAlmostEqual(float(gradient), policy.k * total, 5)

    @parameterized.named_parameters(
        ("custom_gradient", lambda k, w: scaled(k)(w)),
        ("factor_on_a_weight_of_zero", lambda k, w: k * w),
        ("stop_gradient", lambda k, w: w if k else tf.stop_gradient(w)),
    )
    def test_an_outside_value_that_changes_only_the_gradient_counts(self, change):
        config = Config()
        policy = normal(lambda w, x: change(config.k, w + 0 * x))
        for config.k in (1.0, 0.0, 1.0):
            gradient, total = gradient_and_actions(policy)
            self.assertAlmostEqual(float(gradient), config.k * total, 5)

    def test_a_custom_gradient_inside_a_branch_counts(self):
        config = Config()
        policy = normal(
            lambda w, x: tf.cond(x[0, 0] < 9, lambda: scaled(config.k)(w + 0 * x), lambda: 0 * x)
        )
        for config.k in (1.0, -1.0):
            gradient, total = gradient_and_actions(policy)
            self.assertAlmostEqual(float(gradient), config.k * total, 5)

    def test_scoring_compares_on_the_rows_of_the_record(self):
        config = Config(at=-7.0)
        policy = normal(lambda w, x: w + 3 * tf.cast(x == config.at, tf.float32))
        batch = Collector(pay(10), normal(lambda w, x: w + 0 * x), seed=0).act(1)
        before = score_trajectories(policy, batch).log_probs
        config.at = 7.0
        expected = np.zeros((10, 1))
        expected[7] = 3 * batch.actions[7, 0] - 4.5
        found = score_trajectories(policy, batch).log_probs - before
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
class LossTest(parameterized.TestCase):
    def train_twice(self, policy, config, **options):
        optimizer = keras.optimizers.SGD(0.1)
        settings = {"epochs": 1, "max_gradient_norm": np.inf}
        learner, found = learners.PPO(policy, optimizer=optimizer, **settings, **options), []
        for config.k in (1.0, -1.0):
            training.train(pay(1), policy, learner=learner, n_trajectories=4, iterations=1)
            found.append(float(policy.w[0]))
        return found

    def test_a_losss_custom_gradient_is_that_of_its_present_code(self):
        policy, config = normal(lambda w, x: 0 * x), Config()

        def extra_loss(_):
            return tf.reduce_sum(scaled(config.k)(tf.convert_to_tensor(policy.w)))

        found = self.train_twice(policy, config, extra_loss=extra_loss)
        np.testing.assert_allclose(found, [-0.1, 0], atol=1e-6)

    def test_what_a_layer_adds_to_the_loss_is_that_of_its_present_code(self):
        config = Config(k=1.0)

        def mean(w, x):
            policy.add_loss(config.k * tf.reduce_sum(w))
            return 0 * x

        policy = normal(mean)
        np.testing.assert_allclose(self.train_twice(policy, config), [-0.1, 0], atol=1e-6)


@pytest.mark.slow
class ActingTest(parameterized.TestCase):
    def test_a_built_in_policy_follows_what_its_activation_reads(self):
        box = [1.0]
        policy = policies.NormalPolicyFixedStd(
            1, std=1.0, hidden_sizes=(1,), activation=lambda x: box[0] * x
        )
        policy.build_for((1,))
        for layer in (*policy.hidden_layers, policy.output_layer):
            layer.set_weights([np.ones((1, 1)), np.zeros(1)])
        self.assertEqual(evaluated(policy, pay(3)), 3)
        box[0] = 10.0
        self.assertEqual(evaluated(policy, pay(3)), 30)

    @parameterized.parameters(tfd.Normal, tfd.Laplace)
    def test_a_flag_that_shows_in_one_visited_row_counts(self, family):
        config = Config(on=False)
        policy = Own(lambda w, x: family(w + tf.cast((x == 7) & config.on, tf.float32), 1.0))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for config.on in (False, True, False):
                self.assertEqual(evaluated(policy, pay(10)), config.on)

    def test_a_global_that_shows_only_late_in_an_episode_counts(self):
        self.addCleanup(globals().update, LIMIT=LIMIT)
        policy = normal(lambda w, x: w + tf.cast(x >= LIMIT, tf.float32))
        self.assertEqual(evaluated(policy, pay(60)), 10)
        globals().update(LIMIT=40)
        self.assertEqual(evaluated(policy, pay(60)), 20)

    def test_a_change_that_shows_only_in_a_visited_state_counts(self):
        config = Config(age=99)

        class Ageing(tf.Module):
            def initial_state(self, n_rows):
                return tf.zeros((n_rows, 1))

            def get_dist_and_state(self, x, age):
                return tfd.Normal(tf.cast(age == config.age, tf.float32), 1.0), age + 1

        policy = Ageing()
        self.assertEqual(evaluated(policy, pay(10)), 0)
        config.age = 7
        self.assertEqual(evaluated(policy, pay(10)), 1)

    def test_an_error_of_a_stale_trace_goes_once_the_policy_is_mended(self):
        config = Config(at_seven=np.nan)
        policy = normal(lambda w, x: w + tf.where(x == 7, config.at_seven, 0.0))
        with self.assertRaisesRegex(ValueError, "NaN"):
            evaluated(policy, pay(10))
        config.at_seven = 2.0
        self.assertEqual(evaluated(policy, pay(10)), 2)

    def test_work_that_is_redone_reaches_no_wrapper_and_breaks_no_stream(self):
        config = Config(at=-1.0)
        policy = Own(lambda w, x: tfd.Normal(w + tf.cast(x == config.at, tf.float32), 1.0))
        env = wrappers.EpisodeMonitor(pay(10))
        collector = Collector(env, policy, seed=0, deterministic=True)
        collector.segments(6)
        config.at = 7.0
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            batch = collector.segments(6).batch
        np.testing.assert_array_equal(batch.packed.rewards, [0, 1, 0, 0, 0, 0])
        np.testing.assert_array_equal(batch.first_steps, [6, 0])
        self.assertEqual(list(env.episode_returns), [1])

    def test_a_policy_that_keeps_changing_is_not_run_twice_each_time(self):
        config, env = Config(), batch_env.BatchEnv([gym.wrappers.RecordEpisodeStatistics(Pay(1))])
        policy = normal(lambda w, x: w + config.mean + 0 * x)
        for config.mean in (1.0, 2.0, 3.0, 4.0):
            self.assertEqual(evaluation.evaluate_policy(policy, env, 1).mean, config.mean)
        self.assertEqual(list(env[0].return_queue), [1, 1, 2, 3, 4])

    def test_a_policy_that_changes_while_it_acts_runs_eagerly_and_says_so(self):
        task = gym.wrappers.RecordEpisodeStatistics(Pay(1))
        policy = normal(lambda w, x: w + len(task.return_queue) + 0 * x)
        with self.assertWarnsRegex(RuntimeWarning, "changes while it acts"):
            returns = evaluation.evaluate_policy(policy, task, 3).returns
        np.testing.assert_array_equal(np.diff(returns), [1, 1])

    @parameterized.parameters(("parent", 2), ("workers", 1))
    def test_rows_that_workers_visited_count(self, scoring, n_workers):
        config = Config(at=0.0)
        policy = normal(lambda w, x: w + 50 * tf.cast(x == config.at, tf.float32))
        options = {"env_kwargs": {"length": 10}, "n_workers": n_workers}
        with batch_env.make_batch_env(Pay, 2, backend="process", **options) as env:
            collector = Collector(env, policy, seed=0, scoring=scoring)
            for config.at in (8.0, 7.0):
                result = collector.episodes()
                np.testing.assert_array_equal(result.rewards.argmax(axis=0), [config.at] * 2)
                self.assertEqual(result.engine, "onnxruntime")


@dataclasses.dataclass
class Paying(native_envs.NativeEnv):
    config: dict

    observation_space, action_space = Pay(1).observation_space, Pay(1).action_space
    max_episode_steps = 3

    def reset(self, generator):
        return [0.0]

    def step(self, states, actions, noise):
        return states + 1, 0 * states[:, 0] + self.config["pay"], states[:, 0] < 0


class NativeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.config = {"pay": 1.0}
        self.env = batch_env.make_batch_env(Paying(self.config), 2, backend="tensorflow")

    def assert_follows_the_pay(self, actor):
        collector = Collector(self.env, policies.make_policy(self.env), actor=actor)
        for self.config["pay"] in (1.0, 5.0):
            self.assertEqual(set(collector.act().episode_returns), {3 * self.config["pay"]})

    def test_a_collection_follows_a_value_inside_an_attribute(self):
        self.assert_follows_the_pay("numpy")

    @pytest.mark.slow
    def test_a_compiled_collection_follows_it_too(self):
        self.assert_follows_the_pay("xla")

    def test_a_step_by_hand_follows_it_at_once(self):
        self.env.reset()
        for self.config["pay"] in (1.0, 5.0):
            self.assertEqual(set(self.env.step(np.zeros((2, 1)))[1]), {self.config["pay"]})

    def test_an_error_of_a_stale_graph_goes_once_the_environment_is_mended(self):
        collector = Collector(self.env, policies.make_policy(self.env), actor="numpy")
        self.config["pay"] = np.nan
        with self.assertRaisesRegex(ValueError, "non-finite reward"):
            collector.act()
        self.config["pay"] = 2.0
        self.assertEqual(set(collector.act().episode_returns), {6})

    def test_an_environment_that_draws_in_python_is_refused(self):
        class Drawing(dict):
            def __missing__(self, _, generator=np.random.default_rng(0)):  # noqa: B008
                return generator.random()

        env = batch_env.make_batch_env(Paying(Drawing()), 2, backend="tensorflow")
        with self.assertRaisesRegex(ValueError, "Paying steps otherwise when it is traced"):
            Collector(env, policies.make_policy(env), actor="numpy").act()

    @pytest.mark.slow
    def test_a_compiled_policy_is_held_to_the_eager_one(self):
        config = Config(at=0.0)
        policy = normal(lambda w, x: w + tf.cast(x == config.at, tf.float32))
        collector = Collector(self.env, policy, actor="xla", deterministic=True)
        for config.at in (1.0, 2.0):
            self.assertEqual(set(collector.act().actions.argmax(axis=0).ravel()), {config.at})
