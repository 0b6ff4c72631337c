"""Putting operations on gradient tapes, and keeping them off, faster than the public calls do."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import record


def with_gradient(
    inputs: Sequence[tf.Tensor],
    forward: Callable[[Sequence[Any]], list[Any]],
    backward: Callable[[Sequence[Any], Sequence[Any]], list[Any]],
) -> list[tf.Tensor]:
    """Returns `forward(inputs)`, new tensors whose gradient is `backward(inputs, upstream)`."""
    if not inputs:
        return forward(())
    if tf.executing_eagerly():
        # This is what tf.custom_gradient does, in a millisecond less.
        with paused():
            outputs = forward(inputs)
        record.record_operation("rollgrad", outputs, list(inputs), lambda *up: backward(inputs, up))
        return outputs

    @tf.custom_gradient
    def call(*values: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        outputs = forward([tf.stop_gradient(each) for each in values])
        return outputs, lambda *upstream: backward(values, upstream)

    return call(*inputs)


def paused() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which no tape records, inside a graph too."""
    return record.stop_recording()


def any_is_open() -> bool:
    return record.could_possibly_record()


def any_watches(tensor: tf.Tensor) -> bool:
    """Says whether an open tape would record an operation on this tensor."""
    return record.should_record_backprop([tensor])


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Leaves any graph that is being traced, and lets tapes record, which `init_scope` stops."""
    with tf.init_scope():
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        try:
            yield
        finally:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()
