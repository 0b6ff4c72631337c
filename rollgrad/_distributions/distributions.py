"""What rollgrad asks of any TensorFlow Probability distribution over a batch of actions."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
from gymnasium import spaces as gym_spaces

from rollgrad._distributions import modes, squashing, supports
from rollgrad._distributions.families import SLACK
from rollgrad._distributions.heads import EDGE
from rollgrad._spaces import action_masks, spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs, structure
from rollgrad._tensorflow.structure import IMPOSSIBLE, innermost, is_a, is_plain, tfd

# With more choices than this, an estimate stands in for asking a user's class about each.
_MOST_LISTED = 64
_SLACK_IN_16_BITS = 0.1


class SquashedNormal(tfd.TransformedDistribution):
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


class MultiCategorical(tfd.Independent):
    """Independent choices, whose logits stand side by side in the last axis."""

    def __init__(self, flat_logits: tf.Tensor, sizes: tuple[int, ...]) -> None:
        no_padding = [[0, 0]] * (flat_logits.shape.rank - 1)
        parts = [
            tf.pad(part, [*no_padding, [0, max(sizes) - size]], constant_values=IMPOSSIBLE)
            for part, size in zip(tf.split(flat_logits, sizes, axis=-1), sizes, strict=True)
        ]
        super().__init__(categorical(tf.stack(parts, axis=-2)), 1)
        structure.declare_parameters(self, flat_logits=flat_logits, sizes=sizes)
        self.flat_logits, self.sizes = flat_logits, tuple(sizes)

    def _batch_shape(self) -> tf.TensorShape:
        return self.flat_logits.shape[:-1]

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.shape(self.flat_logits)[:-1]


class _Preferring(tfd.Categorical):
    """A masked Categorical that keeps a user's mode wherever that is allowed."""

    preferred: Callable[[], tf.Tensor]

    def _mode(self) -> tf.Tensor:
        logits = self.logits_parameter()
        is_preferred = tf.equal(
            tf.cast(self.preferred(), tf.int32)[..., None], list(range(logits.shape[-1]))
        )
        raised = tf.where(is_preferred & (logits > IMPOSSIBLE), -IMPOSSIBLE, logits)
        return tf.cast(tf.argmax(raised, -1), self.dtype)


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
    if not is_plain(dist, tfd.JointDistributionSequential, tfd.JointDistributionNamed):
        return dist
    if structure.has_own(dist, "mode") or structure.has_own(dist, "entropy"):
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
    if is_plain(dist, MultiCategorical):
        return MultiCategorical(tf.where(masks, dist.flat_logits, IMPOSSIBLE), tuple(dist.sizes))
    inner = innermost(dist)
    if not isinstance(inner, tfd.Categorical):
        action_masks.refuse(type(inner).__name__)
    logits = tf.cast(structure.listed(inner).logits_parameter(), tf.float32)
    logits = tf.where(tf.reshape(masks, tf.shape(logits)), logits, IMPOSSIBLE)
    if modes.is_users(dist):
        masked = _Preferring(logits, dtype=dist.dtype)
        masked.preferred = lambda: modes.most_likely(dist)
    else:
        masked = tfd.Categorical(logits, dtype=dist.dtype)
    return masked if inner is dist else tfd.Independent(masked, dist.event_shape.rank)


def scorable(dist: Any) -> Any:
    """Returns the same distribution, in a form whose `log_prob` fits the samples of any engine."""
    if (point := point_of(dist)) is not None:
        # Two runs of a network round apart, and a point has no width to take that up.
        slack = SLACK if point.dtype.size > 2 else _SLACK_IN_16_BITS
        widened = tfd.Deterministic(point, atol=slack, rtol=slack)
        return tfd.Independent(widened, dist.event_shape.rank)
    if is_plain(dist, tfd.MixtureSameFamily):
        # A mixture draws from its Categorical, but scores by that one's bare logits.
        held = dist.mixture_distribution, dist.components_distribution
        gate, components = structure.listed(held[0]), scorable(held[1])
        is_same = gate is held[0] and components is held[1]
        return dist if is_same else tfd.MixtureSameFamily(gate, components)
    if is_plain(dist, tfd.Independent, tfd.TransformedDistribution):
        if (inner := scorable(dist.distribution)) is dist.distribution:
            return dist
        if is_a(dist, tfd.Independent):
            return tfd.Independent(inner, dist.reinterpreted_batch_ndims)
        return tfd.TransformedDistribution(inner, dist.bijector)
    return dist


def point_of(dist: Any) -> tf.Tensor | None:
    """Returns the only value of a distribution over real numbers, if it has but one."""
    inner = innermost(dist)
    if is_plain(inner, tfd.Deterministic, tfd.VectorDeterministic) and inner.dtype.is_floating:
        return tf.convert_to_tensor(inner.loc)
    if is_plain(inner, tfd.TransformedDistribution):
        point = point_of(inner.distribution)
        return None if point is None else inner.bijector.forward(point)
    return None


def choose(dist: Any, deterministic: bool, seed: Any = None) -> tuple[Tree, Tree]:
    """Returns a sample, or else the mode; and its values before any squashing: constants.

    The seed is a stateless one, or `[parts, 2]` with one for each part of the action.
    """
    parts = split(dist)
    n_parts = len(trees.leaves(parts))
    seeds: Any = [None] * n_parts
    if seed is not None:
        is_split = tf.is_tensor(seed) and seed.shape.rank == 2
        seeds = tf.unstack(seed) if is_split else tfp.random.split_seed(seed, n_parts)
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
    """Returns one part's sample or mode, and its value before any squashing."""
    if not modes.is_users(part) and (point := point_of(part)) is not None:
        return point, None
    bent = squashing.peel(part)
    if bent is not None and bent.kind is not None:
        if deterministic and modes.is_users(part):
            action = modes.most_likely(part)
            return action, tf.zeros_like(action)  # Scoring inverts it.
        before = choose_part(bent.inner, seed, deterministic)[0]
        return bent.forward(before), before
    action = modes.most_likely(part) if deterministic else part.sample(seed=seed)
    n_choices = _n_choices(part)
    if n_choices is not None:
        # NaN logits sample one past the end. In range, they show as a NaN log-probability.
        action = tf.minimum(action, n_choices - 1)
    return tuple(action) if type(action) is list else action, None


def act(
    dist: Any, deterministic: bool, seed: Any = None, batch_rank: int = 1
) -> tuple[Tree, tf.Tensor]:
    """Returns an action for each row, as a constant, and its log-probability."""
    actions, unsquashed = choose(dist, deterministic, seed)
    return actions, score(dist, actions, batch_rank, unsquashed)


@graphs.unconverted
def score(dist: Any, actions: Tree, batch_rank: int = 1, unsquashed: Tree = None) -> tf.Tensor:
    """Returns log-probabilities whose gradient raises where the weights move the support."""
    return supports.guarded(log_prob(dist, actions, batch_rank, unsquashed), dist)


def log_prob(dist: Any, actions: Tree, batch_rank: int = 1, unsquashed: Tree = None) -> tf.Tensor:
    """Returns one log-probability for each row, summed over the parts of its action."""

    def of_part(part: Any, action: Tree, before: Any = None) -> tf.Tensor:
        if is_plain(part, tfd.JointDistribution):
            return of_joint(part, action)
        part = scorable(part)
        bent = None if before is None else squashing.peel(part)
        if bent is None or bent.kind is None:
            return sum_by_row(part.log_prob(_conform(part, action)), batch_rank)
        shaped = (_conform(part, each, tf.float32) for each in (action, before))
        inner, slopes = (sum_by_row(x, batch_rank) for x in squashing.log_prob(bent, *shaped))
        return inner - slopes

    def of_joint(joint: Any, action: Tree) -> tf.Tensor:
        """Its own `log_prob` would broadcast parts of unlike shapes against each other."""
        values, terms = structure.in_walking_order(joint, _conform(joint, action)), []

        def note(part: Any) -> Tree:
            terms.append(of_part(part, value := _conform(part, next(values))))
            return value

        structure.walk(joint, note)
        return tf.add_n(terms)

    given = (actions,) if unsquashed is None else (actions, unsquashed)
    return tf.add_n(
        trees.leaves(trees.map_leaves(of_part, split(dist), *trees.with_text_keys(given)))
    )


def entropy(dist: Any, log_probs: tf.Tensor) -> tf.Tensor:
    """Returns each row's entropy, or an estimate from its action's log-probability.

    The estimate is `-log p(a)` times a ratio that equals 1 but has the gradient of `log p(a)`.
    For `a` drawn from `dist`, its value and its derivatives are unbiased.
    """
    if (parts := exact_entropies(dist)) is None:
        return -log_probs * tf.exp(log_probs - tf.stop_gradient(log_probs))
    return tf.add_n([sum_by_row(part, log_probs.shape.rank) for part in parts])


def exact_entropies(dist: Any) -> list[tf.Tensor] | None:
    """Returns the entropy of each part; or `None`, unless each has a formula that holds for it."""
    try:
        return [_exact_entropy(part) for part in trees.leaves(split(dist))]
    except (NotImplementedError, ValueError):  # Joint distributions raise the latter.
        return None


def listed_if_few(dist: Any) -> Any:
    """Returns a changed Categorical or Bernoulli as a plain one, if it has few enough choices."""
    is_few = is_plain(dist, tfd.Distribution) or (structure.n_choices(dist) or 0) <= _MOST_LISTED
    return structure.listed(dist) if is_few else dist


def normal_moments(dist: Any, n_rows: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `[n_rows, size]` means and standard deviations of the Normal parts, unsquashed."""
    columns: tuple[list[tf.Tensor], ...] = [tf.zeros((n_rows, 0))], [tf.zeros((n_rows, 0))]
    for part in trees.leaves(split(dist)):
        while (bent := squashing.peel(part)) is not None and bent.kind is not None:
            part = bent.inner
        part = innermost(part)
        size = structure.sample_shape(part)[1:].num_elements() if is_normal(part) else None
        for found, moment in zip(columns, (part.mean, part.stddev) if size else (), strict=False):
            found.append(tf.cast(tf.reshape(moment(), (n_rows, size)), tf.float32))
    means, stds = (found[-1] if len(found) <= 2 else tf.concat(found, 1) for found in columns)
    return means, stds


def is_normal(dist: Any) -> bool:
    """Says whether it is a diagonal Normal with the `mean()` and the `stddev()` that it gives."""
    is_kind = isinstance(dist, tfd.Normal | tfd.MultivariateNormalDiag)
    return is_kind and not structure.is_outdated(dist, "stddev")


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
    inner = part
    while is_a(inner, tfd.Independent):
        inner = inner.distribution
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


def _n_choices(dist: Any) -> int | None:
    return structure.n_choices(innermost(dist))


def _exact_entropy(dist: Any) -> tf.Tensor:
    """Returns terms that sum to it, in each row."""
    if structure.is_outdated(dist, "entropy"):
        if (plain := listed_if_few(dist)) is dist:
            raise NotImplementedError
        return _exact_entropy(plain)
    if structure.has_own(dist, "entropy"):
        return dist.entropy()
    if is_a(dist, tfd.Independent):
        return _exact_entropy(dist.distribution)
    if (point := point_of(dist)) is not None:
        return tf.zeros_like(point)
    if isinstance(dist, tfd.Categorical):
        # Fewer operations than TensorFlow Probability's own, which guards each against -inf.
        logits = tf.cast(dist.logits_parameter(), tf.float32)
        log_probs = tf.nn.log_softmax(tf.maximum(logits, IMPOSSIBLE))
        return -tf.reduce_sum(tf.exp(log_probs) * log_probs, axis=-1)
    if not _wraps_faithfully(dist):
        raise NotImplementedError
    return dist.entropy()


def _wraps_faithfully(dist: Any) -> bool:
    """Says whether the entropy that a wrapper works out from what it holds is right."""
    if isinstance(dist, tfd.JointDistribution):
        return False
    if is_a(dist, tfd.TransformedDistribution):
        steps = structure.steps(dist.bijector)
        if not all(is_plain(step, tfp.bijectors.Bijector) for step in steps):
            return False
        if structure.is_discrete(dist.distribution):  # It would add the slope, as for a density.
            return all(isinstance(step, tfp.bijectors.Shift) for step in steps)
    return all(
        not structure.is_outdated(each, "entropy")
        and (structure.has_own(each, "entropy") or _wraps_faithfully(each))
        for each in structure.held_by(dist)
    )


def _conform(part: Any, action: Tree, dtype: Any = None) -> Tree:
    if isinstance(part, tfd.JointDistribution):
        cast = map(tf.cast, tf.nest.flatten(action), tf.nest.flatten(part.dtype))
        return tf.nest.pack_sequence_as(part.dtype, list(cast))
    # A reshape refuses the wrong number of values, where log_prob would broadcast them.
    shape = tf.concat([part.batch_shape_tensor(), part.event_shape_tensor()], 0)
    shaped = tf.reshape(tf.cast(action, dtype or part.dtype), shape)
    return tf.ensure_shape(shaped, structure.sample_shape(part))


def sum_by_row(values: tf.Tensor, batch_rank: int) -> tf.Tensor:
    extra_axes = list(range(batch_rank, values.shape.rank))
    return tf.cast(tf.reduce_sum(values, extra_axes) if extra_axes else values, tf.float32)
