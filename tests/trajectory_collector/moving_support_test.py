"""A score's gradient is refused where the weights move the support, and nowhere else."""

# ruff: noqa: RUF005 - these lists are added to tensors.

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, learners, policies, training
from rollgrad.trajectory_collector import Collector, score_trajectories
from tests.envs import Pay
from tests.policies.closed_forms_test import mixture
from tests.tiny import Own, pay, tfb, tfd

REFUSAL = "support of the policy's distribution depends on its weights"


class Box(tfd.Uniform):
    def __init__(self, centre):
        super().__init__(centre - 1, centre + 1)


class Floored(tfd.Normal):
    """A half-Normal that starts at its location."""

    def _sample_n(self, n, seed=None):
        return self.loc + tf.abs(super()._sample_n(n, seed) - self.loc)

    def _log_prob(self, x):
        return super()._log_prob(x) + np.log(2)

    def _default_event_space_bijector(self):
        return tfb.Shift(self.loc)(tfb.Exp())


def with_second(make):
    return lambda v: tfd.JointDistributionSequential([tfd.Normal(v, 1.0), lambda a: make(v, a)])


# Each takes a `[rows, 1]` value of 2 that is learned, and `z`, which is no weight.
MOVING = {
    "uniform": lambda v, z: tfd.Uniform(z, v),
    "subclass": lambda v, z: Box(v),
    "declared": lambda v, z: Floored(v, 1.0),
    "truncated_normal": lambda v, z: tfd.TruncatedNormal(z, 1.0, -1.0, v),
    "truncated_cauchy": lambda v, z: tfd.TruncatedCauchy(z, 1.0, -v, 1.0),
    "triangular": lambda v, z: tfd.Triangular(z, v, 1.0),
    "pert": lambda v, z: tfd.PERT(z, 1.0, v),
    "pareto": lambda v, z: tfd.Pareto(3.0, v),
    "generalized_pareto": lambda v, z: tfd.GeneralizedPareto(z, v, -0.5),
    "extreme_value": lambda v, z: tfd.GeneralizedExtremeValue(v, 1.0, -0.5),
    "half_cauchy": lambda v, z: tfd.HalfCauchy(v, 1.0),
    "point": lambda v, z: tfd.Deterministic(v),
    "outcomes": lambda v, z: tfd.FiniteDiscrete(v[0] + [0, 1], z + [0, 0]),
    "shifted_exponential": lambda v, z: tfb.Shift(v)(tfd.Exponential(z + 1)),
    "scaled_beta": lambda v, z: tfb.Scale(v)(tfd.Beta(z + 1, 1.0)),
    "shifted_and_scaled": lambda v, z: tfb.Scale(v)(tfb.Shift(1.0)(tfd.HalfNormal(z + 1))),
    "shifted_coin": lambda v, z: tfb.Shift(v)(tfd.Bernoulli(z, dtype=tf.float32)),
    "squashed_logistic": lambda v, z: tfb.Sigmoid(z, v)(tfd.Logistic(z, 1.0)),
    "squashed_uniform": lambda v, z: tfb.Tanh()(tfd.Uniform(z, v)),
    "flow": lambda v, z: tfb.SinhArcsinh(v)(tfd.Uniform(z, 1.0)),
    "mixture": lambda v, z: mixture([0.5, 0.5], tfd.Uniform(z, v + [0, 1])),
    "repeats": lambda v, z: tfd.Sample(tfd.Independent(tfd.Uniform(z, v), 1), 2),
    "part": lambda v, z: tfd.JointDistributionNamed({"a": tfd.Normal(v, 1.0), "b": Box(v)}),
    "dependent_part": lambda v, z: with_second(lambda v, a: Box(a + v))(v),
}
STILL = {
    "normal": lambda v, z: tfb.Shift(v)(tfb.Scale(v)(tfd.Normal(z, 1.0))),
    "truncated_normal": lambda v, z: tfd.TruncatedNormal(v, v, z - 1, z + 1),
    "triangular": lambda v, z: tfd.Triangular(z, 3.0, v),
    "pareto": lambda v, z: tfd.Pareto(v, 1.0),
    "generalized_pareto": lambda v, z: tfd.GeneralizedPareto(z, v, 0.5),
    "scaled_gamma": lambda v, z: tfb.Scale(v)(tfd.Gamma(v, v)),
    "stretched_beta": lambda v, z: tfb.Shift(z - 1)(tfb.Scale(2.0))(tfd.Beta(v, v)),
    "kumaraswamy": lambda v, z: tfd.Kumaraswamy(v, v),
    "dirichlet": lambda v, z: tfd.Dirichlet(v * [1, 2]),
    "weibull": lambda v, z: tfd.Weibull(v, v),
    "shifted_gumbel": lambda v, z: tfb.Shift(v)(tfd.Gumbel(v, v)),
    "shifted_laplace": lambda v, z: tfb.Shift(v)(tfd.Laplace(v, v)),
    "log_normal": lambda v, z: tfd.LogNormal(v, v),
    "logit_normal": lambda v, z: tfd.LogitNormal(v, v),
    "von_mises": lambda v, z: tfd.VonMises(v, v),
    "flow": lambda v, z: tfb.Softplus()(tfb.SinhArcsinh(v)(tfd.Normal(z, 1.0))),
    "mixture": lambda v, z: tfd.MixtureSameFamily(
        tfd.Categorical(v * [0, 1]), tfd.Uniform([0.0, 1], [1.0, 2])
    ),
    "dependent_part": lambda v, z: with_second(lambda v, a: Box(a))(v),
    "stopped": lambda v, z: tfd.TruncatedNormal(v, 1.0, z, tf.stop_gradient(v)),
}


def policy_of(make):
    return Own(lambda w, x: make(w + 0 * x, 0 * x), (2.0,))


def sliding():
    return Own(lambda w, x: tfd.Uniform(w - 1 + 0 * x, w + 1))


class Remembering(policies.Policy):
    """Its bound is a weight of two steps before."""

    def __init__(self):
        super().__init__()
        self.w = self.add_weight(shape=(1,), initializer="zeros")

    def initial_state(self, batch_size):
        return [tf.zeros((batch_size, 1))] * 2

    def get_dist_and_state(self, features, state):
        return tfd.Uniform(state[0], 1.0), [state[1], self.w + 0 * features]


class Bounded(policies.Policy):
    def __init__(self):
        super().__init__()
        self.bound, self.low = keras.layers.Dense(1, bias_initializer="ones"), tf.constant([-1.0])
        self.w = self.add_weight(shape=(1,), initializer="zeros")

    def get_dist(self, features):
        beta = tfd.Beta(tf.exp(self.w) + 0 * features, 1.0)
        return tfb.Shift(self.low)(tfb.Scale(self.bound(0 * features)))(beta)


class FamiliesTest(parameterized.TestCase):
    def gradient(self, make):
        policy = policy_of(make)
        with tf.GradientTape() as tape:
            log_probs = policy(tf.zeros((3, 1)))[1]
        return tape.gradient(log_probs, policy.w)

    @parameterized.named_parameters(MOVING.items())
    def test_a_learned_edge_is_refused(self, make):
        with self.assertRaisesRegex(ValueError, REFUSAL):
            self.gradient(make)

    @parameterized.named_parameters(STILL.items())
    @pytest.mark.slow
    def test_a_fixed_edge_is_not(self, make):
        self.assertIsNotNone(self.gradient(make))


class WaysToAGradientTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.policy, cls.env = sliding(), pay(3, n_slots=2)

    def assert_refused(self, policy, score):
        with tf.GradientTape() as tape:
            scores = score()
        with self.assertRaisesRegex(ValueError, REFUSAL):
            tape.gradient(scores, policy.w)

    @parameterized.parameters("auto", "taped")
    def test_a_collection_acts_and_only_its_scores_gradient_raises(self, actor):
        policy = policy_of(MOVING["uniform"])
        with tf.GradientTape(persistent=True) as tape:
            result = Collector(self.env, policy, seed=0, actor=actor).episodes()
        np.testing.assert_allclose(result.log_probs, -np.log(2), rtol=1e-6)
        np.testing.assert_allclose(tape.gradient(result.entropies, policy.w), [6 / 2])
        with self.assertRaisesRegex(ValueError, REFUSAL):
            tape.gradient(result.log_probs, policy.w)

    def test_scoring_again_and_segments(self):
        policy, collector = self.policy, Collector(self.env, self.policy)
        batch = collector.act()
        self.assert_refused(policy, lambda: collector.segments(2).log_probs)
        self.assert_refused(policy, lambda: score_trajectories(policy, batch).log_probs)
        self.assert_refused(
            policy, lambda: score_trajectories(policy, batch, weights=[policy.w + 0]).log_probs
        )
        self.assert_refused(policy, lambda: learners.minibatches(batch)[0].score(policy)[0])
        self.assert_refused(policy, lambda: policy.log_prob([[0.0]], [[0.5]]))
        with self.assertRaisesRegex(ValueError, REFUSAL + r" \(w\)"):
            learners.TrustRegion(policy, batch).fisher_times([1.0])

    def test_a_callable_around_the_policy(self):
        collector = Collector(self.env, lambda x: self.policy(x))
        self.assert_refused(self.policy, lambda: collector.episodes().log_probs)

    def test_a_policy_that_cannot_be_traced(self):
        policy = Own(lambda w, x: tfd.Uniform(0 * x.numpy(), w + 1))
        with warnings.catch_warnings(action="ignore"):
            self.assert_refused(policy, lambda: Collector(self.env, policy).episodes().log_probs)

    @pytest.mark.slow
    def test_a_bound_in_a_recurrent_state(self):
        policy = Remembering()
        self.assert_refused(policy, lambda: Collector(self.env, policy).episodes().log_probs)

    @pytest.mark.slow
    def test_an_estimated_entropy_is_a_score_too(self):
        policy = policy_of(MOVING["mixture"])
        self.assert_refused(policy, lambda: Collector(self.env, policy).episodes().entropies)

    @pytest.mark.slow
    def test_a_frozen_layer_and_a_constant_may_set_the_bounds(self):
        policy = Bounded()
        collector = Collector(self.env, policy, seed=0)
        self.assert_refused(policy, lambda: collector.episodes().log_probs)
        policy.bound.trainable = False
        with tf.GradientTape() as tape:
            result = collector.episodes()
        expected = np.sum(1 + np.log(result.batch.actions + 1))
        np.testing.assert_allclose(tape.gradient(result.log_probs, policy.w), expected, rtol=1e-4)

    @pytest.mark.slow
    def test_a_squashed_normal_has_no_density_at_its_bounds_and_may_learn_them(self):
        policy = policy_of(lambda v, z: tfb.Shift(v)(tfb.Tanh())(tfd.Normal(z, 0.3)))
        with tf.GradientTape() as tape:
            result = Collector(pay(n_slots=50), policy, seed=0).episodes(4000)
            objective = tf.reduce_mean((result.rewards - 2) * result.log_probs)
        self.assertAlmostEqual(float(tape.gradient(objective, policy.w)[0]), 1, delta=0.1)

    @parameterized.parameters("reinforce", "a2c", "ppo", "trpo")
    @pytest.mark.slow
    def test_each_algorithm(self, algorithm):
        with self.assertRaisesRegex(ValueError, REFUSAL):
            training.train(
                self.env, self.policy, algorithm=algorithm, n_trajectories=2, iterations=1
            )
        self.assertEqual(self.policy.w.numpy(), 0)

    @pytest.mark.slow
    def test_scoring_in_workers(self):
        with batch_env.make_batch_env(Pay, 1, backend="process") as env:
            collector = Collector(env, self.policy, scoring="workers")
            self.assert_refused(self.policy, lambda: collector.episodes().log_probs)

    @pytest.mark.slow
    def test_inside_tf_function(self):
        env = batch_env.make_batch_env("Pendulum-v1", 2, backend="tensorflow")
        policy = Own(lambda w, x: tfd.Uniform(w - 1 + 0 * x[:, :1], w + 1))
        collector = Collector(env, policy, max_steps=2, actor="graph")

        @tf.function
        def step(differentiates):
            with tf.GradientTape() as tape:
                log_probs = collector.episodes(seed=tf.constant([0, 0])).log_probs
            return tape.gradient(log_probs, policy.w) if differentiates else log_probs

        np.testing.assert_allclose(step(False), -np.log(2), rtol=1e-6)
        with self.assertRaisesRegex(ValueError, REFUSAL):
            step(True)
