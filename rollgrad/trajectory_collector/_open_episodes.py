"""The episodes that a collector's segments leave open, on whichever actor they run."""

import dataclasses
import json
import warnings
from typing import Any

import numpy as np

from rollgrad._core import array_files, conversions, seeding, trees
from rollgrad._core.array_files import Arrays
from rollgrad._core.errors import NonFiniteError
from rollgrad._core.records import EpisodeBatch
from rollgrad._rollout import segments, streams
from rollgrad._rollout.actors import Actor
from rollgrad._rollout.dispatch import Check, Runner
from rollgrad._rollout.schedule import Plan
from rollgrad._rollout.streams import Standing
from rollgrad.batch_env import BatchEnv
from rollgrad.policies.view import Snapshot
from rollgrad.trajectory_collector import _xla_actor

_OTHER_ACTOR = "they began with the xla actor and go on without it, or the other way round"


class OpenEpisodes:
    """A call that fails leaves them as they were.

    Attributes:
        seed: Of the stream.
        first_episode: How many of the seed's episodes were used before it began.
        generator: For an actor whose noise belongs to no episode.
        has_run: Whether this object has moved the environments.
    """

    def __init__(self, seed: tuple[int, ...], first_episode: int, n_slots: int) -> None:
        self.seed, self.first_episode, self.has_run = seed, first_episode, False
        self.generator = seeding.collection_generator(seed, first_episode, 0)
        self._generator_state = self.generator.bit_generator.state
        self._returns = np.zeros(n_slots)
        self._in_groups = segments.Segments()
        self._compiled: Standing = {}
        self._sources: list[_xla_actor.Sources] | None = None

    @property
    def n_slots(self) -> int:
        return len(self._returns)

    @property
    def n_used(self) -> int:
        """How many of the seed's episodes are used up, or passed over."""
        if not self._standing:
            return self.first_episode
        turns = int(self._standing["counts"][0].max()) // self.n_slots + 1
        return self.first_episode + turns * self.n_slots

    def begin_call(self) -> None:
        self.generator.bit_generator.state, self.has_run = self._generator_state, True

    def run(
        self,
        env: BatchEnv,
        actor: Actor,
        plan: Plan,
        n_steps: int,
        *,
        runner: Runner | None,
        learn: bool,
        check: Check,
    ) -> EpisodeBatch:
        plan, before = self._leave(plan, bool(self._compiled)), self._in_groups.standing
        batch, lost = self._in_groups.run(
            env, actor, plan, n_steps, runner=runner, learn=learn, check=check
        )
        self._generator_state = self.generator.bit_generator.state
        batch = self._joined(batch, before)
        for cause, count in lost.items():
            if cause == streams.UNREPEATABLE:
                cause += f", or are older than the {segments.MOST_STEPS_REPLAYED:,} steps kept"
            warn_of_loss(count, cause)
        return batch

    def run_compiled(
        self,
        env: BatchEnv,
        policy: Snapshot,
        plan: Plan,
        n_steps: int,
        *,
        deterministic: bool,
        n_visits: int,
        learn: bool,
        check: Check,
    ) -> EpisodeBatch:
        plan, before = self._leave(plan, bool(self._in_groups.standing)), self._compiled
        n_ticks = 1 << (n_steps - 1).bit_length()
        rollout = _xla_actor.Rollout(
            env, policy, plan, deterministic, self.n_slots, n_ticks, n_visits
        )
        sources, self._sources = self._sources, None
        if before:
            rollout.restore(before, sources)
        else:
            rollout.episodes[:] = np.arange(self.n_slots) - self.n_slots
        steps_left = np.full(self.n_slots, n_steps)
        # An episode that ends with the last step is followed at once, as with the other actors.
        while steps_left.any() or not rollout.busy.all():
            if len(free := (~rollout.busy).nonzero()[0]):
                rollout.start(free, rollout.episodes[free] + self.n_slots)
            steps_left -= rollout.advance(steps_left)
        batch = rollout.record()
        _check_finite(batch)
        rollout.hand_in(learn, check)
        self._compiled, self._sources = rollout.standing(), rollout.sources
        return self._joined(batch, before)

    def to_arrays(self) -> Arrays:
        text = json.dumps([self.seed, self.first_episode, self._generator_state])
        standing = self._compiled or self._in_groups.saved()
        arrays = {
            f"{k}/{i}": leaf for k, leaves in standing.items() for i, leaf in enumerate(leaves)
        }
        return {"seed": np.frombuffer(text.encode(), np.uint8), "returns": self._returns, **arrays}

    @staticmethod
    def from_arrays(arrays: Arrays) -> "OpenEpisodes":
        seed, first_episode, generator_state = json.loads(arrays["seed"].tobytes())
        opened = OpenEpisodes(seeding.as_tuple(seed), first_episode, len(arrays["returns"]))
        opened.generator.bit_generator.state = opened._generator_state = generator_state
        opened._returns = arrays["returns"].astype(np.float64)
        standing: Standing = {}
        for name in {key.partition("/")[0] for key in arrays if "/" in key}:
            leaves = array_files.under_prefix(name, arrays)
            standing[name] = tuple(np.array(leaves[str(index)]) for index in range(len(leaves)))
        if any(leaf.shape[:1] != opened._returns.shape for leaf in trees.leaves(standing)):
            raise ValueError("its arrays differ in their number of slots")
        n_counts = 2 if "lanes" in standing else len(streams.Counts._fields)
        if standing and len(standing["counts"]) != n_counts:
            raise ValueError("some of its counts are missing")
        if "lanes" in standing:
            opened._compiled = standing
        else:
            opened._in_groups = segments.Segments(standing)
        return opened

    @property
    def _standing(self) -> Standing:
        return self._compiled or self._in_groups.standing

    def _leave(self, plan: Plan, ran_otherwise: bool) -> Plan:
        """Returns the plan, with new episodes if the open ones are of no use to this actor."""
        if ran_otherwise:
            warn_of_loss(self.n_slots, _OTHER_ACTOR)
            self.first_episode = self.n_used
            self._in_groups, self._compiled, self._sources = segments.Segments(), {}, None
        return dataclasses.replace(plan, first_episode=self.first_episode)

    def _joined(self, batch: EpisodeBatch, before: Standing) -> EpisodeBatch:
        """Tells the fragments what went before them, and notes what the next ones need."""
        is_carried = batch.first_steps > 0

        def carried(by_slot: np.ndarray) -> np.ndarray:
            values = by_slot[batch.slots]
            values[~is_carried] = 0
            return values

        # Before the first call, only the shapes of the memory count.
        memory = (before or self._standing).get("memory", ())
        changes: dict[str, Any] = {"first_states": tuple(map(carried, memory))}
        batch = dataclasses.replace(batch, earlier_returns=carried(self._returns), **changes)
        self._returns = np.zeros(self.n_slots)
        self._returns[batch.slots[batch.cut]] = batch.episode_returns[batch.cut]
        return batch


def warn_of_loss(count: int, cause: str) -> None:
    warnings.warn(
        f"{count} open episodes are given up, and new ones start in their slots: {cause}.",
        RuntimeWarning,
        stacklevel=2,
    )


def _check_finite(batch: EpisodeBatch) -> None:
    if (found := _xla_actor.first_not_finite(batch)) is None:
        return
    name, column, time = found
    if name == "log-probability":
        conversions.raise_not_finite(name)
    step = batch.first_steps[column] + time + (name != "observation")
    raise NonFiniteError(
        f"Environment {batch.slots[column]} gave a non-finite {name.split()[-1]} at step {step}. "
        'Fix it, or make the batch with on_nonfinite="warn".'
    )
