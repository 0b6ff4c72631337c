"""How well a policy does, and how likely it is to do a given thing."""

from rollgrad.evaluation._action_probability import action_probability
from rollgrad.evaluation._cross_play import CrossPlayReport, cross_play
from rollgrad.evaluation.evaluate import BelowThresholdError, Evaluation, evaluate_policy

__all__ = [
    "BelowThresholdError",
    "CrossPlayReport",
    "Evaluation",
    "action_probability",
    "cross_play",
    "evaluate_policy",
]
