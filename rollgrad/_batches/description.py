"""How a batch's environments were made, and so how to make them again.

In memory a description holds live objects, such as a lambda. It has two written forms: `Texts`,
which a resumed run is compared with, and an `Origin`, which `load_run` makes a batch from.
"""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs import registration

from rollgrad._batches import env_sources
from rollgrad._batches.backends import attributes
from rollgrad._batches.backends.protocol import Backend
from rollgrad._support import recipes, value_texts
from rollgrad._support.recipes import Recipe
from rollgrad._support.value_texts import text_of

# One kind of environment. By the name of a part: its text, or a text for each of its arguments.
# What is unknown is absent, and so is where the environments run and how many they are.
Texts = dict[str, Any]

_MOST_ASKED = 64
_LIMIT = "max_episode_steps"
_NO_PART_OF_TASK = ("render_mode", "disable_env_checker")


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments that the environments were made from, as `make_batch_env` names them."""

    env: Any
    env_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    max_episode_steps: int | None = None


@dataclasses.dataclass(frozen=True)
class Origin:
    """A request that a file can hold. `...` marks each value that is missing from it.

    Attributes:
        env_id: As `make_batch_env` takes it.
        env_kwargs: For `gym.make`.
        wrappers: Of one environment, innermost first.
    """

    env_id: str
    env_kwargs: Mapping[str, Any]
    wrappers: tuple[Recipe, ...]


@dataclasses.dataclass
class Description:
    """How to make a batch's environments.

    Attributes:
        make_backend: Makes the backend, with its environments.
        can_repeat: Whether a second call would make other environments, and not take the same.
        request: What the environments were made from, if all have the same.
        known_texts: What `texts` gives, once that is known.
        roles: For some agents, their role.
        world_state: Whether critics get each world's `state()`.
    """

    make_backend: Callable[[], Backend]
    can_repeat: bool = False
    request: Request | None = None
    known_texts: list[Texts] | None = None
    roles: Mapping[Any, str] | None = None
    world_state: bool = False

    @property
    def says_all(self) -> bool:
        """Whether an id and wrapper classes made the environments, and no function or caller."""
        return self.request is not None and _origin_of_request(self.request) is not None

    def texts(self, backend: Backend) -> list[Texts]:
        """Returns each kind of environment among the slots, as it was when first asked."""
        if self.known_texts is None:
            requested = {} if self.request is None else _texts_of_request(self.request)
            ask = functools.partial(_texts_of_environment, requested=requested)
            n_slots = 1 if self.request else backend.layout.n_slots
            slots = np.linspace(0, n_slots - 1, min(n_slots, _MOST_ASKED), dtype=int).tolist()
            self.known_texts = distinct(backend.apply(slots, ask))
        return self.known_texts

    def origin(self, backend: Backend) -> Origin | None:
        """Returns how `make_batch_env` makes all the environments, if they have one id."""
        if found := self.request and _origin_of_request(self.request):
            return found
        slots = range(min(backend.layout.n_slots, _MOST_ASKED))
        first, *others = distinct(backend.apply(slots, _origin_of_environment))
        return None if others else first


def distinct(values: Iterable[Any]) -> list[Any]:
    """Returns each value once, in order. They need not be hashable."""
    listed = list(values)
    return [each for index, each in enumerate(listed) if each not in listed[:index]]


def _texts_of_request(request: Request) -> Texts:
    """Returns what the arguments tell. Where an environment tells the same part, that counts."""
    source, arguments = request.env, dict(request.env_kwargs)
    if request.max_episode_steps is not None:
        arguments[_LIMIT] = request.max_episode_steps
    while isinstance(source, functools.partial):
        by_place = {f"#{place}": each for place, each in enumerate(source.args, 1)}
        arguments = by_place | source.keywords | arguments
        source = source.func
    if isinstance(source, str | registration.EnvSpec):
        found = _of_id(source if isinstance(source, str) else source.id, arguments)
    elif isinstance(source, type):
        found = {"environment": source.__name__, "argument": _texts(arguments)}
    else:
        found = {"factory": text_of(source), "factory's argument": _texts(arguments)}
    for wrapper in request.wrappers:
        if isinstance(wrapper, functools.partial) and isinstance(wrapper.func, type):
            found[f"{wrapper.func.__name__}'s given argument"] = _texts(wrapper.keywords)
        elif isinstance(wrapper, type):
            found[f"{wrapper.__name__}'s given argument"] = {}
    makers = [each for each in request.wrappers if isinstance(each, types.FunctionType)]
    return found | ({"wrapping function": text_of(makers)} if makers else {})


def _texts_of_environment(env: Any, requested: Texts) -> Texts:
    """Adds what an environment tells of itself. It runs where that lives."""
    if isinstance(env, attributes.ReadOnlyMember):
        return requested
    *layers, innermost = attributes.layers(env)
    found = {"environment": type(innermost).__name__} | requested
    if isinstance(spec := getattr(innermost, "spec", None), registration.EnvSpec):
        found = {name: text for name, text in found.items() if not name.startswith("factory")}
        found |= _of_id(spec.id, {**spec.kwargs, _LIMIT: _limit_of(layers)})
    wrappers, are_recorded = attributes.acting_wrappers(env), True
    for name, wrapper in attributes.by_class_name(wrappers).items():
        recorded = vars(wrapper).get("_saved_kwargs")
        parameters = list(inspect.signature(type(wrapper)).parameters)[1:]
        if recorded is not None and recorded.keys() <= set(parameters):
            found.pop(f"{type(wrapper).__name__}'s given argument", None)
            found[f"{name}'s argument"] = _texts(recorded)
        elif parameters:
            are_recorded = False
    idle = {f"{name}'s given argument" for name in attributes.OBSERVERS}
    idle |= {"wrapping function"} if are_recorded else set()
    found = {name: text for name, text in found.items() if name not in idle}
    return {"wrappers": ", ".join(type(each).__name__ for each in wrappers) or "none", **found}


def texts_of_origin(stored: Origin) -> Texts:
    """Returns as much as a policy's file tells."""
    found = _of_id(stored.env_id, stored.env_kwargs)
    if any(value is ... for value in stored.env_kwargs.values()):
        del found["argument"]
    names = [each.name for each in stored.wrappers if each.name not in attributes.ADDED_BY_GYM]
    if any(each.name == "TimeLimit" for each in stored.wrappers):
        found.pop("argument", None)
    # A registration may bring wrappers of its own, which an origin leaves out.
    spec = gym.registry.get(found["environment"])
    own = [each.name for each in spec.additional_wrappers] if spec else []
    return found | {"wrappers": ", ".join([*own, *names]) or "none"}


def arguments_of(kind: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Returns, by name, those arguments of a wrapper that differ from their defaults."""
    signature = inspect.signature(kind.__init__)  # type: ignore[misc]
    try:
        given = signature.bind(None, *args, **kwargs).arguments
    except TypeError:  # The constructor is about to say why.
        return {}
    defaults = {name: text_of(each.default) for name, each in signature.parameters.items()}
    texts = _texts(dict(list(given.items())[2:]))
    return {name: text for name, text in texts.items() if text != defaults[name]}


def differences(before: Texts, now: Texts) -> Iterator[tuple[str, str, str]]:
    """Yields the name and the two values of each part that both know, and that differs."""
    for name in sorted(before.keys() & now.keys(), key=["environment", *now].index):
        old, new = before[name], now[name]
        if isinstance(old, dict) and isinstance(new, dict):
            for key in old | new:
                texts = (str(each.get(key, "its default")) for each in (old, new))
                yield from differences(*({f"{name} {key}": text} for text in texts))
        elif old != new and value_texts.can_be_compared(str(old)):
            yield name, str(old), str(new)


def _of_id(env_id: str, arguments: Mapping[str, Any]) -> Texts:
    """Returns an id and its arguments as texts that are equal however they were asked for."""
    name = env_id.rpartition(":")[2]
    try:
        spec = env_sources.registered(name)
    except gym.error.Error:  # One of EnvPool's own, or one that a worker has only been sent.
        spec = registration.EnvSpec(name)
        spec.id = env_id if name in env_sources.MAKERS_OF_WORLDS else spec.id
    given = {_LIMIT: spec.max_episode_steps, **spec.kwargs, **arguments}
    if given[_LIMIT] in (None, -1):
        del given[_LIMIT]
    return {"environment": spec.id, "argument": _texts(given)}


def _limit_of(layers: Sequence[Any]) -> int | None:
    """Returns the time limit that they were made with, whatever has been set since."""
    limits = [
        vars(each)["_saved_kwargs"][_LIMIT]
        for each in layers
        if isinstance(each, gym.wrappers.TimeLimit) and vars(each)[f"_{_LIMIT}"] != sys.maxsize
    ]
    return min(limits, default=None)


def _texts(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {str(k): text_of(v) for k, v in arguments.items() if k not in _NO_PART_OF_TASK}


def _origin_of_request(request: Request) -> Origin | None:
    """Returns what the arguments of `make_batch_env` tell, unless they hold a function."""
    env, env_kwargs, wrappers, limit = vars(request).values()
    calls = [x if isinstance(x, functools.partial) else functools.partial(x) for x in wrappers]
    if not isinstance(env, str) or not all(_is_wrapper_class(x.func) and not x.args for x in calls):
        return None
    kwargs = {**env_kwargs, **({} if limit is None else {_LIMIT: limit})}
    return _origin(env, kwargs, [Recipe.of(x.func, (), x.keywords) for x in calls])


def _origin_of_environment(env: Any) -> Origin | None:
    """Returns what the `spec` of an environment from `gym.make` tells. It runs where that lives."""
    spec = getattr(env, "spec", None)
    if not isinstance(env, gym.Env) or not isinstance(spec, registration.EnvSpec):
        return None
    bare = dataclasses.replace(spec, kwargs={}, max_episode_steps=None)
    registered = gym.registry.get(spec.id, bare)
    kwargs = {
        name: value
        for name, value in spec.kwargs.items()
        if name not in registered.kwargs or repr(value) != repr(registered.kwargs[name])
    }
    if spec.max_episode_steps not in (None, registered.max_episode_steps):
        kwargs[_LIMIT] = spec.max_episode_steps
    kinds = {type(layer).__name__: type(layer) for layer in attributes.layers(env)}
    n_registered = len(registered.additional_wrappers) if spec.id in gym.registry else 0
    added = spec.additional_wrappers[n_registered:]
    return _origin(spec.id, kwargs, [_recipe(kinds[each.name], each.kwargs) for each in added])


def _origin(env_id: str, kwargs: Mapping[str, Any], wrappers: list[Recipe]) -> Origin:
    kept = {name: _if_literal(value) for name, value in kwargs.items() if name != "render_mode"}
    acting = tuple(each for each in wrappers if each.name not in attributes.OBSERVERS)
    return Origin(env_id, kept, acting)


def _recipe(kind: type, recorded: Mapping[str, Any] | None) -> Recipe:
    """Returns a wrapper's recipe, with `...` if Gymnasium has not recorded its arguments."""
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
