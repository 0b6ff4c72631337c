"""The rules of scoring, and the guards against a silently wrong gradient."""

import gc
import warnings
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces
from hypothesis import given, strategies

from rollgrad import batch_env, env_spec, policies, trajectory_collector
from rollgrad._scoring import routes
from tests import custom_policies, envs
from tests.custom_policies import tfd

collect = trajectory_collector.collect_trajectories
repeat_collect = trajectory_collector.repeat_collect_trajectories
every_actor = parameterized.parameters("numpy", "graph", "taped")
UNIT_BOX = spaces.Box(-1.0, 1.0, (1,))


def counters(action_space=None, length=1, n_slots=1):
    return batch_env.BatchEnv([envs.Counter(length, 1.0, action_space) for _ in range(n_slots)])


def constant(values):
    bias = keras.initializers.Constant(values)
    return {"kernel_initializer": "zeros", "bias_initializer": bias}


class ScoringTest(parameterized.TestCase):
    @parameterized.parameters((0.5, -1.04394, 0.5, -0.75), (2.0, -2.91894, 2.0, 3.0))
    @pytest.mark.slow
    def test_raw_sample_is_scored_as_a_constant(self, sample, log_prob, d_mean, d_log_std):
        policy = policies.NormalPolicyLearnedStd(1, 1.0, constant(sample))
        env = counters(UNIT_BOX)
        with policy.evaluation_mode():
            batch = collect(env, policy).batch
        self.assertEqual(env[0].actions, [min(sample, 1.0)])
        policy.output_layer.bias.assign([0.0])
        with tf.GradientTape() as tape:
            scored = trajectory_collector.score_trajectories(policy, batch).log_probs
        gradients = tape.gradient(scored, [policy.output_layer.bias, policy.log_std])
        found = [value.numpy().item() for value in (scored, *gradients)]
        np.testing.assert_allclose(found, [log_prob, d_mean, d_log_std], rtol=1e-5)

    @every_actor
    def test_sample_is_clipped_for_the_environment_and_scored_raw(self, actor):
        policy, env = policies.NormalPolicyLearnedStd(1, 1.0, constant(0.0)), counters(UNIT_BOX, 30)
        with tf.GradientTape() as tape:
            result = collect(env, policy, seed=0, actor=actor)
        d_mean, d_log_std = tape.gradient(
            result.log_probs, [policy.output_layer.bias, policy.log_std]
        )
        samples = result.batch.actions.ravel()
        self.assertGreater(np.abs(samples).max(), 1)
        np.testing.assert_array_equal(np.ravel(env[0].actions), samples.clip(-1, 1))
        np.testing.assert_allclose(d_mean, [samples.sum()], atol=1e-4)
        np.testing.assert_allclose(d_log_std, (samples**2 - 1).sum(), atol=1e-4)

    @parameterized.parameters("numpy", "graph", "taped", "custom")
    def test_impossible_choice_is_never_drawn(self, actor):
        policy = policies.CategoricalPolicy(3, constant([0, 0, -np.inf]))
        if actor == "custom":
            policy, actor = ConstantLogits([0, 0, -np.inf]), "graph"
        with tf.GradientTape() as tape:
            result = collect(counters(spaces.Discrete(3), 5, 20), policy, actor=actor)
            total = result.log_probs + result.entropies
        self.assertEqual(set(result.batch.actions.ravel()), {0, 1})
        np.testing.assert_allclose(result.entropies, 0.693147, rtol=1e-5)
        for gradient in tape.gradient(total, policy.trainable_variables):
            self.assertTrue(np.isfinite(gradient).all())

    @parameterized.product(
        actor=("numpy", "graph", "taped"), name=("box", "discrete", "multi_binary", "nested")
    )
    @pytest.mark.slow
    def test_nan_output_is_an_error_and_no_action(self, actor, name):
        env = counters(envs.SPACES[name])
        policy = policies.make_policy(env, layer_arguments=constant(np.nan))
        with self.assertRaisesRegex(ValueError, "NaN"):
            collect(env, policy, actor=actor)
        self.assertEmpty(env[0].actions)

    @parameterized.parameters(([0, np.nan],), ([np.nan, np.nan],))
    def test_nan_in_a_users_distribution_is_an_error_and_no_action(self, logits):
        env = counters()
        with self.assertRaisesRegex(ValueError, "NaN"):
            collect(env, ConstantLogits(logits))
        self.assertEmpty(env[0].actions)

    @pytest.mark.slow
    def test_changing_lengths_cause_no_new_traces_and_hold_no_memory(self):
        traces = []

        class Counted(keras.layers.Layer):
            def call(self, inputs):
                traces.extend([] if tf.executing_eagerly() else [inputs.shape])
                return inputs

        env = batch_env.make_batch_env(envs.CoinLength, 3, env_kwargs={"lengths": range(1, 6)})
        policy = policies.make_policy(env, network=Counted())
        collect(env, policy)
        self.assertNotEmpty(traces)
        traces.clear()
        records = []
        for seed in range(50):
            records.append(weakref.ref(repeat_collect(env, policy, 1 + seed % 5, seed=seed).batch))
        self.assertEmpty(traces)
        self.assertEqual([record() for record in records], [None] * 50)

    @given(strategies.lists(strategies.integers(1, 5000), min_size=1), strategies.integers(1, 9000))
    def test_chunks_cover_the_rows_with_little_to_spare(self, lengths, most):
        sizes = routes.chunk_sizes(np.array(lengths), most)
        self.assertLessEqual(max(sizes), most)
        self.assertBetween(sum(sizes) - sum(lengths), 0, sizes[-1] / 8)

    def test_changing_lengths_give_few_shapes(self):
        totals = range(1025, 2049)
        sizes = {routes.chunk_sizes(np.array([1, n - 1]), 4096)[0] for n in totals}
        self.assertEqual(sizes, set(range(1152, 2049, 128)))

    @pytest.mark.slow
    def test_scoring_graph_is_traced_once_and_dies_with_its_policy(self):
        env = batch_env.make_batch_env(envs.CoinLength, 2)
        policy = policies.make_policy(env)
        traces, decode = [], policy.output_layer.call
        policy.output_layer.call = lambda x: traces.append(tf.executing_eagerly()) or decode(x)
        collect(env, policy)
        self.assertIn(False, traces)
        traces.clear()
        for seed in range(20):
            repeat_collect(env, policy, 1 + seed, seed=seed, actor="numpy")
        self.assertEmpty(traces)
        reference = weakref.ref(policy)
        policy = decode = None
        gc.collect()
        self.assertIsNone(reference())

    @every_actor
    def test_next_collection_acts_with_new_values(self, actor):
        env, policy = (
            counters(length=4, n_slots=50),
            policies.CategoricalPolicy(2, constant([0, 1])),
        )

        def share_of_ones():
            return collect(env, policy, seed=0, actor=actor).batch.actions.mean()

        self.assertAlmostEqual(share_of_ones(), 0.731, delta=0.1)
        with policy.evaluation_mode():
            self.assertEqual(share_of_ones(), 1)
        policy.set_softmax_temperature(100.0)
        self.assertAlmostEqual(share_of_ones(), 0.5, delta=0.1)
        keras.optimizers.SGD(1.0).apply([tf.constant([0, 1e4])], [policy.output_layer.bias])
        self.assertEqual(share_of_ones(), 0)

    @pytest.mark.slow
    def test_users_policy_enters_and_leaves_evaluation_mode(self):
        env, policy = counters(length=50), ConstantLogits([0, 0.1])
        for deterministic in (False, True, False):
            policy.set_deterministic(deterministic)
            self.assertEqual(collect(env, policy, seed=0).batch.actions.all(), deterministic)

    def test_random_network_is_caught_by_the_drift_check(self):
        class AlwaysDropout(keras.layers.Dropout):
            def call(self, inputs, training=False):
                return super().call(inputs, training=True)

        policy = policies.CategoricalPolicy(2, network=AlwaysDropout(0.5, seed=0))
        with self.assertRaisesRegex(trajectory_collector.DriftError, "random or stateful"):
            collect(counters(length=20), policy)

    @pytest.mark.slow
    def test_changed_python_value_is_traced_again(self):
        env, policy = counters(), ConstantLogits([0, 1])
        collect(env, policy)
        policy.scale = 0.0
        np.testing.assert_allclose(collect(env, policy).log_probs, np.log(0.5), rtol=1e-6)

    @pytest.mark.slow
    def test_python_control_flow_is_traced_and_numpy_code_still_acts(self):
        class Branching(tf.Module):
            def get_dist(self, features):
                logits = tf.concat([features, -features], axis=1)
                if tf.reduce_min(features) < 0:
                    logits = -logits
                return tfd.Categorical(99 * logits)

        class InNumPy(tf.Module):
            def get_dist(self, features):
                return tfd.Categorical(features.numpy() * np.float32([99, -99]))

        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            self.assertFalse(collect(counters(length=9), Branching()).batch.actions[1:].any())
        with self.assertWarnsRegex(RuntimeWarning, "cannot be traced"):
            self.assertFalse(collect(counters(length=9), InNumPy()).batch.actions[1:].any())

    def test_record_can_be_scored_inside_tf_function(self):
        batch = collect(counters(length=3), policies.CategoricalPolicy(2)).batch
        uniform = policies.CategoricalPolicy(2, constant(0.0))
        score = tf.function(
            lambda: trajectory_collector.score_trajectories(uniform, batch).log_probs
        )
        np.testing.assert_allclose(score(), np.log(0.5), rtol=1e-6)

    @pytest.mark.slow
    def test_very_narrow_normal_raises_no_false_alarm(self):
        env = batch_env.make_batch_env("Pendulum-v1", 4)
        policy = policies.NormalPolicyFixedStd(1, 1e-5, hidden_sizes=(64, 64))
        self.assertEqual(collect(env, policy, seed=0).actor, "numpy")

    @pytest.mark.slow
    def test_overridden_forward_pass_is_honoured(self):
        class OwnDist(policies.CategoricalPolicy):
            def get_dist(self, features):
                return tfd.Categorical(super().get_dist(features).logits + np.float32([0, 99]))

        class OwnCall(policies.CategoricalPolicy):
            def call(self, features):
                action, log_prob, entropy = super().call(features)
                return tf.ones_like(action), log_prob, entropy

        class OwnName(policies.CategoricalPolicy):
            def describe(self):
                return "mine"

        for kind, actor in [(OwnDist, "graph"), (OwnCall, "taped")]:
            result = collect(counters(length=9), kind(2))
            self.assertEqual((result.actor, result.batch.actions.all()), (actor, True))
            with self.assertRaisesRegex(ValueError, "not overridden"):
                collect(counters(), kind(2), actor="numpy")
        self.assertEqual(collect(counters(), OwnName(2)).actor, "numpy")

    def test_callable_with_a_gradient_through_its_sample_is_refused(self):
        mean = tf.Variable(0.0)

        def policy(features, hold=tf.identity):
            dist = tfd.Normal(mean + features[:, 0], 1.0)
            action = dist.sample()
            return action, dist.log_prob(hold(action)), dist.entropy()

        with self.assertRaisesRegex(ValueError, "stop_gradient"):
            collect(counters(UNIT_BOX), policy)
        with tf.GradientTape() as tape:
            result = collect(counters(UNIT_BOX), lambda x: policy(x, tf.stop_gradient))
        gradient = tape.gradient(result.log_probs, mean)
        np.testing.assert_allclose(gradient, result.batch.actions.item(), rtol=1e-5)

    def test_gradient_of_deterministic_episodes_warns(self):
        policy = policies.CategoricalPolicy(2).get_deterministic_copy()
        with tf.GradientTape() as tape:
            log_probs = collect(counters(), policy).log_probs
        with self.assertWarnsRegex(UserWarning, "no policy gradient"):
            tape.gradient(log_probs, policy.trainable_variables)

    @pytest.mark.slow
    def test_estimated_entropy_has_an_unbiased_value_and_gradient(self):
        class OneComponent(tf.Module):
            def __init__(self):
                self.log_std = tf.Variable(0.3)

            def get_dist(self, features):
                zeros = tf.zeros_like(features)
                normal = tfd.Normal(zeros, tf.exp(self.log_std))
                return tfd.MixtureSameFamily(tfd.Categorical(zeros), normal)

        policy = OneComponent()
        with tf.GradientTape() as tape:
            mean = tf.reduce_mean(collect(counters(UNIT_BOX, 100, 200), policy, seed=0).entropies)
        # A Normal's entropy is 1.41894 + log_std. The standard errors are 0.005 and 0.03.
        self.assertAlmostEqual(float(mean), 1.71894, delta=0.02)
        self.assertAlmostEqual(float(tape.gradient(mean, policy.log_std)), 1.0, delta=0.12)

    @pytest.mark.slow
    def test_recurrent_state_starts_anew_with_each_episode(self):
        policy = policies.CategoricalPolicy(2, recurrent="lstm", recurrent_size=3)
        result = repeat_collect(counters(length=3), policy, 4)
        state, expected = policy.initial_state(1), []
        for time in range(3):
            *_, entropy, state = policy.step([[time]], state)
            expected.append(entropy)
        np.testing.assert_allclose(result.entropies, np.tile(expected, 4), rtol=1e-5)
        unrolled = policy.log_prob(result.batch.features(), result.batch.actions)
        np.testing.assert_allclose(unrolled, result.log_probs, rtol=1e-5)

    @parameterized.parameters("serial", "process")
    @pytest.mark.slow
    def test_overridden_conversions_are_honoured(self, backend):
        class OwnSpec(env_spec.EnvSpec):
            def convert_obs_gym_to_tf(self, observations):
                return tf.tile(super().convert_obs_gym_to_tf(observations), (1, 5))

            def convert_act_tf_to_gym(self, actions):
                return tf.ones_like(actions).numpy()

            def convert_reward_gym_to_tf(self, rewards):
                return 10 * super().convert_reward_gym_to_tf(rewards)

        with batch_env.make_batch_env(envs.Counter, backend=backend) as env:
            policy = policies.CategoricalPolicy(2)
            result = collect(env, policy, env_spec=OwnSpec(env))
            self.assertEqual(env.get_attr("actions"), [[1, 1, 1]])
        self.assertEqual(policy.output_layer.kernel.shape, (5, 2))
        self.assertEqual((result.rewards.sum(), result.batch.raw_rewards.sum()), (30, 3))

    @pytest.mark.slow
    def test_variables_that_would_never_be_trained_are_reported(self):
        class Module(tf.Module):
            def __init__(self):
                self.layer = keras.layers.Dense(2)

            def get_dist(self, features):
                return tfd.Categorical(self.layer(features))

        class Hidden(policies.Policy):
            def __init__(self):
                super().__init__()
                self.module = custom_policies.SoftmaxTable([[0, 0]])

            def get_dist(self, features):
                return self.module.get_dist(features)

        with self.assertWarnsRegex(UserWarning, "policies.Policy"):
            collect(counters(), Module())
        with self.assertRaisesRegex(TypeError, "add_weight"):
            collect(counters(), Hidden())


class ConstantLogits(policies.Policy):
    def __init__(self, logits):
        super().__init__()
        self.logits = self.add_weight((len(logits),), keras.initializers.Constant(logits))
        self.scale = 1.0

    def get_dist(self, features):
        return tfd.Categorical(0 * features + self.scale * self.logits)
