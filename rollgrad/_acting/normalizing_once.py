"""Keeps a policy that holds its own statistics from acting on normalised observations."""

from rollgrad._tracing import protocols
from rollgrad._tracing.protocols import PolicyLike
from rollgrad.batch_env import BatchEnv
from rollgrad.wrappers import Normalize


def check(policy: PolicyLike, env: BatchEnv) -> None:
    """Raises if both the policy and the batch would normalise the observations."""
    changes = any(
        isinstance(x, Normalize) and x.may_change_observations for x in env.batch_wrappers
    )
    if changes and protocols.capabilities_of(policy).normalizes:
        raise ValueError(
            "This policy normalises raw observations itself, as a loaded one does, and the batch's "
            "Normalize would do so a second time. Use the batch without it, or with "
            "Normalize(env, observations=False). To resume its run, pass a new policy, made as the "
            "first one was."
        )
