"""Other weights, changes to a policy between collections, and Keras's settings."""

import contextlib
import types
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import batch_env, evaluation, policies, training, trajectory_collector
from tests import custom_policies, envs, own_policies
from tests.own_policies import FromOutputs, tfb, tfd
from tests.training.trainer_test import train
from tests.trajectory_collector.own_policies_test import step_by_step
from tests.trajectory_collector.scoring_test import UNIT_BOX, constant, counters

collect = trajectory_collector.collect_trajectories
score = trajectory_collector.score_trajectories

TWO_CHOICES = {
    "built_in": lambda: policies.CategoricalPolicy(2, hidden_sizes=(3,)),
    "recurrent": lambda: policies.CategoricalPolicy(2, recurrent="gru", recurrent_size=3),
    "own": lambda: FromOutputs(tfd.Categorical, 2),
}
every_policy = parameterized.named_parameters(TWO_CHOICES.items())


def moved(policy):
    """Returns other weights, and a copy that holds them."""
    policy.build_for((1,))
    copy, generator = policy.copy(), np.random.default_rng(0)
    for each in copy.trainable_variables:
        each.assign_add(generator.normal(size=each.shape))
    return [tf.constant(each.numpy()) for each in copy.trainable_variables], copy


class OtherWeightsTest(parameterized.TestCase):
    @every_policy
    @pytest.mark.slow
    def test_given_weights_act_score_and_get_the_gradient(self, make):
        env, policy = counters(length=6, n_slots=4), make()
        weights, copy = moved(policy)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(weights)
            found = collect(env, policy, seed=0, weights=weights)
            again = score(policy, found.batch, weights=weights)
            expected = step_by_step(copy, found.batch)
        own_policies.assert_same_episodes(found.batch, collect(env, copy, seed=0).batch)
        for result in (found, again):
            pairs = (
                tape.gradient(result.log_probs, weights),
                tape.gradient(expected, copy.trainable_weights),
            )
            for ours, theirs in zip(*pairs, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
        self.assertEqual(set(tape.gradient(found.log_probs, policy.trainable_weights)), {None})

    def test_weights_stand_in_for_a_bare_variable(self):
        policy, env = custom_policies.SoftmaxTable([[0, 0]]), counters(length=9)
        result = collect(env, policy, weights=[tf.constant([[0.0, 99.0]])])
        self.assertTrue(result.batch.actions[1:].all())

    @parameterized.parameters(([],), ([None, None],), ([np.zeros(3), np.zeros(2)],))
    def test_weights_that_do_not_fit_are_refused(self, weights):
        with self.assertRaisesRegex(ValueError, "trainable_variables"):
            collect(counters(), policies.CategoricalPolicy(2), weights=weights)

    @parameterized.product(name=list(TWO_CHOICES), scope_is_first=(False, True))
    @pytest.mark.slow
    def test_a_stateless_scope_holds_inside_and_not_outside(self, name, scope_is_first):
        policy = TWO_CHOICES[name]()
        batch = collect(counters(length=4), policies.CategoricalPolicy(2), seed=0).batch
        weights, copy = moved(policy)
        scope = keras.StatelessScope(list(zip(policy.trainable_variables, weights, strict=True)))
        for is_inside in (scope_is_first, not scope_is_first):
            with scope if is_inside else contextlib.nullcontext():
                found = score(policy, batch).log_probs
            expected = step_by_step(copy if is_inside else policy, batch)
            np.testing.assert_allclose(found, expected, rtol=1e-4)

    @every_policy
    @pytest.mark.slow
    def test_the_gradient_is_taken_at_the_weights_that_scored(self, make):
        policy = make()
        _, copy = moved(policy)
        with tf.GradientTape(persistent=True) as tape:
            result = collect(counters(length=4), policy, seed=0)
        expected = tape.gradient(result.log_probs, policy.trainable_weights)
        policy.set_weights(copy.get_weights())
        np.testing.assert_equal(
            *(
                [x.numpy() for x in g]
                for g in (tape.gradient(result[1], policy.trainable_weights), expected)
            )
        )


class ChangesTest(parameterized.TestCase):
    @parameterized.parameters("built_in", "own")
    @pytest.mark.slow
    def test_lora_is_trained_copied_and_saved(self, name):
        env, policy = counters(length=5), TWO_CHOICES[name]()
        collect(env, policy)
        layer = policy.layer if name == "own" else policy.output_layer
        layer.enable_lora(2)
        layer.lora_kernel_b.assign(np.ones((2, 2)) * [1, -1])
        with tf.GradientTape(persistent=True) as tape:
            result = collect(env, policy, seed=0)
            expected = step_by_step(policy, result.batch)
        added = [layer.lora_kernel_a, layer.lora_kernel_b]
        found, needed = (tape.gradient(each, added) for each in (result.log_probs, expected))
        for ours, theirs in zip(found, needed, strict=True):
            self.assertGreater(np.abs(theirs).max(), 1e-3)
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
        copy = policy.copy()
        self.assertLen(copy.trainable_variables, len(policy.trainable_variables))
        np.testing.assert_allclose(score(copy, result).log_probs, expected, rtol=1e-5)

    @pytest.mark.slow
    def test_variables_that_are_added_in_a_run_are_an_error(self):
        with self.assertRaisesRegex(ValueError, "gained .*lora.* between calls"):
            callbacks = [lambda progress: progress.policy.output_layer.enable_lora(1)]
            train(counters(n_slots=2), iterations=2, callbacks=callbacks)

    @pytest.mark.slow
    def test_a_quantised_policy_acts_with_its_own_mean(self):
        env = counters(spaces.Box(-999.0, 999.0, (1,)), length=2)
        policy = policies.make_policy(env, layer_arguments={"kernel_initializer": "ones"})
        policy.output_layer.kernel.assign([[-0.79]])
        evaluation.evaluate_policy(policy, env, 1)
        policy.quantize("int8")
        path = f"{self.create_tempdir().full_path}/policy.keras"
        training.save_policy(policy, path, env)
        for each in (policy, policy.copy(), training.load_policy(path)):
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                evaluation.evaluate_policy(each, env, 1)
            np.testing.assert_allclose(env[0].actions[-1], -0.79, rtol=1e-2)

    @pytest.mark.slow
    def test_a_value_that_a_function_closes_over_is_followed(self):
        held = {"logits": tf.Variable([0.0, 0.0]), "scale": 1.0}
        policy = types.SimpleNamespace(
            get_dist=lambda rows: tfd.Categorical(0 * rows + held["scale"] * held["logits"])
        )
        env = counters(length=9)
        collect(env, policy)
        held["logits"] = tf.Variable([0.0, 0.0])
        with tf.GradientTape() as tape:
            result = collect(env, policy)
        excess = result.batch.actions.sum() - 4.5
        gradient = tape.gradient(result.log_probs, held["logits"])
        np.testing.assert_allclose(gradient, [-excess, excess])
        held["logits"].assign([0.0, 99.0])
        for held["scale"] in (1.0, -1.0):
            self.assertEqual(set(collect(env, policy).batch.actions.ravel()), {held["scale"] > 0})

    def test_a_replaced_field_keeps_the_record(self):
        result = collect(counters(), policies.CategoricalPolicy(2))
        replaced = result._replace(rewards=result.rewards + 1)
        self.assertEqual((replaced.rewards, replaced.engine), (2, "numpy"))
        self.assertIs(replaced.batch, result.batch)


@pytest.mark.slow
class NarrowAndSaturatedTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: policies.NormalPolicyLearnedStd(1, 1e-8, constant(0.7)),),
        (lambda: FromOutputs(lambda x: tfd.Normal(x[:, 0] + 0.7, 1e-8 * tf.exp(0 * x[:, 0])), 1),),
    )
    def test_a_std_that_float32_loses_is_an_error_that_names_it(self, make):
        policy = make()
        with self.assertRaisesRegex(trajectory_collector.DriftError, "std"):
            with tf.GradientTape() as tape:
                result = collect(counters(UNIT_BOX, 50), policy, seed=0)
            tape.gradient(result.log_probs, policy.trainable_variables)

    def test_a_subclass_of_the_squashed_policy_has_its_parents_gradient(self):
        class Child(policies.SquashedNormalPolicy):
            def get_dist(self, features):
                return super().get_dist(features)

        found = []
        for kind in (policies.SquashedNormalPolicy, Child):
            policy = kind(1, 9.0, constant(0.1))
            with tf.GradientTape() as tape:
                result = collect(counters(UNIT_BOX, 200), policy, seed=0)
            found.append(tape.gradient(result.log_probs, policy.trainable_variables))
        for ours, theirs in zip(*found, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4)

    def test_a_saturated_tanh_of_ones_own_has_the_score_of_its_normal(self):
        policy = FromOutputs(lambda x: tfb.Tanh()(tfd.Normal(x, 9.0)), 1)
        policy.build_for((1,))
        policy.layer.kernel.assign([[0.0]])
        with tf.GradientTape() as tape:
            result = collect(counters(UNIT_BOX, 200), policy, seed=0)
        self.assertEqual(np.abs(result.batch.actions).max(), 1)
        expected = result.batch.packed.unsquashed_actions.sum() / 81
        np.testing.assert_allclose(tape.gradient(result[1], policy.layer.bias), expected, rtol=1e-4)


class KerasSettingsTest(parameterized.TestCase):
    def use(self, setting):
        config = keras.config
        self.addCleanup(config.set_dtype_policy, "float32")
        self.addCleanup(config.set_floatx, "float32")
        self.addCleanup(config.set_image_data_format, "channels_last")
        if setting == "channels_first":
            config.set_image_data_format(setting)
        else:
            config.set_floatx("float64" if setting == "float64" else "float32")
            config.set_dtype_policy(setting)

    @parameterized.parameters(
        ("mixed_float16", "built_in"),
        ("mixed_float16", "recurrent"),
        ("mixed_bfloat16", "layer_norm"),
        ("float64", "built_in"),
        ("float64", "recurrent"),
    )
    @pytest.mark.slow
    def test_other_dtypes_train_and_are_saved(self, setting, kind):
        self.use(setting)
        env = batch_env.BatchEnv([envs.AnySpaces(action_space=own_policies.WIDE) for _ in "ab"])
        if kind == "layer_norm":
            policy = own_policies.LayerNormMLP()
        else:
            options = {"recurrent": "lstm", "recurrent_size": 3} if kind == "recurrent" else {}
            if (setting, kind) == ("float64", "recurrent"):
                options["network"] = keras.layers.LayerNormalization()
            policy = policies.make_policy(env, hidden_sizes=(4,), **options)
        self.assert_trains(env, policy, "reinforce" if kind == "recurrent" else "ppo")

    @parameterized.parameters("channels_first", "mixed_float16")
    @pytest.mark.slow
    def test_images_work_too(self, setting):
        self.use(setting)
        env = batch_env.BatchEnv([envs.AnySpaces(envs.IMAGE_SPACE) for _ in "ab"])
        self.assert_trains(env, policies.make_policy(env), "a2c")

    def assert_trains(self, env, policy, algorithm):
        self.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))
        before, out = collect(env, policy, seed=0), self.create_tempdir().full_path
        self.assertEqual(before.log_probs.dtype, tf.float32)
        train(env, policy, algorithm=algorithm, iterations=1, n_trajectories=4, out=out)
        after = score(policy, before).log_probs
        self.assertGreater(np.abs(after - before.log_probs).max(), 0)
        loaded = training.load_policy(f"{out}/policy.keras")
        np.testing.assert_allclose(score(loaded, before).log_probs, after, rtol=1e-5)

    def test_another_backend_is_refused_by_name(self):
        self.enter_context(mock.patch.object(keras.config, "backend", lambda: "torch"))
        with self.assertRaisesRegex(RuntimeError, "Keras runs on torch"):
            policies.CategoricalPolicy(2)
