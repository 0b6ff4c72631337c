"""Losses on `[T, N]` arrays. Minimising one climbs the return."""

from rollgrad._models.reinforce import REINFORCE

__all__ = ["REINFORCE"]
