"""A compiled step does to each weight what the eager Keras optimiser would."""

import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from keras import optimizers

from rollgrad import learners, policies, training
from rollgrad.trajectory_collector import Collector
from tests.tiny import pay, plain, tfd


class Late(policies.Policy):
    """Its layer makes its weights at the first call."""

    def __init__(self):
        super().__init__()
        self.log_std = self.add_weight(shape=(), initializer="zeros")
        self.mean = keras.layers.Dense(1, kernel_initializer="zeros")

    def get_dist(self, features):
        return tfd.Normal(self.mean(features), tf.exp(self.log_std))


class LateModule(tf.Module):
    def __init__(self):
        self.log_std, self.mean = tf.Variable(0.0), None

    def get_dist(self, features):
        self.mean = tf.Variable([0.0]) if self.mean is None else self.mean
        return tfd.Normal(self.mean + 0 * features, tf.exp(self.log_std))


class Reading(optimizers.schedules.LearningRateSchedule):
    def __init__(self, read):
        self.read = read

    def __call__(self, step):
        return self.read()


def in_groups(default, **options):
    of_bias = optimizers.Adam(0.01, **options)
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(default, {".*bias.*": of_bias}))


def needing_keras_groups(*cases):
    """The oldest Keras that is supported has no MultiOptimizer."""
    return cases if hasattr(optimizers, "MultiOptimizer") else ()


def context():
    return learners.Context(1, 0.0, np.random.default_rng(0))


def no_values():
    return keras.layers.Dense(1, kernel_initializer="zeros")


class Stepping(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.policy = plain()
        cls.policy.unread = cls.policy.add_weight(shape=(), initializer="ones")
        cls.batch = Collector(pay(4), cls.policy, seed=0).act()

    def setUp(self):
        super().setUp()
        self.policy.w.assign([0.0])
        self.enter_context(warnings.catch_warnings(action="error", category=UserWarning))

    def stepper(self, optimizer, way):
        """Returns what takes two steps down a slope of 1."""
        descent = learners.Descent(self.policy, optimizer=optimizer)

        def step_by_step():
            for _ in range(2):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(self.policy.w)
                descent.step(tape, loss, self.batch)

        update = learners.MinibatchUpdate(
            descent, lambda _: (tf.reduce_sum(self.policy.w), {}), is_pure=True
        )
        parts = learners.minibatches(self.batch, epochs=2)
        return step_by_step if way == "step" else lambda: update(parts)


class SettingsTest(Stepping):
    @parameterized.product(way=("step", "minibatches"), kind=("function", "schedule", "wrapped"))
    def test_a_rate_of_ones_own_is_asked_at_each_update(self, way, kind):
        rate = [0.1]
        optimizer = optimizers.SGD(
            Reading(lambda: rate[0]) if kind == "schedule" else lambda: rate[0]
        )
        if kind == "wrapped":
            optimizer = optimizers.LossScaleOptimizer(optimizer)
        step = self.stepper(optimizer, way)
        for rate[0] in (0.1, 0, 0.25):
            step()
        np.testing.assert_allclose(self.policy.w, [-0.7], rtol=1e-6)

    @parameterized.parameters("step", "minibatches")
    def test_a_rate_that_counts_the_steps_sees_each(self, way):
        optimizer = optimizers.SGD(lambda: 10.0 ** int(optimizer.iterations))
        self.stepper(optimizer, way)()
        np.testing.assert_allclose(self.policy.w, [-11])

    @parameterized.parameters("step", "minibatches")
    @pytest.mark.slow
    def test_a_changed_setting_counts(self, way):
        optimizer = optimizers.SGD(optimizers.schedules.ExponentialDecay(1.0, 1, 1.0))
        step = self.stepper(optimizer, way)
        step()
        optimizer.clipvalue = 0.1
        step()
        optimizer.learning_rate = optimizers.schedules.ExponentialDecay(0.1, 1, 1.0)
        step()
        np.testing.assert_allclose(self.policy.w, [-2.22], rtol=1e-6)

    @parameterized.product(
        way=("step", "minibatches"),
        wrap=(lambda x: x, optimizers.LossScaleOptimizer, *needing_keras_groups(in_groups)),
    )
    def test_a_weight_without_a_gradient_does_not_decay(self, way, wrap):
        self.stepper(wrap(optimizers.SGD(0.1, weight_decay=1.0)), way)()
        np.testing.assert_allclose(self.policy.w, [-0.19], rtol=1e-6)
        self.assertEqual(float(self.policy.unread), 1)

    @parameterized.product(way=("step", "minibatches"), is_own=(False, True))
    @pytest.mark.slow
    def test_a_changed_regulariser_counts(self, way, is_own):
        rule = keras.regularizers.L1(1.0)

        class Own(keras.regularizers.Regularizer):
            def __call__(self, w):
                return rule(w)

        self.enter_context(mock.patch.object(self.policy.w, "_regularizer", None))
        self.policy.w.regularizer = Own() if is_own else rule
        self.policy.w.assign([10.0])
        step = self.stepper(optimizers.SGD(0.1), way)
        for rule.l1 in (1.0, 4.0):  # The slopes are 2, and then 5.
            step()
        np.testing.assert_allclose(self.policy.w, [8.6], rtol=1e-6)

    @parameterized.product(way=("step", "minibatches"), is_own=(False, True))
    @pytest.mark.slow
    def test_a_changed_constraint_counts(self, way, is_own):
        rule = keras.constraints.MaxNorm()

        class Own(keras.constraints.Constraint):
            def __call__(self, w):
                return rule(w)

        self.enter_context(mock.patch.object(self.policy.w, "_constraint", None))
        self.policy.w.constraint = Own() if is_own else rule
        step = self.stepper(optimizers.SGD(1.0), way)
        for rule.max_value in (0.5, 0.25):
            step()
            np.testing.assert_allclose(self.policy.w, [-rule.max_value], rtol=1e-5)

    def test_an_unchanged_rule_is_compiled_once_and_a_variable_in_it_counts(self):
        most, traces = tf.Variable(-1.0), []

        class AtMost(keras.constraints.Constraint):
            def __call__(self, w):
                return tf.minimum(w, most)

        class Counting(optimizers.SGD):
            def update_step(self, *arguments):
                traces.append(None)
                super().update_step(*arguments)

        self.enter_context(mock.patch.object(self.policy.w, "_constraint", AtMost()))
        step = self.stepper(Counting(0.1), "step")
        step()
        n_traces = len(traces)
        most.assign(-5.0)
        step()
        self.assertLen(traces, n_traces)
        np.testing.assert_allclose(self.policy.w, [-5.1], rtol=1e-6)

    def test_a_regulariser_alone_moves_a_weight(self):
        policy = plain()
        policy.unread = policy.add_weight(
            shape=(), initializer="ones", regularizer=keras.regularizers.L2(0.5)
        )
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(policy.w)
        learners.Descent(policy, optimizer="sgd", learning_rate=0.1).step(tape, loss, self.batch)
        np.testing.assert_allclose([policy.w[0], policy.unread], [-0.1, 0.9], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.any_version
class LearnersTest(Stepping):
    @parameterized.parameters(
        [
            lambda: optimizers.Adam(lambda: 0.1),
            *needing_keras_groups(lambda: in_groups(optimizers.SGD(0.1))),
        ]
    )
    def test_ppo_takes_a_rate_that_is_no_variable(self, make):
        options = {"optimizer": make(), "value_network": no_values(), "epochs": 1}
        result = training.train(
            pay(n_slots=8),
            self.policy,
            algorithm="ppo",
            n_trajectories=32,
            iterations=1,
            **options,
        )
        self.assertAlmostEqual(result.metrics[0]["learning_rate"], 0.1)
        self.assertGreater(float(self.policy.w[0]), 0.04)

    @parameterized.parameters((0.0, 10, 0.0), (0.05, 10, 0.05), (0.05, 0, 0.05))
    def test_trpo_keeps_a_weight_within_its_constraint(self, most, line_search_steps, expected):
        class AtMost(keras.constraints.Constraint):
            def __call__(self, w):
                return tf.minimum(w, most)

        policy = plain(constraint=AtMost())
        batch = Collector(pay(n_slots=8), policy, seed=0).act(64)
        options = {"line_search_steps": line_search_steps, "value_network": no_values()}
        metrics = learners.TRPO(policy, epochs=1, **options).update(batch, context())
        np.testing.assert_allclose([policy.w[0], metrics["kl"]], [expected, expected**2 / 2], 1e-4)

    def test_random_draws_in_many_minibatches_follow_the_seed(self):
        batch, found = Collector(pay(50, n_slots=2), self.policy, seed=0).segments(16).batch, []
        for _ in range(2):
            tf.random.set_seed(0)
            update = learners.MinibatchUpdate(
                learners.Descent(self.policy),
                lambda s: (0 * tf.reduce_sum(s.log_probs), {"drawn": tf.random.uniform(())}),
                is_pure=True,
            )
            with self.assertWarnsRegex(RuntimeWarning, "XLA cannot compile it: it makes random"):
                found.append(update(learners.minibatches(batch, size=2))["drawn"])
        self.assertEqual(*found)

    def test_a_rate_of_ones_own_says_once_that_it_keeps_an_update_from_xla(self):
        batch = Collector(pay(50, n_slots=2), self.policy, seed=0).segments(16).batch
        update = learners.MinibatchUpdate(
            learners.Descent(self.policy, optimizer=optimizers.SGD(lambda: 0.1)),
            lambda sample: (tf.reduce_sum(sample.log_probs), {}),
            is_pure=True,
        )
        with self.assertWarnsRegex(RuntimeWarning, "its learning rate is Python code"):
            update(learners.minibatches(batch, size=2))
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            update(learners.minibatches(batch, size=2))


@pytest.mark.slow
class LateVariablesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings(action="error", category=UserWarning))

    def step(self, descent):
        with tf.GradientTape() as tape:
            result = Collector(pay(3), descent.policy, seed=0).episodes(4)
            loss = -tf.reduce_sum(result.log_probs * result.rewards)
        descent.step(tape, loss, result.batch)
        return np.square(result.rewards)  # At a mean of 0, the score is the action.

    def test_a_layer_that_is_built_after_the_descent_is_trained(self):
        policy = Late()
        gains = self.step(learners.Descent(policy, optimizer="sgd", learning_rate=0.1))
        np.testing.assert_allclose(policy.mean.bias, [0.1 * gains.sum()], rtol=1e-5)
        expected = 0.1 * np.arange(3) @ gains.sum(axis=1)
        np.testing.assert_allclose(policy.mean.kernel, [[expected]], rtol=1e-5)

    def test_so_is_a_modules_variable_under_an_optimiser_with_a_state(self):
        policy = LateModule()
        self.step(
            learners.Descent(policy, optimizer=optimizers.LossScaleOptimizer(optimizers.Adam(0.1)))
        )
        np.testing.assert_allclose(policy.mean, [0.1], rtol=1e-4)

    def test_a_run_with_such_a_learner_resumes_exactly(self):
        class Early:
            def __init__(self, policy):
                descent = learners.Descent(policy, learning_rate=0.1)
                self.descend = learners.MinibatchUpdate(descent, self.loss, is_pure=True)
                self.variables = descent.optimizer.variables

            def loss(self, sample):
                return -tf.reduce_mean(sample.log_probs * sample.rewards), {}

            def update(self, batch, context):
                return self.descend(learners.minibatches(batch), rewards=batch.packed.rewards)

        def bias(iterations, out, **options):
            policy = Late()
            options |= {"iterations": iterations, "n_trajectories": 4, "out": out, "seed": 0}
            training.train(pay(), policy, learner=Early(policy), **options)
            return policy.mean.bias.numpy()

        folder = self.create_tempdir().full_path
        bias(1, folder)
        np.testing.assert_array_equal(bias(2, folder, resume=True), whole := bias(2, None))
        self.assertGreater(whole, 0.1)
