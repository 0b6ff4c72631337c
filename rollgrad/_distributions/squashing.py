"""Distributions that end in a tanh or a sigmoid, which float32 cannot undo near the bounds.

Their actions are scored from the values before the squashing, which the record keeps.
"""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from rollgrad._distributions.heads import EDGE
from rollgrad._tensorflow import structure
from rollgrad._tensorflow.structure import is_plain, sample_shape, tfb, tfd

# An action that is this near to its squashed value, as a share of the bounds, came from it.
_NEAR = 1e-5


class Bent(NamedTuple):
    """The distribution of `shift + scale * bend(x)`, for `x` from `inner`.

    Attributes:
        inner: A TensorFlow Probability distribution.
        kind: Of the bend: `"tanh"`, `"sigmoid"`, or `None` for none.
        shift: It broadcasts against an action.
        scale: Likewise.
    """

    inner: Any
    kind: str | None
    shift: Any
    scale: Any

    def forward(self, values: tf.Tensor) -> tf.Tensor:
        bent = {"tanh": tf.tanh, "sigmoid": tf.sigmoid, None: tf.identity}[self.kind](values)
        return bent * _like(self.scale, values) + _like(self.shift, values)


class LogitOfBeta(tfd.SigmoidBeta):
    """What stands before the sigmoid of a Beta, whose mode it keeps."""


def peel(dist: Any) -> Bent | None:
    """Takes the last bend, and any shifts and scales after it, off a distribution."""
    if is_plain(dist, tfd.Beta):
        return Bent(LogitOfBeta(dist.concentration1, dist.concentration0), "sigmoid", 0.0, 1.0)
    if is_plain(dist, tfd.Independent):
        bent, n_axes = peel(dist.distribution), dist.reinterpreted_batch_ndims
        return bent and bent._replace(inner=tfd.Independent(bent.inner, n_axes))
    if is_plain(dist, tfd.MixtureSameFamily):
        bent, rank = peel(dist.components_distribution), dist.event_shape.rank
        if bent is None or any(tf.convert_to_tensor(x).shape.rank > rank for x in bent[2:]):
            return None  # Each component may have bounds of its own.
        return bent._replace(inner=tfd.MixtureSameFamily(dist.mixture_distribution, bent.inner))
    if is_plain(dist, tfd.TransformedDistribution) and dist.dtype.is_floating:
        steps = structure.steps(dist.bijector)
        only_moves = all(is_plain(step, tfb.Shift, tfb.Identity) for step in steps)
        # A slope changes a density, but not the probability of a choice.
        if only_moves or not structure.is_discrete(dist.distribution):
            return _peel_steps(dist, steps)
    return None


def log_prob(bent: Bent, actions: tf.Tensor, before: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the inner log-density at the values before the bend, and the log-slopes after it.

    Args:
        bent: With a tanh or a sigmoid.
        actions: Constants.
        before: The values that they came from, unless another policy's bounds were different.
    """
    is_constant = not tf.executing_eagerly() and all(
        tf.get_static_value(tf.convert_to_tensor(each)) is not None for each in bent[2:]
    )
    shift, scale, rate = _like(bent.shift, actions), _like(bent.scale, actions), 1.0
    if bent.kind == "sigmoid":  # It is (1 + tanh(x / 2)) / 2.
        shift, scale, rate = shift + scale / 2, scale / 2, 0.5
    units, angles = (actions - shift) / scale, rate * before
    fits = tf.abs(units - tf.tanh(angles)) <= _NEAR * (1 + tf.abs(shift / scale))
    inverse = tf.atanh(tf.clip_by_value(units, -EDGE, EDGE))
    angles = tf.stop_gradient(tf.where(fits, angles, inverse))
    if not is_constant:
        # The action stays where it is, so learned bounds move the angle. This adds exactly 0.
        moved = units - tf.stop_gradient(units)
        slopes = tf.maximum(tf.exp(_log_slope(angles)), 1e-12)
        angles += tf.atanh(moved / (slopes - tf.tanh(angles) * moved))
    log_slopes = _log_slope(angles) + tf.math.log(tf.abs(scale * rate))
    return bent.inner.log_prob(tf.cast(angles / rate, bent.inner.dtype)), log_slopes


def _log_slope(angles: tf.Tensor) -> tf.Tensor:
    return 2 * (math.log(2) - angles - tf.math.softplus(-2 * angles))


def _like(value: Any, model: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), model.dtype)


def _peel_steps(dist: Any, steps: list[Any]) -> Bent | None:
    shift, scale, inner = tf.zeros((), dist.dtype), tf.ones((), dist.dtype), dist.distribution

    def then(first_shift: Any, first_scale: Any) -> tuple[Any, Any]:
        return shift + scale * _like(first_shift, shift), scale * _like(first_scale, scale)

    while steps:
        step = steps.pop()
        if is_plain(step, tfb.Shift):
            shift, scale = then(step.shift, 1)
        elif is_plain(step, tfb.Scale):
            shift, scale = then(0, tf.exp(step.log_scale) if step.scale is None else step.scale)
        elif is_plain(step, tfb.Tanh, tfb.Sigmoid):
            if getattr(step, "low", None) is not None:
                shift, scale = then(step.low, step.high - step.low)
            if steps:
                inner = tfd.TransformedDistribution(inner, tfb.Chain(steps[::-1]))
            kind = "tanh" if isinstance(step, tfb.Tanh) else "sigmoid"
            return Bent(inner, kind, shift, scale) if _has_shape_of(inner, dist) else None
        elif not is_plain(step, tfb.Identity):
            return None
    bent = peel(inner) if _has_shape_of(inner, dist) else None
    if bent is None:
        return Bent(inner, None, shift, scale)
    return Bent(bent.inner, bent.kind, *then(bent.shift, bent.scale))


def _has_shape_of(inner: Any, dist: Any) -> bool:
    """A bijector's parameters may have more rows than the distribution that it maps."""
    return sample_shape(inner).is_compatible_with(sample_shape(dist))
