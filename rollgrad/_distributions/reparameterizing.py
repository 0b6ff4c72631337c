"""How an action that was taken would have moved with its distribution, had the noise stayed."""

from typing import Any

import tensorflow as tf

from rollgrad._distributions import distributions, squashing
from rollgrad._tensorflow.structure import is_plain, tfd


def action_of(dist: Any, action: tf.Tensor, unsquashed: Any, deterministic: bool) -> tf.Tensor:
    """Returns the recorded action, with the derivatives of a reparameterised sample or the mode."""
    if deterministic:
        return pinned(action, distributions.choose_part(dist, None, True)[0])
    return pinned(action, _sample_at(dist, action, unsquashed))


def pinned(value: tf.Tensor, moving: tf.Tensor) -> tf.Tensor:
    """Returns exactly `value`, with the derivatives of `moving`, which differs by rounding."""
    return value + tf.cast(moving - tf.stop_gradient(moving), value.dtype)


def _sample_at(dist: Any, value: tf.Tensor, unsquashed: Any = None) -> tf.Tensor:
    if (point := distributions.point_of(dist)) is not None:
        return point
    bent = None if unsquashed is None else squashing.peel(dist)
    if bent is not None and bent.kind is not None:
        return bent.forward(_sample_at(bent.inner, unsquashed))
    value = tf.cast(value, dist.dtype)
    repeats_one = is_plain(dist, tfd.Sample) and dist.distribution.batch_shape.rank == 0
    if repeats_one or is_plain(dist, tfd.Independent, tfd.BatchBroadcast):
        return _sample_at(dist.distribution, value)
    if is_plain(dist, tfd.TransformedDistribution):
        base = tf.stop_gradient(dist.bijector.inverse(value))
        return dist.bijector.forward(_sample_at(dist.distribution, base))
    if is_plain(dist, tfd.Normal, tfd.Logistic, tfd.Laplace, tfd.Cauchy):
        return dist.loc + dist.scale * tf.stop_gradient((value - dist.loc) / dist.scale)
    if is_plain(dist, squashing.LogitOfBeta):
        # Further out, the Beta rounds to a bound. It hardly moves there, and its cdf has no slope.
        return pinned(value, _at_same_quantile(dist, tf.clip_by_value(value, -30.0, 15.0)))
    is_smooth = dist.reparameterization_type == tfd.FULLY_REPARAMETERIZED
    if not (is_smooth and dist.event_shape.rank == 0 and is_plain(dist, tfd.Distribution)):
        raise _refusal(dist)
    try:
        return _at_same_quantile(dist, value)
    except NotImplementedError:
        raise _refusal(dist) from None


def _at_same_quantile(dist: Any, value: tf.Tensor) -> tf.Tensor:
    """Implicit reparameterisation (Figurnov et al., 2018): the noise is the value's quantile."""
    density = tf.stop_gradient(dist.prob(value))
    for _ in range(2):  # Each of these Newton steps makes one more derivative right.
        quantile = dist.cdf(value)
        value -= tf.math.divide_no_nan(quantile - tf.stop_gradient(quantile), density)
    return value


def _refusal(dist: Any) -> ValueError:
    return ValueError(
        f"pathwise=True cannot differentiate the samples of a {type(dist).__name__}. Use a Normal, "
        "a Beta or a bijector of one; or leave it out, and use the log_probs."
    )
