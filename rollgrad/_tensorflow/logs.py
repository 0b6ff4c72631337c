"""Keeps TensorFlow's and its converters' remarks from the user."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Converters use what is deprecated, and log a traceback for each operation that they lack."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in (tf.get_logger(), *map(logging.getLogger, ("absl", "tf2onnx"))):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
