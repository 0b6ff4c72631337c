"""The worlds and groups of `[T, N]` tensors: where they come from, and sums over them."""

import functools
from typing import Any

import tensorflow as tf

from rollgrad._records import worlds as numpy_masks
from rollgrad._records.worlds import Labels
from rollgrad.rl_utils import time_major

_CASTS = ("Cast", "Identity", "StopGradient")
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def carried_by(masks: Any, worlds: Any = None, groups: Any = None) -> Labels:
    """Returns the given labels; for one that is not given, any that the masks carry.

    In a graph they follow casts and slices, which are found from the tensor back to the masks.
    """
    found = numpy_masks.carried_by(masks, worlds, groups)
    if hasattr(masks, "labels") or not tf.is_symbolic_tensor(masks) or masks.shape.rank != 2:
        return found
    operation = masks.op
    if operation.type not in (*_CASTS, "StridedSlice"):
        return found
    inherited = carried_by(operation.inputs[0])
    if operation.type == "StridedSlice":
        inherited = Labels(*map(functools.partial(_sliced, operation), inherited))
    return found.filled_from(inherited)


def sums_within(name: str, labels: Any, values: tf.Tensor) -> tf.Tensor:
    """Returns for each column of `[T, N]` values the sum of all the columns with its label."""
    names, index = tf.unique(time_major.read_per_episode(name, labels, values, tf.int64))
    sums = tf.math.unsorted_segment_sum(tf.transpose(values), index, tf.size(names))
    return tf.transpose(tf.gather(sums, index))


def sums_in_groups(groups: Any, values: tf.Tensor) -> tf.Tensor:
    """Returns the sums over each column's group; without groups, over all the columns."""
    if groups is None:
        return tf.reduce_sum(values, axis=1, keepdims=True)
    return sums_within("groups", groups, values)


def _sliced(operation: tf.Operation, labels: Any) -> tf.Tensor | None:
    if labels is None:
        return None
    source, *bounds = operation.inputs
    flags = {name: operation.get_attr(name) for name in _SLICE_MASKS}
    taken = tf.strided_slice(tf.broadcast_to(labels, tf.shape(source)), *bounds, **flags)
    return tf.reduce_max(taken, axis=0)
