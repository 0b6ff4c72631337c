"""Reads a TensorFlow Probability distribution as a head and its parameters, for NumPy to sample."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._distributions import distributions, families, heads, modes, squashing
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._tensorflow import structure
from rollgrad._tensorflow.structure import is_a, is_plain, tfd

Shape = tuple[int, ...]


class UnknownFamilyError(Exception):
    """Its message names a distribution that has no family here."""


class Reading(NamedTuple):
    """A distribution in the form that NumPy samples.

    Attributes:
        head: It samples as the distribution does.
        parameters: float32, with a row for each of the batch or one for all.
        has_plain_mode: Zero noise gives the most likely action.
    """

    head: heads.Head
    parameters: list[tf.Tensor]
    has_plain_mode: bool


def read(dist: Any, action_space: spaces.Space, choice_dtype: Any = None) -> Reading:
    """Raises `UnknownFamilyError` unless each part of the action is of a known family.

    Args:
        dist: Over a batch of actions.
        action_space: It decides the parts' order.
        choice_dtype: Of whole-numbered actions, in place of the distribution's.
    """
    tree, split = spaces.as_tree(action_space), distributions.split(dist)
    for part in trees.leaves(split):
        if isinstance(part, tfd.JointDistribution):
            raise UnknownFamilyError(f"{_name(part)} whose parts depend on each other")
    dists = trees.leaves(
        trees.map_leaves(lambda _, part: part, tree, trees.with_keys_of(tree, split))
    )
    parts, parameters = zip(*(_read_part(each, choice_dtype) for each in dists), strict=True)
    return Reading(
        heads.Head(trees.with_leaves(tree, parts)),
        [each for own in parameters for each in own],
        all(map(_has_plain_mode, dists, parts)),
    )


def _has_plain_mode(dist: Any, part: heads.Part) -> bool:
    kinds = families.Normal, families.Categorical, families.Bernoulli, families.Point
    return isinstance(part.family, kinds) and not modes.is_users(dist)


def _read_part(dist: Any, choice_dtype: Any) -> tuple[heads.Part, list[tf.Tensor]]:
    dist = distributions.scorable(dist)
    found = structure.sample_shape(dist)[1:]
    if not found.is_fully_defined():
        raise UnknownFamilyError(f"{_name(dist)} whose shape is known only when it runs")
    shape, dtype = tuple(found), np.dtype(dist.dtype.as_numpy_dtype)
    if dist.dtype.is_integer:
        dtype = np.dtype(choice_dtype or dtype)
    elif dist.dtype.is_floating and dtype.itemsize < 4:
        dtype = np.dtype(np.float32)
    kinds: list[str | None] = []
    of_bends: list[tf.Tensor] = []
    while (bent := squashing.peel(dist)) is not None:
        dist = bent.inner
        kinds.insert(0, bent.kind)
        of_bends[:0] = _flat(bent.shift, shape), _flat(bent.scale, shape)
    make_family, parameters = _read_family(dist, shape)
    parameters += of_bends
    family = make_family(math.prod(shape))
    return heads.Part(family, len(parameters), shape, dtype, tuple(kinds)), parameters


def _read_family(dist: Any, shape: Shape) -> tuple[Callable[[int], Any], list[tf.Tensor]]:
    """Returns what makes the family of a size, and its parameters for one row's `shape`."""

    def flat(*values: Any) -> list[tf.Tensor]:
        return [_flat(each, shape) for each in values]

    if is_plain(dist, distributions.MultiCategorical):
        sizes = tuple(dist.sizes)
        return lambda size: families.Categorical(size, sizes), [dist.flat_logits]
    if is_plain(dist, tfd.Independent):
        return _read_family(dist.distribution, shape)
    if is_plain(dist, tfd.Normal):
        return families.Normal, flat(dist.loc, dist.scale)
    if is_plain(dist, tfd.MultivariateNormalDiag):
        # A subclass's parameters are those of its own constructor.
        given = dist.parameters if type(dist) is tfd.MultivariateNormalDiag else {}
        mean, std = dist.loc, given.get("scale_diag")
        std = dist.stddev() if std is None else tf.abs(std)
        return families.Normal, flat(0.0 if mean is None else mean, std)
    if is_plain(dist, tfd.SigmoidBeta):
        return families.LogitBeta, flat(dist.concentration1, dist.concentration0)
    if is_plain(dist, tfd.Uniform):
        return families.Uniform, flat(dist.low, dist.high)
    if is_plain(dist, tfd.Deterministic):
        return families.Point, flat(dist.loc)
    if is_plain(dist, tfd.Bernoulli):
        return families.Bernoulli, flat(dist.logits_parameter())
    if is_plain(dist, tfd.Categorical) and (n := (logits := dist.logits_parameter()).shape[-1]):
        return lambda size: families.Categorical(size, (n,) * size), [_flat(logits, (*shape, n))]
    if is_plain(dist, tfd.MixtureSameFamily):
        return _read_mixture(dist, shape)
    raise UnknownFamilyError(_name(dist))


def _read_mixture(dist: Any, shape: Shape) -> tuple[Callable[[int], Any], list[tf.Tensor]]:
    logits, components = dist.mixture_distribution.logits_parameter(), dist.components_distribution
    n_components, n_axes = logits.shape[-1], len(shape) - dist.event_shape.rank
    is_nested = is_a(structure.innermost(components), tfd.MixtureSameFamily)
    if n_components is None or is_nested:
        raise UnknownFamilyError(f"{_name(dist)} of mixtures, or of an unknown number of parts")
    groups, n_groups = (*shape[:n_axes], n_components), math.prod(shape[:n_axes])
    make_component, parameters = _read_family(components, (*groups, *shape[n_axes:]))

    def by_component(values: tf.Tensor) -> tf.Tensor:
        width = values.shape[1] // n_components
        if n_groups > 1:
            values = tf.reshape(values, (-1, n_groups, n_components, width // n_groups))
            values = tf.transpose(values, (0, 2, 1, 3))
        return tf.reshape(values, (-1, n_components, width))

    return (
        lambda size: families.Mixture(size, make_component(size), n_components, n_groups),
        list(map(by_component, (_flat(logits, groups), *parameters))),
    )


def _flat(value: Any, shape: Shape) -> tf.Tensor:
    """Returns `[B or 1, size]`, for a parameter that broadcasts against `[B, *shape]`."""
    value = tf.cast(tf.convert_to_tensor(value), tf.float32)
    own = value.shape[1:] if value.shape.rank > len(shape) else value.shape
    if own.num_elements() != math.prod(shape):
        value += tf.zeros(shape)
    is_flat = value.shape.rank == 2 and len(shape) == 1
    return value if is_flat else tf.reshape(value, (-1, math.prod(shape)))


def _name(dist: Any) -> str:
    name = type(dist).__name__.lstrip("_")
    is_mapped = name == "TransformedDistribution"
    return f"{name} with the bijector {dist.bijector.name}" if is_mapped else name
