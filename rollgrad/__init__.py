"""Exact policy gradients on TensorFlow, at the speed of the environments.

Modules load at first use, so `import rollgrad` does not import TensorFlow.
"""

import importlib
import os
import sys
from types import ModuleType

# ONNX Runtime reads this once, when it loads, and otherwise queues events for upload. Every worker
# and job imports this package before it. If the user's program did not, the rest can be stopped.
if "ORT_DISABLE_TELEMETRY" not in os.environ:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].disable_telemetry_events()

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
