"""Closed forms of the KL divergence, for the very classes that they were written for.

TensorFlow Probability picks a formula by base class, whatever a subclass overrides.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._distributions import distributions
from rollgrad._tensorflow import structure
from rollgrad._tensorflow.structure import is_a, is_plain, tfb, tfd

Formula = Callable[[Any], tf.Tensor | None]

# The families whose formulas are tested against sampling, with the first arguments of each.
_FAMILIES: tuple[tuple[type, Callable[[Any], tuple[Any, ...]]], ...] = (
    (tfd.Normal, lambda x: (x.loc, x.scale)),
    (tfd.Categorical, lambda x: (x.logits_parameter(),)),
    (tfd.OneHotCategorical, lambda x: (x.logits_parameter(),)),
    (tfd.Bernoulli, lambda x: (x.logits_parameter(),)),
    (tfd.ContinuousBernoulli, lambda x: (x.logits_parameter(),)),
    (tfd.MultivariateNormalDiag, lambda x: (x.mean(), x.stddev())),
    (tfd.Beta, lambda x: (x.concentration1, x.concentration0)),
    (tfd.Dirichlet, lambda x: (x.concentration,)),
    (tfd.Gamma, lambda x: (x.concentration, x.concentration / x.mean())),
    (tfd.Chi2, lambda x: (x.df,)),
    (tfd.HalfNormal, lambda x: (x.scale,)),
    (tfd.Uniform, lambda x: (x.low, x.high)),
    (tfd.VonMises, lambda x: (x.loc, x.concentration)),
    (tfd.Weibull, lambda x: (x.concentration, x.scale)),
    *(
        (kind, lambda x: (x.loc, x.scale))
        for kind in (tfd.Laplace, tfd.Cauchy, tfd.Gumbel, tfd.LogNormal, tfd.LogitNormal)
    ),
)


def starting_from(dist: Any) -> Formula:
    """Returns what gives the terms of `KL(dist || other)`, or `None` where no formula holds.

    No tape, and no later change of a variable, reaches `dist` through it.
    """
    inner, steps = _unwrapped(dist)
    old, shape = _constant(inner), structure.sample_shape(inner)

    def formula(other: Any) -> tf.Tensor | None:
        new, new_steps = _unwrapped(other)
        if old is None or not is_plain(new, tfd.Distribution) or steps != new_steps:
            return None
        if not shape.is_compatible_with(structure.sample_shape(new)):
            return None
        if isinstance(old, tfd.Laplace) and isinstance(new, tfd.Laplace):
            return _of_laplaces(old, new)
        try:
            return tfd.kl_divergence(old, new)
        except NotImplementedError:
            return None

    return formula


def _unwrapped(dist: Any) -> tuple[Any, list[Any]]:
    """Takes off the bijections that nothing can change. They leave a divergence as it is."""
    dist = structure.innermost(dist)
    is_family = is_a(dist, tfd.MultivariateNormalLinearOperator, *(kind for kind, _ in _FAMILIES))
    if not is_family and is_plain(dist, tfd.TransformedDistribution):
        steps = structure.steps(dist.bijector)
        if all(map(_is_fixed, steps)):
            inner, earlier = _unwrapped(dist.distribution)
            return inner, earlier + steps
    return distributions.listed_if_few(dist), []


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tfb.Bijector):
        is_bijection = is_plain(value, tfb.Bijector) and not isinstance(value, tfb.AbsoluteValue)
        return is_bijection and all(map(_is_fixed, tf.nest.flatten(dict(value.parameters))))
    return isinstance(value, np.ndarray | np.generic | int | float | str | tf.DType | None)


def _constant(dist: Any) -> Any:
    """Returns the library's own class with the present parameters, if it has a formula."""

    def cut_off(value: Any) -> tf.Tensor:
        return tf.stop_gradient(tf.convert_to_tensor(value))

    if structure.has_own(dist, "mean") or structure.has_own(dist, "stddev"):
        return None  # Some of the formulas are written in these.
    for kind, arguments in _FAMILIES:
        if is_plain(dist, kind):
            return kind(*map(cut_off, arguments(dist)))
    if is_plain(dist, tfd.MultivariateNormalLinearOperator):
        scale = tf.linalg.LinearOperatorFullMatrix(cut_off(dist.scale.to_dense()))
        return tfd.MultivariateNormalLinearOperator(cut_off(dist.mean()), scale)
    return None


def _of_laplaces(old: Any, new: Any) -> tf.Tensor:
    """Returns their divergence, without the library's `abs`, which hides the curvature at 0."""
    gap = new.loc - old.loc
    distance, ratio = tf.where(gap < 0, -gap, gap), old.scale / new.scale
    return distance / new.scale + ratio * tf.exp(-distance / old.scale) - tf.math.log(ratio) - 1
