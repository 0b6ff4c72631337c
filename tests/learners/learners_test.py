import ast
import dataclasses
import importlib
import inspect
import warnings
from unittest import mock

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, gradient_checks, learners, param_utils, policies, rl_utils
from rollgrad._support import global_random
from rollgrad.learners import _minibatch_update
from rollgrad.trajectory_collector import Collector
from tests import custom_policies, envs, own_policies
from tests.training.trainer_test import PaysForOne
from tests.trajectory_collector.segments_test import wandering

BUILT_IN = {"reinforce": learners.Reinforce, "a2c": learners.A2C, "ppo": learners.PPO}
BUILT_IN["trpo"] = learners.TRPO


def context(share_done=0.0):
    return learners.Context(1, share_done, np.random.default_rng(0))


def bandit(n_episodes=64):
    """Returns a policy at equal logits, and one-step episodes that pay 1 for action 1."""
    env = batch_env.make_batch_env(PaysForOne, 8, env_kwargs={"length": 1})
    policy = policies.make_policy(env)
    return policy, Collector(env, policy, seed=0).act(n_episodes)


def constant_values(value=0.0):
    bias = keras.initializers.Constant(value)
    return keras.layers.Dense(1, kernel_initializer="zeros", bias_initializer=bias)


def weights_of(policy):
    return param_utils.get_flat_params(policy).numpy()


class BuiltInTest(parameterized.TestCase):
    @parameterized.parameters(*BUILT_IN)
    def test_its_file_uses_public_names_alone(self, name):
        source = ast.parse(inspect.getsource(inspect.getmodule(BUILT_IN[name])))
        for node in ast.walk(source):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rollgrad"):
                self.assertLess(node.module.count("."), 2)
                public = importlib.import_module(node.module).__all__
                self.assertContainsSubset([alias.name for alias in node.names], public)

    @parameterized.parameters(
        (learners.PPO, {"clip": -1}, "clip must be"),
        (learners.PPO, {"extra_loss": 3}, "extra_loss must be a function"),
        (learners.PPO, {"optimizer": "lion"}, "must be one of"),
        (learners.TRPO, {"damping": -1}, "at least 0"),
        (learners.A2C, {"optimizer": keras.optimizers.SGD(), "learning_rate": 0.3}, "rate there"),
        (learners.Reinforce, {"value_learning_rate": 0.3}, 'needs baseline="value"'),
        (learners.Reinforce, {"gae_lambda": 0.3}, 'needs baseline="value"'),
        (learners.Reinforce, {"loss_fn": print, "discount": 0.3}, "does not apply"),
    )
    def test_bad_settings_are_named(self, kind, settings, cause):
        with self.assertRaisesRegex((ValueError, TypeError), cause):
            kind(policies.CategoricalPolicy(2), **settings)

    def test_a_value_baseline_changes_nothing_else_in_reinforce(self):
        steps = []
        for settings in (
            {"baseline": "none"},
            {"baseline": "value", "value_network": constant_values(0.25)},
        ):
            policy, batch = bandit()
            learner = learners.Reinforce(policy, optimizer="sgd", learning_rate=2.0, **settings)
            learner.update(batch, context())
            steps.append(policy.output_layer.bias.numpy()[1])
        # At equal logits, the score of the second is 0.5 after action 1, and otherwise -0.5.
        paid = batch.rewards.mean()
        np.testing.assert_allclose(steps, [paid, paid - 0.25 * (2 * paid - 1)], rtol=1e-5)
        self.assertBetween(learner.value_network.bias.numpy()[0], 0.26, paid)

    @pytest.mark.slow
    def test_at_a_lambda_of_0_reinforce_credits_an_action_with_its_own_reward_alone(self):
        env = batch_env.make_batch_env(PaysForOne, 8, env_kwargs={"length": 3})
        policy = policies.make_policy(env)
        batch = Collector(env, policy, seed=0).act(64)
        values = {"baseline": "value", "value_network": constant_values(), "gae_lambda": 0.0}
        steps = {"optimizer": "sgd", "learning_rate": 2.0, "max_gradient_norm": np.inf}
        learners.Reinforce(policy, **values, **steps).update(batch, context())
        np.testing.assert_allclose(policy.output_layer.bias[1], batch.rewards.sum() / 64, 1e-5)

    def test_reinforce_without_values_refuses_fragments(self):
        env = wandering(2)
        policy = policies.make_policy(env)
        with self.assertRaisesRegex(ValueError, "return of a fragment is wrong"):
            learners.Reinforce(policy).update(Collector(env, policy).segments(2).batch, context())


class PPOTest(parameterized.TestCase):
    def make(self, policy, **settings):
        settings = {
            "optimizer": "sgd",
            "learning_rate": 1.0,
            "max_gradient_norm": np.inf,
            **settings,
        }
        return learners.PPO(policy, value_network=constant_values(), anneal=False, **settings)

    def test_one_step_its_settings_and_its_logs_by_hand(self):
        policy, batch = bandit()
        learner, paid = self.make(policy, epochs=1, whiten=False), batch.rewards.mean()
        metrics = learner.update(batch, context())
        np.testing.assert_allclose(policy.output_layer.bias, [-paid / 2, paid / 2], rtol=1e-5)
        expected = {"value_loss": paid / 2, "clip_fraction": 0, "explained_variance": 0}
        expected |= {"learning_rate": 1, "n_updates": 1, "loss": -paid + paid / 4}
        np.testing.assert_allclose(
            [metrics[k] for k in expected], list(expected.values()), atol=1e-6
        )
        # Now the ratios are 2 * sigmoid(+-paid), about 1.25 and 0.75.
        learner.learning_rate, learner.clip = 1e-9, lambda share_done: 0.4 * (1 - share_done)
        fractions = [learner.update(batch, context(done))["clip_fraction"] for done in (0, 0.6)]
        self.assertEqual(fractions, [0, 1])
        before = learner.update(batch, context(0.6))["loss"]
        learner.entropy_weight, chance = lambda share_done: share_done, 1 / (1 + np.exp(-paid))
        entropy = -chance * np.log(chance) - (1 - chance) * np.log(1 - chance)
        self.assertAlmostEqual(
            learner.update(batch, context(0.6))["loss"], before - 0.6 * entropy, 5
        )
        learner.clip = lambda _: None
        with self.assertRaisesRegex(ValueError, "schedule gave None"):
            learner.update(batch, context())

    @parameterized.parameters(2**26, 0)
    @pytest.mark.slow
    def test_target_kl_ends_the_passes_without_the_step_that_found_it(self, most_bytes):
        self.enter_context(mock.patch.object(_minibatch_update, "_MOST_BYTES_COPIED", most_bytes))
        policy, batch = bandit()
        learner = self.make(policy, learning_rate=0.1, clip=9.0, whiten=False, target_kl=0.002)
        n_updates = learner.update(batch, context())["n_updates"]
        # Each step adds about 0.05 to the gap of the logits, and the divergence is gap**2 / 8.
        self.assertEqual((n_updates, int(learner.optimizer.iterations)), (3, 3))

    @parameterized.parameters("traced", "in NumPy")
    @pytest.mark.slow
    def test_an_extra_loss_trains_and_follows_the_python_values_that_it_reads(self, kind):
        (policy, batch), pull = bandit(), [3.0]

        def extra_loss(sample):
            scale = pull[0] if kind == "traced" else pull[0] * sample.targets.numpy().max()
            return scale * tf.reduce_mean(policy.get_dist(sample.features).logits[:, 0])

        learner = self.make(policy, epochs=1, extra_loss=extra_loss)
        batch = dataclasses.replace(
            batch, packed=dataclasses.replace(batch.packed, rewards=1 + 0 * batch.packed.rewards)
        )
        with warnings.catch_warnings(record=True, action="always") as said:
            for pull[0] in (3.0, 3.0, -1.0):
                metrics = learner.update(batch, context())
        np.testing.assert_allclose(policy.output_layer.bias, [-5, 0], atol=1e-5)
        self.assertAlmostEqual(metrics["extra_loss"], 6, 4)
        self.assertLen([x for x in said if "runs eagerly" in str(x.message)], kind != "traced")

    @pytest.mark.slow
    def test_xla_takes_the_steps_of_the_plain_graph_for_an_own_policy(self):
        def weights(fewest_for_xla):
            policy, env_kwargs = own_policies.make("layer_norm")
            env = batch_env.make_batch_env(envs.AnySpaces, 2, env_kwargs=env_kwargs)
            batch = Collector(env, policy, seed=0).segments(8).batch
            learner = self.make(policy, learning_rate=1e-3, minibatch_size=4, epochs=4)
            with mock.patch.object(_minibatch_update, "_FEWEST_FOR_XLA", fewest_for_xla):
                metrics = learner.update(batch, context())
            (graph,) = learner._update._graphs.values()
            return graph.parts[0]._jit_compile, weights_of(policy), metrics["policy_std"]

        (is_xla, *compiled), (other_is_xla, *plain) = weights(16), weights(17)
        self.assertEqual((is_xla, other_is_xla), (True, False))
        for ours, theirs in zip(compiled, plain, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


class TRPOTest(parameterized.TestCase):
    def test_natural_gradient_on_a_bandit_by_hand(self):
        policy, batch = bandit()
        settings = {"line_search_steps": 0, "damping": 0.0, "max_kl": 0.02, "epochs": 1}
        learners.TRPO(policy, **settings).update(batch, context())
        # At equal logits, a gap of g has a divergence of g**2 / 8, to second order.
        np.testing.assert_allclose(policy.output_layer.bias, [-0.2, 0.2], rtol=1e-4)

    @pytest.mark.slow
    def test_each_step_keeps_within_its_bound_and_the_exact_return_rises(self):
        task = gradient_checks.delayed_reward_mdp()
        policy, max_kl = task.make_policy(), 0.2
        policy.output_layer.bias.assign([-1.5, 0])  # Towards a rare action, a full step overshoots.
        learner = learners.TRPO(policy, max_kl=max_kl, damping=1e-3, gae_lambda=1.0, epochs=1)
        collector, shares = Collector(task.make_batch_env(64), policy, seed=0), []
        start = task.expected_return(policy)

        def table():
            return tf.nn.softmax(policy.output_layer(np.eye(6))).numpy().astype(float)

        for _ in range(5):
            batch, before = collector.act(256), table()
            metrics = learner.update(batch, context())
            by_state = (before * np.log(before / table())).sum(axis=1)
            divergence = by_state[batch.packed.observations].mean()
            self.assertLessEqual(divergence, max_kl)
            self.assertAlmostEqual(metrics["kl"], divergence, 5)
            shares.append(metrics["step_share"])
        self.assertLess(min(shares), 1)
        self.assertGreater(task.expected_return(policy), start + 4)

    @parameterized.parameters("beta", "mixture", "recurrent")
    @pytest.mark.slow
    def test_the_compiled_fisher_product_is_the_curvature_of_the_divergence(self, name):
        recurrent = custom_policies.RunningSum(), {}
        policy, env_kwargs = recurrent if name == "recurrent" else own_policies.make(name)
        collector = Collector(
            batch_env.make_batch_env(envs.AnySpaces, 3, env_kwargs=env_kwargs), policy, seed=0
        )
        batch = [collector.segments(3).batch for _ in range(2)][-1]
        start, region = weights_of(policy), learners.TrustRegion(policy, batch)
        vector = np.random.default_rng(0).normal(size=len(start))
        curvature = vector @ region.fisher_times(vector)
        size, divergences = np.sqrt(2e-4 / curvature), []
        for step in (size, -size):
            param_utils.set_flat_params(policy, start + step * vector)
            divergences.append(float(region.mean_kl()))
        np.testing.assert_allclose(np.mean(divergences), 1e-4, rtol=0.02)


class PaysForItsFirstSight(envs.Cue):
    """Shows a bit once, and pays it at every step, whatever is done."""

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), float(self.bit), self.time == 4, False, {}


class PartsTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_a_recurrent_critic_values_a_fragment_as_inside_its_episode(self):
        env = wandering(2, (5, 7))
        policy = policies.make_policy(env, recurrent="gru", recurrent_size=2)
        collector = Collector(env, policy, seed=0)
        critic, batches = learners.Critic(policy, collector.spec, seed=0), []
        for n_steps in (3, 3, 2):
            batch = collector.segments(n_steps).batch
            values, finals = critic.values_and_final_values(batch)
            np.testing.assert_allclose(
                critic.values(learners.minibatches(batch)[0]), values, atol=1e-6
            )
            batches.append((batch, batch.pad(values), finals))
        whole, network = Collector(env, policy, seed=0).act(4), critic.network
        for batch, values, finals in batches:
            for column, number in enumerate(batch.worlds):
                episode, state, expected = whole[number], network.initial_state(1), []
                for row in (*episode.packed.observations, *episode.final_observations):
                    value, state = network.get_values_and_state(row[None], state)
                    expected.append(float(value[0, 0]))
                first, length = batch.first_steps[column], batch.lengths[column]
                found = [*values[:length, column], finals[column]]
                np.testing.assert_allclose(found, expected[first : first + length + 1], atol=1e-5)

    @pytest.mark.slow
    def test_only_a_critic_with_memory_explains_what_was_seen_once(self):
        global_random.seed(0)
        env, explained = batch_env.make_batch_env(PaysForItsFirstSight, 16), []
        policy = policies.make_policy(env, recurrent="gru", recurrent_size=2)
        for network in (None, constant_values()):
            collector = Collector(env, policy, seed=0)
            critic = learners.Critic(policy, collector.spec, network)
            fit = learners.CriticFit(critic)
            for _ in range(40):
                batch = collector.segments(3).batch
                estimates = critic.estimate(batch, 0.0, 1.0)
                fit(batch, estimates, 0.01, epochs=3, generator=np.random.default_rng(0))
            explained.append(estimates.explained_variance)
        self.assertGreater(explained[0], 0.9)
        self.assertLess(explained[1], 0.5)

    @parameterized.parameters(
        (lambda s: tf.reduce_mean(s.log_probs), "must return .loss, dict"),
        (lambda s: (s.log_probs, {}), "must be a scalar"),
        (lambda s: (tf.reduce_mean(s.log_probs), {"all": s.log_probs}), "'all' is not a number"),
        (lambda s: (tf.reduce_mean(s.advantages), {}), "has no advantages. It has features"),
    )
    def test_an_unusable_loss_is_explained_and_changes_nothing(self, loss, cause):
        policy, batch = bandit()
        with self.assertRaisesRegex((TypeError, ValueError, AttributeError), cause):
            learners.MinibatchUpdate(learners.Descent(policy), loss)(learners.minibatches(batch))
        self.assertFalse(policy.output_layer.bias.numpy().any())

    def test_estimates_are_those_of_rl_utils_with_cuts_bootstrapped(self):
        env = wandering(3, (2, 9))
        policy = policies.make_policy(env)
        batch = Collector(env, policy, seed=0, max_steps=6).segments(11).batch
        self.assertTrue(batch.cut.any() and batch.truncated.any() and batch.terminated.any())
        critic = learners.Critic(policy, batch.spec)
        values, finals = (
            critic.network(x)[..., 0] for x in (batch.features(packed=True), batch.final_features())
        )
        expected = rl_utils.compute_generalized_advantages(
            *(batch.rewards, batch.pad(values.numpy()), 0.9, 0.7, batch.masks),
            bootstrap_values=finals,
            terminated=batch.terminated,
        )
        found = critic.estimate(batch, 0.9, 0.7).advantages
        np.testing.assert_allclose(batch.pad(found), expected, atol=1e-5)

    @parameterized.parameters(None, "gru")
    @pytest.mark.slow
    def test_each_pass_holds_each_step_once_and_scores_it_as_it_was_taken(self, recurrent):
        env = wandering(3, action_space=gym.spaces.Discrete(3))
        policy = policies.make_policy(env, recurrent=recurrent, recurrent_size=2)
        collector = Collector(env, policy, seed=0)
        batch = [collector.segments(7).batch for _ in range(2)][-1]
        parts = learners.minibatches(batch, policy, size=8, epochs=2, generator=context().generator)
        self.assertLen(parts, 6)
        for one_pass in (parts[:3], parts[3:]):
            self.assertCountEqual(np.concatenate([each.rows for each in one_pass]), range(21))
        for each in parts:
            np.testing.assert_allclose(
                each.score(policy)[0], batch.packed.log_probs[each.rows], atol=1e-5
            )
        if recurrent:
            with self.assertRaisesRegex(ValueError, "cannot score loose steps"):
                learners.minibatches(batch, size=8)[0].score(policy)
