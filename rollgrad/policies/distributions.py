"""What rollgrad asks of any TensorFlow Probability distribution over a batch of actions."""

import math
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
from gymnasium import spaces as gym_spaces

from rollgrad._core import action_masks, spaces, trees
from rollgrad._core.trees import Tree
from rollgrad._rollout.heads import EDGE
from rollgrad.policies import squashing

tfd = tfp.distributions

# Stands in for a logit of -inf: its probability is exactly 0, and 0 times it is not NaN.
IMPOSSIBLE = -1e30
MODES = ("mode", "_mode")


class SquashedNormal(tfd.TransformedDistribution):  # type: ignore[name-defined]
    """A diagonal Normal pushed through a tanh and stretched over `low .. high`."""

    def __init__(self, normal: Any, low: Any, high: Any) -> None:
        parameters = {"normal": normal, "low": low, "high": high}
        bijectors = tfp.bijectors
        stretch = bijectors.Shift((high + low) / 2)(bijectors.Scale((high - low) / 2))
        super().__init__(normal, stretch(bijectors.Tanh()), parameters=parameters)
        self.low, self.high = low, high

    def log_prob_of_unsquashed(self, samples: tf.Tensor) -> tf.Tensor:
        slopes = self.bijector.forward_log_det_jacobian(samples, event_ndims=1)
        return self.distribution.log_prob(samples) - slopes

    def _batch_shape(self) -> tf.TensorShape:
        return self.distribution.batch_shape

    def _batch_shape_tensor(self) -> tf.Tensor:
        return self.distribution.batch_shape_tensor()

    def _log_prob(self, actions: tf.Tensor, **_: Any) -> tf.Tensor:
        centred = (2 * actions - self.high - self.low) / (self.high - self.low)
        # An action that rounded to a bound has no finite inverse.
        return self.log_prob_of_unsquashed(tf.atanh(tf.clip_by_value(centred, -EDGE, EDGE)))

    def _mode(self, **_: Any) -> tf.Tensor:
        return self.bijector.forward(self.distribution.mode())

    def _entropy(self, **_: Any) -> tf.Tensor:
        raise NotImplementedError("A squashed Normal has no analytic entropy.")


class MultiCategorical(tfd.Independent):  # type: ignore[name-defined]
    """Independent choices, whose logits stand side by side in the last axis."""

    def __init__(self, flat_logits: tf.Tensor, sizes: tuple[int, ...]) -> None:
        no_padding = [[0, 0]] * (flat_logits.shape.rank - 1)
        parts = [
            tf.pad(part, [*no_padding, [0, max(sizes) - size]], constant_values=IMPOSSIBLE)
            for part, size in zip(tf.split(flat_logits, sizes, axis=-1), sizes, strict=True)
        ]
        super().__init__(categorical(tf.stack(parts, axis=-2)), 1)
        self._parameters = {"flat_logits": flat_logits, "sizes": sizes}
        self.flat_logits, self.sizes = flat_logits, tuple(sizes)

    def _batch_shape(self) -> tf.TensorShape:
        return self.flat_logits.shape[:-1]

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.shape(self.flat_logits)[:-1]


def diagonal_normal(mean: tf.Tensor, std: tf.Tensor) -> Any:
    return tfd.Independent(tfd.Normal(mean, tf.cast(std, mean.dtype)), 1)


def categorical(logits: tf.Tensor) -> Any:
    return tfd.Categorical(logits=tf.maximum(logits, IMPOSSIBLE))


def bits(logits: tf.Tensor) -> Any:
    logits = tf.clip_by_value(logits, IMPOSSIBLE, -IMPOSSIBLE)
    return tfd.Independent(tfd.Bernoulli(logits=logits), 1)


def join(parts: Tree) -> Any:
    """Returns the joint distribution of a nest of independent ones."""
    if isinstance(parts, dict):
        named = trees.with_text_keys(parts)
        return tfd.JointDistributionNamed({key: join(part) for key, part in named.items()})
    if isinstance(parts, tuple):
        return tfd.JointDistributionSequential(tuple(map(join, parts)))
    return parts


def split(dist: Any) -> Tree:
    """The inverse of `join`. A distribution whose parts depend on each other stays whole."""
    if not isinstance(dist, tfd.JointDistributionSequential | tfd.JointDistributionNamed):
        return dist
    model = dist.model
    parts = list(model.values()) if isinstance(model, dict) else list(model)
    if not all(isinstance(part, tfd.Distribution) for part in parts):
        return dist
    parts = [split(part) for part in parts]
    return dict(zip(model, parts, strict=True)) if isinstance(model, dict) else tuple(parts)


def with_action_masks(dist: Any, masks: tf.Tensor | None) -> Any:
    """Takes the choices that `masks` forbids out of a categorical distribution."""
    if masks is None:
        return dist
    if isinstance(dist, MultiCategorical):
        return MultiCategorical(tf.where(masks, dist.flat_logits, IMPOSSIBLE), tuple(dist.sizes))
    if isinstance(dist, tfd.Independent):
        inner = with_action_masks(dist.distribution, masks)
        return tfd.Independent(inner, dist.reinterpreted_batch_ndims)
    if not isinstance(dist, tfd.Categorical):
        action_masks.refuse(type(dist).__name__)
    logits = tf.cast(dist.logits_parameter(), tf.float32)
    masks = tf.reshape(masks, tf.shape(logits))
    return tfd.Categorical(logits=tf.where(masks, logits, IMPOSSIBLE), dtype=dist.dtype)


def choose(dist: Any, deterministic: bool, seed: Any = None) -> tuple[Tree, Tree]:
    """Returns a sample, or else the mode; and its values before any squashing: constants."""
    parts = split(dist)
    n_parts = len(trees.leaves(parts))
    seeds = [seed] * n_parts if seed is None else tfp.random.split_seed(seed, n_parts)
    actions, unsquashed = zip(
        *(
            choose_part(*each, deterministic)
            for each in zip(trees.leaves(parts), seeds, strict=True)
        ),
        strict=True,
    )
    is_squashed = any(each is not None for each in unsquashed)
    both = trees.with_leaves(parts, actions), trees.with_leaves(parts, unsquashed)
    return trees.map_leaves(tf.stop_gradient, both if is_squashed else (both[0], None))


def choose_part(part: Any, seed: Any, deterministic: bool) -> tuple[Tree, Any]:
    """Is `choose` for one of the parts that `split` gives, without the stop to the gradient."""
    bent = squashing.peel(part)
    if bent is not None and bent.kind is not None:
        has_own_mode = not squashing.is_plain(part, object, MODES)
        if deterministic and (has_own_mode or _is_mixture_of_betas(bent.inner)):
            return (action := _mode(part)), tf.zeros_like(action)  # Scoring inverts it.
        before = choose_part(bent.inner, seed, deterministic)[0]
        return bent.forward(before), before
    action = _mode(part) if deterministic else part.sample(seed=seed)
    n_choices = _n_choices(part)
    if n_choices is not None:
        # NaN logits sample one past the end. In range, they show as a NaN log-probability.
        action = tf.minimum(action, n_choices - 1)
    return tuple(action) if type(action) is list else action, None


def _is_mixture_of_betas(dist: Any) -> bool:
    components = getattr(innermost(dist), "components_distribution", None)
    return isinstance(innermost(components), tfd.SigmoidBeta)


def act(
    dist: Any, deterministic: bool, seed: Any = None, batch_rank: int = 1
) -> tuple[Tree, tf.Tensor]:
    """Returns an action for each row, as a constant, and its log-probability."""
    actions, unsquashed = choose(dist, deterministic, seed)
    return actions, log_prob(dist, actions, batch_rank, unsquashed)


def log_prob(dist: Any, actions: Tree, batch_rank: int = 1, unsquashed: Tree = None) -> tf.Tensor:
    """Returns one log-probability for each row, summed over the parts of its action."""

    def of_part(part: Any, action: Tree, before: Any = None) -> tf.Tensor:
        bent = None if before is None else squashing.peel(part)
        if bent is None or bent.kind is None:
            return sum_by_row(part.log_prob(_conform(part, action)), batch_rank)
        shaped = (_conform(part, each, tf.float32) for each in (action, before))
        inner, slopes = (sum_by_row(x, batch_rank) for x in squashing.log_prob(bent, *shaped))
        return inner - slopes

    given = (actions,) if unsquashed is None else (actions, unsquashed)
    return tf.add_n(
        trees.leaves(trees.map_leaves(of_part, split(dist), *trees.with_text_keys(given)))
    )


def entropy(dist: Any, log_probs: tf.Tensor) -> tf.Tensor:
    """Returns each row's entropy, or an estimate from its action's log-probability.

    The estimate is `-log p(a)` times a ratio that equals 1 but has the gradient of `log p(a)`.
    For `a` drawn from `dist`, its value and its derivatives are unbiased.
    """
    try:
        parts = [_analytic_entropy(part) for part in trees.leaves(split(dist))]
    except (NotImplementedError, ValueError):  # Joint distributions raise the latter.
        return -log_probs * tf.exp(log_probs - tf.stop_gradient(log_probs))
    return tf.add_n([sum_by_row(part, log_probs.shape.rank) for part in parts])


def normal_moments(dist: Any, n_rows: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `[n_rows, size]` means and standard deviations of the Normal parts, unsquashed."""
    columns: tuple[list[tf.Tensor], ...] = [tf.zeros((n_rows, 0))], [tf.zeros((n_rows, 0))]
    for part in trees.leaves(split(dist)):
        while (bent := squashing.peel(part)) is not None and bent.kind is not None:
            part = bent.inner
        part = innermost(part)
        size = squashing.sample_shape(part)[1:].num_elements() if _is_normal(part) else None
        for found, moment in zip(columns, (part.mean, part.stddev) if size else (), strict=False):
            found.append(tf.cast(tf.reshape(moment(), (n_rows, size)), tf.float32))
    means, stds = (found[-1] if len(found) <= 2 else tf.concat(found, 1) for found in columns)
    return means, stds


def _is_normal(dist: Any) -> bool:
    return isinstance(dist, tfd.Normal | tfd.MultivariateNormalDiag)


def check_fits(dist: Any, space: spaces.Space, n_rows: int) -> None:
    """Raises unless `dist` is over `n_rows` actions of `space`."""
    if not isinstance(dist, tfd.Distribution):
        raise TypeError(
            f"get_dist must return a TensorFlow Probability distribution, got {type(dist)}."
        )
    leaves = dict(trees.named_leaves(trees.with_text_keys(spaces.as_tree(space)), "action"))
    samples = dict(trees.named_leaves(choose(dist, False, seed=[0, 0])[0], "action"))
    parts = dict(trees.named_leaves(split(dist), "action"))
    if set(samples) != set(leaves):
        raise _misfit(space, f"it gives {list(samples)}, where {list(leaves)} is needed")
    for name, leaf in leaves.items():
        shape = tuple(samples[name].shape)
        if shape[:1] != (n_rows,) or math.prod(shape[1:]) != math.prod(leaf.shape):
            needed = (n_rows, *leaf.shape)
            raise _misfit(
                leaf, f"for {n_rows} observations, {name} has shape {shape}, not {needed}"
            )
        if name in parts:
            _check_kind(parts[name], leaf, name)


def _check_kind(part: Any, leaf: Any, name: str) -> None:
    inner = innermost(part)
    if isinstance(leaf, gym_spaces.Box):
        if leaf.dtype.kind == "f" and part.dtype.is_integer:
            raise _misfit(leaf, f"{name} is a choice, where a real number is needed")
    elif part.dtype.is_floating and not isinstance(inner, tfd.Bernoulli | tfd.Categorical):
        raise _misfit(leaf, f"{name} is a real number, where a choice is needed")
    elif (n_choices := _n_choices(part)) is not None:
        needed = 2 if isinstance(leaf, gym_spaces.MultiBinary) else max(spaces.choice_sizes(leaf))
        if n_choices != needed:
            raise _misfit(leaf, f"{name} has {n_choices} choices, where {needed} are needed")
        if isinstance(part, MultiCategorical) and tuple(part.sizes) != spaces.choice_sizes(leaf):
            raise _misfit(leaf, f"{name} has choices of {tuple(part.sizes)}")


def _misfit(space: spaces.Space, problem: str) -> ValueError:
    return ValueError(
        f"The policy does not fit the action space {space}: {problem}. "
        "make_policy(spec) builds one that fits."
    )


def innermost(dist: Any) -> Any:
    return innermost(dist.distribution) if isinstance(dist, tfd.Independent) else dist


def _n_choices(dist: Any) -> int | None:
    inner = innermost(dist)
    return inner.logits_parameter().shape[-1] if isinstance(inner, tfd.Categorical) else None


def _analytic_entropy(dist: Any) -> tf.Tensor:
    inner = innermost(dist)
    if type(inner) is not tfd.Categorical:
        return dist.entropy()
    # Fewer operations than TensorFlow Probability's own, which guards each against -inf.
    logits = tf.cast(inner.logits_parameter(), tf.float32)
    log_probs = tf.nn.log_softmax(tf.maximum(logits, IMPOSSIBLE))
    return -tf.reduce_sum(tf.exp(log_probs) * log_probs, axis=-1)


def _mode(dist: Any) -> tf.Tensor:
    if isinstance(beta := innermost(dist), tfd.SigmoidBeta):
        # The logit of the Beta's mode, or of its mean where it peaks at a bound.
        first, second = beta.concentration1, beta.concentration0
        peaks = tf.cast((first > 1) & (second > 1), beta.dtype)
        return tf.math.log(first - peaks) - tf.math.log(second - peaks)
    try:
        return dist.mode()
    except NotImplementedError:
        pass
    try:
        return dist.mean()
    except NotImplementedError:
        raise ValueError(
            f"A {type(dist).__name__} has neither a mode nor a mean, so the policy cannot act "
            "deterministically. Let it sample."
        ) from None


def _conform(part: Any, action: Tree, dtype: Any = None) -> Tree:
    if isinstance(part, tfd.JointDistribution):
        cast = map(tf.cast, tf.nest.flatten(action), tf.nest.flatten(part.dtype))
        return tf.nest.pack_sequence_as(part.dtype, list(cast))
    # A reshape refuses the wrong number of values, where log_prob would broadcast them.
    shape = tf.concat([part.batch_shape_tensor(), part.event_shape_tensor()], 0)
    shaped = tf.reshape(tf.cast(action, dtype or part.dtype), shape)
    return tf.ensure_shape(shaped, squashing.sample_shape(part))


def sum_by_row(values: tf.Tensor, batch_rank: int) -> tf.Tensor:
    extra_axes = list(range(batch_rank, values.shape.rank))
    return tf.cast(tf.reduce_sum(values, extra_axes) if extra_axes else values, tf.float32)
