"""For your own test suites: assertions about gradients, and environments with known episodes."""

from rollgrad._application.testing.assertions import GradientAssertions
from rollgrad._application.testing.scripted_envs import IdentityEnv, RevivingEnv, ScriptedEnv

__all__ = ["GradientAssertions", "IdentityEnv", "RevivingEnv", "ScriptedEnv"]
