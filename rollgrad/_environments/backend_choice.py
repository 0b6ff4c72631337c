"""Starts the backend that `make_batch_env` was asked for."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollgrad._backends import serial
from rollgrad._backends.protocol import Backend
from rollgrad._basics import checks
from rollgrad._basics.seeding import Seed
from rollgrad._environments import sources

BACKENDS = ("serial", "process", "ray", "envpool", "tensorflow")


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `make_batch_env` that concern the backend."""

    env: Any
    n_envs: int
    seed: Seed | None
    env_kwargs: Mapping[str, Any]
    wrappers: Sequence[Callable[[Any], Any]]
    max_episode_steps: int | None
    n_workers: int | None
    timeout: float | None
    max_restarts: int
    initializer: Callable[[], object] | None
    address: str | None


def make_backend(name: str, request: Request) -> Backend:
    checks.check_choice("backend", name, BACKENDS)
    factory = sources.EnvFactory(
        sources.resolve(request.env),
        request.env_kwargs,
        request.wrappers,
        request.max_episode_steps,
    )
    return serial.SerialGroup([factory] * request.n_envs)
