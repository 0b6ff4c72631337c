"""Policies: Keras models from features to distributions over actions.

Importing this module lets `keras.saving.load_model` read the built-in policies.
"""

from rollgrad._models.builtin_policies import (
    CategoricalPolicy,
    FactoredPolicy,
    NormalPolicyFixedStd,
    NormalPolicyLearnedStd,
    SquashedNormalPolicy,
)
from rollgrad._models.image_network import SmallCNN
from rollgrad._models.policy import Policy
from rollgrad._models.policy_factory import make_policy
from rollgrad._models.reference_policies import RandomPolicy, ZeroPolicy

__all__ = [
    "CategoricalPolicy",
    "FactoredPolicy",
    "NormalPolicyFixedStd",
    "NormalPolicyLearnedStd",
    "Policy",
    "RandomPolicy",
    "SmallCNN",
    "SquashedNormalPolicy",
    "ZeroPolicy",
    "make_policy",
]
