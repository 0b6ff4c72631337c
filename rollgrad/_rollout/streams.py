"""The endless episodes of one group of slots, taken a segment at a time.

A stream lives beside its environments. After each segment the parent gets a `Standing`, from which,
with the open episodes' actions, a new stream can be brought to the same point.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollgrad._core import spaces, trees
from rollgrad._core.records import EpisodeBatch
from rollgrad._core.trees import Tree
from rollgrad._core.visits import Rows
from rollgrad._rollout.actors import Actor, Paused
from rollgrad._rollout.loop import Rollout, Slots
from rollgrad._rollout.schedule import Plan, Upcoming
from rollgrad._rollout.stages import Layers, Stages
from rollgrad.batch_env.backends import attributes
from rollgrad.batch_env.backends.protocol import Infos, Outcome

# By name, the leaves of something that has a row for each slot.
Standing = dict[str, tuple[np.ndarray, ...]]

DISTURBED = "something else has reset or stepped their environments. Give that a batch of its own"
UNREPEATABLE = "they did not repeat when their seeds and actions were replayed"


class Counts(NamedTuple):
    """A standing's `"counts"`: those of `Slots`, and the ticks since each slot's latest reset."""

    episodes: np.ndarray
    ages: np.ndarray
    busy: np.ndarray
    elapsed: np.ndarray
    resets_give_masks: np.ndarray


class Segment(NamedTuple):
    """Attributes:
    batch: The fragments.
    standing: After them.
    actions: The leaves of what the environments were told, `[slots, ticks, ...]`.
    reports: Of the stages.
    lost: For each cause, how many open episodes were started afresh.
    visited: The actor's sample of its rows.
    """

    batch: EpisodeBatch
    standing: Standing
    actions: tuple[np.ndarray, ...]
    reports: list[Any]
    lost: dict[str, int]
    visited: Rows


class Stream:
    """Slot `s` runs the episodes `s`, `s + n_slots`, `s + 2 * n_slots`, and so on."""

    def __init__(self, group: Any, layers: Layers, plan: Plan) -> None:
        self._group, self._raw = group, _Raw(group)
        self._stages = Stages(self._raw, layers, last=True)
        self._diary = _Diary(self._stages.top)
        layout = self._diary.layout
        self._slots = Slots.of(layout)
        self._slots.episodes[:] = layout.first_slot + np.arange(layout.n_slots) - plan.n_slots
        self._upcoming = Upcoming(plan, layout)
        self._paused, self._marks = Paused(), list[Any]()
        self._lost: dict[str, int] = {}
        self._has_replayed = False

    def go_on(self, layers: Layers) -> None:
        """Takes the wrappers' new settings, and lets go of any episodes that were disturbed."""
        self._stages.renew(layers)
        pairs = zip(self._marks, self._read_marks(), strict=True)
        self._lose(np.array([before != now for before, now in pairs]), DISTURBED)

    def restore(self, plan: Plan, standing: Standing, actions: Sequence[np.ndarray]) -> None:
        """Takes the whole batch's, and replays this group's part."""
        layout, state = self._diary.layout, self._slots
        own = slice(layout.first_slot, layout.first_slot + layout.n_slots)
        standing = trees.copy(trees.take(standing, own))
        counts = Counts(*standing["counts"])
        state.episodes, state.ages, state.busy = counts.episodes, counts.ages, counts.busy
        state.observations = trees.with_leaves(state.observations, standing["observations"])
        state.masks = next(iter(standing.get("masks", ())), None)
        state.resets_give_masks, state.has_stepped = bool(counts.resets_give_masks[0]), True
        self._paused, self._has_replayed = Paused(standing.get("memory", ())), True
        self._replay(plan, counts.elapsed, trees.take(tuple(actions), own), standing)

    def run(self, actor: Actor, plan: Plan, n_steps: int) -> Segment:
        state = self._slots
        actor.begin(len(state.busy))
        if not actor.carry_on(self._paused):
            slots = state.busy.nonzero()[0]
            for slot, (_, generator) in zip(
                slots.tolist(), plan.starts_of(state.episodes[slots]), strict=True
            ):
                actor.start_episode(slot, generator, int(state.ages[slot]))
        rollout = Rollout(self._diary, actor, plan, state)

        def refill() -> None:
            slots = rollout.free_slots()
            episodes = state.episodes[slots] + plan.n_slots
            rollout.start(slots, episodes, self._upcoming.take(episodes))

        refill()
        if self._has_replayed or self._lost:
            self._stages.report()  # No wrapper may hear of a step twice, or of half an episode.
        self._diary.forget_actions()
        while rollout.n_ticks < n_steps:
            rollout.step_until_an_end(n_steps - rollout.n_ticks)
            refill()
        batch = rollout.record(by_slot=True)
        own = batch.slots - self._diary.layout.first_slot
        batch = dataclasses.replace(batch, first_states=trees.take(tuple(self._paused.memory), own))
        self._paused = actor.pause()
        lost, self._lost, self._has_replayed = self._lost, {}, False
        self._marks = self._read_marks()
        standing, actions, reports = self._standing(), self._diary.actions(), self._stages.report()
        visited = actor.visited(len(state.busy) / plan.n_slots)
        return Segment(batch, standing, actions, reports, lost, visited)

    def _standing(self) -> Standing:
        state = self._slots
        gives_masks = np.full(len(state.busy), bool(state.resets_give_masks))
        counts = Counts(state.episodes, state.ages, state.busy, self._diary.elapsed, gives_masks)
        parts = {
            "counts": tuple(counts),
            "observations": state.observations,
            "raw_observations": self._raw.observations,
            "masks": state.masks,
            "memory": tuple(self._paused.memory),
            "stages": tuple(stage.get_state() for stage in self._stages_with_state()),
        }
        return {name: trees.copy(tuple(trees.leaves(part))) for name, part in parts.items()}

    def _replay(self, plan: Plan, elapsed: np.ndarray, actions: Tree, standing: Standing) -> None:
        state, diary = self._slots, self._diary
        n_ticks, form = actions[0].shape[1], spaces.as_tree(diary.layout.action_space)
        is_sound = (elapsed <= n_ticks) & diary.layout.takes_seeds
        for ago in range(elapsed[is_sound].max(initial=-1), -1, -1):
            if len(slots := (is_sound & (elapsed == ago)).nonzero()[0]):
                diary.reset(
                    slots, [seed for seed, _ in plan.starts_of(state.episodes[slots])], None
                )
            ages = elapsed - ago
            if len(slots := (is_sound & (ages >= 0) & (ages < state.ages)).nonzero()[0]):
                taken = trees.with_leaves(form, (leaf[slots, n_ticks - ago] for leaf in actions))
                outcome = diary.step(slots, taken)
                goes_on = state.busy[slots] | (ages[slots] + 1 < state.ages[slots])
                is_sound[slots] = ~((outcome.terminated | outcome.truncated) & goes_on)
                is_sound = self._whole_units(is_sound)
        diary.elapsed = elapsed
        for ours, theirs in zip(
            trees.leaves(self._raw.observations), standing["raw_observations"], strict=True
        ):
            agrees = (ours == theirs) | ((ours != ours) & (theirs != theirs))
            is_sound &= agrees.reshape(len(agrees), -1).all(axis=1)
        self._lose(~is_sound, UNREPEATABLE)
        leaves = iter(standing.get("stages", ()))
        for stage in self._stages_with_state():
            stage.set_state(trees.with_leaves(stage.get_state(), leaves))

    def _lose(self, slots: np.ndarray, cause: str) -> None:
        slots = ~self._whole_units(~slots)
        if count := int((slots & self._slots.busy).sum()):
            self._lost[cause] = count
        self._slots.busy[slots] = False

    def _whole_units(self, flags: np.ndarray) -> np.ndarray:
        size = self._diary.layout.reset_size
        return flags.reshape(-1, size).all(axis=1).repeat(size)

    def _read_marks(self) -> list[Any]:
        return self._group.apply(range(len(self._slots.busy)), attributes.episode_mark)

    def _stages_with_state(self) -> list[Any]:
        return [stage for stage in self._stages.stages if hasattr(stage, "get_state")]


class _Raw:
    """Keeps each slot's latest observation from before any wrapper, for a replay to check."""

    def __init__(self, group: Any) -> None:
        self._group, self.apply = group, group.apply
        self.layout = dataclasses.replace(group.layout, carries_on=True)
        self.observations = spaces.zeros(self.layout.observation_space, self.layout.n_slots)

    def reset(self, slots: np.ndarray, *arguments: Any) -> tuple[Tree, Infos]:
        observations, infos = self._group.reset(slots, *arguments)
        trees.put(self.observations, slots, observations)
        return observations, infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self._group.step(slots, actions)
        trees.put(self.observations, slots, outcome.observations)
        return outcome


class _Diary:
    """Notes what a replay must repeat: when each slot was reset, and each tick's actions."""

    def __init__(self, inner: Any) -> None:
        self._inner, self.layout = inner, inner.layout
        self._ticks: list[tuple[np.ndarray, Tree]] = []
        self._resets = np.zeros(self.layout.n_slots, np.int64)  # As places among the ticks.

    @property
    def elapsed(self) -> np.ndarray:
        """The ticks since each slot's latest reset."""
        return len(self._ticks) - self._resets

    @elapsed.setter
    def elapsed(self, ticks: np.ndarray) -> None:
        self._resets = len(self._ticks) - ticks

    def reset(self, slots: np.ndarray, *arguments: Any) -> tuple[Tree, Infos]:
        self._resets[slots] = len(self._ticks)
        return self._inner.reset(slots, *arguments)

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        self._ticks.append((slots, trees.copy(actions)))  # An environment may change them in place.
        return self._inner.step(slots, actions)

    def forget_actions(self) -> None:
        self._resets -= len(self._ticks)
        self._ticks = []

    def actions(self) -> tuple[np.ndarray, ...]:
        slots, actions = zip(*self._ticks, strict=True)
        places = np.concatenate(slots), np.arange(len(slots)).repeat(list(map(len, slots)))

        def by_slot(_: Any, rows: np.ndarray) -> np.ndarray:
            table = np.zeros((self.layout.n_slots, len(slots), *rows.shape[1:]), rows.dtype)
            table[places] = rows
            return table

        form = spaces.as_tree(self.layout.action_space)
        return tuple(trees.leaves(trees.map_leaves(by_slot, form, trees.concatenate(actions))))
