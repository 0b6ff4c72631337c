"""Seeds for TensorFlow's samplers, which follow a collection's own."""

import contextvars

import numpy as np

# Set by the collector, so that a policy called inside an opaque function follows its seed.
sampling_generator: contextvars.ContextVar[np.random.Generator | None] = contextvars.ContextVar(
    "sampling_generator", default=None
)


def draw_seed(generator: np.random.Generator) -> np.ndarray:
    """Returns a seed for TensorFlow's stateless samplers."""
    return generator.integers(2**31 - 1, size=2, dtype=np.int32)
