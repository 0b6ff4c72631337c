"""Policies: Keras models from features to distributions over actions.

Importing this module lets `keras.saving.load_model` read the built-in policies.
"""

from rollgrad._tracing.protocols import (
    Capabilities,
    FeedForwardPolicy,
    OpaquePolicy,
    PolicyLike,
    RecurrentPolicy,
)
from rollgrad.policies._builtin import (
    CategoricalPolicy,
    FactoredPolicy,
    NormalPolicyFixedStd,
    NormalPolicyLearnedStd,
    SquashedNormalPolicy,
)
from rollgrad.policies._factory import make_policies, make_policy
from rollgrad.policies._frozen import FrozenPolicy
from rollgrad.policies._reference import RandomPolicy, ZeroPolicy
from rollgrad.policies.base import Policy
from rollgrad.policies.image_network import JoinedCNN, SmallCNN

CONTINUOUS = (NormalPolicyFixedStd, NormalPolicyLearnedStd, SquashedNormalPolicy)
"""The classes for Box actions, for `isinstance`."""
DISCRETE = (CategoricalPolicy,)
"""The classes for Discrete actions. A `FactoredPolicy` may have either kind of part, and is in
neither tuple: read the attributes `policy.CONTINUOUS` and `policy.DISCRETE`."""

__all__ = [
    "CONTINUOUS",
    "DISCRETE",
    "Capabilities",
    "CategoricalPolicy",
    "FactoredPolicy",
    "FeedForwardPolicy",
    "FrozenPolicy",
    "JoinedCNN",
    "NormalPolicyFixedStd",
    "NormalPolicyLearnedStd",
    "OpaquePolicy",
    "Policy",
    "PolicyLike",
    "RandomPolicy",
    "RecurrentPolicy",
    "SmallCNN",
    "SquashedNormalPolicy",
    "ZeroPolicy",
    "make_policies",
    "make_policy",
]
