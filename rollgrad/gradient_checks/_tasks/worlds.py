"""The two interfaces of PettingZoo for a small game of two players, without that library."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import gymnasium as gym
import numpy as np


class GameRules(Protocol):
    """A game whose state is a value. A player is 0 or 1."""

    possible_agents: tuple[str, str]
    observation_space: gym.Space[Any]
    action_spaces: tuple[gym.Space[Any], gym.Space[Any]]

    def first_state(self, generator: np.random.Generator) -> Any: ...

    def mover(self, state: Any) -> int:
        """Returns whose turn it is, in a game that takes turns."""

    def seen(self, state: Any, player: int) -> Any: ...

    def move(
        self, state: Any, actions: list[int], generator: np.random.Generator
    ) -> tuple[Any, np.ndarray, bool]:
        """Returns the next state, both rewards, and whether the game is over."""


class _GameWorld:
    def __init__(self, rules: GameRules) -> None:
        self.rules, self.possible_agents = rules, list(rules.possible_agents)
        self.agents: list[str] = []
        self._generator = np.random.default_rng()

    def observation_space(self, agent: str) -> gym.Space[Any]:
        return self.rules.observation_space

    def action_space(self, agent: str) -> gym.Space[Any]:
        return self.rules.action_spaces[self.possible_agents.index(agent)]

    def observe(self, agent: str) -> Any:
        return self.rules.seen(self._state, self.possible_agents.index(agent))

    def _start(self, seed: int | None) -> None:
        self._generator = self._generator if seed is None else np.random.default_rng(seed)
        self._state, self.agents = self.rules.first_state(self._generator), [*self.possible_agents]

    def _move(self, actions: Mapping[str, Any]) -> tuple[dict[str, float], bool]:
        chosen = [int(actions.get(agent, 0)) for agent in self.possible_agents]
        self._state, rewards, is_over = self.rules.move(self._state, chosen, self._generator)
        return dict(zip(self.possible_agents, rewards.tolist(), strict=True)), is_over


class SimultaneousWorld(_GameWorld):
    """The parallel interface."""

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._start(seed)
        return {x: self.observe(x) for x in self.agents}, {x: {} for x in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        (rewards, is_over), both = self._move(actions), self.possible_agents
        self.agents = [] if is_over else self.agents
        flags = dict.fromkeys(both, is_over), dict.fromkeys(both, False)
        return {x: self.observe(x) for x in both}, rewards, *flags, {x: {} for x in both}


class TurnBasedWorld(_GameWorld):
    """The turn-based one."""

    @property
    def agent_selection(self) -> str:
        return self.agents[0 if self._is_over else self.rules.mover(self._state)]

    def agent_iter(self) -> Iterator[str]:
        while self.agents:
            yield self.agent_selection

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._start(seed)
        self._is_over, self._cumulative_rewards = False, dict.fromkeys(self.agents, 0.0)
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}

    def last(self) -> tuple[Any, ...]:
        agent = self.agent_selection
        return self.observe(agent), self._cumulative_rewards[agent], self._is_over, False, {}

    def step(self, action: Any) -> None:
        agent, owed = self.agent_selection, self._cumulative_rewards
        if self._is_over:
            self.agents.remove(agent)
            return
        rewards, self._is_over = self._move({agent: action})
        self._cumulative_rewards = {x: rewards[x] + owed[x] * (x != agent) for x in rewards}
