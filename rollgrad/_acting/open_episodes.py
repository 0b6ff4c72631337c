"""The episodes that a collector's segments leave open, as arrays that a checkpoint can hold."""

import collections
import dataclasses
import functools
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollgrad._acting import jobs, replay
from rollgrad._acting.plan import InTurn, Plan
from rollgrad._acting.unroll import Earlier, Standing, unroll
from rollgrad._files import array_files
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import seeding, state, trees
from rollgrad._support.trees import Arrays

_KEY = "stream"
_DONE, _NEEDS_STANDING = "done", "needs standing"


class OpenEpisodes:
    """The parent's side of segments. A call that fails leaves it as it was.

    Each shard keeps what its last segment left, under a name. One that has lost it, or is new, is
    sent the standing, and its executor brings the episodes back from that.

    Attributes:
        seed: Of the episodes.
        first_episode: How many of the seed's episodes were used before the first segment.
        n_slots: In the batch.
        standing: Of all the slots; empty before the first segment.
        has_run: Whether this object has moved the environments.
    """

    def __init__(self, seed: tuple[int, ...], first_episode: int, n_slots: int) -> None:
        self.seed, self.first_episode, self.n_slots = seed, first_episode, n_slots
        self.standing: Standing = {}
        self.has_run = False
        self._generator = seeding.collection_generator(seed, first_episode, 0)
        self._generator_state = self._generator.bit_generator.state
        self._actions: list[Any] = []  # Of the latest segments, for a replay.
        self._name: str | None = None
        self._kept: dict[str, Any] = {}  # For an executor that stays here.

    @property
    def n_used(self) -> int:
        """How many of the seed's episodes are used up, or passed over."""
        turns = int(self.standing["counts"][0].max()) // self.n_slots + 1 if self.standing else 0
        return self.first_episode + turns * self.n_slots

    @property
    def are_in_graph(self) -> bool | None:
        """Whether they run on the graph executor; `None` before the first segment."""
        return "lanes" in self.standing if self.standing else None

    def shared_generator(self) -> np.random.Generator:
        """Returns the generator for noise that belongs to no episode, as the last call left it."""
        self._generator.bit_generator.state = self._generator_state
        return self._generator

    def run(self, call: jobs.Attempt) -> EpisodeBatch:
        """Returns the next segment."""
        if self.are_in_graph not in (None, call.in_graph):
            cause = "they began with the xla actor and go on without it, or the other way round"
            warn_of_loss(self.n_slots, cause)
            self.first_episode, self.standing, self._actions = self.n_used, {}, []
            self._name = None
        plan = dataclasses.replace(call.plan, first_episode=self.first_episode)
        # If this call fails, nobody knows how far the shards got.
        before, after, self._name, self.has_run = self._name, uuid.uuid4().hex, None, True
        kept = None if call.runner else self._kept
        job = functools.partial(_Segment, call.make_executor, plan, before, after, kept)
        standing, blocks = self.standing, self._actions

        def with_standing() -> _Segment:
            return job(_with_actions(standing, blocks))

        shares = call.run(job(None) if before else with_standing(), with_standing)
        if _NEEDS_STANDING in (each for each in shares if isinstance(each, str)):
            pairs = zip(shares, call.run(with_standing(), with_standing), strict=True)
            shares = [old if new == _DONE else new for old, new in pairs]
        latest = trees.concatenate([share.standing for share in shares])
        lost = sum((collections.Counter(share.lost) for share in shares), collections.Counter())
        batch = call.finish(shares)
        if actions := latest.pop("actions", None):
            self._actions = replay.still_needed([*blocks, actions], latest)
        self.standing, self._name = latest, after
        self._generator_state = self._generator.bit_generator.state
        for cause, count in lost.items():
            warn_of_loss(count, cause)
        return batch

    def get_state(self) -> Arrays:
        seed = state.as_leaf([self.seed, self.first_episode, self._generator_state])
        standing = _with_actions(self.standing, self._actions)
        (returns,) = standing.pop("returns", (np.zeros(self.n_slots),))
        arrays = {
            f"{name}/{index}": leaf
            for name, leaves in standing.items()
            for index, leaf in enumerate(leaves)
        }
        return {"seed": seed, "returns": returns, **arrays}

    @staticmethod
    def from_state(arrays: Mapping[str, np.ndarray]) -> "OpenEpisodes":
        """Raises a `LookupError`, `TypeError` or `ValueError` if they are damaged."""
        seed, first_episode, generator_state = state.from_leaf(arrays["seed"])
        opened = OpenEpisodes(seeding.as_tuple(seed), first_episode, len(arrays["returns"]))
        opened._generator.bit_generator.state = opened._generator_state = generator_state
        standing: Standing = {}
        for name in {key.partition("/")[0] for key in arrays if "/" in key}:
            n_leaves = len(array_files.under_prefix(name, dict(arrays)))
            standing[name] = tuple(np.array(arrays[f"{name}/{i}"]) for i in range(n_leaves))
        if standing:
            standing["returns"] = (arrays["returns"].astype(np.float64),)
        if any(leaf.shape[:1] != (opened.n_slots,) for leaf in trees.leaves(standing)):
            raise ValueError("its arrays differ in their number of slots")
        opened.standing = standing
        opened._actions = [standing.pop("actions")] if "actions" in standing else []
        return opened


@dataclasses.dataclass(frozen=True)
class _Segment:
    """The job of one segment.

    Attributes:
        make_executor: Is called beside the shard.
        plan: What to run.
        before: The name that the last call left on the shards, if it is known to be there.
        after: The name that this one leaves.
        kept: Where that is left, if not in the shard.
        standing: The whole batch's, for a shard that has nothing of the name `before`.
    """

    make_executor: jobs.MakeExecutor
    plan: Plan
    before: str | None
    after: str
    kept: dict[str, Any] | None
    standing: Standing | None

    def __call__(self, shard: Any) -> jobs.Share | str:
        kept = shard.kept if self.kept is None else self.kept
        name, earlier, starts = kept.get(_KEY, ("", None, None))
        if name == self.after:
            return _DONE
        kept.pop(_KEY, None)
        if name != self.before:
            if self.standing is None:
                return _NEEDS_STANDING
            own = slice(shard.layout.first_slot, shard.layout.first_slot + shard.layout.n_slots)
            earlier = Earlier(trees.take(self.standing, own)) if self.standing else None
            starts = InTurn(self.plan, shard.layout)
        executor = self.make_executor(shard, self.plan, earlier)
        unrolled, left = unroll(executor, starts, self.plan), executor.pause()
        share = jobs.Share.of(executor, *unrolled)
        kept[_KEY] = self.after, left, starts
        return share._replace(standing=left.standing)


def forget(shard: Any) -> None:
    """Drops what a segment left in a shard, so that the next one replays its episodes."""
    shard.kept.pop(_KEY, None)


def warn_of_loss(count: int, cause: str) -> None:
    warnings.warn(
        f"{count} open episodes are given up, and new ones start in their slots: {cause}.",
        RuntimeWarning,
        stacklevel=2,
    )


def _with_actions(standing: Standing, blocks: list[Any]) -> Standing:
    return standing | ({"actions": replay.joined(blocks)} if blocks else {})
