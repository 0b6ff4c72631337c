"""Reaching through an environment's wrappers. These functions run where the environment lives."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym


def get_attr(env: Any, name: str) -> Any:
    """Returns the attribute of the outermost layer that has it."""
    for layer in _layers(env):
        if hasattr(layer, name):
            return getattr(layer, name)
    raise AttributeError(f"Neither {env} nor anything that it wraps has an attribute {name!r}.")


def set_attr(env: Any, name: str, value: Any) -> None:
    """Sets the attribute on the layer that defines it, or else on the innermost environment."""
    layers = list(_layers(env))
    owners = [layer for layer in layers[:-1] if _defines(layer, name)]
    if hasattr(layers[-1], name) or not owners:
        owners.append(layers[-1])
    if len(owners) > 1:
        names = " and ".join(type(owner).__name__ for owner in owners)
        raise AttributeError(
            f"{names} each define {name!r}, so it is unclear which to set. "
            "Rename one, or give the one you mean a method and call it with env_method."
        )
    setattr(owners[0], name, value)


def call_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return get_attr(env, name)(*args, **kwargs)


def is_wrapped(env: Any, wrapper_class: type) -> bool:
    return any(isinstance(layer, wrapper_class) for layer in list(_layers(env))[:-1])


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if getattr(env, "unwrapped", env) is not env and hasattr(env, "env"):
        yield from _layers(env.env)


def _defines(wrapper: Any, name: str) -> bool:
    # gym.Wrapper's own properties only pass on what the wrapped environment has.
    in_class = hasattr(type(wrapper), name) and not hasattr(gym.Wrapper, name)
    return in_class or name in vars(wrapper)
