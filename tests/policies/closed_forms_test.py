"""Modes and entropies agree with sampling, for each family and for subclasses."""

# ruff: noqa: RUF005 - these lists are added to tensors.

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rollgrad._distributions import distributions
from tests.tiny import Halved, NotFirst, Unit, Wide, tfb, tfd

N_ROWS = 4000


def mixture(weights, components):
    return tfd.MixtureSameFamily(tfd.Categorical(probs=weights), components)


class Cubed(tfb.Scale):
    """Its base class says that its slope is constant."""

    def _forward(self, x):
        return x + x**3

    def _inverse(self, y):
        return 2 / 3**0.5 * tf.sinh(tf.asinh(1.5 * 3**0.5 * y) / 3)

    def _forward_log_det_jacobian(self, x):
        return tf.math.log(1 + 3 * x**2)


class Coin(tfd.Bernoulli):
    def real(self):
        return tfd.Bernoulli(-2 * self.logits)

    _log_prob, _sample_n = Halved._log_prob, Halved._sample_n


class Bare(tfd.Distribution):
    """No composite tensor, so that the library's wrappers take their private form around it."""

    def __init__(self, loc):
        self.real = lambda: tfd.Normal(loc, 1.0)
        super().__init__(tf.float32, tfd.NOT_REPARAMETERIZED, False, True)

    _log_prob, _sample_n = Halved._log_prob, Halved._sample_n

    def _batch_shape(self):
        return self.real().batch_shape

    def _event_shape(self):
        return tf.TensorShape([])

    def _mode(self):
        return self.real().mode()


# Each takes `[rows, 1]` zeros.
PEAKED = {
    "normal": lambda z: tfd.Normal(z + 1, 2.0),
    "normal_diag": lambda z: tfd.MultivariateNormalDiag(z + [1, 2], [0.5, -2.0]),
    "normal_tril": lambda z: tfd.MultivariateNormalTriL(z + [1, 2], [[1.0, 0], [2, 0.5]]),
    "categorical": lambda z: tfd.Categorical(z + [0, 2, -np.inf]),
    "multi_categorical": lambda z: distributions.MultiCategorical(z + [0, 1, 2, 0, 1], (2, 3)),
    "one_hot": lambda z: tfd.OneHotCategorical(z + [0, 2, 1]),
    "bernoulli": lambda z: tfd.Bernoulli(z + [1, -1]),
    "beta": lambda z: tfd.Beta(z + 2, 5.0),
    "sigmoid_beta": lambda z: tfd.SigmoidBeta(z + 1.5, 5.0),
    "gamma": lambda z: tfd.Gamma(z + 3, log_rate=1.0),
    "chi2": lambda z: tfd.Chi2(z + 5),
    "dirichlet": lambda z: tfd.Dirichlet(z + [2, 3, 6]),
    "kumaraswamy": lambda z: tfd.Kumaraswamy(z + 2, 5.0),
    "weibull": lambda z: tfd.Weibull(z + 2, 3.0),
    "laplace": lambda z: tfd.Laplace(z + 1, 2.0),
    "logistic": lambda z: tfd.Logistic(z + 1, 2.0),
    "cauchy": lambda z: tfd.Cauchy(z + 1, 2.0),
    "student": lambda z: tfd.StudentT(3.0, z + 1, 2.0),
    "gumbel": lambda z: tfd.Gumbel(z + 1, 2.0),
    "log_normal": lambda z: tfd.LogNormal(z + 1, 0.5),
    "half_normal": lambda z: tfd.HalfNormal(z + 2),
    "truncated": lambda z: tfd.TruncatedNormal(z + 2, 1.0, -1.0, 1.0),
    "triangular": lambda z: tfd.Triangular(z, 4.0, 1.0),
    "von_mises": lambda z: tfd.VonMises(z + 1, 2.0),
    "poisson": lambda z: tfd.Poisson(z + 2.5),
    "binomial": lambda z: tfd.Binomial(5.0, z + 1),
    "uniform": lambda z: tfd.Uniform(z, 3.0),
    "point": lambda z: tfb.Scale(2.0)(tfd.Deterministic(z + 1)),
    "stretched_beta": lambda z: tfb.Shift(1.0)(tfb.Scale(3.0))(tfd.Beta(z + 2, 5.0)),
    "scaled_coin": lambda z: tfb.Scale(2.0)(tfd.Bernoulli(z + 1, dtype=tf.float32)),
    "repeats": lambda z: tfd.Sample(mixture([0.3, 0.7], tfd.Normal(z + [-5, 5], 0.1)), 2),
    "normals_apart": lambda z: mixture([0.3, 0.7], tfd.Normal(z + [-5, 5], [0.1, 1.0])),
    "normals_overlapping": lambda z: mixture([0.3, 0.7], tfd.Normal(z + [0, 1], 1.0)),
    "normal_vectors": lambda z: mixture(
        z + [0.4, 0.6], tfd.MultivariateNormalDiag([[0.0, 1], [1, 0]], [1.0, 2.0])
    ),
    "betas": lambda z: mixture([0.4, 0.6], tfd.Beta(z + [3, 5], [5.0, 3.0])),
    "betas_apart": lambda z: mixture([0.6, 0.4], tfd.Beta(z + [2, 90], [9.0, 9.0])),
    "laplaces": lambda z: mixture([0.3, 0.7], tfd.Laplace(z + [-5, 5], 1.0)),
    "second_choices": lambda z: mixture(
        z + [0.5, 0.5], tfd.Categorical(probs=[[0.6, 0.4, 0], [0, 0.4, 0.6]])
    ),
    "bit_vectors": lambda z: mixture(
        z + [0.5, 0.5],
        tfd.Independent(tfd.Bernoulli(probs=[[0.99, 0.45], [0.45, 0.99]]), 1),
    ),
    "unlike_families": lambda z: tfd.Mixture(
        tfd.Categorical(z + [0, 1]), [tfd.Normal(z[:, 0] - 5, 1.0), tfd.Laplace(z[:, 0] + 5, 1.0)]
    ),
    "own_constructor": lambda z: Unit(z + 1),
    "own_choices": lambda z: NotFirst(z + [3, 0, 1]),
    "own_coin": lambda z: tfd.Independent(Coin(z + 1), 1),
    "own_class": lambda z: tfd.Independent(Bare(z + 1), 1),
    "own_gate": lambda z: tfd.MixtureSameFamily(
        NotFirst(z + [3, 0, 1]), tfd.Normal([0.0, 9, 18], 1.0)
    ),
}
OTHERS = {
    "exponential": lambda z: tfd.Exponential(z + 2),
    "squashed": lambda z: distributions.SquashedNormal(
        distributions.diagonal_normal(z + 1, 1.0), np.float32([0]), np.float32([4])
    ),
    "own_normal": lambda z: Wide(z, 1.0),
    "own_inside": lambda z: tfd.Sample(tfb.Shift(1.0)(Wide(z, 1.0)), 2),
    "own_bijector": lambda z: Cubed(1.0)(tfd.Normal(z, 1.0)),
}


def each_of(makers):
    return parameterized.named_parameters(makers.items())


def mode_of(dist):
    return distributions.choose(dist, deterministic=True)[0]


class ClosedFormsTest(parameterized.TestCase):
    @each_of(PEAKED)
    def test_no_sample_is_likelier_than_the_mode(self, make):
        dist, first = make(tf.zeros((N_ROWS, 1))), make(tf.zeros((1, 1)))
        samples, log_probs = distributions.act(dist, False, seed=[0, 0])
        mode = mode_of(first)
        self.assertEqual((mode.dtype, mode.shape[1:]), (samples.dtype, samples.shape[1:]))
        self.assertGreater(distributions.log_prob(first, mode)[0], np.max(log_probs) - 1e-4)

    @each_of(PEAKED | OTHERS)
    def test_the_entropy_is_the_mean_surprise_of_samples(self, make):
        dist = make(tf.zeros((N_ROWS, 1)))
        log_probs = distributions.act(dist, False, seed=[0, 0])[1]
        error = 4 * np.std(log_probs) / np.sqrt(N_ROWS) + 1e-5
        entropies = distributions.entropy(dist, log_probs)
        self.assertAlmostEqual(np.mean(entropies), -np.mean(log_probs), delta=error)

    @parameterized.parameters(
        (lambda z: tfd.Beta(z + 0.5, 1.5, allow_nan_stats=False), 0.25),
        (lambda z: tfd.Gamma(z + 0.7, 2.0, allow_nan_stats=False), 0.35),
        (lambda z: tfd.Exponential(z + 4), 0.25),
        (lambda z: tfd.Chi2(z + 1), 1),
        (lambda z: tfd.Kumaraswamy(z + 0.5, 2.0), 1 / 6),
        (lambda z: tfd.Weibull(z + 0.5, 3.0), 6),
        (lambda z: tfb.Shift(1.0)(tfd.Independent(tfd.Gamma(z + [0.7, 3], 1.0), 1)), [1.7, 3]),
        (lambda z: tfd.BetaBinomial(5.0, z + 1, 2.0), 2),
    )
    def test_without_a_peak_it_takes_the_mean(self, make, expected):
        np.testing.assert_allclose(mode_of(make(tf.zeros((1, 1))))[0], expected, rtol=1e-5)

    def test_the_base_class_gives_no_mode_to_another_sampler_and_density(self):
        for dist in (Wide([0.0], 1.0), tfd.Independent(Wide([[0.0]], 1.0), 1)):
            with self.assertRaisesRegex(ValueError, "Wide has a sampler .* Define its _mode"):
                mode_of(dist)

    def test_parts_of_unlike_shapes_are_scored_row_by_row(self):
        def amount(choice):
            return tfd.Normal(tf.cast(choice, tf.float32)[:, None], 1.0)

        joint = tfd.JointDistributionSequential([tfd.Categorical(tf.zeros((2, 2))), amount])
        found = distributions.log_prob(joint, (np.array([0, 1]), np.array([[0.0], [3.0]])))
        np.testing.assert_allclose(found, np.log(0.5) + stats.norm.logpdf([0, 2]), rtol=1e-6)

    @given(st.lists(st.floats(-4, 4, width=32), min_size=8, max_size=8))
    def test_a_mixture_of_choices_takes_the_likeliest(self, numbers):
        gate, logits = np.float32([numbers[:2]]), np.float32(numbers[2:]).reshape(1, 2, 3)
        dist = tfd.MixtureSameFamily(tfd.Categorical(gate), tfd.Categorical(logits))
        chances = np.exp(gate[0]) @ (np.exp(logits[0]) / np.exp(logits[0]).sum(1, keepdims=True))
        self.assertGreater(chances[mode_of(dist)[0]], chances.max() * (1 - 1e-5))
