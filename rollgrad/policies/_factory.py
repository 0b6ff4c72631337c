"""`make_policy`: the built-in policy that fits a spec."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._agents.by_hand import EnvInterface
from rollgrad._spaces import spaces
from rollgrad._support import checks, trees
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec, SpaceEnum
from rollgrad.policies import _builtin, image_network
from rollgrad.policies.network_policy import NetworkPolicy

# Between bounds this many standard deviations apart, the far one only stands for infinity.
_FAR = 1e4


def make_policy(
    spec: Any,
    *,
    inputs: Sequence[str] | None = None,
    init_std: float = 1.0,
    fixed_std: bool = False,
    squash: bool = False,
    **options: Any,
) -> NetworkPolicy:
    """Returns a built policy whose head fits the action space.

    An image gets a `SmallCNN`, and images inside a Dict or Tuple a `JoinedCNN`. Where 0 is not
    inside a Box's bounds, the mean starts inside them.

    Args:
        spec: An `EnvSpec`, or an environment to make one from.
        inputs: The keys of a Dict observation that it sees; by default all. Critics see all.
        init_std: The standard deviation that continuous actions start from.
        fixed_std: Keep it there, in place of learning it.
        squash: For a Box: keep actions in bounds with a tanh, in place of clipping.
        **options: For the policy's class: `hidden_sizes`, `activation`, `network`, `recurrent`,
            `recurrent_size`, `layer_arguments`, and the head's own.
    """
    spec = spec if isinstance(spec, EnvSpec) else EnvSpec(spec)
    if inputs is not None:
        if not (inputs := checks.check_names("inputs", inputs)):
            raise ValueError("inputs must name at least one key. Leave it out for all of them.")
        spec = spec.seeing(inputs)
    space, size = spec.action_space, spec.total_sampled_act_dim
    if squash and spec.act_type is not SpaceEnum.box:
        raise ValueError(f"squash=True needs a Box action space, got {space}.")
    if fixed_std and not any(
        isinstance(x, gym_spaces.Box) for x in trees.leaves(spaces.as_tree(space))
    ):
        raise ValueError(f"fixed_std=True needs continuous actions, got {space}.")
    feature_shape = spec.convert_obs_gym_to_tf(spaces.example(spec.observation_space, 1)).shape[1:]
    if "network" not in options:
        options["network"] = image_network.network_for(spec)
    policy: NetworkPolicy
    if spec.act_type is SpaceEnum.discrete:
        policy = _builtin.CategoricalPolicy(size, **options)
    elif spec.act_type is not SpaceEnum.box:
        policy = _builtin.FactoredPolicy(space, init_std=init_std, **options)
    elif squash:
        bounds = {"low": space.low, "high": space.high}
        policy = _builtin.SquashedNormalPolicy(size, init_std, **bounds, **options)
    elif fixed_std:
        policy = _builtin.NormalPolicyFixedStd(size, init_std, **options)
    else:
        policy = _builtin.NormalPolicyLearnedStd(size, init_std, **options)
    for variable in policy.trainable_variables if fixed_std else ():
        if variable.name.startswith("log_std"):
            variable.trainable = False
    policy.inputs = spec.inputs
    policy.build_for(feature_shape)
    conversions = spec.numpy_conversions()
    sets_bias = {"bias_initializer", "use_bias", "activation"} & set(
        options.get("layer_arguments") or ()
    )
    if not (squash or sets_bias or conversions.converts_actions):
        starts = [_first_outputs(leaf, init_std) for leaf in trees.leaves(spaces.as_tree(space))]
        policy.output_layer.bias.assign(np.concatenate(starts).astype(policy.output_layer.dtype))
    if conversions.follow_from_spaces:
        policy.env_interface = EnvInterface(spec.observation_space, space)
    return policy


def make_policies(env: Any, **options: Any) -> dict[str, NetworkPolicy]:
    """Returns a policy for each role of a multi-agent batch. The options are `make_policy`'s."""
    if not isinstance(env, BatchEnv) or not env.roles:
        raise TypeError(
            f"make_policies takes a batch of a PettingZoo environment, got {env!r}. For one "
            "policy, call make_policy."
        )
    if len(env.roles) > 1 and options.get("network") is not None:
        raise ValueError(
            "All roles would share this network. Make each policy by itself, with "
            "make_policy(env.of_role(role), network=...)."
        )
    return {role: make_policy(env.of_role(role), **options) for role in env.roles}


def _first_outputs(leaf: Any, init_std: Any) -> np.ndarray:
    """Returns the output layer's biases for one part of the action."""
    if not isinstance(leaf, gym_spaces.Box):
        return np.zeros(spaces.flat_size(leaf))
    low, high = (bound.astype(np.float64).ravel() for bound in (leaf.low, leaf.high))
    std = float(np.max(init_std))
    margin = np.where(high - low > _FAR * std, 2 * std, (high - low) / 2)
    return np.where(low >= 0, low + margin, np.where(high <= 0, high - margin, 0.0))
