"""Every Python that a test starts runs this first; `conftest.py` sees to that.

Dozens of them load TensorFlow, so each second of that is a minute of the suite.
"""

import atexit
import gc
import sys


class WithoutExtras:
    """Only extras install these, yet TensorFlow and Keras import them wherever they find them."""

    @staticmethod
    def find_spec(name, *_):
        if name in ("jax", "pandas"):
            raise ModuleNotFoundError(f"{__file__} hides {name}.", name=name)


sys.meta_path.insert(0, WithoutExtras)
# Collecting garbage among TensorFlow's objects, on import and exit, takes a third of a short run.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
