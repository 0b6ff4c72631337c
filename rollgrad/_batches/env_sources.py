"""From an id, a class or a function to a factory of single environments."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from rollgrad._batches.backends import attributes, serial

Source = registration.EnvSpec | Callable[..., Any]
# What PettingZoo's modules call their factories.
MAKERS_OF_WORLDS = ("parallel_env", "env", "raw_env")


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """Makes one wrapped environment. It can be sent to a worker."""

    source: Source
    env_kwargs: Mapping[str, Any]
    wrappers: Sequence[Callable[[Any], Any]]
    max_episode_steps: int | None

    def __call__(self) -> Any:
        limit = self.max_episode_steps
        if isinstance(self.source, registration.EnvSpec):
            env = gym.make(self.source, max_episode_steps=limit, **self.env_kwargs)
        else:
            env = self.source(**self.env_kwargs)
            if limit is not None:
                env = _limit_steps(env, limit)
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env


def resolve(env: Any) -> Source:
    """Looks an id up in this process, so that workers need not have it registered."""
    if isinstance(env, str):
        return find_world(env) or find_spec(env)
    if isinstance(env, registration.EnvSpec) or serial.is_factory(env):
        return env
    raise TypeError(
        f"env must be an id, a class or a function that makes an environment, got {env!r}. "
        "For environments that already exist, call BatchEnv([env, ...])."
    )


def find_world(name: str) -> Callable[..., Any] | None:
    """Returns what makes the PettingZoo environment that `module:name` stands for, if any.

    The name is one of `MAKERS_OF_WORLDS`, a module that has one, or the environment's class. It may
    come from a run's file, so no other function is called.
    """
    module, _, last = name.rpartition(":")
    if not module or not last.isidentifier() or last in gym.registry:
        return None
    try:
        found = importlib.import_module(module)
        if hasattr(found, "__path__") and importlib.util.find_spec(f"{module}.{last}"):
            inner = vars(importlib.import_module(f"{module}.{last}"))
            return next((inner[each] for each in MAKERS_OF_WORLDS if each in inner), None)
    except ModuleNotFoundError as error:
        raise ValueError(f"Unknown environment id {name!r}: {error}. Install that.") from None
    maker = vars(found).get(last)
    is_class = isinstance(maker, type) and any(
        base.__module__.startswith("pettingzoo.") for base in maker.__mro__
    )
    return maker if is_class or (last in MAKERS_OF_WORLDS and callable(maker)) else None


def find_spec(env_id: str) -> registration.EnvSpec:
    """Returns the registration of an id, which may be `module:id` as in `gym.make`."""
    module, _, name = env_id.rpartition(":")
    has_atari = importlib.util.find_spec("ale_py") is not None
    try:
        if module:
            importlib.import_module(module)
        try:
            return registered(name)
        except gym.error.Error:
            if not has_atari:
                raise
            importlib.import_module("ale_py")  # Its ids have many forms, and come with it.
            return registered(name)
    except (gym.error.Error, ModuleNotFoundError) as error:
        cure = (
            "gym.pprint_registry() lists ids; import a module of your own first, as --import does"
        )
        cure += '; pip install ".[atari]" adds Atari' * (not has_atari)
        raise ValueError(f"Unknown environment id {env_id!r}: {error} ({cure}.)") from None


def registered(name: str) -> registration.EnvSpec:
    namespace, short_name, version = registration.parse_env_id(name)
    if version is None:
        version = registration.find_highest_version(namespace, short_name)
    return gym.spec(registration.get_env_id(namespace, short_name, version))


def for_workers(source: Source) -> Source:
    """Returns a source that a worker can use: what `__main__` defines goes by value."""
    entry_point = getattr(source, "entry_point", None)
    if isinstance(source, registration.EnvSpec) and str(entry_point).startswith("__main__:"):
        creator: Any = registration.load_env_creator(str(entry_point))
        return dataclasses.replace(source, entry_point=creator)
    return source


def _limit_steps(env: Any, limit: int) -> Any:
    if not isinstance(env, gym.Env):
        raise ValueError(
            f"max_episode_steps needs a Gymnasium environment, got {type(env).__name__}. "
            "Pass max_steps to the collector instead."
        )
    for layer in attributes.layers(env):
        if isinstance(layer, gym.wrappers.TimeLimit):
            # A factory's gym.make has put on the registered limit, and there is no other way to it.
            layer._max_episode_steps = sys.maxsize  # noqa: SLF001
    return gym.wrappers.TimeLimit(env, limit)
