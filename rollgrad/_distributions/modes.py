"""A distribution's most likely value, in operations that are simple enough to be exported."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._distributions import squashing
from rollgrad._tensorflow import structure
from rollgrad._tensorflow.structure import IMPOSSIBLE, has_own, is_a, is_outdated, is_plain, tfd

# Of the combinations of a mixture's choices, so many are all tried.
_MOST_COMBINATIONS = 256
# Each brings a value nearer to the peak between overlapping components.
_CLIMBS = 8


def is_users(dist: Any) -> bool:
    """Says whether a class of the user's defines the mode, of it or of what it holds."""
    return has_own(dist, "mode") or any(map(is_users, structure.held_by(dist)))


def most_likely(dist: Any) -> Any:
    """Returns the mode, in the form of a sample; or the mean, where the density has no peak."""
    if is_outdated(dist, "mode"):
        plain = structure.listed(dist)
        return _mean(dist) if plain is dist else plain.mode()
    if has_own(dist, "mode") or isinstance(dist, tfd.WishartLinearOperator):
        return _mode_unless_nan(dist)
    for kind, find in _BY_KIND:
        if is_a(dist, kind):
            return find(dist)
    return _declared(dist)


def _declared(dist: Any) -> tf.Tensor:
    _check_held(dist, "mode")
    try:
        return dist.mode()
    except NotImplementedError:
        return _mean(dist)


def _mean(dist: Any) -> tf.Tensor:
    _check_held(dist, "mean")
    try:
        mean = dist.mean()
    except NotImplementedError:
        raise ValueError(
            f"A {type(dist).__name__} has neither a mode nor a mean, so the policy cannot act "
            "deterministically. Let it sample."
        ) from None
    is_whole = structure.is_discrete(dist) or not dist.dtype.is_floating
    return tf.cast(tf.round(mean) if is_whole else mean, dist.dtype)


def _check_held(dist: Any, statistic: str) -> None:
    if is_outdated(dist, statistic):
        raise ValueError(
            f"{type(dist).__name__} has a sampler and a density of its own, so the mode of its "
            "base class is not its most likely action. Define its _mode, or let the policy sample."
        )
    for each in () if has_own(dist, statistic) else structure.held_by(dist):
        _check_held(each, statistic)


def _mode_unless_nan(dist: Any) -> Any:
    try:
        mode = dist.mode()
    except NotImplementedError:
        return _mean(dist)
    if tf.is_tensor(mode) and mode.dtype.is_floating and not is_outdated(dist, "mean"):
        try:
            return tf.where(tf.math.is_nan(mode), tf.cast(dist.mean(), mode.dtype), mode)
        except NotImplementedError:
            pass
    return mode


def _of_beta(dist: Any) -> tf.Tensor:
    first, second = _less_peak(dist.concentration1, dist.concentration0)
    return first / (first + second)


def _logit_of_betas(first: Any, second: Any) -> tf.Tensor:
    first, second = _less_peak(first, second)
    return tf.math.log(first) - tf.math.log(second)


def _less_peak(first: Any, second: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """A Beta's mode is the mean of one whose concentrations are less by 1."""
    first, second = map(tf.convert_to_tensor, (first, second))
    peaks = tf.cast((first > 1) & (second > 1), first.dtype)
    return first - peaks, second - peaks


def _of_gamma(dist: Any) -> tf.Tensor:
    shape = tf.convert_to_tensor(dist.df / 2 if isinstance(dist, tfd.Chi2) else dist.concentration)
    return dist.mean() * (1 - tf.cast(shape > 1, shape.dtype) / shape)


def _of_dirichlet(dist: Any) -> tf.Tensor:
    shapes = tf.convert_to_tensor(dist.concentration)
    shapes -= tf.cast(tf.reduce_min(shapes, -1, keepdims=True) > 1, shapes.dtype)
    return shapes / tf.reduce_sum(shapes, -1, keepdims=True)


def _of_kumaraswamy(dist: Any) -> tf.Tensor:
    first, second = map(tf.convert_to_tensor, (dist.concentration1, dist.concentration0))
    peaks = (first > 1) & (second > 1)
    share = tf.where(peaks, first - 1, 1) / tf.where(peaks, first * second - 1, 1)
    mean = second * tf.exp(_log_beta(1 + 1 / first, second))
    return tf.where(peaks, tf.exp(tf.math.log(share) / first), mean)


def _of_weibull(dist: Any) -> tf.Tensor:
    power = 1 / tf.convert_to_tensor(dist.concentration)
    of_mode = power * tf.math.log(tf.where(power < 1, 1 - power, 1))
    return dist.scale * tf.exp(tf.where(power < 1, of_mode, _log_gamma(1 + power)))


def _of_repeats(dist: Any) -> tf.Tensor:
    inner = dist.distribution
    mode = most_likely(inner)
    for _ in range(dist.event_shape.rank - inner.event_shape.rank):
        mode = tf.expand_dims(mode, -1 - inner.event_shape.rank)
    return tf.broadcast_to(
        mode, tf.concat([dist.batch_shape_tensor(), dist.event_shape_tensor()], 0)
    )


def _of_transformed(dist: Any) -> tf.Tensor:
    """Through a tanh or a sigmoid, it is the image of the mode, as for a squashed policy."""
    has_formula = structure.declares_its_mode(dist)
    if not has_formula and (dist.bijector.is_constant_jacobian or squashing.peel(dist)):
        return dist.bijector.forward(most_likely(dist.distribution))
    return _declared(dist)


def _of_mixture(dist: Any) -> tf.Tensor:
    """Tries some values, `[candidates, *batch, *event]`, and takes the likeliest."""
    is_same_family = is_a(dist, tfd.MixtureSameFamily)
    gate = structure.listed(dist.mixture_distribution if is_same_family else dist.cat)
    log_weights = tf.nn.log_softmax(_floored(gate.logits_parameter()))
    parts = [dist.components_distribution] if is_same_family else list(dist.components)
    inner, rank = structure.listed(structure.innermost(parts[0])), dist.event_shape.rank
    if is_same_family and not rank and isinstance(inner, tfd.Categorical):
        chances = tf.exp(log_weights)[..., None] * tf.nn.softmax(_floored(inner.logits_parameter()))
        return tf.cast(tf.argmax(tf.reduce_sum(chances, -2), -1), dist.dtype)

    densities = list(map(_log_density, parts))

    def terms(values: tf.Tensor) -> tf.Tensor:
        if is_same_family:
            return log_weights + densities[0](tf.expand_dims(values, -1 - rank))
        return log_weights + tf.stack([each(values) for each in densities], -1)

    modes = list(map(most_likely, parts))
    modes = modes[0] if is_same_family else tf.stack(modes, -1 - rank)
    modes += tf.zeros_like(_beside(log_weights, rank), modes.dtype)
    candidates = _combinations(inner, dist)
    if candidates is None:
        candidates = tf.stack(tf.unstack(modes, axis=-1 - rank))
        if dist.dtype.is_floating and all(map(_is_continuous, parts)):
            (between,) = _averages(tf.exp(log_weights), [modes], rank)
            candidates = tf.concat([candidates, between[None]], 0)
        if is_same_family and (peak := _peak(inner, rank)):
            for _ in range(_CLIMBS):
                candidates = peak(tf.nn.softmax(terms(candidates)))
    found = terms(candidates)
    chances = tf.reduce_sum(tf.exp(found - tf.reduce_max(found, (0, -1), keepdims=True)), -1)
    places = np.arange(candidates.shape[0]).reshape(-1, *[1] * dist.batch_shape.rank)
    is_best = _beside(tf.equal(tf.argmax(chances, 0), places), rank)
    best = tf.reduce_sum(candidates * tf.cast(is_best, candidates.dtype), 0)
    best.set_shape(structure.sample_shape(dist))
    return best


def _combinations(inner: Any, mixture: Any) -> tf.Tensor | None:
    """Returns all the values of a mixture of choices, if they are few."""
    count = 2 if isinstance(inner, tfd.Bernoulli) else structure.n_choices(inner)
    size = mixture.event_shape.num_elements()
    is_mixed = not all(
        isinstance(structure.innermost(each), tfd.Bernoulli | tfd.Categorical)
        for each in structure.held_by(mixture)
    )
    if count is None or size is None or is_mixed or (size > 1 and count**size > _MOST_COMBINATIONS):
        return None
    values = np.array(list(itertools.product(range(count), repeat=size)))
    shape = (-1, *[1] * mixture.batch_shape.rank, *mixture.event_shape)
    return tf.constant(values.reshape(shape).astype(mixture.dtype.as_numpy_dtype))


def _is_continuous(dist: Any) -> bool:
    is_point = isinstance(structure.innermost(dist), tfd.Deterministic | tfd.VectorDeterministic)
    return dist.reparameterization_type == tfd.FULLY_REPARAMETERIZED and not is_point


def _peak(inner: Any, rank: int) -> Callable[[tf.Tensor], tf.Tensor] | None:
    """Returns what finds the peak of a weighted sum of the components' log-densities.

    With each component's share of a value's density, that is a step of modal EM (Li et al., 2007).
    """
    if has_own(inner, "mode"):
        return None
    if is_plain(inner, tfd.Normal, tfd.MultivariateNormalDiag):
        precisions = 1 / tf.square(inner.stddev())
        moments = precisions * inner.mean(), precisions
        return lambda shares: tf.divide(*_averages(shares, moments, rank))
    if is_plain(inner, tfd.Beta, squashing.LogitOfBeta):
        bend = tf.sigmoid if isinstance(inner, tfd.Beta) else tf.convert_to_tensor
        shapes = inner.concentration1, inner.concentration0
        return lambda shares: bend(_logit_of_betas(*_averages(shares, shapes, rank)))
    return None


def _averages(shares: tf.Tensor, parameters: Sequence[Any], rank: int) -> list[tf.Tensor]:
    shares = _beside(tf.cast(shares, parameters[0].dtype), rank)
    return [tf.reduce_sum(shares * each, -1 - rank) for each in parameters]


def _log_density(dist: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns `log_prob`, without the operations that ONNX lacks for the common families."""
    inner = structure.listed(structure.innermost(dist))
    axes = list(range(inner.event_shape.rank - dist.event_shape.rank, 0))
    of_inner = _log_density_of_family(inner)
    return lambda x: _floored(tf.reduce_sum(of_inner(x), axes) if axes else of_inner(x))


def _log_density_of_family(dist: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    if isinstance(dist, tfd.Categorical):
        logs = tf.nn.log_softmax(_floored(dist.logits_parameter()))
        choices = np.arange(logs.shape[-1], dtype=np.float32)
        return lambda x: tf.reduce_sum(
            tf.where(tf.cast(x, tf.float32)[..., None] == choices, logs, 0.0), -1
        )
    if isinstance(dist, tfd.Bernoulli):
        chances = dist.probs_parameter()
        return lambda x: tf.math.log(tf.where(tf.cast(x, tf.float32) > 0, chances, 1 - chances))
    if is_plain(dist, tfd.MultivariateNormalDiag):
        normal = tfd.Normal(dist.mean(), dist.stddev())
        return lambda x: tf.reduce_sum(normal.log_prob(x), -1)
    if is_plain(dist, tfd.Beta, squashing.LogitOfBeta):
        first, second = dist.concentration1 - 1, dist.concentration0 - 1
        total = _log_beta(dist.concentration1, dist.concentration0)
        if isinstance(dist, tfd.Beta):
            return lambda x: first * tf.math.log(x) + second * tf.math.log(1 - x) - total
        both = first + second
        return lambda x: first * x - both * tf.nn.softplus(x) - total
    return dist.log_prob


def _log_beta(first: Any, second: Any) -> tf.Tensor:
    return _log_gamma(first) + _log_gamma(second) - _log_gamma(first + second)


def _log_gamma(values: Any) -> tf.Tensor:
    """Stirling's series, 3 further on, where it is right to 1e-6."""
    values = tf.convert_to_tensor(values)
    far = values + 3
    series = (1 / 12 - (1 / 360 - 1 / (1260 * far * far)) / (far * far)) / far
    back = tf.math.log(values * (values + 1) * (values + 2))
    return (far - 0.5) * tf.math.log(far) - far + 0.5 * math.log(2 * math.pi) + series - back


def _floored(logs: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.cast(logs, tf.float32), IMPOSSIBLE)


def _beside(values: tf.Tensor, rank: int) -> tf.Tensor:
    """Adds an event's axes."""
    for _ in range(rank):
        values = tf.expand_dims(values, -1)
    return values


# In place of TensorFlow Probability's, which are NaN without a peak, or are missing. A subclass
# stands before its base.
_BY_KIND: tuple[tuple[type, Callable[[Any], Any]], ...] = (
    (tfd.Independent, lambda dist: most_likely(dist.distribution)),
    (tfd.Sample, _of_repeats),
    (tfd.BatchBroadcast, _of_repeats),
    (tfd.JointDistribution, lambda dist: structure.walk(dist, most_likely)),
    (tfd.MixtureSameFamily, _of_mixture),
    (tfd.Mixture, _of_mixture),
    (tfd.Beta, _of_beta),
    (squashing.LogitOfBeta, lambda x: _logit_of_betas(x.concentration1, x.concentration0)),
    (tfd.Gamma, _of_gamma),
    (tfd.Chi2, _of_gamma),
    (tfd.Dirichlet, _of_dirichlet),
    (tfd.Kumaraswamy, _of_kumaraswamy),
    (tfd.Triangular, lambda dist: dist.peak + tf.zeros_like(dist.mean())),
    (tfd.Weibull, _of_weibull),
    (tfd.TransformedDistribution, _of_transformed),
)
