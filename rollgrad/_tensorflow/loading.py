"""Loads TensorFlow in a worker, which needs graphs and nothing else. Importing this loads none."""

import concurrent.futures
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

_KERAS_ENTRY = "keras.src.optimizers"


@functools.cache
def in_worker() -> Any:
    """Returns TensorFlow, with one thread and no GPU."""

    def load() -> Any:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        with _without_keras():
            import tensorflow as tf

        # A worker has one core, and leaves any GPU to the parent.
        with contextlib.suppress(RuntimeError):  # An environment has started TensorFlow its way.
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(1)
            tf.config.set_visible_devices([], "GPU")
        return tf

    # In a thread, since a call that was cancelled in mid-import would leave half a TensorFlow.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(load).result()


@contextlib.contextmanager
def _without_keras() -> Iterator[None]:
    """TensorFlow loads Keras if it can. That takes a third of its time, and a graph needs none."""
    modules: dict[str, Any] = sys.modules
    with contextlib.ExitStack() as stack:
        if "keras" not in modules:
            modules[_KERAS_ENTRY] = None  # Python's way to make an import fail.
            stack.callback(modules.pop, _KERAS_ENTRY)
        yield
