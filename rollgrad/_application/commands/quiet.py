"""Imports TensorFlow without its greeting."""

import contextlib
import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator


def import_tensorflow() -> None:
    """Its C++ code logs before it reads `TF_CPP_MIN_LOG_LEVEL`. Set that below 2 to see it all."""
    if "tensorflow" in sys.modules or os.environ.get("TF_CPP_MIN_LOG_LEVEL") not in ("2", "3"):
        return
    with _held_back_stderr(), warnings.catch_warnings(action="ignore"):
        tf = importlib.import_module("tensorflow")
        importlib.import_module("rollgrad.policies")
        tf.get_logger().setLevel("ERROR")
        tf.config.list_logical_devices()  # Looking for a GPU logs too.


@contextlib.contextmanager
def _held_back_stderr() -> Iterator[None]:
    """What the block writes to standard error is shown only if it fails."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
