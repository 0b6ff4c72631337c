"""Chooses actions in Python: an engine runs the policy's step, and a sampler adds the chance."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from rollgrad._acting.samplers import HeadSampler, OpenEpisode, PolicySampler
from rollgrad._records import records
from rollgrad._records.visits import Visited, Visits
from rollgrad._spaces import conversions
from rollgrad._support.errors import PolicyNotFiniteError
from rollgrad._support.trees import Tree


class Engine(Protocol):
    """Runs a policy's step at fixed weights."""

    @property
    def first_state(self) -> Sequence[Any]:
        """The leaves of the state at an episode's start, of one row."""

    def begin(self, n_slots: int) -> None:
        """Gets ready, where the episodes run."""

    def __call__(self, features: np.ndarray, state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Returns the step's outputs, and the next state."""


class SlotStates:
    """Each slot's recurrent state.

    Attributes:
        live: That of the live slots, which the actor replaces at each tick.
    """

    def __init__(self, first_state: Sequence[np.ndarray], n_slots: int) -> None:
        self._first = first_state
        self._all = [np.repeat(leaf, n_slots, axis=0) for leaf in first_state]
        self._slots = np.zeros(0, np.intp)
        self.live: Sequence[Any] = [leaf[:0] for leaf in first_state]

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        for stored, latest, first in zip(self._all, self.live, self._first, strict=True):
            stored[self._slots] = latest
            stored[slots[ages == 0]] = first
        self._slots, self.live = slots, [stored[slots] for stored in self._all]

    def of_all(self) -> list[np.ndarray]:
        self.set_live(self._slots[:0], self._slots[:0])
        return [np.asarray(stored) for stored in self._all]

    def restore(self, memory: Sequence[np.ndarray]) -> None:
        """Takes what `of_all` gave."""
        records.check_memory(memory, self._all)
        self._all = [np.array(leaf) for leaf in memory]


@dataclasses.dataclass
class Actor:
    """Turns observations into the environments' actions. It can be sent to a worker.

    Attributes:
        featurize: From observations to the engine's input.
        engine: Runs the policy.
        sampler: From the engine's outputs to raw actions.
        convert_action: From those to the environments'.
        n_visits: How many of the engine's inputs to keep in `visits`, for the audit.
    """

    featurize: Callable[[Tree], np.ndarray]
    engine: Engine
    sampler: HeadSampler | PolicySampler
    convert_action: Callable[[Tree], Tree]
    n_visits: int = 0

    def begin(self, n_slots: int) -> None:
        """Gets ready, where the episodes run."""
        self.engine.begin(n_slots)
        self.sampler.begin(n_slots)
        self._states = SlotStates(self.engine.first_state, n_slots)
        self.visits = Visits(self.n_visits)

    def carry_on(
        self, memory: Sequence[np.ndarray], noise: Any, episodes: Iterable[OpenEpisode]
    ) -> None:
        """Takes over open episodes, with what `memory` and `pause` gave."""
        self._states.restore(memory)
        self.sampler.carry_on(noise, episodes)

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None:
        self.sampler.start_episode(slot, generator, age)

    def pause(self) -> Any:
        """Returns the `noise` for `carry_on`."""
        return self.sampler.pause()

    def visited(self, share: float) -> Visited:
        """Returns a sample of the engine's inputs, given its share of the collection."""
        return self.visits.sample(share)

    def memory(self) -> list[np.ndarray]:
        return self._states.of_all()

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        """Names the slots of the next ticks, and how many steps their episodes have taken."""
        self._slots = slots
        self._states.set_live(slots, ages)

    def act(self, observations: Tree, masks: np.ndarray | None) -> Tree:
        features, states = self.featurize(observations), self._states
        if self.n_visits:
            self.visits.note(features, *states.live)
        try:
            actions, states.live = self.sampler.choose(
                self.engine, features, states.live, masks, self._slots
            )
        except PolicyNotFiniteError:
            conversions.check_not_to_blame("An observation", features)
            raise
        return self.convert_action(actions)

    def finish(self) -> dict[str, Tree]:
        """Returns its columns of the record, for all the rows that it acted on, in turn."""
        return self.sampler.finish()
