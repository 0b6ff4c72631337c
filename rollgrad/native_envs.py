"""Environments written in TensorFlow, for `make_batch_env(..., backend="tensorflow")`."""

from rollgrad._models.native.classic_control import (
    Acrobot,
    CartPole,
    MountainCar,
    MountainCarContinuous,
    Pendulum,
)
from rollgrad._models.native.protocol import NativeEnv

__all__ = ["Acrobot", "CartPole", "MountainCar", "MountainCarContinuous", "NativeEnv", "Pendulum"]
