"""What a distribution is made of, and whether a formula of its base class still holds for it."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability.python.distributions.distribution import DiscreteDistributionMixin

tfd, tfb = tfp.distributions, tfp.bijectors

# Stands in for a logit of -inf: its probability is exactly 0, and 0 times it is not NaN.
IMPOSSIBLE = -1e30

_LIBRARIES = ("tensorflow_probability.", "tensorflow.", "rollgrad.")
_SAMPLING = frozenset({"sample", "_sample_n", "_call_sample_n"})
_DENSITY = frozenset({"log_prob", "_log_prob", "_call_log_prob", "prob", "_prob"})
_STATISTICS = frozenset({"mode", "_mode", "mean", "_mean", "entropy", "_entropy"})
# Overriding these changes neither what is sampled nor how it is scored.
_HARMLESS = re.compile(
    r"__\w+__|_?(mode|mean|entropy|stddev|variance|covariance|quantile|kl_divergence|cross_entropy"
    r"|(log_)?(cdf|survival_function)|\w*_shape(_tensor)?|copy|parameter_\w+|params_event_ndims"
    r"|\w*default_event_space_bijector|convert_variables_to_tensors)"
)
# The attributes under which one distribution holds others.
_HOLDERS = ("distribution", "distributions", "components_distribution", "components")


def is_a(value: Any, *kinds: type) -> bool:
    """Says whether a distribution or a bijector is of one of these kinds.

    `isinstance` would miss a wrapper around a class of the user's: for those,
    `tfd.Independent(...)` and the like return an instance of their private base.
    """
    return any(
        isinstance(value, base if base.__name__ == f"_{kind.__name__}" else kind)
        for kind in kinds
        for base in kind.__bases__[:1]
    )


def is_plain(value: Any, *kinds: type) -> bool:
    """Says whether a distribution or a bijector is of a kind, and behaves as the library's does."""
    return is_a(value, *kinds) and not any(map(_changes, _overrides(value)))


def has_own(dist: Any, statistic: str) -> bool:
    """Says whether a class of the user's defines `"mode"`, `"mean"` or `"entropy"`."""
    return any({statistic, f"_{statistic}"} & names for names in _overrides(dist))


def is_outdated(dist: Any, statistic: str) -> bool:
    """Says whether a subclass has changed the distribution since the statistic was defined."""
    changes: set[str] = set()
    for names in _overrides(dist):
        if {statistic, f"_{statistic}"} & names:
            break
        changes |= _changes(names)
    if statistic == "entropy" or isinstance(dist, tfd.Categorical | tfd.Bernoulli):
        return bool(changes)
    # These have no estimate to fall back on. Either half alone still tells where the base peaks.
    return bool(changes & _SAMPLING and changes & _DENSITY)


def declares_its_mode(transformed: Any) -> bool:
    """Says whether a kind of `TransformedDistribution` has a formula of its own for its mode."""
    return type(transformed)._mode is not tfd.TransformedDistribution._mode


def declares_its_support(transformed: Any) -> bool:
    """Says the same of its support, which is then not simply what its bijector reaches."""
    name = "_default_event_space_bijector"
    return getattr(type(transformed), name) is not getattr(tfd.TransformedDistribution, name)


def declare_parameters(dist: Any, **parameters: Any) -> None:
    """Sets what a distribution is made again from, where its base's constructor cannot."""
    dist._parameters = parameters


def is_discrete(dist: Any) -> bool:
    return isinstance(innermost(dist), DiscreteDistributionMixin)


def innermost(dist: Any) -> Any:
    """Returns what stands inside any `Independent`s that leave it as it is."""
    return innermost(dist.distribution) if is_plain(dist, tfd.Independent) else dist


def held_by(dist: Any) -> list[Any]:
    """Returns the distributions that a wrapper or a mixture is made of."""
    found = [getattr(dist, name, None) for name in _HOLDERS]
    listed = [x for each in found for x in (each if isinstance(each, list | tuple) else [each])]
    return [each for each in listed if isinstance(each, tfd.Distribution)]


def sample_shape(dist: Any) -> tf.TensorShape:
    return dist.batch_shape.concatenate(dist.event_shape)


def steps(bijector: Any) -> list[Any]:
    """Returns the links of a chain, in the order in which they are applied."""
    if is_plain(bijector, tfb.Chain):
        return [step for link in reversed(bijector.bijectors) for step in steps(link)]
    return [bijector]


def n_choices(dist: Any) -> int | None:
    """Returns how many a Categorical has."""
    return dist.logits_parameter().shape[-1] if isinstance(dist, tfd.Categorical) else None


def listed(dist: Any) -> Any:
    """Returns a changed Categorical or Bernoulli as a plain one, by asking for each choice."""
    count = 2 if isinstance(dist, tfd.Bernoulli) else n_choices(dist)
    if count is None or is_plain(dist, tfd.Distribution):
        return dist
    zeros = tf.zeros(dist.batch_shape_tensor(), tf.int32)
    found = [dist.log_prob(tf.cast(zeros + choice, dist.dtype)) for choice in range(count)]
    # What it rules out still comes before what a mask forbids.
    logits = tf.maximum(tf.cast(tf.stack(found, -1), tf.float32), IMPOSSIBLE / 2)
    if isinstance(dist, tfd.Bernoulli):
        return tfd.Bernoulli(logits[..., 1] - logits[..., 0], dtype=dist.dtype)
    return tfd.Categorical(logits, dtype=dist.dtype)


def walk(joint: Any, choose: Callable[[Any], Any]) -> Any:
    """Returns a joint distribution's value, from `choose(part)` for each part given the earlier."""
    # The public calls would sample what they are not given.
    model, values = joint._model_coroutine(), []
    with contextlib.suppress(StopIteration):
        part = next(model)
        while True:
            values.append(choose(part.distribution if isinstance(part, joint.Root) else part))
            part = model.send(values[-1])
    return joint._model_unflatten(values)


def in_walking_order(joint: Any, value: Any) -> Iterator[Any]:
    """Yields the parts of a joint distribution's value, as `walk` meets them."""
    return iter(joint._model_flatten(value))


def _overrides(value: Any) -> Iterator[set[str]]:
    """Yields the library's methods that the instance replaces, and then each user's class."""
    yield vars(value).keys() & (_SAMPLING | _DENSITY | _STATISTICS)
    classes = type(value).__mro__[:-1]
    theirs = [each for each in classes if each.__module__.startswith(_LIBRARIES)]
    for owner in classes:
        if owner not in theirs:
            yield {
                name
                for name, member in vars(owner).items()
                if callable(member)
                and (name in _DENSITY or any(name in vars(each) for each in theirs))
            }


def _changes(names: set[str]) -> set[str]:
    return {name for name in names if not _HARMLESS.fullmatch(name)}
