"""A policy's variables: their names, their places in one vector, and putting them back."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._tensorflow.keras_layers import BOOKKEEPING

_CODE_OF_A_LAYER = ("call", "activation", "recurrent_activation", "activity_regularizer")
_LIBRARIES = ("keras.", "rollgrad.", "tensorflow.")


def trainable(policy: Any) -> list[Any]:
    """Returns a policy's trainable variables; a list of variables stands for itself."""
    found = policy if isinstance(policy, Sequence) else getattr(policy, "trainable_variables", ())
    if not found:
        raise ValueError(
            "The policy has no trainable_variables, so it has no gradient. Give a Keras model or a "
            "tf.Module with weights, and build it first: call it, or collect with it."
        )
    return list(found)


def names(variables: Sequence[Any], policy: Any = None) -> list[str]:
    """Names each variable by its place in the policy, or else by its own name. No two are equal."""
    places = _places(policy)
    short = [places.get(id(variable)) or _own_name(variable) for variable in variables]
    return [name if short.count(name) == 1 else f"{name} #{i}" for i, name in enumerate(short)]


def spans(policy: Any) -> dict[str, slice]:
    """Returns where each trainable variable stands in the flat vector, by name."""
    variables = trainable(policy)
    sizes = [math.prod(variable.shape) for variable in variables]
    ends = np.cumsum(sizes).tolist()
    return {
        name: slice(end - size, end)
        for name, size, end in zip(names(variables, policy), sizes, ends, strict=True)
    }


@contextlib.contextmanager
def restoring(variables: Sequence[Any]) -> Iterator[list[np.ndarray]]:
    """Yields the variables' values, and puts them back afterwards, after an error too."""
    saved = [np.array(variable.numpy()) for variable in variables]
    try:
        yield saved
    finally:
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(value)


def as_tf(variable: Any) -> Any:
    """Returns the `tf.Variable` that a Keras variable holds, or that it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def layers_in(model: Any) -> list[Any]:
    """Returns the Keras layers that an object holds at any depth, itself included, each once."""
    found: dict[int, Any] = {}
    waiting = [model]
    while waiting:
        value = waiting.pop()
        if id(value) in found:
            continue
        found[id(value)] = value
        if isinstance(value, list | tuple | dict):
            waiting += value.values() if isinstance(value, dict) else value
        elif value is model or isinstance(value, keras.Layer | tf.Module):
            waiting += getattr(value, "__dict__", {}).values()
    return [value for value in found.values() if isinstance(value, keras.Layer)]


def is_stock(layer: Any) -> bool:
    """Says whether a layer, apart from those in it, runs no code of the user's.

    Such code might read anything, so nothing short of running it shows whether it has changed.
    """
    parts = (type(layer), *map(vars(layer).get, _CODE_OF_A_LAYER))
    return not isinstance(layer, keras.layers.Lambda) and all(
        part is None or (getattr(part, "__module__", None) or "").startswith(_LIBRARIES)
        for part in parts
    )


def _own_name(variable: Any) -> str:
    if isinstance(variable, keras.Variable):
        return "/".join(variable.path.split("/")[-2:])
    return variable.name.removesuffix(":0")


def _places(policy: Any) -> dict[int, str]:
    """Returns the shortest way to each thing that it holds, such as `hidden_layers[0].kernel`."""
    if policy is None or isinstance(policy, Sequence):
        return {}
    places, waiting = {id(policy): ""}, collections.deque([policy])
    while waiting:
        owner = waiting.popleft()
        for step, value in _parts(owner):
            is_variable = isinstance(value, keras.Variable | tf.Variable)
            holds_more = isinstance(value, keras.Layer | tf.Module | list | tuple | Mapping)
            if (is_variable or holds_more) and id(value) not in places:
                places[id(value)] = (places[id(owner)] + step).removeprefix(".")
                waiting += [value] * (not is_variable)
    return places


def _parts(owner: Any) -> list[tuple[str, Any]]:
    if isinstance(owner, Mapping):
        return [(f"[{key!r}]", value) for key, value in owner.items()]
    if isinstance(owner, list | tuple):
        return [(f"[{index}]", value) for index, value in enumerate(owner)]
    if isinstance(owner, keras.Sequential | keras.Function):
        return [(f".layers[{index}]", layer) for index, layer in enumerate(owner.layers)]
    members = getattr(owner, "__dict__", {}).items()
    return [(f".{n.lstrip('_')}", value) for n, value in members if not n.startswith(BOOKKEEPING)]
