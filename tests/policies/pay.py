"""An environment whose return shows the actions. No TensorFlow here: workers import this."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Pay(gym.Env):
    """Shows its step number, pays the sum of its action, and offers `mask` if that is given."""

    observation_space = spaces.Box(-1e9, 1e9, (1,))

    def __init__(self, length=1, action_space=None, mask=None):
        self.length, self.action_space = length, action_space or spaces.Box(-100, 100, (1,))
        if mask is not None:
            self.action_masks = lambda: np.array(mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        parts = action.values() if isinstance(action, dict) else action
        reward = float(np.sum(np.hstack([*parts]) if np.iterable(parts) else parts))
        return np.full(1, self.time, np.float32), reward, self.time == self.length, False, {}
