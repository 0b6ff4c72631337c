"""Losses on `[T, N]` arrays. Minimising one climbs the return."""

from rollgrad.objectives._actor_critic import A2C, PPO, value_loss
from rollgrad.objectives._dice import DiCE
from rollgrad.objectives._kl_penalty import KLPenalty
from rollgrad.objectives._reinforce import REINFORCE

__all__ = ["A2C", "PPO", "REINFORCE", "DiCE", "KLPenalty", "value_loss"]
