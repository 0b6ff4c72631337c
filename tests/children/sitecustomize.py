"""Every Python that a test starts runs this first; `conftest.py` sees to that.

Dozens of them load TensorFlow, so each second of that is a minute of the suite.
"""

import atexit
import gc
import sys


class WithoutUnused:
    """rollgrad needs none of these, yet TensorFlow and Keras import each that they find."""

    @staticmethod
    def find_spec(name, *_):
        if name in ("jax", "pandas", "scipy.signal"):
            raise ModuleNotFoundError(f"{__file__} hides {name}.", name=name)


sys.meta_path.insert(0, WithoutUnused)
# Collecting garbage among TensorFlow's objects, on import and exit, takes a third of a short run.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
