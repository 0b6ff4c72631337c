"""How a batch's environments were made, in a form that a file can hold."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from rollgrad._core import recipes
from rollgrad._core.recipes import Recipe
from rollgrad.batch_env.backends import attributes

# They only watch the episodes.
OBSERVERS = frozenset(
    {"HumanRendering", "Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"}
)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Attributes:
    env_id: As `make_batch_env` takes it.
    env_kwargs: For `gym.make`. A value that is no literal is `...`.
    wrappers: Of one environment, innermost first.
    """

    env_id: str
    env_kwargs: Mapping[str, Any]
    wrappers: tuple[Recipe, ...]


def of_request(
    env: Any, env_kwargs: Mapping[str, Any], wrappers: Sequence[Any], max_episode_steps: int | None
) -> Origin | None:
    """Returns what the arguments of `make_batch_env` tell, unless they hold a function."""
    calls = [x if isinstance(x, functools.partial) else functools.partial(x) for x in wrappers]
    if not isinstance(env, str) or not all(_is_wrapper_class(x.func) and not x.args for x in calls):
        return None
    limit = {} if max_episode_steps is None else {"max_episode_steps": max_episode_steps}
    return _origin(env, {**env_kwargs, **limit}, [Recipe.of(x.func, (), x.keywords) for x in calls])


def of_environment(env: Any) -> Origin | None:
    """Returns what the `spec` of an environment from `gym.make` tells. It runs where that lives."""
    spec = getattr(env, "spec", None)
    if not isinstance(env, gym.Env) or not isinstance(spec, gym.envs.registration.EnvSpec):
        return None
    bare = dataclasses.replace(spec, kwargs={}, max_episode_steps=None)
    registered = gym.registry.get(spec.id, bare)
    kwargs = {
        name: value
        for name, value in spec.kwargs.items()
        if name not in registered.kwargs or repr(value) != repr(registered.kwargs[name])
    }
    if spec.max_episode_steps not in (None, registered.max_episode_steps):
        kwargs["max_episode_steps"] = spec.max_episode_steps
    kinds = {type(layer).__name__: type(layer) for layer in attributes.layers(env)}
    n_registered = len(registered.additional_wrappers) if spec.id in gym.registry else 0
    added = spec.additional_wrappers[n_registered:]
    return _origin(spec.id, kwargs, [_recipe(kinds[each.name], each.kwargs) for each in added])


def _origin(env_id: str, kwargs: Mapping[str, Any], wrappers: list[Recipe]) -> Origin:
    kept = {name: _if_literal(value) for name, value in kwargs.items() if name != "render_mode"}
    return Origin(env_id, kept, tuple(each for each in wrappers if each.name not in OBSERVERS))


def _recipe(kind: type, recorded: Mapping[str, Any] | None) -> Recipe:
    """Gymnasium knows the arguments of only those wrappers that record them."""
    names = set(list(inspect.signature(kind).parameters)[1:])
    if not names:
        return Recipe.of(kind)
    if recorded is not None and recorded.keys() <= names:
        return Recipe.of(kind, (), recorded)
    return Recipe.of(kind, (...,))


def _is_wrapper_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, gym.Wrapper)


def _if_literal(value: Any) -> Any:
    try:
        return value if len(recipes.literal(value)) <= recipes.MAX_LENGTH else ...
    except (TypeError, RecursionError):
        return ...
