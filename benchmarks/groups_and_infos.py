"""What groups, and one step info, cost a gradient step: its speed over that of a plain one.

python -m benchmarks.groups_and_infos
"""

import gymnasium as gym
import numpy as np
from absl import app, flags

from benchmarks import harness
from rollgrad import batch_env, native_envs

_ROUNDS = flags.DEFINE_integer("rounds", 21, "Turns for each contender; the median counts.")
CONTENDERS = {
    "plain": {},
    "groups of 8": {"group_size": 8},
    "a step info": {"step_infos": ["cost"]},
}


class Costly(gym.Wrapper):
    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"cost": abs(action[0])}


class NativeCostly(native_envs.Pendulum):
    def step(self, states, actions, noise):
        return *super().step(states, actions, noise), {"cost": abs(actions[:, 0])}


def row(backend, n_envs):
    source = NativeCostly if backend == "tensorflow" else "Pendulum-v1"
    options = {} if backend == "tensorflow" else {"wrappers": [Costly]}
    n_envs = 8 if harness.TINY.value else n_envs
    with batch_env.make_batch_env(source, n_envs, backend=backend, **options) as env:
        steps = {name: harness.gradient_step(env, **each) for name, each in CONTENDERS.items()}
        plain, *others = harness.race(steps, _ROUNDS.value)[0].values()
    quartiles = (np.percentile(each / plain, (50, 25, 75)) for each in others)
    ratios = ("{:.2f} ({:.2f} to {:.2f})".format(*each) for each in quartiles)
    return backend, n_envs, f"{np.median(plain) / 1e3:.1f}k", *ratios


def main(_):
    sizes = ("serial", 16), ("process", 64), ("tensorflow", 16), ("tensorflow", 256)
    harness.print_table(("backend", "slots", *CONTENDERS), (row(*each) for each in sizes))


if __name__ == "__main__":
    app.run(main)
