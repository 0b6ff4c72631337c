"""`make_batch_env`: a batch on any backend, from one description of an environment."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium import spaces

from rollgrad._batches.batch import BatchEnv
from rollgrad._batches.core import Core
from rollgrad._batches.description import Description, Request
from rollgrad._files.files import PathLike
from rollgrad._support import checks, seeding
from rollgrad._support.seeding import Seed
from rollgrad.batch_env import _backend_choice


def make_batch_env(
    env: Any,
    n_envs: int = 1,
    *,
    seed: Seed | None = None,
    backend: str = "serial",
    n_workers: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] = (),
    max_episode_steps: int | None = None,
    monitor_dir: PathLike | None = None,
    start_index: int = 0,
    reward_scale: float = 1.0,
    flatten_dict_observations: bool = False,
    on_nonfinite: str = "raise",
    timeout: float | None = None,
    max_restarts: int = 0,
    initializer: Callable[[], object] | None = None,
    address: str | None = None,
    roles: Mapping[Any, str] | None = None,
    world_state: bool = False,
) -> BatchEnv:
    """Makes a batch of `n_envs` copies of an environment.

    Args:
        env: An id, a class or a function that makes one environment. A PettingZoo environment,
            also named as `"module:parallel_env"` or `"module:env"`, gets a slot for each agent of
            each copy.
        n_envs: How many copies, at most a million.
        seed: Makes the sequence of resets and collections that name no seed repeatable.
        backend: `"serial"`, `"process"`, `"ray"`, `"envpool"` or `"tensorflow"`.
        n_workers: Processes, Ray actors or EnvPool threads. By default one for each core.
        env_kwargs: For the environment's constructor; with an id, all that `gym.make` takes. As
            there, the values are not copied, so the environments in one process share a list or
            an array. If they change one, pass a function that makes it anew for each:
            `lambda: Maze(position=[0])`.
        wrappers: Functions or classes that wrap one environment, innermost first.
        max_episode_steps: A time limit, in place of the registered one or any other `TimeLimit`.
        monitor_dir: Where each slot logs its episodes, in `0.monitor.csv`, `1.monitor.csv`, ...
        start_index: The first slot's number, for a batch that is one part of a larger job. It
            names the monitor files, and parts with one `seed` get streams of their own.
        reward_scale: What rewards are multiplied by. Monitors and evaluation report raw ones.
        flatten_dict_observations: Turn Dict observations into vectors, with choices one-hot.
            Other observations stay as they are.
        on_nonfinite: `"raise"`, `"warn"` or `"ignore"` at a NaN or infinite reward or observation.
        timeout: The seconds that workers may take over one call: a step, or a whole collection.
        max_restarts: How many times in all a worker that died is replaced.
        initializer: Runs in each worker before its environments are made.
        address: The Ray cluster to join. Without it, a local Ray is started if none is running.
        roles: For agents of a PettingZoo environment, their roles. By default that is an agent's
            name without a final underscore and digits.
        world_state: Give critics such a world's `state()` too.
    """
    # Here, because the wrappers build on this package.
    from rollgrad.wrappers import EpisodeMonitor, ScaleReward
    from rollgrad.wrappers.flatten_dict import FlattenDict

    checks.check_count("n_envs", n_envs)
    if max_episode_steps is not None:
        checks.check_count("max_episode_steps", max_episode_steps)
    checks.check_positive("reward_scale", reward_scale)
    if checks.check_count("start_index", start_index, minimum=0) and seed is not None:
        seed = (*seeding.as_tuple(seed), start_index)
    request = Request(env, dict(env_kwargs or {}), tuple(wrappers), max_episode_steps)
    hosting = _backend_choice.Hosting(
        backend=backend,
        n_envs=n_envs,
        seed=seed,
        n_workers=n_workers,
        timeout=timeout,
        max_restarts=max_restarts,
        initializer=initializer,
        address=address,
    )
    make_backend = functools.partial(_backend_choice.make_backend, request, hosting)
    description = Description(
        make_backend, can_repeat=True, request=request, roles=roles, world_state=world_state
    )
    batch = BatchEnv(Core(description, seed, on_nonfinite))
    with contextlib.ExitStack() as on_error:
        on_error.callback(batch.close)
        if flatten_dict_observations and isinstance(batch.observation_space, spaces.Dict):
            batch = FlattenDict(batch)
        if monitor_dir is not None:
            batch = EpisodeMonitor(batch, monitor_dir, start_index=start_index)
        if reward_scale != 1:
            batch = ScaleReward(batch, reward_scale)
        on_error.pop_all()
    return batch
