"""The trainer, and what reads its runs back."""

from typing import TYPE_CHECKING

from rollgrad._core import lazy
from rollgrad.training._curves import plot_runs
from rollgrad.training.options import Options
from rollgrad.training.run_folder import find_snapshots
from rollgrad.training.saved_runs import SavedRun, load_run
from rollgrad.training.settings import Settings

if TYPE_CHECKING:
    from rollgrad.policies.onnx_export import export_policy
    from rollgrad.policies.policy_files import load_policy, save_policy
    from rollgrad.training.results import Progress, TrainingResult
    from rollgrad.training.trainer import train

__all__ = [
    "Options",
    "Progress",
    "SavedRun",
    "Settings",
    "TrainingResult",
    "export_policy",
    "find_snapshots",
    "load_policy",
    "load_run",
    "plot_runs",
    "save_policy",
    "train",
]

# The command reads this package's settings, and checks them, before it loads TensorFlow.
__getattr__ = lazy.exports(
    __name__,
    dict.fromkeys(("Progress", "TrainingResult"), ".results")
    | {"train": ".trainer"}
    | dict.fromkeys(("load_policy", "save_policy"), "rollgrad.policies.policy_files")
    | {"export_policy": "rollgrad.policies.onnx_export"},
)
