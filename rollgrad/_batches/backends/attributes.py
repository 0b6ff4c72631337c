"""Reaching through an environment's wrappers. These functions run where the environment lives."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym

# Wrappers, by name: those that `gym.make` puts on, and those that only watch the episodes.
ADDED_BY_GYM = frozenset({"OrderEnforcing", "PassiveEnvChecker", "TimeLimit"})
OBSERVERS = frozenset(
    {"HumanRendering", "Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"}
)


def get_attr(env: Any, name: str) -> Any:
    """Returns the attribute of the outermost layer that has it."""
    for layer in layers(env):
        if hasattr(layer, name):
            return getattr(layer, name)
    raise AttributeError(f"Neither {env} nor anything that it wraps has an attribute {name!r}.")


def has_attr(env: Any, name: str) -> bool:
    return any(hasattr(layer, name) for layer in layers(env))


def has_method(env: Any, name: str) -> bool:
    return any(callable(getattr(layer, name, None)) for layer in layers(env))


def check_settable(env: Any, name: str) -> None:
    """Raises for a name that nothing would read, such as a misspelt one."""
    if not (has_attr(env, name) or isinstance(env, ReadOnlyMember)):
        *_, innermost = layers(env)
        raise AttributeError(
            f"No layer of {type(innermost).__name__} has an attribute {name!r}, so setting it "
            "would do nothing. Check its spelling, or give it a first value in the constructor."
        )


def set_attr(env: Any, name: str, value: Any) -> None:
    """Sets the attribute on the layer that defines it, or else on the innermost environment."""
    *wrappers, innermost = layers(env)
    owners = [layer for layer in wrappers if _defines(layer, name)]
    if hasattr(innermost, name) or not owners:
        owners.append(innermost)
    if len(owners) > 1:
        names = " and ".join(type(owner).__name__ for owner in owners)
        raise AttributeError(
            f"{names} each define {name!r}, so it is unclear which to set. "
            "Rename one, or give the one you mean a method and call it with env_method."
        )
    setattr(owners[0], name, value)


def name_set_by(function: Any) -> str | None:
    """Returns the attribute's name if `function` is a partial of `set_attr`."""
    return function.keywords["name"] if getattr(function, "func", None) is set_attr else None


def method_called_by(function: Any) -> str | None:
    """Returns the method's name if `function` is a partial of `call_method`."""
    return function.keywords["name"] if getattr(function, "func", None) is call_method else None


def episode_mark(env: Any) -> list[Any]:
    """Returns what Gymnasium's layers note of an episode: its seed, and its steps so far."""
    if not isinstance(env, gym.Env):
        return []
    names = ("_np_random_seed", "_elapsed_steps")
    return [vars(layer).get(name) for layer in layers(env) for name in names]


def call_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return get_attr(env, name)(*args, **kwargs)


def is_wrapped(env: Any, wrapper_class: type) -> bool:
    return any(isinstance(layer, wrapper_class) for layer in list(layers(env))[:-1])


def is_wrapped_by_name(env: Any, module: str, name: str) -> bool:
    """Says whether a wrapper of this class is around it, without importing the module."""
    wrapper_class = getattr(sys.modules.get(module), name, None)
    return wrapper_class is not None and is_wrapped(env, wrapper_class)


class RemoteMember:
    """Stands in for an environment in a worker: reads, sets and calls what is asked of it."""

    def __init__(self, apply: Callable[[Callable[[Any], Any]], list[Any]]) -> None:
        vars(self)["_ask"] = lambda function: apply(function)[0]  # Any other name goes there.

    @property
    def unwrapped(self) -> "RemoteMember":
        # Attributes are found through any wrappers as it is, and a copy would ignore changes.
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_method, value = self._ask(functools.partial(_peek, name=name))
        if not is_method:
            return value
        return lambda *args, **kwargs: self._ask(
            functools.partial(call_method, name=name, args=args, kwargs=kwargs)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask(functools.partial(set_attr, name=name, value=value))


class ReadOnlyMember:
    """Stands in for a member that its vector environment hides: it has the shared attributes.

    Args:
        vector_env: The vector environment.
        **own: Those of the member's own attributes that can be reached all the same.
    """

    def __init__(self, vector_env: Any, **own: Any) -> None:
        vars(self).update(own, _vector_env=vector_env)

    def __repr__(self) -> str:
        return f"this member of {type(self._vector_env).__name__}, which hides its members,"

    def __getattr__(self, name: str) -> Any:
        if name in ("env", "unwrapped") or callable(value := getattr(self._vector_env, name)):
            raise AttributeError(name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"Cannot set {name!r} on one member of {type(self._vector_env).__name__}. Set it "
            "through the vector environment, or when it is made."
        )


def _peek(env: Any, name: str) -> tuple[bool, Any]:
    value = get_attr(env, name)
    return (True, None) if inspect.ismethod(value) else (False, value)


def layers(env: Any) -> Iterator[Any]:
    """Yields an environment's wrappers from the outside in, and then the environment itself."""
    yield env
    innermost = getattr(env, "unwrapped", env)
    if innermost is not env:
        # PettingZoo's conversion to the parallel API calls what it wraps `aec_env`.
        names = [name for name in ("env", "aec_env") if name in getattr(env, "__dict__", ())]
        yield from layers(getattr(env, names[0] if names else "env", innermost))


def acting_wrappers(env: Any) -> list[Any]:
    """Returns the wrappers, innermost first, but for observers and those that `gym.make` adds."""
    *wrappers, _ = layers(env)
    left_out = ADDED_BY_GYM | OBSERVERS
    return [each for each in reversed(wrappers) if type(each).__name__ not in left_out]


def by_class_name(wrappers: Iterable[Any]) -> dict[str, Any]:
    """Returns the wrappers by their names in a run's files. A second of one class gets a `+`."""
    named = {}
    for wrapper in wrappers:
        name = type(wrapper).__name__
        while name in named:
            name += "+"
        named[name] = wrapper
    return named


def _defines(wrapper: Any, name: str) -> bool:
    # gym.Wrapper's own properties only pass on what the wrapped environment has.
    in_class = hasattr(type(wrapper), name) and not hasattr(gym.Wrapper, name)
    return in_class or name in vars(wrapper)
