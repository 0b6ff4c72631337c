"""Small multi-agent environments with roles, turns and agents that come late."""

import gymnasium as gym
import numpy as np
import pettingzoo


class Hunt(pettingzoo.ParallelEnv):
    """Two hunters are paid their choices, and a prey minus its action's square.

    Each sees the time and a draw. `hunter_1` leaves a step early, and `prey` may join late.
    """

    possible_agents = ("hunter_0", "prey", "hunter_1")
    metadata, render_mode = {"name": "hunt"}, "rgb_array"

    def __init__(self, joins_at=0, render_mode=None):
        self.joins_at = joins_at

    def observation_space(self, agent):
        return gym.spaces.Box(-99, 99, (3 if agent == "prey" else 2,))

    def action_space(self, agent):
        return gym.spaces.Box(-9, 9, (1,)) if agent == "prey" else gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.draw = 0, np.random.default_rng(seed).random()
        self.length = 4 + int(3 * self.draw)
        self.agents = [x for x in self.possible_agents if x != "prey" or not self.joins_at]
        return self.seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents), (actions, self.agents)
        self.time += 1
        rewards = {k: -(float(x[0]) ** 2) if np.ndim(x) else float(x) for k, x in actions.items()}
        self.agents += ["prey"] * (self.time == self.joins_at)
        seen, infos = self.seen(), {agent: {"time": self.time} for agent in self.agents}
        ends = {x: self.time >= self.length - (x == "hunter_1") for x in self.agents}
        self.agents = [agent for agent in self.agents if not ends[agent]]
        return seen, rewards, ends, dict.fromkeys(ends, False), infos

    def seen(self):
        row = np.float32([self.time, self.draw, 7])
        return {agent: row[: self.observation_space(agent).shape[0]] for agent in self.agents}

    def state(self):
        return np.float32([self.length - self.time])

    def render(self):
        return np.full((16, 16, 3), 30 * self.time, np.uint8)


class EqualHunt(Hunt):
    def observation_space(self, agent):
        return gym.spaces.Box(-99, 99, (2,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)


class Script(pettingzoo.AECEnv):
    """The agents move in the order of a text such as `"aab"`. Move `k` pays `10**k` to each."""

    possible_agents = ("a", "b")
    metadata = {"name": "script"}

    def __init__(self, orders=("aba",)):
        self.orders = orders

    def observation_space(self, agent):
        return gym.spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.order = self.orders[np.random.default_rng(seed).integers(len(self.orders))]
        self.order = (options or {}).get("order", self.order)
        self.time, self.agents, self.agent_selection = 0, [*self.possible_agents], self.order[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {"time": 0} for agent in self.agents}

    def observe(self, agent):
        return np.float32([self.time])

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = dict.fromkeys(self.agents, 10**self.time)
        self._accumulate_rewards()
        self.time += 1
        self.infos = {agent: {"time": self.time} for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, self.time == len(self.order))
        self.agent_selection = self.order[self.time % len(self.order)]
