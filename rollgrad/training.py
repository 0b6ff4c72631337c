"""The trainer, and what reads its runs back."""

from rollgrad._application.training.options import Options
from rollgrad._application.training.saved_runs import SavedRun, load_run
from rollgrad._application.training.settings import Settings
from rollgrad._application.training.trainer import Progress, TrainingResult, train
from rollgrad._research.runs.curves import plot_runs
from rollgrad._research.runs.policy_files import load_policy, save_policy

__all__ = [
    "Options",
    "Progress",
    "SavedRun",
    "Settings",
    "TrainingResult",
    "load_policy",
    "load_run",
    "plot_runs",
    "save_policy",
    "train",
]
