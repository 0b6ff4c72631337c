"""Corrections for episodes that another policy played."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from rollgrad._support import checks
from rollgrad.rl_utils import recurrence, time_major


class VTrace(NamedTuple):
    """`[T, N]` constants.

    Attributes:
        targets: For the value network.
        advantages: What to weigh the log-probabilities with; the ratio is in them.
    """

    targets: tf.Tensor
    advantages: tf.Tensor


def importance_weights(
    log_probs: Any,
    behaviour_log_probs: Any,
    masks: Any = None,
    *,
    per: str = "decision",
    max_weight: float = math.inf,
) -> tf.Tensor:
    """Returns `[T, N]` products of the ratios `p(action) / p_behaviour(action)` (Precup, 2000).

    The mean of `sum_t weights * rewards` is unbiased for the return of the policy of `log_probs`,
    if the other could take all its actions. So is its gradient: the weights are differentiable.

    Args:
        log_probs: `[T, N]`, as from `score_trajectories`.
        behaviour_log_probs: `[T, N]`, of the policy that acted: `batch.log_probs`. Constants.
        masks: `[T, N]`, nonzero where the episode took the step.
        per: `"decision"` for the product up to each step, that step included; or `"episode"` for
            the product over all its steps, at each of them, which varies more.
        max_weight: A larger one is cut down to this. That lowers the variance, and is biased.
    """
    checks.check_choice("per", per, ("decision", "episode"))
    log_ratios, live = _log_ratios(log_probs, behaviour_log_probs, masks)
    is_whole = per == "episode"
    totals = tf.reduce_sum(log_ratios, 0, keepdims=True) if is_whole else tf.cumsum(log_ratios)
    return time_major.zero_padding(_capped_exp(totals, "max_weight", max_weight), live)


def compute_vtrace(
    rewards: Any,
    values: Any,
    log_probs: Any,
    behaviour_log_probs: Any,
    discount: Any,
    masks: Any = None,
    *,
    bootstrap_values: Any = None,
    terminated: Any = None,
    max_ratio: float = 1.0,
    max_trace: float = 1.0,
    trace_decay: Any = 1.0,
) -> VTrace:
    """Returns the targets and advantages of V-trace (Espeholt et al., 2018).

    With `rho = min(max_ratio, ratio)` and `c = trace_decay * min(max_trace, ratio)`:

        delta[t] = rho[t] * (rewards[t] + discount * values[t + 1] - values[t])
        targets[t] = values[t] + delta[t] + discount * c[t] * (targets[t + 1] - values[t + 1])
        advantages[t] = rho[t] * (rewards[t] + discount * targets[t + 1] - values[t])

    Its fixed point is the value of the policy that is proportional to
    `min(max_ratio * p_behaviour, p)`.

    Args:
        rewards: `[T, N]`.
        values: `[T, N]`, the value of the observation on which each action was chosen.
        log_probs: `[T, N]`, under the policy that is learned.
        behaviour_log_probs: `[T, N]`, under the one that acted.
        discount: In 0..1.
        masks: `[T, N]`, nonzero where the episode took the step.
        bootstrap_values: `[N]`, the value of each final observation; 0 by default.
        terminated: `[N]`. A terminated episode's bootstrap value is ignored.
        max_ratio: The paper's rho-bar. With `inf`, the fixed point is the learned policy's value.
        max_trace: Its c-bar. It changes the variance, and not the fixed point.
        trace_decay: Its lambda, in 0..1.
    """
    rewards, values, log_probs, live = time_major.read(
        masks, rewards=rewards, values=values, log_probs=log_probs
    )
    log_ratios, _ = _log_ratios(log_probs, behaviour_log_probs, live)
    discount = time_major.read_fraction("discount", discount, rewards.dtype)
    trace_decay = time_major.read_fraction("trace_decay", trace_decay, rewards.dtype)
    finals = time_major.read_final_values(bootstrap_values, terminated, rewards)
    ratios = _capped_exp(log_ratios, "max_ratio", max_ratio)
    traces = trace_decay * _capped_exp(log_ratios, "max_trace", max_trace)

    def errors(estimates: tf.Tensor) -> tf.Tensor:
        later = time_major.following(estimates, live, finals)
        return time_major.zero_padding(ratios * (rewards + discount * later - values), live)

    goes_on = time_major.goes_on(live)
    targets = values + recurrence.discounted_sums(errors(values), discount * traces, goes_on)
    return VTrace(tf.stop_gradient(targets), tf.stop_gradient(errors(targets)))


def _log_ratios(log_probs: Any, behaviour: Any, masks: Any) -> tuple[tf.Tensor, tf.Tensor]:
    ours, theirs, live = time_major.read(masks, log_probs=log_probs, behaviour_log_probs=behaviour)
    if tf.executing_eagerly() and not checks.all_finite(theirs.numpy()):
        raise ValueError(
            "behaviour_log_probs must be finite at every step taken. A dataset has them only if "
            "rollgrad sampled its actions."
        )
    return ours - tf.stop_gradient(theirs), live


def _capped_exp(log_values: tf.Tensor, name: str, most: float) -> tf.Tensor:
    if most != math.inf:
        log_values = tf.minimum(log_values, math.log(checks.check_positive(name, most)))
    return tf.exp(log_values)
