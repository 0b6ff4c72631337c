"""Losses on `[T, N]` arrays. Minimising one climbs the return."""

from rollgrad._models.actor_critic import A2C, PPO, value_loss
from rollgrad._models.reinforce import REINFORCE

__all__ = ["A2C", "PPO", "REINFORCE", "value_loss"]
