"""The one loop that runs episodes, whole or in segments, and makes their record.

It decides which slots start and which step. An executor does the stepping, in Python or in a graph.
"""

import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollgrad._acting.plan import InTurn, Plan, Start, Starts
from rollgrad._batches.backends.protocol import Infos, Layout
from rollgrad._batches.watching import EndedEpisode, entries_of
from rollgrad._records import packing
from rollgrad._records.records import EpisodeBatch, Steps
from rollgrad._records.visits import Visited
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree

# The state of open episodes: by name, the leaves of something that has a row for each slot.
Standing = dict[str, tuple[np.ndarray, ...]]

NO_LIMIT = 2**62


class Earlier(NamedTuple):
    """What a segment has left for the next.

    Attributes:
        standing: All that decides how its episodes go on.
        alive: Objects that spare the executor making them again from that; or `None`.
    """

    standing: Standing
    alive: Any = None


@dataclasses.dataclass
class Slots:
    """Where each slot stands.

    Attributes:
        episodes: The number of its latest episode.
        ages: The steps that this has taken.
        busy: Whether it goes on.
        returns: Its raw return at the end of the latest segment.
    """

    episodes: np.ndarray
    ages: np.ndarray
    busy: np.ndarray
    returns: np.ndarray

    @staticmethod
    def of(layout: Layout, plan: Plan, earlier: Earlier | None) -> "Slots":
        size = layout.n_slots
        if earlier is None:
            episodes = layout.first_slot + np.arange(size) - plan.n_slots
            return Slots(episodes, np.zeros(size, np.int64), np.zeros(size, bool), np.zeros(size))
        episodes, ages, *others = trees.copy(earlier.standing["counts"])
        busy = others[0] if others else np.ones(size, bool)  # In a graph no slot ever waits.
        return Slots(episodes, ages, busy, np.array(earlier.standing["returns"][0]))


class Stretch(NamedTuple):
    """Some ticks of `Executor.advance`, in which no slot ends more than one episode.

    Attributes:
        n_ticks: How many ticks passed: one number, or one for each slot if they keep no time.
        ended: The slots whose episodes ended.
        terminated: For each of those.
        truncated: Likewise.
        infos: Their last ones, if the plan reads any.
        finals: Their last observations, if the executor has gone on to these slots' next episodes.
    """

    n_ticks: Any
    ended: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Infos
    finals: Tree = None


class Executor(Protocol):
    """Steps an actor and the environments for one call, and logs the steps.

    Attributes:
        layout: Of its slots, as the wrappers show them.
        slots: Where they stand. `unroll` keeps that up to date.
        lost: For each cause, how many open episodes it could not take over.
    """

    layout: Layout
    slots: Slots
    lost: dict[str, int]

    @property
    def observations(self) -> Tree:
        """Each slot's latest."""

    def start(self, slots: np.ndarray, starts: Iterable[Start]) -> None:
        """Resets these slots."""

    def advance(self, live: np.ndarray, ticks_left: Any, keys: np.ndarray) -> Sequence[Stretch]:
        """Steps the `live` slots for a while, and logs each step under its slot's key."""

    def finish(self) -> tuple[np.ndarray, dict[str, list[Tree]]]:
        """Returns the logged steps' keys, and each column of `Steps` in pieces."""

    def divided(self, batch: EpisodeBatch) -> Any:
        """Returns the record as it leaves the shard: for a team, one for each side."""

    def memory(self) -> Sequence[np.ndarray]:
        """Returns the leaves of each slot's recurrent state."""

    def reports(self) -> list[Any]:
        """Returns what `stages.hand_in` takes of one shard."""

    def visited(self) -> Visited:
        """Returns a sample of the policy's inputs for the audit, or `()`."""

    def pause(self) -> Earlier:
        """Returns what the next segment's executor needs."""


class _Ends(NamedTuple):
    """The episodes that have ended or been cut, with a row for each."""

    slots: np.ndarray
    episodes: np.ndarray
    first_steps: np.ndarray
    last_ages: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    observations: Tree
    infos: np.ndarray | None
    clocks: tuple[np.ndarray, np.ndarray] | None  # The time, and the ticks that were left.


def unroll(
    executor: Executor, starts: Starts, plan: Plan
) -> tuple[EpisodeBatch, list[EndedEpisode]]:
    """Runs until the starts are used up and their episodes have ended, or for `plan.n_ticks`.

    Returns:
        The record, with whole episodes in the order of their numbers, and fragments by slot and
        then by time; and, if a wrapper watches, the episodes that ended.
    """
    slots, is_segment = executor.slots, plan.n_ticks is not None
    first_steps, first_memory = slots.ages.copy(), trees.copy(tuple(executor.memory()))
    ticks_left: Any = plan.n_ticks or NO_LIMIT
    last_info_keys, ends, cuts = plan.last_info_keys, [], is_segment and not plan.ends_episodes

    def note_ends(stretch: Stretch) -> None:
        _, ended, terminated, truncated, infos, finals = stretch
        counts = slots.episodes[ended], first_steps[ended], slots.ages[ended]
        finals = trees.take(executor.observations, ended) if finals is None else finals
        entries = _entries_of(infos, last_info_keys) if last_info_keys else None
        clocks = None
        if plan.watched_keywords is not None:
            left = np.broadcast_to(ticks_left, slots.busy.shape)
            clocks = np.full(len(ended), time.time()), left[ended]
        ends.append((ended, *counts, terminated, truncated, finals, entries, clocks))

    while True:
        may_start = not starts.are_used_up and not (plan.ends_episodes and ticks_left <= 0)
        if may_start and len(free := _free(slots.busy, executor.layout.reset_size)):
            episodes, their_starts = starts.take(slots.episodes[free])
            free = free[: len(episodes)]
            slots.episodes[free], slots.busy[free] = episodes, True
            slots.ages[free] = first_steps[free] = 0
            executor.start(free, their_starts)
        live = (slots.busy & (ticks_left > 0) if cuts else slots.busy).nonzero()[0]
        if not len(live):
            break
        keys = live if is_segment else slots.episodes[live]
        for stretch in executor.advance(live, ticks_left, keys):
            slots.ages += stretch.n_ticks * slots.busy
            ticks_left, ended = ticks_left - stretch.n_ticks, stretch.ended
            note_ends(stretch)
            if stretch.finals is None:
                slots.busy[ended] = False
            else:
                assert isinstance(starts, InTurn)
                slots.episodes[ended] = starts.pass_over(slots.episodes[ended])
                slots.ages[ended] = first_steps[ended] = 0
    cut = (slots.busy & (slots.ages > first_steps)).nonzero()[0]
    neither = np.zeros(len(cut), bool)
    note_ends(Stretch(0, cut, neither, neither, [{}] * len(cut)))

    found = _Ends(*trees.concatenate(ends))
    order = (found.slots if is_segment else found.episodes).argsort(kind="stable")
    found = _Ends(*trees.take(found, order))
    batch = _record(executor, plan, found, first_memory)
    if is_segment:
        slots.returns[:] = 0
        slots.returns[found.slots[batch.cut]] = batch.episode_returns[batch.cut]
    return batch, _ended_episodes(batch, found)


def _free(busy: np.ndarray, reset_size: int) -> np.ndarray:
    """Returns the slots that can be reset: those whose whole run of `reset_size` has ended."""
    if reset_size > 1:
        busy = busy.reshape(-1, reset_size).any(axis=1).repeat(reset_size)
    return (~busy).nonzero()[0]


def _record(executor: Executor, plan: Plan, ends: _Ends, first_memory: Tree) -> EpisodeBatch:
    keys, pieces = executor.finish()
    order = packing.stable_order(keys)
    columns = {k: packing.joined_in_order(each, order, len(keys)) for k, each in pieces.items()}
    columns["rewards"] = spaces.narrow(columns["rewards"], np.float32, "A reward")

    def carried(by_slot: np.ndarray) -> np.ndarray:
        values = by_slot[ends.slots]
        values[ends.first_steps == 0] = 0
        return values

    numbers = {key: _numbers_under(key, ends.infos) for key in plan.info_keywords}
    return EpisodeBatch(
        packed=Steps(**columns),
        lengths=ends.last_ages - ends.first_steps,
        terminated=ends.terminated,
        truncated=ends.truncated,
        final_observations=ends.observations,
        worlds=ends.episodes // executor.layout.world_size,
        # A graph has a slot of its own for each whole episode.
        slots=(ends.slots + executor.layout.first_slot) % plan.n_slots,
        n_ticks=plan.n_ticks,
        first_steps=ends.first_steps,
        cut=~(ends.terminated | ends.truncated),
        earlier_returns=carried(executor.slots.returns),
        first_states=() if plan.n_ticks is None else tuple(map(carried, first_memory)),
        final_infos={key: values for key, (values, _) in numbers.items()},
        final_flags={key: flags for key, (_, flags) in numbers.items()},
    )


def _ended_episodes(batch: EpisodeBatch, ends: _Ends) -> list[EndedEpisode]:
    if ends.clocks is None:
        return []
    # One compiled call ends many at once, so only the ticks tell their order.
    order = np.flatnonzero(~batch.cut)
    order = order[np.argsort(-ends.clocks[1][order], kind="stable")]
    numbers = (x[order].tolist() for x in (batch.slots, batch.episode_returns, ends.last_ages))
    infos: Any = [{} for _ in order] if ends.infos is None else ends.infos[order]
    return list(map(EndedEpisode, *numbers, np.sort(ends.clocks[0][order]).tolist(), infos))


def _entries_of(infos: Infos, keys: Sequence[str]) -> np.ndarray:
    return np.fromiter((entries_of(info, keys) for info in infos), object, len(infos))


def _numbers_under(key: str, infos: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns each info's entry as a number, and whether it was a flag."""
    values = [np.asarray(np.nan if info[key] is None else info[key]) for info in infos]
    for value in values:
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise ValueError(
                f"info[{key!r}] is {value.tolist()!r}, but each of info_keywords must name one "
                "number or flag. Leave it out, or use keep_infos or a monitor."
            )
    flags = np.array([value.dtype.kind == "b" for value in values], bool)
    return np.array([value.item() for value in values], np.float64), flags
