"""REINFORCE on the reward-to-go, as a loss of a collection."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad import objectives, rl_utils
from rollgrad._records.worlds import Labels
from rollgrad.learners import padding
from rollgrad.rl_utils import recurrence
from rollgrad.trajectory_collector import PackedTrajectories, Trajectories

LossFn = Callable[[Trajectories], Any]


def reinforce_loss(discount: float = 1.0, **options: Any) -> Callable[[Any], tf.Tensor]:
    """Returns `objectives.REINFORCE(**options)` on the reward-to-go, as a loss of a collection.

    It is the loss that the trainer descends, and that the gradient checks take. It needs whole
    episodes, and also takes a `PackedTrajectories`, in memory that follows the steps.
    """
    return _ReinforceLoss(discount, objectives.REINFORCE(**options))


class _ReinforceLoss:
    def __init__(self, discount: float, objective: objectives.REINFORCE) -> None:
        self._discount, self._objective = discount, objective

    def __call__(self, result: Trajectories | PackedTrajectories) -> tf.Tensor:
        if result.batch.has_fragments:
            raise ValueError(
                "Without a value network to bootstrap from, the return of a fragment is wrong. "
                'Collect whole episodes, or use baseline="value", A2C, PPO or TRPO.'
            )
        if isinstance(result, PackedTrajectories):
            if self._adds_up_over_time and not padding.is_small(result.batch.lengths):
                return self._in_stretches(result)
            result = result.padded()
        returns = rl_utils.compute_discounted_return(result.rewards, self._discount, result.masks)
        return self._of(
            result.log_probs, returns, result.masks, result.entropies, result.batch, slice(None)
        )

    @property
    def _adds_up_over_time(self) -> bool:
        objective = self._objective
        looks_further = objective.whiten or callable(objective.baseline)
        return (
            objective.reduction == "mean" and objective.time_discount is None and not looks_further
        )

    def _in_stretches(self, result: PackedTrajectories) -> tf.Tensor:
        batch = result.batch
        goes_on = recurrence.within_episodes(batch.lengths)
        returns = recurrence.discounted_sums(batch.packed.rewards, self._discount, goes_on)

        def share(rows: np.ndarray, live: np.ndarray, episodes: np.ndarray) -> tf.Tensor:
            log_probs, entropies = (
                tf.gather(x, rows) for x in (result.log_probs, result.entropies)
            )
            mean = self._of(log_probs, returns[rows], live, entropies, batch, episodes)
            return mean * (len(episodes) / len(batch))

        return tf.add_n([share(*block) for block in padding.by_time(batch.lengths)])

    def _of(
        self, log_probs: Any, returns: Any, masks: Any, entropies: Any, batch: Any, episodes: Any
    ) -> tf.Tensor:
        groups = None if batch.groups is None else batch.groups[episodes]
        labels = Labels.of(batch.worlds[episodes], groups)
        return self._objective(log_probs, returns, masks, entropies=entropies, **labels._asdict())
