"""PettingZoo environments, parallel or turn-based: a slot for each agent of each world.

All live slots of a world step together. One whose agent is not to act, because it is another's turn
or because it has yet to join, has `WAITING` in its info, and its next action is ignored.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._batches import old_api
from rollgrad._batches.backends import protocol, serial, world_rules
from rollgrad._batches.backends.protocol import WAITING, Agents, Infos, Layout, Outcome, Result
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree


def is_multi_agent(env: Any) -> bool:
    return hasattr(env, "possible_agents")


class WorldGroup(protocol.LocalBackend):
    """Multi-agent worlds. Slot `world * n_agents + i` is that world's `possible_agents[i]`."""

    def __init__(self, worlds: Sequence[Any], first_index: int) -> None:
        self._worlds, self._first_index = worlds, first_index
        self._agents = agents = _agents_of(worlds, first_index)
        size, whole = len(agents.names), (agents.observations.space, agents.actions.space)
        self.layout = Layout(
            len(worlds) * size,
            *whole,
            first_index * size,
            world_size=size,
            reset_size=size,
            members_declare_spaces=agents.actions.are_alike,
            agents=agents,
        )
        kind = world_rules.Alternating if agents.take_turns else world_rules.AtOnce
        self._rules = [kind(each) for each in worlds]
        # An agent may leave without a final observation; it then keeps its latest.
        self._latest = spaces.example(self.layout.observation_space, self.layout.n_slots)
        self._writers = [spaces.make_writer(x, "The observation") for x in agents.observations.each]

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        infos = []
        for world, members in self._by_world(slots):
            with serial.blaming(self._first_index + world, "reset"):
                news = self._rules[world].reset(seeds[members[0][0]], options)
            infos += [self._take(world, slot, news.get(name)) for _, slot, name in members]
        return trees.take(self._latest, slots), infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        agents, size = self._agents, self.layout.world_size
        by_seat = [agents.actions.part(actions, seat) for seat in range(size)]
        rewards = np.zeros(len(slots))
        terminated, truncated = np.zeros((2, len(slots)), bool)
        infos = []
        for world, members in self._by_world(slots):
            given = {name: trees.take(by_seat[slot % size], row) for row, slot, name in members}
            with serial.blaming(self._first_index + world, "step"):
                news = self._rules[world].step(given)
            for row, slot, name in members:
                infos.append(self._take(world, slot, own := news.get(name)))
                if own is not None:
                    rewards[row] = self._number(world, name, "reward", own.reward)
                    terminated[row] = self._number(world, name, "terminated flag", own.terminated)
                    truncated[row] = self._number(world, name, "truncated flag", own.truncated)
                    terminated[row] |= own.has_left and not truncated[row]
        observations = trees.take(self._latest, slots)
        return Outcome(observations, rewards, rewards, terminated, truncated, infos)

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        """Calls `function` once for each world concerned; its agents share the answer."""
        worlds = [slot // self.layout.world_size for slot in slots]
        answers = {world: function(self._worlds[world]) for world in dict.fromkeys(worlds)}
        return [answers[world] for world in worlds]

    def close(self) -> None:
        serial.close_all(self._worlds)

    def _by_world(self, slots: np.ndarray) -> list[tuple[int, list[tuple[int, int, Any]]]]:
        names, size = self._agents.names, self.layout.world_size
        members = [(row, slot, names[slot % size]) for row, slot in enumerate(slots.tolist())]
        runs = itertools.groupby(members, key=lambda member: member[1] // size)
        return [(world, list(run)) for world, run in runs]

    def _number(self, world: int, agent: Any, name: str, value: Any) -> float:
        """Rewards of shape (1,) are common, and leave no doubt about what is meant."""
        if type(value) in (float, int, bool):
            return value
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise ValueError(
                f"Environment {self._first_index + world}, agent {agent!r}: The {name} must be one "
                f"number, got {value!r}."
            ) from None

    def _take(self, world: int, slot: int, news: world_rules.News | None) -> dict[str, Any]:
        """Stores an agent's observation, if it has a new one, and returns its info."""
        if news is None:
            return {WAITING: True}
        seat = slot % self.layout.world_size
        try:
            if news.observation is not None:
                own = self._agents.observations.part(self._latest, seat)
                self._writers[seat](own, slot, news.observation)
        except ValueError as error:
            where = f"Environment {self._first_index + world}, agent {self._agents.names[seat]!r}"
            raise ValueError(f"{where}: {error}") from None
        info = old_api.as_info(news.info)
        return {**info, WAITING: True} if news.is_waiting else info


def _agents_of(worlds: Sequence[Any], first_index: int) -> Agents:
    def of_one(world: Any) -> Agents:
        names = tuple(getattr(world, "possible_agents", ()))
        sides = (
            protocol.SeatSpaces(tuple(getattr(world, f"{kind}_space")(name) for name in names))
            for kind in ("observation", "action")
        )
        return Agents(names, next(sides), next(sides), callable(getattr(world, "agent_iter", None)))

    agents = of_one(worlds[0])
    for index, world in enumerate(worlds, first_index):
        if not agents.names or (world is not worlds[0] and of_one(world) != agents):
            raise ValueError(
                f"envs[{index}] must have the same possible_agents as the others, with the same "
                "spaces."
            )
    for kind, side in (("observation", agents.observations), ("action", agents.actions)):
        for name, space in zip(agents.names, side.each, strict=True):
            spaces.check_supported(space, f"The {kind} space of {name!r}")
    return agents
