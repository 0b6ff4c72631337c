"""Who plays in a collection, and the form in which the executor sees their observations."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rollgrad._acting.stages import Layers
from rollgrad._spaces import action_masks, spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import trees

# Under this key, an agent's last info has its number of turns.
N_TURNS = "rollgrad.n_turns"


@dataclasses.dataclass(frozen=True)
class Side:
    """Seats that are filled from one pool of members.

    Attributes:
        seats: Places among the world's agents.
        pool: The members, by their place in the team. Only the first is recorded.
        seen_space: Of what they see, behind the wrappers.
        unnormalized_depth: As in a `Plan`.
        unnormalized_space: Of the observations there, or `None`.
        step_infos: As in a `Plan`.
    """

    seats: tuple[int, ...]
    pool: tuple[int, ...]
    seen_space: Space
    unnormalized_depth: int | None
    unnormalized_space: Space | None
    step_infos: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Member:
    """One policy's way to its observations.

    Attributes:
        side: The place of its side.
        layers: Makes its wrappers' stages.
        reads_masks: Whether the environment's masks limit its choices.
    """

    side: int
    layers: Layers
    reads_masks: bool


@dataclasses.dataclass(frozen=True)
class Team:
    """All that a shard needs to know of the policies, but for their actors.

    Attributes:
        sides: Together they have each seat once.
        members: The policies.
        max_turns: A world is truncated before any agent takes more.
        state_space: Of the world's `state()`, if that is recorded.
        keep_observations: As in a `Plan`.
        keep_infos: Likewise.
    """

    sides: Sequence[Side]
    members: Sequence[Member]
    max_turns: int
    state_space: Space | None
    keep_observations: bool
    keep_infos: bool

    def draw(self, seed: int, n_seats: int) -> np.ndarray:
        """Returns the member in each seat of the world that is reset with this seed."""
        members, generator = np.zeros(n_seats, np.int64), None
        for side in self.sides:
            drawn = np.zeros(len(side.seats), np.intp)
            if len(set(side.pool)) > 1:
                generator = generator or np.random.default_rng([seed, 1])
                drawn = generator.integers(len(side.pool), size=len(drawn))
                if len(drawn) > 1:
                    drawn[generator.integers(len(drawn))] = 0
            members[list(side.seats)] = np.take(side.pool, drawn)
        return members


def view_space(sides: Sequence[Side], acted: Sequence[Space], state_space: Space | None) -> Space:
    """Returns the space of what the executor sees of a slot, given each side's action space.

    | key | holds |
    |---|---|
    | `member` | whose the slot is |
    | `is_due` | whether it acts next |
    | `n_turns` | how many it has taken |
    | `has_mask` | whether the environment has given it one |
    | `state` | the world's, at its latest turn; if that is recorded |
    | `sides` | for each, the latest `seen`, `masks` and `unnormalized`; only its own side's count |
    """

    def of_side(side: Side, action_space: Space) -> dict[str, Any]:
        parts = {"seen": spaces.as_tree(side.seen_space)}
        if action_masks.can_be_masked(action_space):
            parts["masks"] = gym.Space((spaces.flat_size(action_space),), bool)
        if side.unnormalized_space is not None:
            parts["unnormalized"] = spaces.as_tree(side.unnormalized_space)
        return parts

    count, flag = gym.Space[Any]((), np.int64), gym.Space[Any]((), bool)
    tree = {"member": count, "is_due": flag, "n_turns": count, "has_mask": flag}
    tree |= {} if state_space is None else {"state": state_space}
    # Only shapes and dtypes, since a slot's rows of the other sides obey no bounds.
    whole = {**tree, "sides": tuple(map(of_side, sides, acted))}
    return spaces.from_tree(trees.map_leaves(lambda x: gym.Space(x.shape, x.dtype), whole))
