"""The roles of a multi-agent batch, and the slots of one role as a backend of their own."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np

from rollgrad._batches.backends.protocol import Agents, Backend, Layout, Result

# For each role, the places of its agents among `possible_agents`.
Seats = dict[str, tuple[int, ...]]


def seats_of(agents: Agents | None, given: Mapping[Any, str] | None) -> Seats:
    """Returns the roles in the order of their first agents. Without agents there are none."""
    if agents is None:
        if given:
            raise ValueError("roles is for a PettingZoo environment. Leave it out.")
        return {}
    if not isinstance(given := given or {}, Mapping) or set(map(type, given.values())) - {str}:
        raise TypeError(f'roles must be a dict such as {{"player_0": "dealer"}}, got {given!r}.')
    if unknown := [name for name in given if name not in agents.names]:
        raise ValueError(f"roles names {unknown[0]!r}, but the agents are {list(agents.names)}.")
    seats: Seats = {}
    for seat, name in enumerate(agents.names):
        role = given.get(name, re.sub(r"(?<=.)_\d+$", "", str(name)))
        seats[role] = *seats.get(role, ()), seat
    return seats


def state_space_of(backend: Backend) -> gym.spaces.Box:
    """Returns the space of a world's `state()`, from one that it gives."""
    if backend.layout.agents is None:
        raise ValueError("world_state is for a PettingZoo environment. Leave it out.")

    def first_state(env: Any) -> Any:
        env.reset(seed=0)
        return env.state()

    try:
        state = np.asarray(backend.apply([0], first_state)[0], np.float32)
    except (NotImplementedError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"world_state=True needs a method state() that returns an array ({error}). Add one to "
            "the environment, or leave the option out."
        ) from None
    return gym.spaces.Box(-np.inf, np.inf, state.shape)


class RoleBackend:
    """Some seats of each world. It reaches the environments, but cannot move them.

    Args:
        whole: The layout of the whole batch.
        apply: That of the whole batch.
        role: What errors call it.
        seats: Its agents.
    """

    def __init__(
        self, whole: Layout, apply: Callable[..., Any], role: str, seats: Sequence[int]
    ) -> None:
        assert whole.agents is not None
        self._apply, self._role = apply, role
        self._slots = np.flatnonzero(np.isin(np.arange(whole.n_slots) % whole.world_size, seats))
        observed, acted = whole.agents.spaces_of(
            seats,
            f"Both have the role {role!r}: tell them apart with make_batch_env(..., roles=).",
        )
        self.layout = dataclasses.replace(
            whole,
            n_slots=len(self._slots),
            observation_space=observed,
            action_space=acted,
            world_size=len(seats),
            reset_size=len(seats),
            members_declare_spaces=False,
            agents=None,
            role=role,
        )

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        return self._apply(self._slots[list(slots)].tolist(), function)

    def environment(self, slot: int) -> Any:
        return self.apply([slot], lambda env: env)[0]

    def reset(self, *arguments: Any) -> NoReturn:
        raise cannot_move(self._role)

    step = run = reset

    def close(self) -> None:
        pass


def cannot_move(role: str) -> ValueError:
    return ValueError(
        f"The role {role!r} cannot act without the others. Use the whole batch, with a dict that "
        "has a policy for each role."
    )
