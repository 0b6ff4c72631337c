"""Runs `unroll` on each shard of a batch, and joins what they return."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollgrad._acting import blas, stages
from rollgrad._acting.plan import InOrder, Plan
from rollgrad._acting.unroll import Earlier, Executor, Standing, unroll
from rollgrad._batches import watching
from rollgrad._records.records import EpisodeBatch
from rollgrad._records.visits import Visited
from rollgrad.batch_env import BatchEnv

# Takes a shard, where that lives.
Job = Callable[[Any], Any]
# Runs a job on each shard. It also takes what makes the job again, for a new worker.
Runner = Callable[[Job, Callable[[], Job]], list[Any]]
MakeExecutor = Callable[[Any, Plan, Earlier | None], Executor]


class Share(NamedTuple):
    """What one shard has made of a collection.

    Attributes:
        batch: Its record; `None` if no episode fell to it.
        ended: The episodes that wrappers are told of.
        reports: Of the wrappers' stages.
        visited: A sample of the policy's inputs.
        lost: For each cause, how many open episodes were started afresh.
        standing: After a segment, that of its slots.
    """

    batch: EpisodeBatch | None
    ended: list[watching.EndedEpisode]
    reports: list[Any]
    visited: Any
    lost: dict[str, int]
    standing: Standing | None = None

    @staticmethod
    def of(executor: Executor, batch: EpisodeBatch | None, ended: list[Any]) -> "Share":
        batch = None if batch is None else executor.divided(batch)
        return Share(batch, ended, executor.reports(), executor.visited(), executor.lost)


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One try at a collection.

    Attributes:
        env: The batch.
        make_executor: Is called beside each shard.
        plan: What to run.
        runner: Sends jobs to the shards. Without one the executor stays here, and steps the whole
            backend as one shard.
        learn: Whether the wrappers take in the episodes.
        check: Takes each shard's `visited`. If it raises, no wrapper hears of the episodes.
        in_graph: Whether the executor is the graph's.
    """

    env: BatchEnv
    make_executor: MakeExecutor
    plan: Plan
    runner: Runner | None
    learn: bool = True
    check: Callable[[Sequence[Visited]], None] = lambda _: None
    in_graph: bool = False

    def episodes(self) -> EpisodeBatch:
        """Returns the plan's whole episodes, in order."""
        job = _WholeEpisodes(self.make_executor, self.plan)
        return self.in_order(self.finish(self.run(job, lambda: job)))

    def in_order(self, batch: EpisodeBatch) -> EpisodeBatch:
        if len(batch) == self.plan.n_episodes and (np.diff(batch.worlds) >= 0).all():
            return batch
        return batch[batch.worlds.argsort(kind="stable")[: self.plan.n_episodes]]

    def run(self, job: Job, again: Callable[[], Job]) -> list[Any]:
        with contextlib.nullcontext() if self.in_graph else blas.one_thread():
            return self.runner(job, again) if self.runner else [job(self.env.batch_core.backend)]

    def finish(self, shares: list[Share]) -> EpisodeBatch:
        """Lets the shares take effect, and joins their records. It empties the list."""
        self.check([share.visited for share in shares])
        ended = [episode for share in shares for episode in share.ended]
        stages.hand_in(self.env, [share.reports for share in shares], ended, learn=self.learn)
        batches = [share.batch for share in shares if share.batch is not None]
        shares.clear()  # So that no third copy of the observations is made.
        if len(batches) == 1:
            return batches[0]
        worlds = np.concatenate([batch.worlds for batch in batches])
        joined = EpisodeBatch.concatenate(batches)
        return dataclasses.replace(joined, worlds=worlds, n_ticks=self.plan.n_ticks)


def plain_runner(env: BatchEnv) -> Runner:
    return lambda job, _: env.batch_core.backend.run(job)


@dataclasses.dataclass(frozen=True)
class _WholeEpisodes:
    make_executor: MakeExecutor
    plan: Plan

    def __call__(self, shard: Any) -> Share:
        executor = self.make_executor(shard, self.plan, None)
        starts = InOrder(self.plan, executor.layout)
        if starts.are_used_up:
            return Share.of(executor, None, [])
        return Share.of(executor, *unroll(executor, starts, self.plan))
