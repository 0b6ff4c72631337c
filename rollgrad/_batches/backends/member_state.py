"""Reads and writes what lasts in one environment. These functions run where it lives."""

import collections
import contextlib
import copy
import enum
import operator
import pickle
import types
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rollgrad._batches.backends import attributes
from rollgrad._support import state
from rollgrad._support.state import State
from rollgrad._support.trees import Arrays

# A layer's name, and an attribute's name in it, such as `pay` or `config.pay`.
Place = tuple[str, str]

_INNERMOST = "environment"
# Of a larger attribute only a part is read, since a lent environment is read at each collection.
_MOST_BYTES, _N_SAMPLED = 2**22, 4096
_OF_MUJOCO = (
    *("opt.density", "opt.gravity", "opt.timestep", "opt.viscosity", "opt.wind"),
    *("actuator_ctrlrange", "actuator_gear", "body_inertia", "body_mass", "body_pos"),
    *("dof_armature", "dof_damping", "dof_frictionloss", "geom_friction", "geom_pos", "geom_size"),
    *("jnt_range", "jnt_stiffness"),
)
_NO_SETTINGS = (type, gym.Space, gym.envs.registration.EnvSpec)


class Fingerprint(NamedTuple):
    """A checksum of a value, and whether that covers all of it."""

    checksum: int
    is_whole: bool


def read(env: Any) -> State:
    """Returns the state of each wrapper, and the environment's own variables, by layer.

    The environment's numbers are left out, since they are mostly its episode, or handles.
    """
    found = {name: state.of(layer) for name, layer in _stateful_layers(env).items()}
    return {name: each for name, each in found.items() if state.flatten({name: each})}


def write(by_layer: State, env: Any) -> None:
    """Puts back what `read` gave, in the layers that both environments have."""
    for name, layer in _stateful_layers(env).items():
        if name in by_layer:
            state.restore(layer, by_layer[name])


def may_have_state(env: Any) -> bool:
    return bool(_stateful_layers(env))


@contextlib.contextmanager
def left_as_found(group: Any) -> Iterator[list[bool]]:
    """Undoes what the block does to the wrappers of a group's environments, as in a replay.

    It gives, for each slot, whether running statistics shape its observations, which then do not
    repeat.
    """
    slots = range(group.layout.n_slots)
    before, statistics = (group.apply(slots, each) for each in (read, read_statistics))
    yield [any(not name.startswith("return_rms") for name in each) for each in statistics]
    for slot, by_layer in enumerate(before):
        if by_layer:
            group.apply([slot], lambda env, by_layer=by_layer: write(by_layer, env))


def read_statistics(env: Any) -> Arrays:
    """Returns only the running statistics, such as `obs_rms/0/mean`, whichever layer has them."""
    return {key: np.array(getattr(owner, name)) for key, owner, name in _statistics(env)}


def write_statistics(statistics: Arrays, env: Any) -> None:
    for key, owner, name in _statistics(env):
        if (values := statistics.get(key)) is not None:
            is_sound = values.dtype.kind in "if" and np.isfinite(values).all()
            if not is_sound or values.size != np.size(getattr(owner, name)):
                raise ValueError(f"The running statistic {key} does not fit the environments.")
            # A NumPy float64 count would widen float32 means, as a Python number does not.
            setattr(owner, name, values.item() if name == "count" else values.copy())


def fingerprints(env: Any) -> tuple[list[Any], dict[Place, Fingerprint]]:
    """Returns where the episode stands, and a fingerprint of each attribute that is plain data."""
    found = {place: fingerprint(value) for place, value in _attributes_by_place(env).items()}
    return attributes.episode_mark(env), {place: x for place, x in found.items() if x is not None}


def copy_of(place: Place, env: Any) -> Any:
    """Returns an attribute that `fingerprints` named."""
    return copy.deepcopy(_attributes_by_place(env)[place])


def assign(place: Place, value: Any, env: Any) -> None:
    """Sets such an attribute, if the environment has its owner.

    One that was too large to copy comes as its `Fingerprint`, and must be there already.
    """
    holder, _, name = place[1].rpartition(".")
    if isinstance(env, attributes.ReadOnlyMember):
        setattr(env, name, value)  # It says why not.
    owner = named_layers(env).get(place[0])
    if place[1] in physics_of(owner):
        setattr(operator.attrgetter(holder)(owner), name, value)
        return
    owner = getattr(owner, "__dict__", {}).get(holder) if holder else owner
    if not hasattr(owner, "__dict__"):
        return
    if not isinstance(value, Fingerprint):
        vars(owner)[name] = copy.deepcopy(value)
    elif fingerprint(vars(owner).get(name)) != value:
        raise ValueError(
            f"The environments' {place[1]} has been changed, but at over {_MOST_BYTES >> 20} MiB "
            "it is not copied to new ones. Change it with set_attr, or in the environments' "
            "factory; or, to evaluate, pass an eval_env that has it."
        )


def named_layers(env: Any) -> dict[str, Any]:
    """Returns the environment and the wrappers that act on it by name, innermost first."""
    if isinstance(env, attributes.ReadOnlyMember):
        return {}
    *_, innermost = attributes.layers(env)
    return {_INNERMOST: innermost} | attributes.by_class_name(attributes.acting_wrappers(env))


def _stateful_layers(env: Any) -> dict[str, Any]:
    layers = named_layers(env)
    own = getattr(layers.pop(_INNERMOST, None), "__dict__", {})
    kept = {name: x for name, x in own.items() if state.is_variable(x) or state.are_moments(x)}
    return ({_INNERMOST: _Environment(**kept)} if kept else {}) | layers


class _Environment(types.SimpleNamespace):
    """Stands for an environment, with only those of its attributes that change in place."""


def _statistics(env: Any) -> Iterator[tuple[str, Any, str]]:
    """Yields each statistic's key, the object that holds it, and its name there."""
    n_seen = collections.Counter[str]()
    for layer in named_layers(env).values():
        for name, value in list(getattr(layer, "__dict__", {}).items()):
            if state.are_moments(value):
                prefix = f"{name}/{n_seen[name]}"
                n_seen[name] += 1
                yield from ((f"{prefix}/{part}", value, part) for part in state.MOMENTS)
                if name == "return_rms" and "discounted_reward" in vars(layer):
                    yield f"{prefix}/sum", layer, "discounted_reward"


def _attributes_by_place(env: Any) -> dict[Place, Any]:
    layers = named_layers(env).items()
    return {(name, path): x for name, layer in layers for path, x in attributes_of(layer)}


def attributes_of(layer: Any) -> Iterator[tuple[str, Any]]:
    """Yields a layer's attributes, and those of objects in it, such as a configuration."""
    for name, value in list(getattr(layer, "__dict__", {}).items()):
        if not hasattr(value, "__dict__") or isinstance(value, enum.Enum):
            yield name, value
        elif name not in ("env", "aec_env") and not isinstance(value, _NO_SETTINGS):
            is_data = not (callable(value) or state.is_variable(value) or state.are_moments(value))
            inside = list(vars(value).items()) if is_data else []
            yield from ((f"{name}.{inner}", each) for inner, each in inside)


def physics_of(layer: Any) -> dict[str, Any]:
    """Returns the usual settings of a MuJoCo `model`, which has no `__dict__` to show them."""
    if type(getattr(layer, "__dict__", {}).get("model")).__name__ != "MjModel":
        return {}
    return {f"model.{name}": operator.attrgetter(name)(layer.model) for name in _OF_MUJOCO}


def fingerprint(value: Any) -> Fingerprint | None:
    """Returns `None` unless it is plain data."""
    digest = _Digest()
    try:
        _PlainPickler(digest).dump(value)
    except (pickle.PicklingError, TypeError, RecursionError):
        return None
    except OverflowError:
        digest.is_whole = False
    return Fingerprint(digest.checksum, digest.is_whole)


class _Digest:
    """A file that keeps only the checksum of what it is given, and soon overflows."""

    checksum, n_bytes, is_whole = 0, 0, True

    def write(self, data: bytes) -> None:
        self.checksum, self.n_bytes = zlib.crc32(data, self.checksum), self.n_bytes + len(data)
        if self.n_bytes > _MOST_BYTES:
            raise OverflowError


class _PlainPickler(pickle.Pickler):
    """Takes Python's own values and containers, arrays and enums, and nothing else."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest)
        self._digest = digest

    def reducer_override(self, value: Any) -> Any:
        is_data = isinstance(value, np.ndarray | np.generic | np.dtype | enum.Enum | enum.EnumType)
        module = str(getattr(value, "__module__", "")).partition(".")[0]
        is_maker = callable(value) and module in ("numpy", "builtins")
        if not (is_data or is_maker):
            raise pickle.PicklingError
        if isinstance(value, np.ndarray) and value.nbytes > _MOST_BYTES:
            self._digest.is_whole = False
            return tuple, ((value.shape, value.flat[:: value.size // _N_SAMPLED + 1]),)
        return NotImplemented
