"""Whether two ways to compute one function agree, as far as rounding lets them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# How far two runs of one network may differ, as a share of its largest output.
_ROUNDING = {tf.float32: 1e-4, tf.float16: 2e-2, tf.bfloat16: 1e-1}


def rounding_of(dtypes: Iterable[tf.DType]) -> float:
    """Returns how far two runs of a network in these dtypes may differ, as a share."""
    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    # A GPU's TensorFloat-32 products keep as few bits as float16 has.
    is_short = has_gpu and tf.config.experimental.tensor_float_32_execution_enabled()
    return max(_ROUNDING.get(each, 0) for each in {tf.float16 if is_short else tf.float32, *dtypes})


def are_close(expected: Sequence[Any], found: Sequence[Any], rounding: float) -> bool:
    """Compares lists of arrays. Whole numbers, infinities and NaNs must match exactly."""
    if len(expected) != len(found):
        return False
    for ours, theirs in zip(map(np.asarray, expected), map(np.asarray, found), strict=True):
        if ours.shape != theirs.shape:
            return False
        if ours.tobytes() != theirs.tobytes():
            if ours.dtype.kind in "biu":
                return False
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            # The size of a masked logit says nothing of the others' rounding.
            size = np.abs(ours, where=np.abs(ours) < 1e8, out=np.zeros_like(ours)).max(initial=1e-2)
            if not np.allclose(ours, theirs, rounding, rounding * size, equal_nan=True):
                return False
    return True
