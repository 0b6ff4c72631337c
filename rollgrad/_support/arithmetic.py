"""Operations on a NumPy array or a tensor alike, so that a wrapper's formula is written once.

TensorFlow is loaded only by a caller that brings a tensor.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np


def rescale(values: Any, shift: Any, gain: Any, low: Any, high: Any) -> Any:
    """Returns `(values - shift) * gain` within `low` and `high`: every normaliser's formula.

    It is float64, since in float32 a large mean would swallow what varies around it.
    """
    return clip((cast(values, np.float64) - shift) * gain, low, high)


def clip(values: Any, low: Any, high: Any) -> Any:
    library = _library_of(values)
    return library.minimum(library.maximum(values, low), high)  # Quicker than np.clip.


def cast(values: Any, dtype: Any) -> Any:
    library = _library_of(values)
    return values.astype(dtype, copy=False) if library is np else library.cast(values, dtype)


def where(condition: Any, yes: Any, no: Any) -> Any:
    return _library_of(yes).where(condition, yes, no)


def cos(values: Any) -> Any:
    return _library_of(values).cos(values)


def reshape_rows(values: Any, shape: Sequence[int]) -> Any:
    """Gives each row, along the first axis, this shape."""
    library = _library_of(values)
    if library is np:
        return values.reshape(len(values), *shape)
    return library.reshape(values, (-1, *shape))


def join_columns(parts: Sequence[Any]) -> Any:
    library = _library_of(parts[0])
    return np.concatenate(parts, 1) if library is np else library.concat(parts, 1)


def _library_of(values: Any) -> Any:
    if type(values) is np.ndarray or isinstance(values, np.ndarray | np.generic):
        return np
    import tensorflow as tf

    return tf
