"""What a collection asks for, and which episode a free slot takes next."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from rollgrad._acting.grouping import Grouping
from rollgrad._batches.backends.protocol import Layout
from rollgrad._support import seeding
from rollgrad._support.seeding import Seed

# An episode's reset seed, and the generator of its action noise.
Start = tuple[int, np.random.Generator]

_MOST_STARTS_AHEAD, _MOST_TURNS_AHEAD = 1024, 16


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a collection asks of all the batch's slots together.

    Attributes:
        n_episodes: Episodes `0 .. n_episodes - 1` are run, each to its end. Taking the first to
            finish instead would favour short ones. For a segment it is `n_slots`.
        n_slots: In the whole batch.
        max_steps: Where an episode is truncated.
        seed: With an episode's number, it decides the episode's reset seed and action noise.
        n_ticks: For a segment, the steps of each slot. It is `None` for whole episodes.
        keep_infos: Whether the record gets each step's `info`.
        use_action_masks: Whether the environments' masks limit the choices.
        keep_observations: Whether the record gets each step's observation.
        info_keywords: The entries of each episode's last `info` that the record gets.
        watched_keywords: Those that wrappers are told of; `None` if no wrapper watches.
        first_episode: How many of the seed's episodes earlier collections have used.
        step_infos: The entries of each step's `info` that become columns.
        grouping: Which episodes share a start.
        unnormalized_depth: The record also gets the observations after so many wrappers' stages.
        keep_env_inputs: Whether its `extras` get each step's state and noise, from a graph.
        ends_episodes: After its ticks, a segment goes on until its open episodes have ended.
    """

    n_episodes: int
    n_slots: int
    max_steps: int
    seed: Seed
    n_ticks: int | None = None
    keep_infos: bool = False
    use_action_masks: bool = True
    keep_observations: bool = True
    info_keywords: tuple[str, ...] = ()
    watched_keywords: tuple[str, ...] | None = None
    first_episode: int = 0
    step_infos: tuple[str, ...] = ()
    grouping: Grouping = dataclasses.field(default_factory=Grouping)
    unnormalized_depth: int | None = None
    keep_env_inputs: bool = False
    ends_episodes: bool = False

    @property
    def last_info_keys(self) -> tuple[str, ...]:
        """All the entries that are read from an episode's last `info`."""
        return self.info_keywords + (self.watched_keywords or ())

    def starts_of(self, episodes: np.ndarray) -> Iterator[Start]:
        """Returns their starts. In a group, each has the reset seed of the group's first."""
        starts = seeding.start_episodes(self.seed, (episodes + self.first_episode).tolist())
        if self.grouping.group_size == 1:
            return starts
        firsts, index = np.unique(episodes - episodes % self.grouping.span, return_inverse=True)
        seeds = seeding.reset_seeds(self.seed, (firsts + self.first_episode).tolist())
        return ((seeds[at], noise) for at, (_, noise) in zip(index.tolist(), starts, strict=True))

    def later_in_slot(self, episodes: np.ndarray, n_turns: Any = 1) -> np.ndarray:
        """Returns the episodes that follow these in their slots, in segments."""
        return episodes + self.n_slots * n_turns

    def shared_generator(self) -> np.random.Generator:
        """Returns a generator for noise that belongs to the collection and not to one episode."""
        later = (self.first_episode,) if self.first_episode else ()
        return seeding.collection_generator(self.seed, *later)

    def n_started(self, layout: Layout) -> int:
        """Returns how many episodes run: the last world runs with all its agents."""
        return -(-self.n_episodes // layout.world_size) * layout.world_size

    def episodes_of(self, layout: Layout) -> np.ndarray:
        """Returns a shard's episodes: those that would fall on its slots if dealt in turn."""
        episodes = np.arange(self.n_started(layout))
        slots = episodes % self.n_slots - layout.first_slot
        return episodes[(slots >= 0) & (slots < layout.n_slots)]


class Starts(Protocol):
    """Says which episode a free slot takes next.

    Attributes:
        are_used_up: No slot will get another.
    """

    are_used_up: bool

    def take(self, latest: np.ndarray) -> tuple[np.ndarray, Iterable[Start]]:
        """Takes the free slots' latest episodes, and returns new ones for as many as it has."""


class InOrder:
    """For whole episodes: whichever slot is free takes the shard's next one."""

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self._left = plan.episodes_of(layout)
        self._starts = plan.starts_of(self._left)
        self.are_used_up = not len(self._left)

    def take(self, latest: np.ndarray) -> tuple[np.ndarray, Iterable[Start]]:
        episodes, self._left = self._left[: len(latest)], self._left[len(latest) :]
        self.are_used_up = not len(self._left)
        return episodes, [next(self._starts) for _ in range(len(episodes))]


class InTurn:
    """For segments: slot `s` runs the episodes `s`, `s + n_slots`, `s + 2 * n_slots`, and so on."""

    are_used_up = False

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self._plan, self._made = plan, dict[int, Start]()
        # Making any start has a high fixed cost, so a slot's next few are made together.
        depth = min(max(_MOST_STARTS_AHEAD // layout.n_slots, 1), _MOST_TURNS_AHEAD)
        self._turns = plan.n_slots * np.arange(depth)

    def take(self, latest: np.ndarray) -> tuple[np.ndarray, Iterable[Start]]:
        episodes = self._plan.later_in_slot(latest)
        if missing := [each for each in episodes.tolist() if each not in self._made]:
            ahead = np.add.outer(missing, self._turns).ravel()
            self._made.update(zip(ahead.tolist(), self._plan.starts_of(ahead), strict=True))
        return episodes, map(self._made.pop, episodes.tolist())

    def pass_over(self, latest: np.ndarray) -> np.ndarray:
        """Returns the slots' next episodes, which their executor has started by itself."""
        episodes = self._plan.later_in_slot(latest)
        for each in episodes.tolist():
            self._made.pop(each, None)
        return episodes
