"""The divergence of whole episodes from a reference policy, as a loss."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rollgrad._support import checks
from rollgrad.objectives._reinforce import REINFORCE, reduce_steps
from rollgrad.rl_utils import labels, time_major


class KLPenalty:
    """The KL divergence of the policy's episodes from a reference policy's.

    An episode's value is `sum_t (log_probs[t] - reference_log_probs[t])`. The gradient is unbiased:
    it weighs each action by that sum from its own step on, since an action also decides which
    states come later, and how far the two policies differ there. Higher derivatives are not right.

    Args:
        baseline: Subtracted from those weights, as for `REINFORCE`.
        reduction: `"mean"` or `"sum"` over episodes, or `"none"` for `[N]`.
    """

    def __init__(
        self,
        *,
        baseline: str | Callable[[tf.Tensor, tf.Tensor], Any] | None = "leave_one_out",
        reduction: str = "mean",
    ) -> None:
        checks.check_choice("reduction", reduction, ("mean", "sum", "none"))
        self._score_function = REINFORCE(baseline=baseline, reduction=reduction)

    def __call__(
        self,
        log_probs: Any,
        reference_log_probs: Any,
        masks: Any = None,
        *,
        worlds: Any = None,
        groups: Any = None,
    ) -> tf.Tensor:
        """Returns the divergence, to be weighted and added to a loss.

        Args:
            log_probs: `[T, N]`, of whole episodes, at the weights that acted.
            reference_log_probs: `[T, N]`, of the same actions, as from `score_trajectories`. No
                gradient reaches them.
            masks: `[T, N]`, nonzero where the episode took the step.
            worlds: As for `REINFORCE`. An action answers for the later steps of its whole world.
            groups: As for `REINFORCE`.
        """
        worlds, groups = labels.carried_by(masks, worlds, groups)
        log_probs, reference, live = time_major.read(
            masks, log_probs=log_probs, reference_log_probs=reference_log_probs
        )
        log_ratios = tf.stop_gradient(log_probs - reference)
        shared = log_ratios if worlds is None else labels.sums_within("worlds", worlds, log_ratios)
        if getattr(masks, "needs_ticks", False):  # Rows do not say which steps of others are later.
            others = tf.reduce_sum(shared - log_ratios, axis=0)
            to_go = tf.cumsum(log_ratios, reverse=True) + others
        else:
            to_go = log_ratios + tf.cumsum(shared, exclusive=True, reverse=True)
        surrogate = self._score_function(log_probs, -to_go, live, worlds=worlds, groups=groups)
        value = reduce_steps(log_ratios, live, self._score_function.reduction)
        return value + (surrogate - tf.stop_gradient(surrogate))
