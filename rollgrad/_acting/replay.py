"""Brings Python environments back to where a segment left them, from their seeds and actions."""

from typing import Any, NamedTuple

import numpy as np

from rollgrad._acting.plan import Plan
from rollgrad._acting.stages import LatestObservations, Layers, Stages
from rollgrad._acting.unroll import Slots, Standing
from rollgrad._batches.backends import attributes, member_state
from rollgrad._batches.backends.protocol import Infos, Outcome
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree

# An episode that is older, or whose batch's actions since its start take more, is not replayed.
MOST_STEPS = 30_000
MOST_BYTES = 2**26
DISTURBED = "something else has reset or stepped their environments. Give that a batch of its own"
_MOST_BLOCKS = 64


class Counts(NamedTuple):
    """A standing's `"counts"`: those of `Slots`, and the ticks since each slot's latest reset."""

    episodes: np.ndarray
    ages: np.ndarray
    busy: np.ndarray
    elapsed: np.ndarray
    resets_give_masks: np.ndarray


class Diary:
    """A shard inside its stages, which notes when each slot was reset, and each tick's actions.

    Attributes:
        stages: They live on from segment to segment.
        layout: As the stages show it.
    """

    def __init__(self, shard: Any, layers: Layers, tap_depth: int | None) -> None:
        self._raw = LatestObservations(shard)  # For a replay to be checked against.
        self.stages = Stages(self._raw, layers, tap_depth, last=True)
        self._top, self.layout = self.stages.top, self.stages.top.layout
        self._ticks: list[tuple[np.ndarray, Tree]] = []
        self._resets = np.zeros(self.layout.n_slots, np.int64)  # As places among the ticks.
        self._marks: list[Any] = []

    @property
    def elapsed(self) -> np.ndarray:
        """The ticks since each slot's latest reset."""
        return len(self._ticks) - self._resets

    def reset(self, slots: np.ndarray, seeds: Any, options: Any) -> tuple[Tree, Infos]:
        self._resets[slots] = len(self._ticks)
        return self._top.reset(slots, seeds, options)

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        self._ticks.append((slots, trees.copy(actions)))  # An environment may change them in place.
        return self._top.step(slots, actions)

    def pause(self) -> dict[str, Tree]:
        """Returns its part of the standing. The actions are this segment's, `[slots, ticks]`."""
        slots, actions = zip(*self._ticks, strict=True)
        places = np.concatenate(slots), np.arange(len(slots)).repeat(list(map(len, slots)))

        def by_slot(_: Any, rows: np.ndarray) -> np.ndarray:
            table = np.zeros((self.layout.n_slots, len(slots), *rows.shape[1:]), rows.dtype)
            table[places] = rows
            return table

        self._resets, self._ticks, self._marks = -self.elapsed, [], self._read_marks()
        form = spaces.as_tree(self.layout.action_space)
        return {
            "actions": trees.map_leaves(by_slot, form, trees.concatenate(actions)),
            "raw_observations": trees.copy(self._raw.observations),
            "stages": trees.copy(self.stages.get_state()),
            "totals": trees.copy(self.stages.totals),
        }

    def go_on(self, layers: Layers, slots: Slots) -> dict[str, int]:
        """Takes the wrappers' new settings. Returns the episodes that were disturbed, as lost."""
        self.stages.renew(layers)
        pairs = zip(self._marks, self._read_marks(), strict=True)
        return self._keep_only(np.array([before == now for before, now in pairs]), slots, DISTURBED)

    def replay(self, plan: Plan, slots: Slots, standing: Standing) -> dict[str, int]:
        """Repeats the open episodes. Returns those that came out otherwise, as lost."""
        elapsed = Counts(*standing["counts"]).elapsed
        # Gymnasium's wrappers have their state already, and must not count these steps again.
        with member_state.left_as_found(self._raw) as cannot_be_compared:
            is_sound = self._repeat(plan, slots, elapsed, standing["actions"])
        self._resets = -elapsed
        ours = trees.leaves(self._raw.observations)
        for now, before in zip(ours, standing["raw_observations"], strict=True):
            now[cannot_be_compared] = before[cannot_be_compared]
            agrees = (now == before) | ((now != now) & (before != before))
            is_sound &= agrees.reshape(len(agrees), -1).all(axis=1)
        self.stages.set_state(standing.get("stages", ()))
        # The replay's rewards may differ, as under a wrapper whose statistics have moved on.
        for now, before in zip(self.stages.totals, standing.get("totals", ()), strict=False):
            now[:] = before
        cause = (
            "they did not repeat when their seeds and actions were replayed, or are older than "
            f"the {MOST_STEPS:,} steps kept"
        )
        return self._keep_only(is_sound, slots, cause)

    def _repeat(self, plan: Plan, slots: Slots, elapsed: np.ndarray, actions: Tree) -> np.ndarray:
        """Returns the slots whose episodes could be run again, and did not end too soon."""
        n_ticks, form = actions[0].shape[1], spaces.as_tree(self.layout.action_space)
        is_sound = (elapsed <= n_ticks) & self.layout.takes_seeds
        for ago in range(elapsed[is_sound].max(initial=-1), -1, -1):
            if len(due := (is_sound & (elapsed == ago)).nonzero()[0]):
                seeds = [seed for seed, _ in plan.starts_of(slots.episodes[due])]
                self._top.reset(due, seeds, None)
            ages = elapsed - ago
            if len(live := (is_sound & (ages >= 0) & (ages < slots.ages)).nonzero()[0]):
                taken = trees.with_leaves(form, (leaf[live, n_ticks - ago] for leaf in actions))
                outcome = self._top.step(live, taken)
                goes_on = slots.busy[live] | (ages[live] + 1 < slots.ages[live])
                is_sound[live] = ~((outcome.terminated | outcome.truncated) & goes_on)
                is_sound = self._in_whole_units(is_sound)
        return is_sound

    def _keep_only(self, is_sound: np.ndarray, slots: Slots, cause: str) -> dict[str, int]:
        is_lost = slots.busy & ~self._in_whole_units(is_sound)
        slots.busy[is_lost] = False
        return {cause: int(is_lost.sum())} if is_lost.any() else {}

    def _in_whole_units(self, flags: np.ndarray) -> np.ndarray:
        """Slots that are reset together keep a flag only if they all have it."""
        size = self.layout.reset_size
        return flags.reshape(-1, size).all(axis=1).repeat(size)

    def _read_marks(self) -> list[Any]:
        return self._raw.apply(range(self.layout.n_slots), attributes.episode_mark)


def still_needed(blocks: list[Tree], standing: Standing) -> list[Tree]:
    """Returns the latest segments' actions, back to where the oldest replayable episode began."""
    elapsed = Counts(*standing["counts"]).elapsed
    tick_bytes = sum(leaf[:, 0].nbytes for leaf in blocks[-1])
    most = min(MOST_STEPS, MOST_BYTES // max(tick_bytes, 1))
    n_ticks = elapsed[elapsed <= most].max(initial=0)
    if len(blocks) > _MOST_BLOCKS:  # So that many short calls leave no long list.
        blocks = [joined(blocks)]
    spare = sum(block[0].shape[1] for block in blocks) - n_ticks
    while len(blocks) > 1 and blocks[0][0].shape[1] <= spare:
        spare -= blocks.pop(0)[0].shape[1]
    return [tuple(leaf[:, max(spare, 0) :] for leaf in blocks[0]), *blocks[1:]]


def joined(blocks: list[Tree]) -> tuple[np.ndarray, ...]:
    """Returns the actions of consecutive segments as those of one."""
    return tuple(np.concatenate(each, axis=1) for each in zip(*blocks, strict=True))
