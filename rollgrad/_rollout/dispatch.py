"""Runs the rollout loop on a batch's groups and joins what they return."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollgrad._core.records import EpisodeBatch
from rollgrad._core.visits import Rows
from rollgrad._rollout import blas, loop, stages
from rollgrad._rollout.actors import Actor
from rollgrad._rollout.schedule import Plan
from rollgrad.batch_env import BatchEnv

Job = Callable[[Any], Any]
# Stands in for `backend.run`. It also takes what makes the job again, for a new worker.
Runner = Callable[[Job, Callable[[], Job]], list[Any]]
# Takes the rows that each group's actor visited. If it raises, no wrapper hears of the episodes.
Check = Callable[[Sequence[Rows]], None]


class Share(NamedTuple):
    episodes: np.ndarray
    batch: EpisodeBatch | None
    reports: list[Any]
    visited: Rows


@dataclasses.dataclass(frozen=True)
class _Job:
    layers: stages.Layers
    actor: Actor
    plan: Plan

    def __call__(self, group: Any) -> Share:
        around = stages.Stages(group, self.layers)
        batch = loop.run_episodes(around.top, self.actor, self.plan)
        episodes = self.plan.episodes_of(group.layout)
        visited = () if batch is None else self.actor.visited(len(episodes) / self.plan.n_episodes)
        return Share(episodes, batch, around.report(), visited)


def roll_out(
    env: BatchEnv,
    actor: Actor,
    plan: Plan,
    *,
    runner: Runner | None,
    learn: bool,
    check: Check | None = None,
) -> EpisodeBatch:
    """Returns the plan's episodes in order.

    Args:
        env: The batch.
        actor: Chooses the actions.
        plan: What to run.
        runner: Sends the actor to the environments. Without one it stays here, and each step goes
            to them.
        learn: Whether wrappers may update their statistics afterwards.
        check: It may refuse the episodes.
    """
    job = _Job(stages.Layers.of(env, plan.use_action_masks), actor, plan)
    with blas.one_thread():
        results = runner(job, lambda: job) if runner else [job(env.batch_core.backend)]
    episodes, batches, reports, visited = zip(*results, strict=True)
    del results
    if check is not None:
        check(visited)
    stages.hand_in(env, reports, learn=learn)
    if len(batches) == 1 and len(batches[0]) == plan.n_episodes:
        return batches[0]
    joined = EpisodeBatch.concatenate([batch for batch in batches if batch is not None])
    del batches  # So that no third copy of the observations is made.
    numbers = np.concatenate(episodes)
    joined = dataclasses.replace(joined, worlds=numbers // env.batch_layout.world_size)
    is_in_order = np.array_equal(numbers, np.arange(plan.n_episodes))
    return joined if is_in_order else joined[np.argsort(numbers)[: plan.n_episodes]]


def plain_runner(env: BatchEnv) -> Runner:
    return lambda job, _: env.batch_core.backend.run(job)
