"""A quick summary of a policy's attributes, which changes when any of them does."""

import dataclasses
import functools
import types
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._tensorflow import keras_layers
from rollgrad._tracing.protocols import AGENT

_PLAIN = frozenset({bool, int, float, str, type(None)})
_IGNORED = keras_layers.VOLATILE | {"_deterministic", AGENT}
_MOST_ITEMS = 1024


def take(policy: Any) -> list[Any]:
    """Returns plain values as they are, and the identity of all else. It keeps nothing alive."""
    marks: list[Any] = []
    seen = {id(policy)}
    waiting: list[Any] = [_attributes(policy)]
    while waiting:
        for value in waiting.pop():
            kind = value.__class__  # Not its type: TensorFlow wraps containers in proxies.
            if kind in _PLAIN:
                marks.append(value)
                continue
            is_container, is_array, is_part = _sort(kind)
            if is_container:
                marks.append(len(value))
                if 0 < len(value) <= _MOST_ITEMS and id(value) not in seen:
                    seen.add(id(value))
                    waiting.append(value.values() if isinstance(value, dict) else value)
            elif is_array and value.size <= _MOST_ITEMS:
                marks.append(value.tobytes())
            else:
                marks.append(id(value))
                if is_part and id(value) not in seen:
                    seen.add(id(value))
                    waiting.append(_attributes(value))
    return marks


@functools.lru_cache(1024)
def _sort(kind: type) -> tuple[bool, bool, bool]:
    """Says whether its values are containers, arrays, or parts whose attributes count."""
    is_layer = issubclass(kind, keras.Layer | tf.Module | types.SimpleNamespace)
    return (
        issubclass(kind, list | tuple | dict),
        issubclass(kind, np.ndarray | np.generic),
        is_layer or dataclasses.is_dataclass(kind),
    )


def _attributes(value: Any) -> list[Any]:
    return [each for name, each in getattr(value, "__dict__", {}).items() if name not in _IGNORED]
