"""PettingZoo parallel environments: a slot for each agent of each world."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._batches import old_api
from rollgrad._batches.backends import protocol, serial
from rollgrad._batches.backends.protocol import Infos, Layout, Outcome, Result
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree


def is_multi_agent(env: Any) -> bool:
    return hasattr(env, "possible_agents")


class WorldGroup(protocol.LocalBackend):
    """Multi-agent worlds. Slot `world * n_agents + i` is that world's `possible_agents[i]`."""

    def __init__(self, worlds: Sequence[Any], first_index: int) -> None:
        self._worlds, self._first_index = worlds, first_index
        self.layout = _check_layout(worlds, first_index)
        self._agents = list(worlds[0].possible_agents)
        self._write = spaces.make_writer(self.layout.observation_space, "The observation")
        # An agent may leave without a final observation; it then keeps its latest.
        self._latest = spaces.zeros(self.layout.observation_space, self.layout.n_slots)

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        infos = []
        for world, members in self._by_world(slots):
            with serial.blaming(self._first_index + world, "reset"):
                seed = seeds[members[0][0]]
                observations, by_agent = self._worlds[world].reset(seed=seed, options=options)
            for _, slot, agent in members:
                if agent not in observations or agent not in self._worlds[world].agents:
                    raise ValueError(
                        f"Environment {self._first_index + world}: agent {agent!r} is absent after "
                        "reset. Agents may leave early, but all possible_agents must start at once."
                    )
                self._store(world, slot, agent, observations[agent])
                infos.append(_info_of(agent, by_agent))
        return trees.take(self._latest, slots), infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        action_rows = trees.rows(actions)
        rewards = np.zeros(len(slots))
        terminated, truncated = np.zeros((2, len(slots)), bool)
        infos = []
        for world, members in self._by_world(slots):
            env = self._worlds[world]
            with serial.blaming(self._first_index + world, "step"):
                result = env.step({agent: action_rows[row] for row, _, agent in members})
            observations, rewards_by_agent, terminations, truncations, infos_by_agent = result
            present = set(env.agents)
            for row, slot, agent in members:
                if agent in observations:
                    self._store(world, slot, agent, observations[agent])
                rewards[row] = self._number(world, agent, "reward", rewards_by_agent)
                truncated[row] = self._number(world, agent, "truncated flag", truncations)
                has_left = agent not in present and not truncated[row]
                is_terminal = self._number(world, agent, "terminated flag", terminations)
                terminated[row] = is_terminal or has_left
                infos.append(_info_of(agent, infos_by_agent))
        observations = trees.take(self._latest, slots)
        return Outcome(observations, rewards, rewards, terminated, truncated, infos)

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        """Calls `function` once for each world concerned; its agents share the answer."""
        worlds = [slot // len(self._agents) for slot in slots]
        answers = {world: function(self._worlds[world]) for world in dict.fromkeys(worlds)}
        return [answers[world] for world in worlds]

    def close(self) -> None:
        serial.close_all(self._worlds)

    def _by_world(self, slots: np.ndarray) -> list[tuple[int, list[tuple[int, int, Any]]]]:
        size = len(self._agents)
        members = [
            (row, slot, self._agents[slot % size]) for row, slot in enumerate(slots.tolist())
        ]
        runs = itertools.groupby(members, key=lambda member: member[1] // size)
        return [(world, list(run)) for world, run in runs]

    def _number(self, world: int, agent: Any, name: str, by_agent: Any) -> float:
        """Rewards of shape (1,) are common, and leave no doubt about what is meant."""
        value = by_agent.get(agent, 0)
        if type(value) in (float, int, bool):
            return value
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise ValueError(
                f"Environment {self._first_index + world}, agent {agent!r}: The {name} must be one "
                f"number, got {value!r}."
            ) from None

    def _store(self, world: int, slot: int, agent: Any, observation: Any) -> None:
        try:
            self._write(self._latest, slot, observation)
        except ValueError as error:
            where = f"Environment {self._first_index + world}, agent {agent!r}"
            raise ValueError(f"{where}: {error}") from None


def _info_of(agent: Any, infos: Any) -> dict[str, Any]:
    return old_api.as_info(old_api.as_info(infos).get(agent))


def _check_layout(worlds: Sequence[Any], first_index: int) -> Layout:
    agents = list(getattr(worlds[0], "possible_agents", ()))
    for index, world in enumerate(worlds, first_index):
        if callable(getattr(world, "agent_iter", None)):
            raise ValueError(
                f"envs[{index}] takes turns (PettingZoo's AEC API), but a batch needs the parallel "
                "API. Use its parallel_env(), or pettingzoo.utils.aec_to_parallel."
            )
        if not agents or list(getattr(world, "possible_agents", ())) != agents:
            raise ValueError(f"envs[{index}] must have the same possible_agents as the others.")
        for kind in ("observation", "action"):
            space_of = getattr(world, f"{kind}_space")
            expected = getattr(worlds[0], f"{kind}_space")(agents[0])
            spaces.check_supported(expected, f"The {kind} space")
            for agent in agents:
                if space_of(agent) != expected:
                    raise ValueError(
                        f"Agent {agent!r} has the {kind} space {space_of(agent)}, but "
                        f"{agents[0]!r} has {expected}. One shared policy needs equal spaces: wrap "
                        "the environment in supersuit.pad_observations_v0 and pad_action_space_v0."
                    )
    size = len(agents)
    first = worlds[0].observation_space(agents[0]), worlds[0].action_space(agents[0])
    return Layout(len(worlds) * size, *first, first_index * size, world_size=size, reset_size=size)
