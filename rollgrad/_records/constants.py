"""The arrays of a collection that no gradient reaches."""

from typing import Any

import numpy as np


class Constant(np.ndarray):
    """A NumPy array with a tensor's `.numpy()`, so that it serves both habits."""

    def numpy(self) -> np.ndarray:
        """Returns the values as a plain array."""
        return self.view(np.ndarray)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A full reduction gives a number, as it does for a plain array.
        return array[()] if return_scalar else array.view(type(self))
