"""The KL divergence and the Fisher matrix are those of the distribution that really acts."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import gradient_checks, learners
from rollgrad._distributions import distributions
from rollgrad._support import global_random
from rollgrad.learners import _kl_formulas
from rollgrad.trajectory_collector import Collector
from tests.tiny import Halved, Own, Unit, Wide, pay, tfb, tfd

N_ROWS = 20000


def of_two(kind):
    return lambda a, b: kind(1 + a, tf.exp(b))


def as_vector(a, b):
    return tf.concat([a, b], 1)


def with_operator(a, b):
    return tfd.MultivariateNormalLinearOperator(a, tf.linalg.LinearOperatorDiag(tf.exp(b)))


def with_tril(a, b):
    rows = [as_vector(tf.exp(b), 0 * b), as_vector(a, 1 + 0 * b)]
    return tfd.MultivariateNormalTriL(as_vector(a, b), tf.stack(rows, 1))


def stretched(a, b):
    return tfb.Shift(np.float32([1]))(tfb.Scale(3.0))(tfd.Beta(2 + a, 2 + b))


# Each takes two `[rows, 1]` parameters near 0.
FAMILIES = {
    kind.__name__: of_two(kind)
    for kind in (
        *(tfd.Normal, tfd.MultivariateNormalDiag, tfd.Laplace, tfd.Cauchy, tfd.Gumbel),
        *(tfd.LogNormal, tfd.LogitNormal, tfd.Beta, tfd.Gamma, tfd.Weibull, tfd.VonMises),
    )
} | {
    "Categorical": lambda a, b: tfd.Categorical(as_vector(a, b + 1)),
    "OneHotCategorical": lambda a, b: tfd.OneHotCategorical(as_vector(a, b + 1)),
    "Bernoulli": lambda a, b: tfd.Bernoulli(as_vector(a, b + 1)),
    "ContinuousBernoulli": lambda a, b: tfd.ContinuousBernoulli(as_vector(a + 2, b - 2)),
    "Dirichlet": lambda a, b: tfd.Dirichlet(2 + as_vector(a, b)),
    "Exponential": lambda a, b: tfd.Exponential(tf.exp(a - b)),
    "log_rate": lambda a, b: tfd.Gamma(2 + a, log_rate=b),
    "Chi2": lambda a, b: tfd.Chi2(3 + a - b),
    "HalfNormal": lambda a, b: tfd.HalfNormal(tf.exp(a - b)),
    "operator": with_operator,
    "tril": with_tril,
    "stretched": stretched,
    "own_constructor": lambda a, b: Unit(a - b),
    "own_choices": lambda a, b: Halved(as_vector(a, b)),
}


def at(make, weights, n_rows=1):
    return make(*(each + tf.zeros((n_rows, 1)) for each in tf.unstack(weights)))


class FormulasTest(parameterized.TestCase):
    def assert_mean(self, expected, samples):
        error = 4 * np.std(samples) / np.sqrt(len(samples)) + 1e-4
        self.assertAlmostEqual(float(expected), np.mean(samples), delta=error)

    @parameterized.named_parameters(FAMILIES.items())
    def test_the_value_and_the_curvature_are_those_of_samples(self, make):
        start, step = tf.zeros(2), tf.constant([0.3, -0.2])
        actions = at(make, start, N_ROWS).sample(seed=[0, 0])

        def log_probs(share):
            return distributions.log_prob(at(make, share * step, N_ROWS), actions).numpy()

        def divergence(old, new):
            formula = _kl_formulas.starting_from(at(make, old))
            return tf.reduce_sum(formula(at(make, new)))

        self.assert_mean(divergence(start, step), log_probs(0) - log_probs(1))
        share = tf.Variable(0.0)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                from_itself = divergence(share * step, share * step)
            slope = inner.gradient(from_itself, share)
        scores = (log_probs(0.02) - log_probs(-0.02)) / 0.04
        self.assert_mean(outer.gradient(slope, share), scores**2)

    def test_uniforms_differ_by_their_widths(self):
        formula = _kl_formulas.starting_from(tfd.Uniform([0.0], 1.0))
        np.testing.assert_allclose(formula(tfd.Uniform([0.0], 2.0)), np.log(2))

    @parameterized.parameters(
        (Wide, Wide),
        (tfd.Normal, Wide),
        (Wide, tfd.Normal),
        (tfd.Normal, lambda *x: tfb.Shift(1.0)(tfd.Normal(*x))),
        (lambda *x: tfb.Shift(2.0)(tfd.Normal(*x)), lambda *x: tfb.Shift(1.0)(tfd.Normal(*x))),
        (lambda *x: tfb.AbsoluteValue()(tfd.Normal(*x)),) * 2,
    )
    def test_no_formula_is_used_for_another_class(self, old, new):
        self.assertIsNone(_kl_formulas.starting_from(old([0.0], 1.0))(new([0.0], 1.0)))


@pytest.mark.slow
class TrustRegionTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The policy's distribution")

    def test_a_subclass_of_categorical_has_its_own_divergence(self):
        policy = Own(lambda w, x: Halved(w + 0 * x), (0.0, 0.0))
        batch = Collector(pay(3, spaces.Discrete(2)), policy, seed=0).act()
        region = learners.TrustRegion(policy, batch)
        np.testing.assert_allclose(region.fisher_times([1, 0]), [0.0625, -0.0625], rtol=1e-5)
        policy.w.assign([2, 0])
        self.assertAlmostEqual(float(region.mean_kl()), np.log(np.cosh(0.5)), 6)

    def test_a_subclass_without_a_formula_has_the_mean_square_of_its_score(self):
        policy = Own(lambda w, x: Wide(w + 0 * x, 1.0))
        batch = Collector(pay(5), policy, seed=0).act()
        expected = np.mean(np.square((batch.actions - 3) / 4))
        found = learners.TrustRegion(policy, batch).fisher_times([1])
        np.testing.assert_allclose(found, expected, rtol=1e-5)

    @parameterized.parameters((of_two(tfd.Laplace), [1, 1]), (with_operator, [1, 2]))
    def test_the_fisher_matrix_of_a_location_and_a_log_scale(self, make, diagonal):
        policy = Own(lambda w, x: make(w[0] + 0 * x, w[1:]), (0.0, 0.0))
        batch = Collector(pay(2), policy, seed=0).act()
        region = learners.TrustRegion(policy, batch)
        for vector, expected in zip(np.eye(2), np.diag(diagonal), strict=True):
            np.testing.assert_allclose(region.fisher_times(vector), expected, atol=1e-6)
            found = gradient_checks.fisher_vector_product(policy, batch, vector)
            np.testing.assert_allclose(found, expected, atol=1e-6)

    def test_trpo_takes_a_subclass_with_a_constructor_of_its_own(self):
        global_random.seed(0)
        policy = Own(lambda w, x: Unit(w + 0 * x))
        batch = Collector(pay(), policy, seed=0).act(64)
        learner = learners.TRPO(policy, line_search_steps=0, damping=0.0, max_kl=0.02, epochs=1)
        learner.update(batch, learners.Context(1, 0.0, np.random.default_rng(0)))
        np.testing.assert_allclose(policy.w, [0.2], rtol=1e-4)  # Its divergence is w**2 / 2.
