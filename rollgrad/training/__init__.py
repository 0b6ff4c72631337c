"""The trainer, and what reads its runs back."""

import sys
from typing import TYPE_CHECKING

from rollgrad._runs.options import Options
from rollgrad._runs.run_folder import find_snapshots
from rollgrad._runs.saved_runs import SavedRun, load_run
from rollgrad._runs.settings import Settings
from rollgrad._support import lazy
from rollgrad.studies.curves import plot_runs

if TYPE_CHECKING:
    from rollgrad._exports.export import export_policy
    from rollgrad._runs.policy_files import load_policy, save_policy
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
    | dict.fromkeys(("load_policy", "save_policy"), "rollgrad._runs.policy_files")
    | {"export_policy": "rollgrad._exports.export"},
)

if "keras" in sys.modules:
    # Waiting would save little, and the caller's load_model needs the policies registered.
    import rollgrad.policies  # noqa: F401
