"""The one rollout loop. It runs in the parent and in workers alike."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rollgrad._core import action_masks, packing, spaces, trees
from rollgrad._core.action_masks import KEY
from rollgrad._core.records import EpisodeBatch, Steps
from rollgrad._core.trees import Tree
from rollgrad._rollout import mask_sources
from rollgrad._rollout.actors import Actor
from rollgrad._rollout.schedule import Plan, Start
from rollgrad.batch_env.backends import vector_infos
from rollgrad.batch_env.backends.protocol import Infos, Layout, Stepper


def run_episodes(stepper: Stepper, actor: Actor, plan: Plan) -> EpisodeBatch | None:
    """Runs a group's share of the plan, and returns it in order; `None` if it has no share."""
    episodes = plan.episodes_of(stepper.layout)
    if not len(episodes):
        return None
    actor.begin(stepper.layout.n_slots)
    rollout = Rollout(stepper, actor, plan, Slots.of(stepper.layout))
    starts, n_started = plan.starts_of(episodes), 0
    while True:
        if n_started < len(episodes):
            slots = rollout.free_slots()[: len(episodes) - n_started]
            rollout.start(slots, episodes[n_started : n_started + len(slots)], starts)
            n_started += len(slots)
        if not rollout.step_until_an_end():
            return rollout.record(by_slot=False)


@dataclasses.dataclass
class Slots:
    """Where each slot of a group stands. It is brought up to date only when a stretch ends.

    Attributes:
        episodes: The number of its latest episode.
        ages: The steps that this has taken.
        busy: Whether it goes on.
        observations: Its latest.
        masks: Its next action's, once the environments have given any.
        resets_give_masks: `None` until a reset has shown it.
        has_stepped: Whether a step has shown if it gives masks.
    """

    episodes: np.ndarray
    ages: np.ndarray
    busy: np.ndarray
    observations: Tree
    masks: np.ndarray | None = None
    resets_give_masks: bool | None = None
    has_stepped: bool = False

    @staticmethod
    def of(layout: Layout) -> "Slots":
        episodes, ages = np.zeros((2, layout.n_slots), np.int64)
        observations = spaces.zeros(layout.observation_space, layout.n_slots)
        return Slots(episodes, ages, np.zeros(layout.n_slots, bool), observations)


class _Ending(NamedTuple):
    """The columns of the record that a stretch has ended."""

    columns: np.ndarray
    slots: np.ndarray
    episodes: np.ndarray
    last_ages: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: Tree
    final_infos: dict[str, tuple[np.ndarray, np.ndarray]]


class _Log:
    """What each tick gave; and each stretch of ticks: its columns, their lengths and its own."""

    def __init__(self) -> None:
        self.observations: list[Tree] = []
        self.masks: list[np.ndarray] = []
        self.rewards: list[np.ndarray] = []
        self.raw_rewards: list[np.ndarray] = []
        self.infos: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)
        self.stretches: list[tuple[np.ndarray, np.ndarray, int]] = []
        self.endings: list[tuple[Any, ...]] = []

    def lengths_and_places(self, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes each column's place in the record. Returns the lengths, and each row's place."""
        numbers, earlier, n_ticks = zip(*self.stretches, strict=True)
        widths = np.array([len(each) for each in numbers])
        # For each logged row: its tick within its stretch, and its column of the stretches.
        ticks, stretches = packing.step_indices(np.array(n_ticks))
        columns, rows = packing.step_indices(widths[stretches])
        columns += packing.first_rows(widths)[stretches][rows]
        ranked = ranks[np.concatenate(numbers)][columns]
        lengths = np.bincount(ranked)
        times = np.concatenate(earlier)[columns] + ticks[rows]
        return lengths, packing.first_rows(lengths)[ranked] + times


class Rollout:
    """The steps of one call. Its columns are numbered as they start."""

    def __init__(self, stepper: Stepper, actor: Actor, plan: Plan, slots: Slots) -> None:
        self._stepper, self._actor, self._plan, self._slots = stepper, actor, plan, slots
        self._log = _Log()
        self._columns, self._first_steps = np.arange(len(slots.busy)), slots.ages.copy()
        self._n_columns = len(slots.busy)

    @property
    def n_ticks(self) -> int:
        return len(self._log.rewards)

    def free_slots(self) -> np.ndarray:
        """Returns those that can be reset."""
        busy, size = self._slots.busy, self._stepper.layout.reset_size
        taken = busy if size == 1 else busy.reshape(-1, size).any(axis=1).repeat(size)
        return (~taken).nonzero()[0]

    def start(self, slots: np.ndarray, episodes: np.ndarray, starts: Iterator[Start]) -> None:
        """Starts these episodes, with the next of `starts`."""
        if not len(slots):
            return
        state, seeds = self._slots, []
        for slot in slots.tolist():
            seed, generator = next(starts)
            self._actor.start_episode(slot, generator)
            seeds.append(seed)
            self._columns[slot], self._first_steps[slot] = self._n_columns, 0
            state.ages[slot], state.busy[slot] = 0, True
            self._n_columns += 1
        state.episodes[slots] = episodes
        observations, infos = self._stepper.reset(slots, seeds, None)
        if state.resets_give_masks is None:
            spaces.check_declared(self._stepper.layout.observation_space, observations)
            state.resets_give_masks = self._plan.use_action_masks and vector_infos.any_has(
                infos, KEY
            )
        trees.put(state.observations, slots, observations)
        if state.resets_give_masks:
            self._store_masks(slots, infos, np.zeros(len(slots), bool))
        elif state.masks is not None:
            state.masks[slots] = True

    def step_until_an_end(self, most_ticks: float = math.inf) -> bool:
        """Steps the busy slots, and says whether there were any."""
        log, state = self._log, self._slots
        slots = state.busy.nonzero()[0]
        if not len(slots):
            return False
        first_tick, columns, ages = len(log.rewards), self._columns[slots], state.ages[slots]
        observations = trees.take(state.observations, slots)
        masks = None if state.masks is None else state.masks[slots]
        # An episode from a stored state may be past the limit already. It takes one last step.
        until_limit = max(self._plan.max_steps - max(ages.tolist()), 1)
        ticks_left = min(until_limit, most_ticks)
        self._actor.set_live(slots, ages)
        act, step = self._actor.act, self._stepper.step
        keeps_observations, keeps_infos = self._plan.keep_observations, self._plan.keep_infos
        may_start_masking, state.has_stepped = not state.has_stepped, True
        while True:
            outcome = step(slots, act(observations, masks))
            if keeps_observations:
                log.observations.append(observations)
            observations, rewards, raw_rewards, terminated, truncated, infos = outcome
            log.rewards.append(rewards)
            log.raw_rewards.append(raw_rewards)
            if keeps_infos:
                for column, info in zip(columns.tolist(), infos, strict=True):
                    log.infos[column].append(trees.snapshot(info))
            ticks_left -= 1
            if not ticks_left and until_limit <= most_ticks:
                truncated = truncated | ((ages + until_limit >= self._plan.max_steps) & ~terminated)
            if masks is not None:
                log.masks.append(masks)
                masks = mask_sources.read(
                    self._stepper.layout, slots, infos, terminated | truncated
                )
            elif may_start_masking and self._steps_give_masks(infos):
                masks = self._start_masking(slots, infos, terminated | truncated)
            may_start_masking = False
            # Quicker than any reduction of NumPy's.
            if 1 in terminated.tobytes() or 1 in truncated.tobytes() or not ticks_left:
                break
        n_ticks = len(log.rewards) - first_tick
        log.stretches.append((columns, ages - self._first_steps[slots], n_ticks))
        state.ages[slots] = ages + n_ticks
        trees.put(state.observations, slots, observations)
        if state.masks is not None:
            state.masks[slots] = masks
        rows = (terminated | truncated).nonzero()[0]
        last_infos = [infos[row] for row in rows] if self._plan.info_keywords else []
        self._end(slots[rows], terminated[rows], truncated[rows], last_infos)
        state.busy[slots[rows]] = False
        return True

    def _end(self, slots: np.ndarray, terminated: Any, truncated: Any, infos: Infos) -> None:
        state = self._slots
        named = (self._columns[slots], slots, state.episodes[slots], state.ages[slots])
        finals = trees.take(state.observations, slots)
        numbers = {key: _numbers_under(key, infos) for key in self._plan.info_keywords}
        self._log.endings.append((*named, terminated, truncated, finals, numbers))

    def _steps_give_masks(self, infos: Infos) -> bool:
        return (
            self._plan.use_action_masks
            and action_masks.can_be_masked(self._stepper.layout.action_space)
            and vector_infos.any_has(infos, KEY)
        )

    def _start_masking(self, slots: np.ndarray, infos: Infos, ended: np.ndarray) -> np.ndarray:
        """An old-style reset has no info, so an episode's first action is free."""
        masks = self._store_masks(slots, infos, ended)
        self._log.masks.append(np.ones_like(masks))
        return masks

    def _store_masks(self, slots: np.ndarray, infos: Infos, ended: np.ndarray) -> np.ndarray:
        masks = mask_sources.read(self._stepper.layout, slots, infos, ended)
        if self._slots.masks is None:
            self._slots.masks = trees.zeros_like_rows(masks, len(self._slots.busy))
        self._slots.masks[slots] = masks
        return masks

    def record(self, *, by_slot: bool) -> EpisodeBatch:
        """Returns the columns in the order that they started, or by slot and then in that order.

        The episodes that are still busy are cut.
        """
        log, state = self._log, self._slots
        cut = (state.busy & (state.ages > self._first_steps)).nonzero()[0]
        neither = np.zeros(len(cut), bool)
        self._end(cut, neither, neither, [{}] * len(cut))
        ends = _Ending(*trees.concatenate(log.endings))
        ordered = np.lexsort((ends.columns, ends.slots) if by_slot else (ends.columns,))
        ends, ranks = _Ending(*trees.take(ends, ordered)), np.zeros(self._n_columns, np.intp)
        ranks[ends.columns] = np.arange(len(ordered))
        lengths, places = log.lengths_and_places(ranks)
        order = np.empty_like(places)
        order[places] = np.arange(len(places))
        rows: dict[str, Tree] = {
            "action_masks": np.concatenate(log.masks) if log.masks else None,
            "rewards": spaces.narrow(np.concatenate(log.rewards), np.float32, "A reward"),
            "raw_rewards": np.concatenate(log.raw_rewards),
            **self._actor.finish(),
        }
        rows = trees.map_leaves(lambda leaf: leaf.take(order, axis=0), rows)
        observations = packing.scatter(log.observations, places) if log.observations else None
        layout = self._stepper.layout
        return EpisodeBatch(
            packed=Steps(observations, **rows),
            lengths=lengths,
            terminated=ends.terminated,
            truncated=ends.truncated,
            final_observations=ends.final_observations,
            worlds=ends.episodes // layout.world_size,
            slots=ends.slots + layout.first_slot,
            infos=tuple(map(log.infos.__getitem__, ends.columns)) if log.infos else None,
            first_steps=ends.last_ages - lengths,
            cut=~(ends.terminated | ends.truncated),
            final_infos={key: numbers for key, (numbers, _) in ends.final_infos.items()},
            final_flags={key: flags for key, (_, flags) in ends.final_infos.items()},
        )


def _numbers_under(key: str, infos: Infos) -> tuple[np.ndarray, np.ndarray]:
    """Also returns which of them were flags."""
    values = [np.asarray(np.nan if info.get(key) is None else info[key]) for info in infos]
    for value in values:
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise ValueError(
                f"info[{key!r}] is {value.tolist()!r}, but each of info_keywords must name one "
                "number or flag. Leave it out, or use keep_infos or a monitor."
            )
    flags = np.array([value.dtype.kind == "b" for value in values], bool)
    return np.array([value.item() for value in values], np.float64), flags
