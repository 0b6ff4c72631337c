"""A task that takes its chance from a generator of one's choice. Workers import it."""

import random

import gymnasium as gym
import numpy as np

from tests import envs

SHARED = np.random.default_rng(0)
_DRAWS = {
    "own": lambda env: env.np_random.random(),
    "numpy": lambda _: np.random.random(),  # noqa: NPY002
    "python": lambda _: random.random(),
    "shared": lambda _: SHARED.random(),
    "unseen": lambda _: 0 * random.random(),
}


class Drawing(envs.Counter):
    def __init__(self, draw="own", when="step"):
        super().__init__(length=5)
        self.draw, self.when = _DRAWS[draw], when
        if when == "made":
            self.draw(self)

    def step(self, action):
        self.reward = self.draw(self) if self.when == "step" else 1
        return super().step(action)


gym.register("Drawing-v0", entry_point=f"{__name__}:Drawing")
ID = f"{__name__}:Drawing-v0"
