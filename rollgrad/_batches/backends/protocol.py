"""What every backend provides."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import gymnasium as gym
import numpy as np

from rollgrad._spaces.spaces import Space
from rollgrad._support.trees import Tree

Result = TypeVar("Result")
Infos = Sequence[dict[str, Any]]

# The info of an agent that is not to act next has this key.
WAITING = "is_waiting"


@dataclasses.dataclass(frozen=True)
class SeatSpaces:
    """The observation spaces of a world's agents, or their action spaces.

    Attributes:
        each: In the order of the agents.
    """

    each: tuple[Space, ...]

    @functools.cached_property
    def _places(self) -> list[int]:
        firsts = [self.each.index(space) for space in self.each]
        return list(map(sorted(set(firsts)).index, firsts))

    @functools.cached_property
    def are_alike(self) -> bool:
        return not any(self._places)

    @property
    def space(self) -> Space:
        """A slot's: the one that all have, or else a Tuple with a part for each that differs."""
        distinct = dict(zip(self._places, self.each, strict=True)).values()
        return self.each[0] if self.are_alike else gym.spaces.Tuple(distinct)

    def part(self, values: Tree, seat: int) -> Tree:
        """Returns the part of values in `space` that counts for that agent."""
        return values if self.are_alike else values[self._places[seat]]


@dataclasses.dataclass(frozen=True)
class Agents:
    """The `possible_agents` of a world, with their spaces, and whether they take turns."""

    names: tuple[Any, ...]
    observations: SeatSpaces
    actions: SeatSpaces
    take_turns: bool

    def spaces_of(self, seats: Sequence[int], cure: str) -> tuple[Space, Space]:
        """Returns the two spaces of these agents, or raises if they differ."""
        for kind, side in (("observation", self.observations), ("action", self.actions)):
            for seat in seats:
                if side.each[seat] != side.each[seats[0]]:
                    raise ValueError(
                        f"Agent {self.names[seat]!r} has the {kind} space {side.each[seat]}, but "
                        f"{self.names[seats[0]]!r} has {side.each[seats[0]]}. {cure}"
                    )
        return self.observations.each[seats[0]], self.actions.each[seats[0]]

    def check_are_alike(self) -> None:
        self.spaces_of(
            range(len(self.names)),
            "One shared policy needs equal spaces. Give each role its own, as make_policies(env) "
            "does; or wrap the environment in supersuit.pad_observations_v0 and "
            "pad_action_space_v0.",
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of a group of slots.

    Attributes:
        n_slots: How many there are.
        observation_space: Of one slot.
        action_space: Of one slot.
        first_slot: Where the group starts in the whole batch.
        world_size: Each run of this many slots holds the agents of one world.
        reset_size: Each run of this many slots can only be reset together.
        takes_seeds: Whether a reset can be given a seed.
        seeds_each_slot: False if one seed stands for all the slots of such a reset.
        by_hand: Whether the caller steps it, and not a collection.
        members_declare_spaces: Whether `apply` reaches environments whose spaces are the slots'.
        has_raw_rewards: False if a `NormalizeReward` scales them where they cannot be reached.
        agents: Of a PettingZoo environment.
        role: If the slots are only those of one role.
        state_space: Of a world's `state()`, if critics get that.
    """

    n_slots: int
    observation_space: Space
    action_space: Space
    first_slot: int = 0
    world_size: int = 1
    reset_size: int = 1
    takes_seeds: bool = True
    by_hand: bool = False
    members_declare_spaces: bool = True
    has_raw_rewards: bool = True
    seeds_each_slot: bool = True
    agents: Agents | None = None
    role: str | None = None
    state_space: Space | None = None

    @property
    def takes_turns(self) -> bool:
        return self.agents is not None and self.agents.take_turns


class Outcome(NamedTuple):
    """What a step gave, one row for each slot stepped. No later call may change the arrays.

    Attributes:
        observations: In the observation space's structure and dtypes.
        rewards: float64.
        raw_rewards: As the environments gave them, before any `NormalizeReward`. A wrapper
            leaves these alone.
        terminated: bool.
        truncated: bool.
        infos: A dict for each row.
    """

    observations: Tree
    rewards: np.ndarray
    raw_rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Infos


class Stepper(Protocol):
    """Slots that can be reset and stepped. `slots` ascend, and count from the group's start."""

    layout: Layout

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]: ...

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome: ...


class ReportingStepper(Stepper, Protocol):
    """A `Stepper` around another, with something to tell the parent."""

    def report(self) -> Any: ...


StageFactory = Callable[[Stepper], ReportingStepper]
SomeStepper = TypeVar("SomeStepper", bound=Stepper)


def showing(stepper: SomeStepper, observation_space: Space) -> SomeStepper:
    """Tells a wrapper's stage, and so those around it, which observations the wrapper gives."""
    stepper.layout = dataclasses.replace(stepper.layout, observation_space=observation_space)
    return stepper


class Group(Stepper, Protocol):
    """A `Stepper` that owns its environments."""

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        """Returns `function(environment)` for each slot."""

    @property
    def close(self) -> Callable[[], Any]: ...


class Backend(Group, Protocol):
    """The whole batch: one group to its caller, and perhaps several behind the scenes."""

    def run(self, function: Callable[[Stepper], Result]) -> list[Result]:
        """Returns `function(group)` for each group, computed where the group lives.

        The function may leave things for its next call in the dict `group.kept`.
        """

    def environment(self, slot: int) -> Any:
        """Returns a slot's environment, or a stand-in for it."""


class LocalBackend:
    """What makes a backend of a single group in this process."""

    @functools.cached_property
    def kept(self) -> dict[str, Any]:
        return {}

    def run(self: Any, function: Callable[[Stepper], Result]) -> list[Result]:
        return [function(self)]

    def environment(self: Any, slot: int) -> Any:
        return self.apply([slot], lambda env: env)[0]


def check_same_spaces(spaces_by_slot: dict[int, tuple[Space, Space]]) -> None:
    """Raises unless all slots have the first one's observation and action space."""
    (first, expected), *others = spaces_by_slot.items()
    for slot, found in others:
        for kind, wanted, got in zip(("observation", "action"), expected, found, strict=True):
            if wanted != got:
                raise ValueError(
                    f"envs[{slot}] has the {kind} space {got}, but envs[{first}] has {wanted}. "
                    "A batch needs equal spaces: wrap the environments, or make two batches."
                )
