"""The parent's side of segments: calls each group's stream, and keeps what can bring it back."""

import dataclasses
import functools
import uuid
from typing import Any

import numpy as np

from rollgrad._core import trees
from rollgrad._core.records import EpisodeBatch
from rollgrad._rollout import blas, dispatch, stages
from rollgrad._rollout.actors import Actor
from rollgrad._rollout.schedule import Plan
from rollgrad._rollout.streams import Counts, Segment, Standing, Stream
from rollgrad.batch_env import BatchEnv

# An episode that is older, or whose batch's actions since its start take more, is not replayed.
MOST_STEPS_REPLAYED = 30_000
MOST_BYTES_REPLAYED = 2**26
_KEY = "stream"
_DONE, _NEEDS_STANDING = "done", "needs standing"


@dataclasses.dataclass(frozen=True)
class _Job:
    """Attributes:
    before: The name that the last call left on the streams, if they are known to be there.
    after: The name that this one leaves.
    saved: The standing and the actions, for a group that has no stream of that name.
    """

    layers: stages.Layers
    actor: Actor
    plan: Plan
    n_steps: int
    before: str | None
    after: str
    saved: tuple[Standing, tuple[np.ndarray, ...]] | None

    def __call__(self, group: Any, kept: dict[str, Any] | None = None) -> Segment | str:
        kept = group.kept if kept is None else kept
        name, stream = kept.get(_KEY, ("", None))
        if name == self.after:
            return _DONE
        kept.pop(_KEY, None)
        if name == self.before:
            stream.go_on(self.layers)
        elif self.saved is None:
            return _NEEDS_STANDING
        else:
            stream = Stream(group, self.layers, self.plan)
            if self.saved[0]:
                stream.restore(self.plan, *self.saved)
        segment = stream.run(self.actor, self.plan, self.n_steps)
        kept[_KEY] = self.after, stream
        return segment


class Segments:
    """Attributes:
    standing: Of all the slots, after the latest call; empty before the first.
    """

    def __init__(self, saved: Standing | None = None) -> None:
        """Takes what `saved` gave."""
        self.standing = dict(saved or {})
        self._actions = [self.standing.pop("actions")] if saved else []
        self._name: str | None = None
        self._kept: dict[str, Any] = {}  # For a stream that runs here, whatever the backend.

    def saved(self) -> Standing:
        return {**self.standing, "actions": _joined(self._actions)} if self.standing else {}

    def run(
        self,
        env: BatchEnv,
        actor: Actor,
        plan: Plan,
        n_steps: int,
        *,
        runner: dispatch.Runner | None,
        learn: bool,
        check: dispatch.Check,
    ) -> tuple[EpisodeBatch, dict[str, int]]:
        """Also returns, for each cause, how many open episodes were started afresh."""
        layers, after = stages.Layers.of(env, plan.use_action_masks), uuid.uuid4().hex
        # If this call fails, nobody knows how far the streams got.
        before, self._name = self._name, None
        job = functools.partial(_Job, layers, actor, plan, n_steps, before, after)
        standing, blocks = self.standing, self._actions

        def from_scratch() -> _Job:
            return job((standing, _joined(blocks)))

        answers: list[Any] = []
        while not answers or not all(isinstance(each, Segment) for each in answers):
            call = from_scratch() if answers or before is None else job(None)
            with blas.one_thread():
                new = (
                    runner(call, from_scratch)
                    if runner
                    else [call(env.batch_core.backend, self._kept)]
                )
            answers = [answers[i] if each == _DONE else each for i, each in enumerate(new)]
        batches, standings, actions, reports, losses, visited = zip(*answers, strict=True)
        check(visited)
        stages.hand_in(env, reports, learn=learn)
        batch = batches[0]
        if len(batches) > 1:
            worlds = np.concatenate([each.worlds for each in batches])
            batch = dataclasses.replace(EpisodeBatch.concatenate(batches), worlds=worlds)
        latest = trees.concatenate(standings)
        needed = self._needed([*blocks, trees.concatenate(actions)], latest)
        self.standing, self._actions, self._name = latest, needed, after
        causes = {cause for lost in losses for cause in lost}
        return batch, {cause: sum(lost.get(cause, 0) for lost in losses) for cause in causes}

    @staticmethod
    def _needed(blocks: list[Any], standing: Standing) -> list[Any]:
        """Returns the latest actions, as far back as an episode that can be replayed began."""
        elapsed = Counts(*standing["counts"]).elapsed
        tick_bytes = sum(leaf[:, 0].nbytes for leaf in blocks[-1])
        most = min(MOST_STEPS_REPLAYED, MOST_BYTES_REPLAYED // max(tick_bytes, 1))
        n_ticks = elapsed[elapsed <= most].max(initial=0)
        # Joined now and then, so that many short calls leave no long list.
        if len(blocks) > 64:
            blocks = [_joined(blocks)]
        spare = sum(block[0].shape[1] for block in blocks) - n_ticks
        while len(blocks) > 1 and blocks[0][0].shape[1] <= spare:
            spare -= blocks.pop(0)[0].shape[1]
        return [tuple(leaf[:, max(spare, 0) :] for leaf in blocks[0]), *blocks[1:]]


def forget_stream(group: Any) -> None:
    """Before anything else moves a group's environments. The next segment replays its episodes."""
    group.kept.pop(_KEY, None)


def _joined(blocks: list[Any]) -> tuple[np.ndarray, ...]:
    return tuple(np.concatenate(each, axis=1) for each in zip(*blocks, strict=True))
