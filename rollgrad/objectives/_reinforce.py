"""The REINFORCE loss."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rollgrad import rl_utils
from rollgrad._records.worlds import Labels
from rollgrad._support import checks
from rollgrad.rl_utils import labels, time_major

BASELINES = ("none", "mean", "leave_one_out")
REDUCTIONS = ("mean", "sum", "step_mean", "none")


class REINFORCE:
    """The score-function loss (Williams, 1992): `-sum_t log_prob * weight`, for each episode.

    With the defaults, its gradient is unbiased for the undiscounted return. With discounted
    returns it is unbiased only if `time_discount` is the same discount.

    Args:
        baseline: Subtracted from the weights. `"leave_one_out"` is unbiased. `"mean"`, the batch's
            mean at each step, holds the episode's own return and so shrinks the gradient. With
            groups, both stay inside the episode's group. A callable gets `(weights, masks)` and
            returns a scalar or `[T, N]`; it is unbiased if each entry is independent of that
            step's action.
        whiten: Shift and scale the weights to mean 0 and variance 1. It is biased.
        time_discount: Multiply the weight of step `t` by `time_discount**t`.
        entropy_weight: Subtract this much of each step's entropy. It is biased on purpose.
        reduction: `"mean"` or `"sum"` over episodes; `"none"` for `[N]`; or `"step_mean"`, which
            divides by the number of steps and is biased.
    """

    def __init__(
        self,
        *,
        baseline: str | Callable[[tf.Tensor, tf.Tensor], Any] | None = None,
        whiten: bool = False,
        time_discount: float | None = None,
        entropy_weight: float = 0.0,
        reduction: str = "mean",
    ) -> None:
        if baseline is not None and not callable(baseline):
            checks.check_choice("baseline", baseline, BASELINES)
        if time_discount is not None:
            checks.check_fraction("time_discount", time_discount)
        if not tf.is_tensor(entropy_weight) and not math.isfinite(entropy_weight):
            raise ValueError(f"entropy_weight must be finite, got {entropy_weight}.")
        checks.check_choice("reduction", reduction, REDUCTIONS)
        self.baseline = baseline
        self.whiten = whiten
        self.time_discount = time_discount
        self.entropy_weight = entropy_weight
        self.reduction = reduction

    def __call__(
        self,
        log_probs: Any,
        returns: Any = None,
        masks: Any = None,
        advantages: Any = None,
        *,
        entropies: Any = None,
        worlds: Any = None,
        groups: Any = None,
    ) -> tf.Tensor:
        """Returns the loss.

        Args:
            log_probs: `[T, N]`.
            returns: `[T, N]`, the weights unless `advantages` is given. No gradient reaches them.
            masks: `[T, N]`, nonzero where the episode took the step.
            advantages: `[T, N]`, the weights if given. No gradient reaches them.
            entropies: `[T, N]`, needed with an `entropy_weight`.
            worlds: `[N]`, `batch.worlds`. The leave-one-out baseline needs it to stay unbiased on
                multi-agent episodes. By default it is what the collector's `masks` carry.
            groups: `[N]`, `batch.groups`; by default likewise.
        """
        if returns is None and advantages is None:
            raise ValueError("REINFORCE needs returns or advantages to weigh the log_probs with.")
        weights_by_name = {"returns": returns} if advantages is None else {"advantages": advantages}
        log_probs, weights, live = time_major.read(masks, log_probs=log_probs, **weights_by_name)
        carried = labels.carried_by(masks, worlds, groups)
        gains = log_probs * tf.stop_gradient(self._adjust(weights, live, carried))
        gains = add_entropy_bonus(gains, entropies, self.entropy_weight, live)
        return reduce_steps(-gains, live, self.reduction)

    def _adjust(self, weights: tf.Tensor, live: tf.Tensor, carried: Labels) -> tf.Tensor:
        if self.baseline not in (None, "none"):
            weights -= self._baseline(weights, live, carried)
        if self.whiten:
            weights = rl_utils.masked_whiten(weights, live)
        if self.time_discount is not None:
            times = tf.cast(tf.range(tf.shape(weights)[0]), weights.dtype)
            weights *= tf.pow(tf.constant(self.time_discount, weights.dtype), times)[:, None]
        return weights

    def _baseline(self, weights: tf.Tensor, live: tf.Tensor, carried: Labels) -> tf.Tensor:
        if self.baseline == "leave_one_out":
            return rl_utils.leave_one_out_baseline(weights, live, **carried._asdict())
        masks = tf.cast(live, weights.dtype)
        if not callable(self.baseline):
            totals, counts = (labels.sums_in_groups(carried.groups, x) for x in (weights, masks))
            return tf.math.divide_no_nan(totals, counts)
        masks.labels = carried  # For a callable that hands the masks to one of our baselines.
        baseline = time_major.cast(self.baseline(weights, masks), weights.dtype)
        if baseline.shape.rank == 0:
            return baseline
        return time_major.read(live, weights=weights, baseline=baseline)[1]


def add_entropy_bonus(
    gains: tf.Tensor, entropies: Any, entropy_weight: Any, live: tf.Tensor
) -> tf.Tensor:
    """Returns `gains + entropy_weight * entropies`."""
    if not tf.is_tensor(entropy_weight) and not entropy_weight:
        return gains
    if entropies is None:
        raise ValueError(f"entropy_weight is {entropy_weight}, so the call needs entropies=.")
    entropies, _ = time_major.read(live, entropies=entropies)
    return gains + entropy_weight * tf.cast(entropies, gains.dtype)


def reduce_steps(losses: tf.Tensor, live: tf.Tensor, reduction: str) -> tf.Tensor:
    """Reduces `[T, N]` losses whose padding is zero."""
    if reduction == "step_mean":
        return rl_utils.masked_mean(losses, live)
    if reduction == "none":
        return tf.reduce_sum(losses, axis=0)
    total = tf.reduce_sum(losses)  # Its gradient is much quicker than that of a sum over one axis.
    if reduction == "sum":
        return total
    n_episodes = losses.shape[1] or tf.cast(tf.shape(losses)[1], total.dtype)
    return total * (1 / n_episodes)
