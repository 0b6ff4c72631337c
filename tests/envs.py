"""Small environments for the tests. No TensorFlow here: workers import this module."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MIXED_SPACE = spaces.Dict(
    arm=spaces.Box(-1.0, 1.0, (2,)),
    tools=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4], start=[1, 0])]),
    switches=spaces.MultiBinary(3),
)
SPACES = {
    "box": spaces.Box(-1.0, 1.0, (2,)),
    "matrix": spaces.Box(-1.0, 1.0, (2, 3)),
    "scalar": spaces.Box(-1.0, 1.0, ()),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 4], start=[1, 0]),
    "multi_binary": spaces.MultiBinary(3),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(0.0, 1.0, (1,))]),
    "nested": MIXED_SPACE,
}
IMAGE_SPACE = spaces.Box(0, 255, (8, 8, 3), np.uint8)


class Counter(gym.Env):
    """Observes its step count, pays `reward`, and says done once, at step `length`."""

    observation_space = spaces.Box(0.0, np.inf, (1,))

    def __init__(self, length=3, reward=1.0, action_space=None, truncates=False):
        self.length, self.reward, self.truncates = length, reward, truncates
        self.action_space = action_space or spaces.Discrete(2)
        self.actions = []
        self.n_resets = self.n_closes = self.time = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.n_resets += 1
        return self.observe(), {"options": options}

    def step(self, action):
        self.actions.append(action)
        self.time += 1
        ends = self.time == self.length
        flags = ends and not self.truncates, ends and self.truncates
        return self.observe(), self.reward, *flags, {"time": self.time}

    def observe(self):
        return np.array([self.time], np.float32)

    def close(self):
        self.n_closes += 1


class CoinLength(Counter):
    """Lasts one of `lengths`, drawn from its reset seed."""

    def __init__(self, lengths=(1, 10)):
        super().__init__()
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        self.length = self.np_random.choice(self.lengths)
        return result


class AnySpaces(gym.Env):
    """Random observations for 1 to 6 steps, and a reward for each valid action."""

    def __init__(self, observation_space=SPACES["box"], action_space=SPACES["discrete"]):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps_left = self.np_random.integers(1, 7)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps_left -= 1
        flat = spaces.flatten(self.action_space, action)
        reward = float(flat @ np.arange(1, len(flat) + 1))
        return self.observation_space.sample(), reward, bool(self.steps_left == 0), False, {}


class GoesBad(Counter):
    """Gives `value` in `field` at step 2."""

    observation_space = spaces.Dict(position=spaces.Box(-np.inf, np.inf, (1,)))

    def __init__(self, field=None, value=np.nan):
        super().__init__(length=4)
        self.field, self.value = field, value

    def observe(self):
        is_bad = self.time == 2 and self.field == "observation"
        return {"position": np.array([self.value if is_bad else 0.0], np.float32)}

    def step(self, action):
        self.reward = self.value if self.time == 1 and self.field == "reward" else 1.0
        return super().step(action)
