"""The parent's side of a team's collection: it tells the wrappers, and joins the records."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._acting import jobs, stages
from rollgrad._acting.teams.executor import HAS_MASK
from rollgrad._acting.teams.team import N_TURNS, Team
from rollgrad._batches import watching
from rollgrad._records.records import EpisodeBatch
from rollgrad._records.visits import Visited
from rollgrad.batch_env import BatchEnv


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeamAttempt(jobs.Attempt):
    """Gives a record for each side, or `None` where its first member has had no seat.

    Attributes:
        team: The policies.
        views: For each side, the batch as its policies see it.
        learns: For each member, whether its wrappers take in its episodes.
        checks: For each member, what `check` is for a single policy.
    """

    team: Team
    views: Sequence[BatchEnv]
    learns: Sequence[bool]
    checks: Sequence[Callable[[Sequence[Visited]], None]]

    def in_order(self, batch: Any) -> Any:
        size, ordered = self.env.batch_layout.world_size, []
        for each in batch:
            numbers = () if each is None else each.worlds * size + each.slots % size
            order = np.argsort(numbers)[: np.count_nonzero(np.less(numbers, self.plan.n_episodes))]
            is_so = each is None or each.packed is None or np.array_equal(order, range(len(each)))
            ordered.append(each if is_so else each[order])
        return ordered

    def finish(self, shares: list[jobs.Share]) -> Any:
        for index, check in enumerate(self.checks):
            check([share.visited[index] for share in shares])
        for index, member in enumerate(self.team.members):
            reports = [share.reports[-1][index] for share in shares]
            stages.absorb(self.views[member.side], reports, learn=self.learns[index])
        self._tell([episode for share in shares for episode in share.ended])
        by_shard: list[Any] = [share.batch for share in shares if share.batch is not None]
        shares.clear()
        return [_joined([x for x in each if x is not None]) for each in zip(*by_shard, strict=True)]

    def _tell(self, ended: list[watching.EndedEpisode]) -> None:
        """A wrapper that only watches hears of all agents, and any other of those of its role."""
        ended = [each._replace(length=each.info[N_TURNS]) for each in ended]
        watching.tell([each for each in self.env.batch_wrappers if not each.has_stage], ended)
        size = self.env.batch_layout.world_size
        for side, view in zip(self.team.sides, self.views, strict=True):
            own = [each for each in ended if each.slot % size in side.seats] * self.learns[
                side.pool[0]
            ]
            watching.tell([each for each in view.batch_wrappers if each.has_stage], own)


def _joined(parts: list[EpisodeBatch]) -> EpisodeBatch | None:
    steps = next((each.packed for each in parts if each.packed is not None), None)
    if steps is None:
        return parts[0] if parts else None
    parts = [x if x.packed else dataclasses.replace(x, packed=steps[:0]) for x in parts]
    batch = parts[0] if len(parts) == 1 else EpisodeBatch.concatenate(parts)
    extras = dict(batch.packed.extras)
    masks = batch.packed.action_masks if extras.pop(HAS_MASK).any() else None
    steps = dataclasses.replace(batch.packed, action_masks=masks, extras=extras)
    return dataclasses.replace(
        batch, packed=steps, worlds=np.concatenate([x.worlds for x in parts])
    )
