"""PettingZoo's two interfaces as one: a move takes actions, and brings news for some agents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollgrad._batches import old_api


class News(NamedTuple):
    """What a reset or a move has brought one agent.

    Attributes:
        observation: `None` if it has no new one.
        info: As the environment gave it.
        reward: Likewise.
        terminated: Likewise.
        truncated: Likewise.
        has_left: Its episode is over, whatever the flags say.
        is_waiting: It is not to act next.
    """

    observation: Any = None
    info: Any = None
    reward: Any = 0
    terminated: Any = False
    truncated: Any = False
    has_left: bool = False
    is_waiting: bool = False


class AtOnce:
    """A parallel environment. An agent that is absent after the reset may join later."""

    def __init__(self, env: Any) -> None:
        self._env, self._joined = env, set[Any]()

    def reset(self, seed: int | None, options: Any) -> dict[Any, News]:
        observations, infos = self._env.reset(seed=seed, options=options)
        self._joined, infos = observations.keys() & set(self._env.agents), old_api.as_info(infos)
        return {name: News(observations[name], infos.get(name)) for name in self._joined}

    def step(self, actions: Mapping[Any, Any]) -> dict[Any, News]:
        """Takes an action for each agent whose episode has not ended."""
        joined = self._joined
        *by_agent, infos = self._env.step({k: x for k, x in actions.items() if k in joined})
        observations, rewards, terminations, truncations = by_agent
        present, infos, news = set(self._env.agents), old_api.as_info(infos), {}
        for name in actions:
            if name in present and name in observations:
                joined.add(name)
            has_left = name not in present and (name in joined or not present)
            news[name] = News(
                observations.get(name),
                infos.get(name),
                rewards.get(name, 0),
                terminations.get(name, False),
                truncations.get(name, False),
                has_left,
                name not in joined,
            )
        return news


class Alternating:
    """A turn-based (AEC) environment. An agent has news when its turn comes, or its end."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._at_reset: dict[Any, News] = {}

    def reset(self, seed: int | None, options: Any) -> dict[Any, News]:
        self._env.reset(seed=seed, options=options)
        # A reset can tell of no reward or end, so those wait for the first move.
        self._at_reset = self._until_a_turn()
        return {k: News(x.observation, x.info) for k, x in self._at_reset.items() if not x.has_left}

    def step(self, actions: Mapping[Any, Any]) -> dict[Any, News]:
        """Takes an action for each agent whose episode has not ended, and uses one."""
        env = self._env
        news = {name: each for name, each in self._at_reset.items() if each.has_left}
        self._at_reset = {}
        if env.agents:
            if env.agent_selection not in actions:
                raise ValueError(
                    f"It is the turn of {env.agent_selection!r}, which is none of possible_agents "
                    "or has ended already. Give an agent that comes back a new name."
                )
            env.step(actions[env.agent_selection])
            news |= self._until_a_turn()
        never_joined = () if env.agents else actions.keys() - news.keys()
        return news | dict.fromkeys(never_joined, News(has_left=True))

    def _until_a_turn(self) -> dict[Any, News]:
        """Sees off the agents that have ended, as a loop over `agent_iter` does."""
        env, news = self._env, {}
        while env.agents:
            name = env.agent_selection
            if name in news:
                raise ValueError(
                    f"Agent {name!r} has ended, but is selected again after step(None). Start the "
                    "environment's step with PettingZoo's _was_dead_step for such an agent."
                )
            observation, reward, terminated, truncated, info = env.last()
            has_left = bool(terminated or truncated)
            news[name] = News(observation, info, reward, terminated, truncated, has_left)
            if not has_left:
                break
            env.step(None)
        return news


def outstanding(env: Any) -> dict[Any, News]:
    """Returns what each agent of a turn-based world would be told, were it its turn."""
    owed = env._cumulative_rewards  # noqa: SLF001  # PettingZoo's last() reads only one agent's.
    return {name: News(env.observe(name), env.infos[name], owed[name]) for name in env.agents}
