"""Batches of environments in which an ended episode never comes back to life."""

from rollgrad._basics.errors import (
    NonFiniteError,
    WorkerDiedError,
    WorkerError,
    WorkerTimeoutError,
)
from rollgrad._environments.batch import BatchEnv, Transition
from rollgrad._environments.factory import make_batch_env

__all__ = [
    "BatchEnv",
    "NonFiniteError",
    "Transition",
    "WorkerDiedError",
    "WorkerError",
    "WorkerTimeoutError",
    "make_batch_env",
]
