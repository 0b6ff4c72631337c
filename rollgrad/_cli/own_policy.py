"""`--policy=module:Class`: a new policy of the user's own class."""

import inspect
from collections.abc import Sequence
from typing import Any

from rollgrad._support.recipes import Recipe

_SPEC = ("spec", "env_spec", "env")
_ACTION_SIZE = (
    *("n_actions", "num_actions", "action_size", "action_dim", "act_dim"),
    *("action_space_size", "n_outputs", "output_size"),
)
_FEATURE_SIZE = ("n_features", "observation_size", "observation_dim", "obs_dim")


def find(recipe: Recipe) -> Any:
    import keras

    return recipe.find(keras.Model)


def make(recipe: Recipe, env: Any, inputs: Sequence[str] = ()) -> Any:
    """Returns a new policy. Parameters with names such as `spec` or `n_actions` are filled in."""
    from rollgrad._tracing.protocols import inputs_of
    from rollgrad.env_spec import EnvSpec
    from rollgrad.policies import Policy

    kind = find(recipe)
    spec = EnvSpec(env).seeing(inputs_of(kind) or inputs or None)
    if not (hasattr(kind, "get_dist") or hasattr(kind, "get_dist_and_state")):
        raise ValueError(f"{recipe.name} has no get_dist. Make it a subclass of policies.Policy.")
    known = {"observation_space": spec.feature_space, "action_space": spec.action_space}
    known |= dict.fromkeys(_SPEC, spec)
    known |= dict.fromkeys(_ACTION_SIZE, spec.total_sampled_act_dim)
    known |= dict.fromkeys(_FEATURE_SIZE, spec.total_obs_dim)
    signature = inspect.signature(kind.__init__)
    try:
        given = signature.bind_partial(None, *recipe.args, **recipe.kwargs).arguments
        filled = {name: known[name] for name in signature.parameters.keys() & known - given.keys()}
        signature.bind(None, *recipe.args, **recipe.kwargs, **filled)
    except TypeError as error:
        raise ValueError(
            f"--policy={recipe} cannot be made: {error}. Give arguments, as in --policy="
            f"'{recipe.module}:{recipe.name}(width=32)'. Parameters named spec, observation_space, "
            "action_space, n_actions or n_features are filled in."
        ) from None
    policy = kind(*recipe.args, **recipe.kwargs, **filled)
    # No other class has its file keep them.
    if inputs and isinstance(policy, Policy) and policy.inputs is None:
        policy.inputs = tuple(inputs)
    check_inputs(policy, inputs)
    return policy


def check_inputs(policy: Any, named: Sequence[str]) -> None:
    """Raises if `--policy_inputs` names other keys than the policy sees."""
    from rollgrad._tracing.protocols import inputs_of

    if named and set(named) != set(own := inputs_of(policy) or ()):
        raise ValueError(
            f"--policy_inputs names {', '.join(named)}, but this {type(policy).__name__} sees "
            f"{', '.join(map(str, own)) or 'all keys'}. Leave the flag out, or use another policy."
        )


def check_is(policy: Any, recipe: Recipe) -> None:
    """Raises unless a saved policy has the class and the arguments that the flag names."""
    if type(policy).__name__ != recipe.name:
        raise ValueError(f"The run's policy is a {type(policy).__name__}, not a {recipe.name}.")
    config = policy.get_config()
    names = list(inspect.signature(type(policy).__init__).parameters)[1:]
    for name, value in (*zip(names, recipe.args, strict=False), *recipe.kwargs.items()):
        if isinstance(config.get(name), int | float | str) and config[name] != value:
            raise ValueError(f"The run's policy has {name}={config[name]!r}, not {value!r}.")
