"""For your own test suites: assertions about gradients, and environments with known episodes."""

import sys
from typing import TYPE_CHECKING

from rollgrad._support import lazy
from rollgrad.testing._scripted_envs import IdentityEnv, RevivingEnv, ScriptedEnv

if TYPE_CHECKING:
    from rollgrad.testing._assertions import GradientAssertions

__all__ = ["GradientAssertions", "IdentityEnv", "RevivingEnv", "ScriptedEnv"]

# Workers import the environments, and stay free of TensorFlow.
__getattr__ = lazy.exports(__name__, {"GradientAssertions": "._assertions"})

if "keras" in sys.modules:
    # Waiting would save little, and the caller's load_model needs the policies registered.
    import rollgrad.policies  # noqa: F401
