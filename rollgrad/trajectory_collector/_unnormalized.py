"""Where a batch's observations have yet to be normalised, for a policy with its own statistics."""

from rollgrad._agents import agent as agents
from rollgrad._batches import watching
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.wrappers import Normalize


def depth_in(env: BatchEnv) -> int | None:
    """Returns how many stages lie inside the first normaliser of observations, if there is one."""
    for depth, each in enumerate(watching.with_stages(env)):
        if isinstance(each, Normalize) and not each.keeps_observations:
            return depth
    return None


def spec_at(depth: int | None, env: BatchEnv, spec: EnvSpec) -> EnvSpec:
    """Returns the spec of those observations, which names the wrappers that they have passed."""
    if depth is None:
        return agents.naming_parts(env, spec)
    if not spec.numpy_conversions().follow_from_spaces:
        raise ValueError(
            f"Observations from before Normalize cannot pass a {type(spec).__name__}, which was "
            "made for normalised ones. Convert in the policy's get_dist, or leave Normalize out."
        )
    inner = watching.behind_stages(env, depth)
    return agents.naming_parts(inner, EnvSpec(inner))
