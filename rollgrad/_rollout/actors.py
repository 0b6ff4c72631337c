"""What the rollout loop asks of an actor, and the actor that samples from episodes' own noise."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollgrad._core import conversions, trees
from rollgrad._core.errors import PolicyNotFiniteError
from rollgrad._core.trees import Tree
from rollgrad._core.visits import Rows, Visits
from rollgrad._rollout import heads, noise


class Paused(NamedTuple):
    """What an actor leaves for the next, when episodes go on.

    Attributes:
        memory: The leaves of each slot's recurrent state; none before the first step.
        noise: Whatever it samples from, if that is still at hand.
    """

    memory: Sequence[np.ndarray] = ()
    noise: Any = None


class Actor(Protocol):
    """Chooses the actions of one rollout."""

    def begin(self, n_slots: int) -> None:
        """Is called once, where the rollout runs."""

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None: ...

    def carry_on(self, paused: Paused) -> bool:
        """Takes over open episodes. If it says False, each must be started again, with its age."""

    def pause(self) -> Paused: ...

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        """Names the slots of the next ticks, and how many steps their episodes have taken."""

    def act(self, observations: Tree, masks: np.ndarray | None) -> Tree:
        """Returns the environments' actions."""

    def finish(self) -> dict[str, Tree]:
        """Returns the record's `actions` and `log_probs`, for all the rows acted on, in turn."""

    def visited(self, share: float) -> Rows:
        """Returns the features and the state's leaves for a `Visits.sample` of those, or `()`."""


class Engine(Protocol):
    """Runs a policy's step at fixed weights.

    Attributes:
        first_state: The state at an episode's start, as arrays of one row.
        gives_modes: Whether its outputs end with each part's most likely action.
    """

    first_state: Sequence[np.ndarray]
    gives_modes: bool

    def begin(self, n_slots: int) -> None:
        """Is called once, where the rollout runs."""

    def __call__(
        self, features: np.ndarray, state: Sequence[Any]
    ) -> tuple[list[np.ndarray], Sequence[Any]]:
        """Returns the head's parameters, and the next state."""


class SlotStates:
    """Each slot's recurrent state.

    Attributes:
        live: That of the live slots, which the caller replaces at each tick.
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
        if memory:
            check_memory(memory, self._all)
            self._all = [np.array(leaf) for leaf in memory]


def check_memory(memory: Sequence[Any], needed: Sequence[Any]) -> None:
    shapes = [[tuple(leaf.shape[1:]) for leaf in each] for each in (memory, needed)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"The open episodes have a recurrent state of the shapes {shapes[0]}, but the policy "
            f"now has one of {shapes[1]}. Make a new Collector."
        )


@dataclasses.dataclass
class HeadActor:
    """Samples a head with each episode's own noise, whichever engine gives its parameters."""

    featurize: Callable[[Tree], np.ndarray]
    engine: Engine
    head: heads.Head
    convert_action: Callable[[Tree], Tree]
    deterministic: bool
    make_states: type[SlotStates] = SlotStates
    n_visits: int = 0

    def begin(self, n_slots: int) -> None:
        self.engine.begin(n_slots)
        self._noise = noise.NoiseRing(self.head, n_slots)
        self._states = self.make_states(self.engine.first_state, n_slots)
        self._ticks: list[tuple[Any, ...]] = []
        self._visits = Visits(self.n_visits)

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None:
        if not self.deterministic:
            self._noise.start_episode(slot, generator, age)

    def carry_on(self, paused: Paused) -> bool:
        self._states.restore(paused.memory)
        fits = not self.deterministic and getattr(paused.noise, "head", None) == self.head
        if fits:
            self._noise = paused.noise
        return fits

    def pause(self) -> Paused:
        return Paused(self._states.of_all(), None if self.deterministic else self._noise)

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        self._slots = slots
        self._states.set_live(slots, ages)

    def act(self, observations: Tree, masks: np.ndarray | None) -> Tree:
        features, states, head = self.featurize(observations), self._states, self.head
        if self.n_visits:
            self._visits.note(features, *states.live)
        parameters, states.live = self.engine(features, states.live)
        if masks is not None:
            parameters = head.masked(parameters, masks)
        try:
            if self.engine.gives_modes:
                parameters, modes = parameters[: -len(head.parts)], parameters[-len(head.parts) :]
                draws, actions = head.take(parameters, modes)
            else:
                draws, actions = head.sample(parameters, self._noise.next_row(self._slots))
        except PolicyNotFiniteError:
            conversions.check_not_to_blame("An observation", features)
            raise
        self._ticks.append((parameters, draws, actions))
        return self.convert_action(actions)

    def visited(self, share: float) -> Rows:
        return self._visits.sample(share)

    def latest(self) -> dict[str, Tree]:
        """Returns what `finish` does, for the latest tick alone."""
        return self.head.finish(*self._ticks[-1])

    def finish(self) -> dict[str, Tree]:
        parameters, draws, actions = zip(*self._ticks, strict=True)
        self._ticks.clear()
        n_rows = [len(tick[0]) for tick in draws]
        joined = [np.concatenate(each) for each in zip(*draws, strict=True)]
        fields = self.head.finish(
            [_join(each, n_rows) for each in zip(*parameters, strict=True)],
            joined,
            trees.concatenate(actions),
        )
        if not np.isfinite(fields["log_probs"]).all():
            conversions.raise_not_finite("log-probability")
        return fields


def _join(by_tick: Sequence[np.ndarray], n_rows: list[int]) -> np.ndarray:
    """Returns a parameter's rows; or its one row, if that is the same for all."""
    if all(each is by_tick[0] for each in by_tick):
        return by_tick[0]
    joined = np.concatenate(by_tick)
    return joined if len(joined) == sum(n_rows) else np.repeat(joined, n_rows, axis=0)
