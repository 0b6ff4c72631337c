"""Runs the rollout loop on a batch's groups and joins what they return."""

import dataclasses
from typing import Any

import numpy as np

from rollgrad._core.records import EpisodeBatch
from rollgrad._rollout import blas, loop, stages
from rollgrad._rollout.actors import Actor
from rollgrad._rollout.schedule import Plan
from rollgrad.batch_env import BatchEnv


@dataclasses.dataclass(frozen=True)
class _Job:
    layers: stages.Layers
    actor: Actor
    plan: Plan

    def __call__(self, group: Any) -> tuple[np.ndarray, EpisodeBatch | None, list[Any]]:
        around = stages.Stages(group, self.layers)
        batch = loop.run_episodes(around.top, self.actor, self.plan)
        return self.plan.episodes_of(group.layout), batch, around.report()


def roll_out(
    env: BatchEnv, actor: Actor, plan: Plan, *, in_workers: bool, learn: bool
) -> EpisodeBatch:
    """Returns the plan's episodes in order.

    Args:
        env: The batch.
        actor: Chooses the actions.
        plan: What to run.
        in_workers: Send the actor to the environments, if the wrappers can go too. Otherwise
            it stays here, and each step goes to them.
        learn: Whether wrappers may update their statistics afterwards.
    """
    job = _Job(stages.Layers.of(env, plan.use_action_masks), actor, plan)
    backend = env.batch_core.backend
    with blas.one_thread():
        results = backend.run(job) if in_workers and can_travel(env) else [job(backend)]
    episodes, batches, reports = zip(*results, strict=True)
    del results
    stages.hand_in(env, reports, learn=learn)
    if len(batches) == 1 and len(batches[0]) == plan.n_episodes:
        return batches[0]
    joined = EpisodeBatch.concatenate([batch for batch in batches if batch is not None])
    del batches  # So that no third copy of the observations is made.
    numbers = np.concatenate(episodes)
    joined = dataclasses.replace(joined, worlds=numbers // env.batch_layout.world_size)
    return joined[np.argsort(numbers)[: plan.n_episodes]]


def can_travel(env: BatchEnv) -> bool:
    return all(each.runs_in_workers for each in env.batch_wrappers)
