"""The KL divergence from a policy, and its curvature."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._distributions import distributions, supports
from rollgrad._records import records
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import row_passes, scoring
from rollgrad._scoring.rows import Spans, columns_of
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tracing import variables
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.learners import _kl_formulas
from rollgrad.policies import PolicyLike

# Of the features that are taken at once.
_MOST_NUMBERS = 2**22


class TrustRegion:
    """A policy's distributions on a record, as they are now.

    The divergence is analytic for the common families, and for choices. Otherwise it is the mean
    of `ratio - 1 - log(ratio)` at the record's actions, which is unbiased if this policy took them.
    """

    def __init__(self, policy: PolicyLike, batch: EpisodeBatch) -> None:
        self._policy, self._batch = policy, records.record_of(batch)
        self._anchors = [_Anchor(*each) for each in self._chunks(policy)]

    def mean_kl(self, policy: PolicyLike | None = None) -> tf.Tensor:
        """Returns `KL(then || now)` for a step on average, under any tape that is open.

        Args:
            policy: Another, to compare in place of this one with its present weights.
        """
        chunks = self._chunks(self._policy if policy is None else policy)
        pairs = zip(self._anchors, chunks, strict=True)
        totals = [tf.reduce_sum(anchor.divergence_to(dist)) for anchor, (dist, *_) in pairs]
        return tf.add_n(totals) / self._batch.n_steps

    def fisher_times(self, vector: Any) -> np.ndarray:
        """Returns `F @ vector`, for the Hessian `F` of `mean_kl` at the weights of the first call.

        Both are `[P]`, in the order of `get_flat_params`. It is compiled, and goes in chunks.
        """
        tape, own, gradients = self._first_derivative
        parts = np.split(np.asarray(vector), np.cumsum([np.prod(v.shape) for v in own], dtype=int))
        pairs = [
            (gradient, tf.constant(part.reshape(variable.shape), variable.dtype))
            for gradient, part, variable in zip(gradients, parts[:-1], own, strict=True)
            if gradient is not None
        ]
        targets, upstream = map(list, zip(*pairs, strict=True))
        products = tape.gradient(targets, own, upstream, tf.UnconnectedGradients.ZERO)
        return np.concatenate([np.ravel(tf.convert_to_tensor(each)) for each in products])

    @functools.cached_property
    def _first_derivative(self) -> tuple[tf.GradientTape, list[Any], list[Any]]:
        batch, own = self._batch, [variables.as_tf(v) for v in variables.trainable(self._policy)]
        policy, steps = self._snapshot(self._policy), batch.packed
        arguments = Spans.of(batch), steps.observations, columns_of(steps)
        with tf.GradientTape(persistent=True) as outer:
            with tf.GradientTape() as inner:
                by_row = _FROM_ITSELF.over(policy, *arguments)
                divergence = tf.reduce_mean(scoring.guard_support(policy, by_row)[0])
            gradients = [
                each if each is None else tf.convert_to_tensor(each)
                for each in inner.gradient(divergence, own)
            ]
        return outer, own, gradients

    def _snapshot(self, policy: PolicyLike) -> Snapshot:
        view = PolicyView.through(policy, self._batch.spec)
        if not view.capabilities.has_dist:
            raise TypeError("A KL divergence needs policies with get_dist(features).")
        return view.learning_from(self._batch)

    def _chunks(self, policy: PolicyLike) -> Iterator[tuple[Any, Tree, Tree]]:
        batch = self._batch
        size = max(1, _MOST_NUMBERS // batch.spec.total_obs_dim)
        actions, _, unsquashed = columns_of(batch.packed)
        for index, dist in enumerate(scoring.distributions_of(self._snapshot(policy), batch, size)):
            yield dist, *trees.take((actions, unsquashed), slice(index * size, (index + 1) * size))


class _Anchor:
    """A distribution that no tape, and no later change of a variable, can reach."""

    def __init__(self, dist: Any, actions: Tree, unsquashed: Tree) -> None:
        self._score = functools.partial(
            distributions.log_prob, actions=actions, unsquashed=unsquashed
        )
        self._log_probs, self._bounds = tf.stop_gradient(self._score(dist)), _bounds_of(dist)
        self._formulas = {
            name: _kl_formulas.starting_from(part) for name, part in _parts_of(dist).items()
        }

    def divergence_to(self, dist: Any) -> tf.Tensor:
        """Returns one for each row."""
        found = self._divergence_to(dist)
        return supports.guarded(found, dist) if tf.executing_eagerly() else found

    def _divergence_to(self, dist: Any) -> tf.Tensor:
        bounds, parts = _bounds_of(dist), _parts_of(dist)
        if bounds and self._bounds and not all(map(_are_equal, bounds, self._bounds)):
            raise ValueError("The policies are squashed into different bounds; use equal ones.")
        if len(bounds) == len(self._bounds) and parts.keys() == self._formulas.keys():
            terms = [formula(parts[name]) for name, formula in self._formulas.items()]
            if all(each is not None for each in terms):
                return tf.add_n([distributions.sum_by_row(each, 1) for each in terms])
        log_ratios = self._score(dist) - self._log_probs
        return tf.math.expm1(log_ratios) - log_ratios


def _from_itself(
    view: PolicyView, state: Any, features: tf.Tensor, actions: Tree, masks: Any, unsquashed: Tree
) -> tuple[list[tf.Tensor], Any]:
    dist, state = view.step(features, masks, state)
    return [_Anchor(dist, actions, unsquashed).divergence_to(dist)], state


_FROM_ITSELF = row_passes.Pass("divergence from itself", _from_itself)


def _bounds_of(dist: Any) -> Sequence[Any]:
    return (dist.low, dist.high) if isinstance(dist, distributions.SquashedNormal) else ()


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)


def _parts_of(dist: Any) -> dict[str, Any]:
    # One bijection on both sides leaves the divergence as it is.
    inner = dist.distribution if _bounds_of(dist) else dist
    return dict(trees.named_leaves(distributions.split(inner)))
