"""Pickling for the messages of a single step, which are small and many."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np


def dumps_step(message: Any) -> bytes:
    """Pickles arrays and NumPy's numbers more cheaply than their own `__reduce__` does."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    except Exception:
        return cloudpickle.dumps(message)  # An `info` holds a class from a notebook, say.
    return file.getvalue()


def _reduce_array(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biuf":
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))


class _Pickler(pickle.Pickler):
    dispatch_table = {  # noqa: RUF012
        np.ndarray: _reduce_array,
        np.float64: lambda value: (np.float64, (float(value),)),
        np.float32: lambda value: (np.float32, (float(value),)),
        np.int64: lambda value: (np.int64, (int(value),)),
    }
