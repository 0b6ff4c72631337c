"""The collectors inside `tf.function`.

XLA takes seconds for each function, so the tests that are not about it ask for the graph actor.
"""

import functools

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import (
    batch_env,
    env_spec,
    gradient_checks,
    native_envs,
    objectives,
    param_utils,
    policies,
    rl_utils,
    trajectory_collector,
    wrappers,
)
from rollgrad._records.records import EpisodeBatch, Steps
from rollgrad.trajectory_collector import Collector, score_trajectories
from tests import own_policies, tiny
from tests.native_envs.native_envs_test import NativeTable, RandomWalk, make
from tests.own_policies import tfd
from tests.wrappers import helpers

SEED = tf.constant([3, 4])
OF_STEPS = ("observations", "actions", "rewards", "raw_rewards", "log_probs", "unsquashed_actions")
OF_EPISODES = ("lengths", "terminated", "truncated", "final_observations")

collect = functools.partial(trajectory_collector.collect_trajectories, actor="graph")


class Drift(native_envs.NativeEnv):
    """Is pushed about, and ends by chance. Its reward has a derivative by the action."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1.0, 1.0, (2,))
    max_episode_steps, noise_size, reset_noise_size = 9, 1, 2
    pay = 1.0

    def reset_from_noise(self, noise):
        return noise - 0.5

    def step(self, states, actions, noise):
        states += 0.5 * actions
        return states, self.pay * tf.reduce_sum(states, axis=1), noise[:, 0] < 0.2


class LearnedStart(policies.Policy):
    def __init__(self):
        super().__init__()
        self.start = self.add_weight((1, 3), "random_normal")
        self.cell, self.mean = keras.layers.SimpleRNNCell(3), keras.layers.Dense(2)

    def initial_state(self, batch_size):
        return {"h": tf.tile(self.start, (batch_size, 1)), "age": tf.zeros(batch_size, tf.int32)}

    def get_dist_and_state(self, features, state):
        hidden, _ = self.cell(features, [state["h"]])
        std = 1 / (1 + tf.cast(state["age"], tf.float32)[:, None])
        dist = tfd.Independent(tfd.Normal(self.mean(hidden), std), 1)
        return dist, {"h": hidden, "age": state["age"] + 1}


def loss_of(result, entropy_weight=0.3):
    returns = rl_utils.compute_discounted_return(result.rewards, 0.9, result.masks)
    objective = objectives.REINFORCE(baseline="leave_one_out", entropy_weight=entropy_weight)
    return objective(result.log_probs, returns, result.masks, entropies=result.entropies)


def arrays_of(result):
    return {name: getattr(result.batch, name) for name in (*OF_STEPS, *OF_EPISODES)}


def as_record(arrays, env):
    """Returns the same episodes as eager scoring takes them."""
    numbers = np.arange(len(arrays["lengths"]))
    live = np.arange(len(arrays["rewards"])) < arrays["lengths"].numpy()[:, None]
    steps = {
        name: None if arrays[name] is None else arrays[name].numpy().swapaxes(0, 1)[live]
        for name in OF_STEPS
    }
    others = (arrays[name].numpy() for name in OF_EPISODES)
    options = {"spec": env_spec.EnvSpec(env), "n_rows": live.shape[1]}
    return EpisodeBatch(Steps(**steps), *others, numbers, numbers, **options)


class CompiledCase(parameterized.TestCase):
    def assert_same_gradient(self, found, expected):
        found, expected = map(param_utils.get_flat_params, (found, expected))
        self.assertGreater(np.linalg.norm(expected), 1e-2)
        self.assertLess(np.linalg.norm(found - expected), 1e-4 * np.linalg.norm(expected))


@pytest.mark.slow
@pytest.mark.any_version
class GradientTest(CompiledCase):
    def test_the_whole_compiled_step_agrees_with_the_exact_gradient(self):
        task = gradient_checks.delayed_reward_mdp()
        env, policy = make(NativeTable(task), 256), task.make_policy()
        loss_fn = gradient_checks.reinforce_loss(0.9, baseline="leave_one_out", time_discount=0.9)

        @tf.function(jit_compile=True)
        def gradient(seed):
            with tf.GradientTape() as tape:
                loss = loss_fn(collect(env, policy, task.horizon, seed=seed, actor="auto"))
            return tape.gradient(loss, policy.trainable_variables)

        report = gradient_checks.check_estimator(
            gradient_fn=lambda _, __, seed: gradient(tf.constant([0, seed])),
            task=task,
            policy=policy,
            env=env,
            discount=0.9,
            seed=0,
        )
        self.assertEqual(report.verdict, "consistent")
        self.assertEqual(gradient.experimental_get_tracing_count(), 1)

    @parameterized.named_parameters(
        ("layer_norm_in_chunks", own_policies.LayerNormMLP, 500, "xla"),
        ("beta", own_policies.BetaHead, 7, "graph"),
        ("recurrent", LearnedStart, 7, "xla"),
    )
    def test_it_equals_that_of_eager_scoring(self, make_policy, n_episodes, actor):
        env, policy = make(Drift, n_episodes), make_policy()
        Collector(env, policy)
        param_utils.set_flat_params(
            policy,
            np.random.default_rng(0).normal(0, 0.5, policy.count_params()),
        )

        @tf.function(autograph=False)
        def step(seed):
            with tf.GradientTape() as tape:
                result = collect(env, policy, 11, seed=seed, actor=actor)
                loss = loss_of(result)
            self.assertEqual((result.actor, result.rewards.shape), (actor, (11, n_episodes)))
            gradients = tape.gradient(loss, policy.trainable_variables)
            return tuple(result), arrays_of(result), gradients

        four, arrays, found = step(SEED)
        with tf.GradientTape() as tape:
            expected = score_trajectories(policy, as_record(arrays, env))
            loss = loss_of(expected)
        self.assertGreater(len(set(arrays["lengths"].numpy())), 2)
        np.testing.assert_allclose(four, expected, atol=1e-4)
        self.assert_same_gradient(found, tape.gradient(loss, policy.trainable_variables))

    @parameterized.parameters(own_policies.LayerNormMLP, LearnedStart)
    def test_a_step_of_maml_is_differentiated_twice(self, make_policy):
        env, policy = make(Drift, 5), make_policy()
        Collector(env, policy)

        def gradient(before, after):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    first = before()
                    loss = objectives.DiCE()(first.log_probs, first.rewards, first.masks)
                own = policy.trainable_variables
                weights = [w - 0.1 * g for w, g in zip(own, inner.gradient(loss, own), strict=True)]
                second = after(weights)
                loss = loss_of(second)
            return outer.gradient(loss, own), first, second

        @tf.function(autograph=False)
        def step(seed):
            collector = Collector(env, policy, seed=seed, max_steps=4, actor="graph")
            found, *results = gradient(collector.episodes, lambda w: collector.episodes(weights=w))
            return found, *map(arrays_of, results)

        found, *arrays = step(SEED)
        first, second = (as_record(each, env) for each in arrays)
        self.assertFalse(np.allclose(first.observations[0], second.observations[0]))
        expected, *_ = gradient(
            lambda: score_trajectories(policy, first),
            lambda weights: score_trajectories(policy, second, weights=weights),
        )
        self.assert_same_gradient(found, expected)

    def test_the_record_is_scored_again_and_the_tape_may_be_outside(self):
        env = make(Drift, 400)
        policy = policies.make_policy(env, squash=True)

        @tf.function
        def step(seed):
            result = collect(env, policy, 9, seed=seed)
            weights = [0.5 * each for each in policy.trainable_variables]
            again = score_trajectories(policy, result.batch, weights=weights)
            return loss_of(result, 0.0) + loss_of(again), arrays_of(result)

        Collector(env, policy)
        with tf.GradientTape() as tape:
            loss, arrays = step(SEED)
        found, batch = tape.gradient(loss, policy.trainable_variables), as_record(arrays, env)
        with tf.GradientTape() as tape:
            weights = [0.5 * each for each in policy.trainable_variables]
            loss = loss_of(score_trajectories(policy, batch), 0.0)
            loss += loss_of(score_trajectories(policy, batch, weights=weights))
        self.assert_same_gradient(found, tape.gradient(loss, policy.trainable_variables))


class EpisodesTest(CompiledCase):
    @pytest.mark.slow
    def test_they_are_gymnasiums_and_follow_the_seed_without_a_new_trace(self):
        env = make("CartPole-v1", 12, max_episode_steps=20)
        policy = policies.make_policy(env, layer_arguments={"kernel_initializer": "zeros"})
        collector = Collector(env, policy, max_steps=25, actor="graph")

        @tf.function
        def run(seed):
            result = collector.episodes(seed=seed)
            extras = {"features": result.batch.features(), "returns": result.batch.episode_returns}
            return arrays_of(result) | extras

        first, other, again = (run(tf.constant([7, i])) for i in (0, 1, 0))
        self.assertEqual(run.experimental_get_tracing_count(), 1)
        np.testing.assert_array_equal(first["actions"], again["actions"])
        starts = np.concatenate([first["observations"][0], other["observations"][0]])
        self.assertLen(np.unique(starts), starts.size)
        np.testing.assert_array_equal(first["features"], first["observations"])
        np.testing.assert_array_equal(first["returns"], first["lengths"])
        self.assertEqual(set(first["terminated"].numpy()), {False, True})
        theirs = gym.make("CartPole-v1", max_episode_steps=20)
        for column, length in enumerate(first["lengths"].numpy()):
            theirs.reset()
            theirs.unwrapped.state = first["observations"][0, column].numpy()
            steps = [theirs.step(action) for action in first["actions"][:length, column].numpy()]
            seen, _, terminated, truncated, _ = zip(*steps, strict=True)
            ours = first["observations"][1:length, column], [first["final_observations"][column]]
            np.testing.assert_allclose(np.concatenate(ours), seen, atol=1e-4)
            self.assertFalse(any(terminated[:-1]))
            flags = (bool(first[name][column]) for name in ("terminated", "truncated"))
            self.assertEqual((*flags,), (terminated[-1], truncated[-1]))
            for name in ("observations", "actions", "rewards", "log_probs"):
                self.assertFalse(first[name][length:, column].numpy().any())

    @pytest.mark.slow
    def test_wrappers_are_read_and_learn_at_each_call(self):
        env = wrappers.Normalize(wrappers.ScaleReward(make(Drift, 6), 2.0), rewards=False)
        policy = policies.make_policy(env)
        run = tf.function(lambda seed: arrays_of(collect(env, policy, 9, seed=seed)))
        first = as_record(run(SEED), env)
        np.testing.assert_allclose(first.rewards, 2 * first.raw_rewards)
        seen = np.concatenate([first.packed.observations, first.final_observations])
        np.testing.assert_allclose(env.observation_statistics.mean, seen.mean(axis=0), atol=1e-5)
        expected = (first.observations[0] - seen.mean(axis=0)) / seen.std(axis=0)
        np.testing.assert_allclose(run(SEED)["observations"][0], expected, atol=1e-4)

    @pytest.mark.slow
    def test_under_xla_a_wrapper_must_not_learn(self):
        env = wrappers.Normalize(make(Drift))
        policy = policies.make_policy(env)

        def trace():
            run = tf.function(
                lambda seed: collect(env, policy, 3, seed=seed, actor="auto").rewards,
                jit_compile=True,
            )
            return run.get_concrete_function(SEED)

        with self.assertRaisesRegex(ValueError, "Normalize cannot learn under jit_compile"):
            trace()
        env.freeze()
        self.assertEqual(trace().output_shapes, (3, 3))

    @pytest.mark.slow
    @pytest.mark.any_version
    def test_under_xla_a_wrappers_statistics_are_read_at_each_call(self):
        env = wrappers.Normalize(make("Pendulum-v1", 1), observations=False)
        policy = tiny.Own(lambda w, x: tfd.Normal(w + 0 * x[:, :1], 1.0))
        collector = Collector(env, policy, max_steps=3, learn=False)

        @tf.function(jit_compile=True, autograph=False)
        def totals():
            batch = collector.episodes(seed=tf.constant([0, 0])).batch
            return tf.reduce_sum(batch.rewards), tf.reduce_sum(batch.raw_rewards)

        before, raw = totals()
        self.assertAlmostEqual(float(before), float(raw), 4)
        env.reset(seed=0)
        for _ in range(20):
            env.step(np.zeros((1, 1), np.float32))
        scale = float(env.reward_statistics.variance) ** -0.5
        self.assertLess(scale, 0.5)
        self.assertAlmostEqual(float(totals()[0]), scale * float(raw), 4)

    @pytest.mark.slow
    def test_a_monitor_hears_of_them_and_a_check_warns(self):
        monitor = wrappers.EpisodeMonitor(make(Drift, 4, on_nonfinite="ignore"))
        monitor.set_attr("pay", pay := tf.Variable(1.0))
        env = wrappers.CheckFinite(monitor, "warn")
        policy = policies.make_policy(env)
        run = tf.function(lambda seed: arrays_of(collect(env, policy, 9, seed=seed)))
        found = run(SEED)
        self.assertEqual(monitor.episode_lengths, sorted(found["lengths"].numpy()))
        returns = np.sum(found["raw_rewards"], axis=0)[np.argsort(found["lengths"], kind="stable")]
        np.testing.assert_allclose(monitor.episode_returns, returns, atol=1e-5)
        pay.assign(np.nan)
        with self.assertWarnsRegex(RuntimeWarning, "Environment 0 .* reward .* step 1"):
            run(SEED)

    def test_eagerly_a_seed_tensor_counts_as_its_numbers(self):
        env = batch_env.make_batch_env("CartPole-v1", 2)
        policy = policies.make_policy(env)
        found, expected = (
            Collector(env, policy).act(seed=seed).observations for seed in (SEED, (3, 4))
        )
        np.testing.assert_array_equal(found, expected)


class MistakesTest(CompiledCase):
    def assert_refused(self, pattern, env, call, policy=None, **options):
        collector = Collector(env, policy or policies.make_policy(env), **options)
        with self.assertRaisesRegex((ValueError, RuntimeError), pattern):
            tf.function(lambda seed: call(collector, seed).rewards, autograph=False)(SEED)

    @parameterized.parameters(None, 0, ((1, 2),))
    def test_a_python_seed_is_refused(self, seed):
        self.assert_refused(
            "same episodes for ever", make(Drift), lambda c, _: c.episodes(seed=seed)
        )
        self.assert_refused("for ever", make(Drift), lambda c, _: c.episodes(), seed=seed)

    @pytest.mark.slow
    def test_what_a_graph_cannot_do_is_named(self):
        class Tilted(native_envs.Pendulum):
            def reset(self, generator):
                return 1.0, 0.0

        def episodes(collector, seed):
            return collector.episodes(seed=seed)

        for kind in (RandomWalk, Tilted):
            self.assert_refused(f"{kind.__name__} .*Add reset_from_noise", make(kind), episodes)
        env = make(Drift)
        self.assert_refused("two integers", env, lambda c, seed: c.episodes(seed=seed[0]))
        self.assert_refused("whole, padded episodes", env, lambda c, _: c.segments(2))
        self.assert_refused("Scaled has no graph_stage", helpers.Scaled(env, 2), episodes)
        self.assert_refused("no keep_infos", env, episodes, keep_infos=True)
        self.assert_refused("actor must be", env, episodes, actor="numpy")
        self.assert_refused("Lower max_steps", env, episodes, max_steps=10**9)
        self.assert_refused("must have get_dist", env, episodes, lambda features: features)

    def training_step(self, env, policy, **options):
        optimizer = keras.optimizers.SGD()

        @tf.function(autograph=False, **options)
        def step():
            with tf.GradientTape() as tape:
                seed, actor = (0, optimizer.iterations), "auto" if options else "graph"
                loss = loss_of(collect(env, policy, 4, seed=seed, actor=actor))
            own = policy.trainable_variables
            optimizer.apply(tape.gradient(loss, own), own)

        Collector(env, policy)
        optimizer.build(policy.trainable_variables)
        return step

    @pytest.mark.slow
    def test_a_fault_stops_the_step_before_the_weights_change(self):
        env = make(Drift)
        env.set_attr("pay", pay := tf.Variable(np.nan))
        policy = policies.make_policy(env)
        step, own = self.training_step(env, policy), policy.trainable_variables
        weights = param_utils.get_flat_params(own)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "environment gave a non-fin"):
            step()
        np.testing.assert_array_equal(param_utils.get_flat_params(own), weights)
        pay.assign(1.0)
        policy.output_layer.bias.assign([1e7, 0])
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "too small for float32"):
            step()
        policy.output_layer.bias.assign([np.nan, 0])
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "log-probability came out"):
            step()
        with self.assertWarnsRegex(UserWarning, "keeps the old pay"):
            env.set_attr("pay", 2.0)

    @pytest.mark.slow
    def test_drift_raises_and_leaves_the_weights_as_they_were(self):
        policy = own_policies.FromOutputs(
            lambda x: tfd.Independent(tfd.Normal(x - 9 * tf.reduce_mean(x, axis=0), 1.0), 1), 2
        )
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "scores its actions otherwise"):
            self.training_step(make(Drift), policy)()
        env, weights = make(Drift), policy.get_weights()
        self.training_step(env, policy, jit_compile=True)()
        np.testing.assert_equal(policy.get_weights(), weights)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "scores its actions otherwise"):
            env.close()

    @pytest.mark.slow
    def test_under_xla_a_fault_moves_no_weight_and_raises_at_the_next_use_of_the_batch(self):
        env, policy = make(Drift), tiny.Own(lambda w, x: tfd.Normal(w + 0 * x[:, :2], 1.0))
        env.set_attr("pay", pay := tf.Variable(np.nan))
        collector, value = Collector(env, policy, max_steps=3), tf.Variable(1.0)

        @tf.function(jit_compile=True, autograph=False)
        def step():
            with tf.GradientTape() as tape:
                result = collector.episodes(seed=SEED)
                errors = rl_utils.masked_mean((value - result.rewards) ** 2, result.masks)
                loss = loss_of(result) + errors
            own = [policy.w.value, value]
            for variable, gradient in zip(own, tape.gradient(loss, own), strict=True):
                variable.assign_sub(0.1 * gradient)
            return result.batch.episode_returns

        self.assertTrue(np.isnan(step()).all())
        pay.assign(1.0)
        step()
        self.assertEqual((float(policy.w[0]), float(value)), (0, 1))
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "non-finite .* reward"):
            collector.act()
        self.assertTrue(np.isfinite(step()).all())
        self.assertNotEqual(float(policy.w[0]), 0)
        env.reset()
