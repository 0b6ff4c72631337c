"""The loss whose derivatives of every order are right."""

from typing import Any

import tensorflow as tf

from rollgrad._support import checks
from rollgrad.objectives._reinforce import reduce_steps
from rollgrad.rl_utils import time_major


class DiCE:
    """The infinitely differentiable Monte Carlo estimator (Foerster et al., 2018).

    An episode's loss is `-sum_t discount**t * box(log_probs[: t + 1]) * rewards[t]`, where
    `box(x) = exp(sum(x) - stop_gradient(sum(x)))`. Its value is minus the discounted return, and
    each of its derivatives is unbiased for that of minus the expected one. `REINFORCE` gives the
    same gradient, but a wrong Hessian, and so a wrong meta-gradient.

    Args:
        discount: Of the return.
        reduction: `"mean"` or `"sum"` over episodes, or `"none"` for `[N]`.
    """

    def __init__(self, *, discount: float = 1.0, reduction: str = "mean") -> None:
        checks.check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.discount = checks.check_fraction("discount", discount)
        self.reduction = reduction

    def __call__(
        self, log_probs: Any, rewards: Any, masks: Any = None, *, baselines: Any = None
    ) -> tf.Tensor:
        """Returns the loss.

        Args:
            log_probs: `[T, N]`, of whole episodes.
            rewards: `[T, N]`: those of each step, and not returns.
            masks: `[T, N]`, nonzero where the episode took the step.
            baselines: `[T, N]` estimates of the discounted reward-to-go, such as
                `leave_one_out_baseline` gives. They lower the variance at every order (Mao et al.,
                2019), and add no bias if each is independent of that step's action and later ones.
        """
        log_probs, rewards, live = time_major.read(masks, log_probs=log_probs, rewards=rewards)
        changes = log_probs - tf.stop_gradient(log_probs)
        boxes = tf.exp(tf.cumsum(changes))
        gains = boxes * rewards
        if baselines is not None:
            baselines = time_major.read(live, rewards=rewards, baselines=baselines)[1]
            earlier = tf.exp(tf.cumsum(changes, exclusive=True))
            gains += (earlier - boxes) * tf.stop_gradient(baselines)
        times = tf.cast(tf.range(tf.shape(gains)[0]), gains.dtype)
        gains *= tf.pow(tf.constant(self.discount, gains.dtype), times)[:, None]
        return reduce_steps(-gains, live, self.reduction)
