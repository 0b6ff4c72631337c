"""Exact policy gradients on TensorFlow, at the speed of the environments.

Modules load at first use, so `import rollgrad` does not import TensorFlow.
"""

import importlib
from types import ModuleType

__version__ = "0.1.0"

__all__ = [
    "adapters",
    "batch_env",
    "datasets",
    "env_spec",
    "evaluation",
    "gradient_checks",
    "landscapes",
    "learners",
    "native_envs",
    "objectives",
    "param_utils",
    "policies",
    "rl_utils",
    "studies",
    "testing",
    "training",
    "trajectory_batch_stats",
    "trajectory_collector",
    "video",
    "wrappers",
]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
