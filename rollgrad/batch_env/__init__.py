"""Batches of environments in which an ended episode never comes back to life."""

from rollgrad._batches.batch import BatchEnv
from rollgrad._batches.stepping import Transition
from rollgrad._support.errors import (
    NonFiniteError,
    WorkerDiedError,
    WorkerError,
    WorkerTimeoutError,
)
from rollgrad.batch_env._factory import make_batch_env

__all__ = [
    "BatchEnv",
    "NonFiniteError",
    "Transition",
    "WorkerDiedError",
    "WorkerError",
    "WorkerTimeoutError",
    "make_batch_env",
]
