"""Policies of the user's own in a Keras config: their arguments, and finding their classes."""

import json
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._spaces import space_config
from rollgrad._support import recipes
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec

_MARK = "rollgrad argument: "
_BASES = (
    keras.Layer,
    keras.initializers.Initializer,
    keras.regularizers.Regularizer,
    keras.constraints.Constraint,
)


def encode(value: Any) -> Any:
    """Returns a constructor's argument that Keras would refuse to store, as text."""
    if isinstance(value, np.generic):
        return value.item()
    stored: dict[str, Any]
    try:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            stored = {"array": value.tolist(), "dtype": value.dtype.name}
        elif isinstance(value, gym_spaces.Space):
            stored = {"space": space_config.to_config(value)}
        elif type(value) is EnvSpec or isinstance(value, BatchEnv):
            both = value.observation_space, value.action_space
            stored = {"spec": list(map(space_config.to_config, both))}
        elif isinstance(value, _BASES):
            with warnings.catch_warnings(action="ignore"):  # Of a lambda, which loading refuses.
                stored = {"keras": keras.saving.serialize_keras_object(value)}
        else:
            return value
        return _MARK + json.dumps(stored)
    except (AttributeError, TypeError, ValueError, NotImplementedError, OSError):
        return value  # No file can hold it, as saving will say.


def decode(value: Any) -> Any:
    """The inverse of `encode`, but a batch comes back as its `EnvSpec`."""
    if not (isinstance(value, str) and value.startswith(_MARK)):
        return value
    stored = json.loads(value.removeprefix(_MARK))
    if "array" in stored:
        return np.array(stored["array"], stored["dtype"])
    if "keras" in stored:
        return keras.saving.deserialize_keras_object(stored["keras"], find(stored, {})[0])
    if "space" in stored:
        return space_config.from_config(stored["space"])
    observed, acted = map(space_config.from_config, stored["spec"])
    return EnvSpec(types.SimpleNamespace(observation_space=observed, action_space=acted))


def find(config: Any, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """Returns `given` with the imported classes that a config names; and what is still missing.

    It imports nothing. The missing are pairs of a module, empty for a function, and a name.
    """
    found, missing = dict(given), []
    for module, name, registered in _named(config):
        if registered in found or keras.saving.get_registered_object(registered) is not None:
            continue
        if kind := given.get(name) or recipes.imported_subclass(module, name, *_BASES):
            found[registered] = kind
        else:
            missing.append((module, name))
    return found, missing


def _named(config: Any) -> Iterator[tuple[str, str, str]]:
    """Yields the module, the name and the registered name of all that Keras does not define."""
    waiting = [config]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, str) and value.startswith(_MARK + '{"keras"'):
            waiting.append(json.loads(value.removeprefix(_MARK)))
        elif isinstance(value, dict):
            waiting += value.values()
            module, name = str(value.get("module") or ""), value.get("class_name")
            if value.get("module", "") is None and value.get("registered_name"):
                module = "__main__"  # Keras stores no name for the running script.
            if not isinstance(name, str) or module.partition(".")[0] in ("", "keras"):
                continue
            if name != "function":
                yield module, name, str(value.get("registered_name") or name)
            elif not hasattr(keras.activations, function := str(value.get("config"))):
                yield "", function.rpartition(">")[2], function
