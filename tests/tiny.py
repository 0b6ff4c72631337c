"""The smallest environment and policy that still show a rule."""

import gymnasium as gym
import keras
import numpy as np
from gymnasium import spaces

from rollgrad import batch_env, policies


class Pay(gym.Env):
    """Shows its step number, pays the sum of its action, and ends after `length` steps."""

    observation_space = spaces.Box(-1e9, 1e9, (1,))

    def __init__(self, length, action_space=None):
        self.length, self.action_space = length, action_space or spaces.Box(-100, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), float(np.sum(action)), self.time == self.length, False, {}


def pay(length, action_space=None, n_slots=1):
    return batch_env.BatchEnv([Pay(length, action_space) for _ in range(n_slots)])


class Own(policies.Policy):
    """Has one weight vector `w`, and gives the distribution `make(w, features)`."""

    def __init__(self, make, w=(0.0,)):
        super().__init__()
        self.make = make
        self.w = self.add_weight((len(w),), keras.initializers.Constant(w))

    def get_dist(self, features):
        return self.make(self.w.value, features)
