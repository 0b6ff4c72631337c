"""Starts the backend that `make_batch_env` was asked for."""

import dataclasses
from collections.abc import Callable

from gymnasium.envs import registration

from rollgrad._batches import env_sources
from rollgrad._batches.backends import envpool_group, local
from rollgrad._batches.backends.protocol import Backend
from rollgrad._batches.description import Request
from rollgrad._support import checks, seeding
from rollgrad._support.seeding import Seed
from rollgrad._workers import pool, process_transport, ray_transport

BACKENDS = ("serial", "process", "ray", "envpool", "tensorflow")

# The arguments that only some backends can honour. `n_workers` changes no result, so all take it.
_SUPPORTED_BY = {
    "wrappers": ("serial", "process", "ray"),
    "timeout": ("process", "ray"),
    "max_restarts": ("process", "ray"),
    "initializer": ("process", "ray"),
    "address": ("ray",),
}


@dataclasses.dataclass(frozen=True)
class Hosting:
    """The arguments of `make_batch_env` that say where the environments run, and how many."""

    backend: str
    n_envs: int
    seed: Seed | None
    n_workers: int | None
    timeout: float | None
    max_restarts: int
    initializer: Callable[[], object] | None
    address: str | None


def make_backend(request: Request, hosting: Hosting) -> Backend:
    name = hosting.backend
    _check(request, hosting)
    request = _with_keywords_of_gym_make(name, request)
    if name == "envpool":
        return _make_envpool(request, hosting)
    if name == "tensorflow":
        from rollgrad.native_envs import group  # Only this backend needs TensorFlow.

        return group.make(
            request.env, hosting.n_envs, request.env_kwargs, request.max_episode_steps
        )
    source = env_sources.resolve(request.env)
    if name != "serial":
        source = env_sources.for_workers(source)
    factories = hosting.n_envs * [
        env_sources.EnvFactory(
            source, request.env_kwargs, request.wrappers, request.max_episode_steps
        )
    ]
    if name == "serial":
        return local.make_group(factories)
    is_ray = name == "ray"
    return pool.WorkerPool(
        ray_transport.RayTransport(hosting.address)
        if is_ray
        else process_transport.ProcessTransport(),
        factories,
        n_workers=hosting.n_workers,
        timeout=hosting.timeout,
        max_restarts=hosting.max_restarts,
        initializer=hosting.initializer,
        seed=hosting.seed,
    )


def _check(request: Request, hosting: Hosting) -> None:
    name, given = hosting.backend, vars(request) | vars(hosting)
    checks.check_choice("backend", name, BACKENDS)
    checks.check_count("max_restarts", hosting.max_restarts, minimum=0)
    if hosting.n_workers is not None:
        checks.check_count("n_workers", hosting.n_workers)
    if hosting.timeout is not None:
        checks.check_positive("timeout", hosting.timeout)
    for argument, backends in _SUPPORTED_BY.items():
        if given[argument] and name not in backends:
            raise ValueError(
                f"backend={name!r} cannot honour {argument}; only {', '.join(backends)} can. "
                "Leave it out, or change the backend."
            )


def _with_keywords_of_gym_make(name: str, request: Request) -> Request:
    """Takes what `gym.make` would keep for itself out of an id's `env_kwargs`."""
    if not isinstance(request.env, str | registration.EnvSpec):
        return request
    env_kwargs, limit = dict(request.env_kwargs), request.max_episode_steps
    if name in ("envpool", "tensorflow"):
        env_kwargs.pop("disable_env_checker", None)  # These have no checker.
    if (given := env_kwargs.pop("max_episode_steps", None)) is not None:
        if limit not in (None, given):
            raise ValueError(
                f"max_episode_steps is {limit}, but {given} in env_kwargs. Give it only once."
            )
        # As in gym.make, -1 stands for no limit.
        limit = checks.check_count("max_episode_steps", given, minimum=-1 if given == -1 else 1)
        if limit == -1 and name in ("envpool", "tensorflow"):
            limit = envpool_group.NO_LIMIT
    return dataclasses.replace(request, env_kwargs=env_kwargs, max_episode_steps=limit)


def _make_envpool(request: Request, hosting: Hosting) -> Backend:
    if not isinstance(request.env, str):
        raise ValueError(f'backend="envpool" takes one of its own ids, got {request.env!r}.')
    options = dict(request.env_kwargs)
    if request.max_episode_steps is not None:
        options["max_episode_steps"] = request.max_episode_steps
    if hosting.n_workers is not None:
        options["num_threads"] = hosting.n_workers
    seeds = seeding.reset_seeds(seeding.SeedStream(hosting.seed).draw(), range(hosting.n_envs))
    return envpool_group.EnvPoolGroup(request.env, seeds, options)
