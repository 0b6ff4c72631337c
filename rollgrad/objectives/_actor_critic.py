"""The losses that go with a value network: its own, advantage actor-critic and clipped PPO."""

import math
from typing import Any

import tensorflow as tf

from rollgrad import rl_utils
from rollgrad._support import checks
from rollgrad.objectives._reinforce import REDUCTIONS, REINFORCE, add_entropy_bonus, reduce_steps
from rollgrad.rl_utils import time_major

# Past this, exp overflows float32, and the clipped branch's zero gradient would become NaN.
_MAX_LOG_RATIO = 80.0


def value_loss(
    values: Any, targets: Any, masks: Any = None, *, reduction: str = "step_mean"
) -> tf.Tensor:
    """Returns `(values - targets)**2 / 2`, by default its mean over the steps taken.

    Args:
        values: `[T, N]`, a value network's estimates.
        targets: `[T, N]`, such as returns. No gradient reaches them.
        masks: `[T, N]`, nonzero where the episode took the step.
        reduction: As for `REINFORCE`.
    """
    checks.check_choice("reduction", reduction, REDUCTIONS)
    values, targets, live = time_major.read(masks, values=values, targets=targets)
    return reduce_steps(0.5 * tf.square(values - tf.stop_gradient(targets)), live, reduction)


class A2C:
    """Advantage actor-critic (Mnih et al., 2016): `-log_prob * advantage`, plus the value loss.

    The first term trains only the policy, and the second only the value network.

    Args:
        value_weight: What the value loss is multiplied by.
        entropy_weight: Subtract this much of each step's entropy.
        whiten: Shift and scale the advantages to mean 0 and variance 1. It is biased.
        reduction: As for `REINFORCE`. The default, `"step_mean"`, is the usual one, and biased
            when episodes differ in length.
    """

    def __init__(
        self,
        *,
        value_weight: float = 0.5,
        entropy_weight: float = 0.0,
        whiten: bool = False,
        reduction: str = "step_mean",
    ) -> None:
        if not 0 <= value_weight < math.inf:
            raise ValueError(f"value_weight must be finite and at least 0, got {value_weight}.")
        self.value_weight = value_weight
        self._policy_loss = REINFORCE(
            whiten=whiten, entropy_weight=entropy_weight, reduction=reduction
        )

    def __call__(
        self,
        log_probs: Any,
        values: Any,
        returns: Any,
        masks: Any = None,
        advantages: Any = None,
        *,
        entropies: Any = None,
    ) -> tf.Tensor:
        """Returns the loss.

        Args:
            log_probs: `[T, N]`.
            values: `[T, N]`, the value of the observation on which each action was chosen.
            returns: `[T, N]`, the values' targets. No gradient reaches them.
            masks: `[T, N]`, nonzero where the episode took the step.
            advantages: `[T, N]`; `returns - values` by default. No gradient reaches them.
            entropies: `[T, N]`, needed with an `entropy_weight`.
        """
        log_probs, values, returns, live = time_major.read(
            masks, log_probs=log_probs, values=values, returns=returns
        )
        advantages = returns - values if advantages is None else advantages
        actor = self._policy_loss(log_probs, None, live, advantages, entropies=entropies)
        critic = value_loss(values, returns, live, reduction=self._policy_loss.reduction)
        return actor + self.value_weight * critic


class PPO:
    """The clipped objective of proximal policy optimisation (Schulman et al., 2017).

    With `ratio = exp(log_prob - old_log_prob)`, a step's loss is
    `-min(ratio * advantage, clip(ratio, 1 - clip, 1 + clip) * advantage)`. Add `value_loss` to it
    to train a value network.

    Args:
        clip: How far the ratio may move from 1 before it earns nothing more; or a tensor.
        entropy_weight: Subtract this much of each step's entropy; or a tensor.
        whiten: Shift and scale the advantages to mean 0 and variance 1.
        reduction: As for `REINFORCE`.
    """

    def __init__(
        self,
        *,
        clip: Any = 0.2,
        entropy_weight: Any = 0.0,
        whiten: bool = False,
        reduction: str = "step_mean",
    ) -> None:
        if not tf.is_tensor(entropy_weight) and not math.isfinite(entropy_weight):
            raise ValueError(f"entropy_weight must be finite, got {entropy_weight}.")
        checks.check_choice("reduction", reduction, REDUCTIONS)
        self.clip = clip if tf.is_tensor(clip) else checks.check_positive("clip", clip)
        self.entropy_weight = entropy_weight
        self.whiten = whiten
        self.reduction = reduction

    def __call__(
        self,
        log_probs: Any,
        old_log_probs: Any,
        advantages: Any,
        masks: Any = None,
        *,
        entropies: Any = None,
    ) -> tf.Tensor:
        """Returns the loss.

        Args:
            log_probs: `[T, N]`, under the present weights, as from `score_trajectories`.
            old_log_probs: `[T, N]`, at the time of acting: `batch.log_probs`. They are constants.
            advantages: `[T, N]`. No gradient reaches them.
            masks: `[T, N]`, nonzero where the episode took the step.
            entropies: `[T, N]`, needed with an `entropy_weight`.
        """
        log_probs, old_log_probs, advantages, live = time_major.read(
            masks, log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages
        )
        if self.whiten:
            advantages = rl_utils.masked_whiten(advantages, live)
        advantages = tf.stop_gradient(advantages)
        ratios = tf.exp(tf.minimum(log_probs - tf.stop_gradient(old_log_probs), _MAX_LOG_RATIO))
        clipped = tf.clip_by_value(ratios, 1 - self.clip, 1 + self.clip)
        gains = tf.minimum(ratios * advantages, clipped * advantages)
        gains = add_entropy_bonus(gains, entropies, self.entropy_weight, live)
        return reduce_steps(-gains, live, self.reduction)
