"""A task that needs memory: a GRU policy solves it, and a feed-forward one stays at chance.

python examples/memory_task.py --out=runs/memory
"""

import argparse
import pathlib

import gymnasium as gym
import keras
import numpy as np

from rollgrad import batch_env, evaluation, policies, training


class Recall(gym.Env):
    """Shows a cue, -1 or 1, at the reset alone. Naming it `delay` steps later pays 1."""

    observation_space = gym.spaces.Box(-1.0, 1.0, (2,))  # The cue, and "answer now".
    action_space = gym.spaces.Discrete(2)

    def __init__(self, delay=5):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        is_answer = self.time == self.delay
        self.time += 1
        observation = np.array([0, self.time == self.delay], np.float32)
        return observation, float(is_answer and action == self.cue), is_answer, False, {}


def train_and_score(recurrent, seed, iterations, out=None, algorithm="reinforce"):
    keras.utils.set_random_seed(seed)
    with batch_env.make_batch_env(Recall, 64) as env:
        policy = policies.make_policy(
            env, hidden_sizes=(16,), recurrent=recurrent, recurrent_size=16
        )
        training.train(
            env,
            policy,
            algorithm=algorithm,
            n_trajectories=64,
            learning_rate=0.01,
            iterations=iterations,
            seed=seed,
            out=out,
            show_progress=False,
        )
        return evaluation.evaluate_policy(policy, env, 1000, seed=seed).mean


def main(out, n_seeds, iterations):
    runs = {}
    for label, recurrent in {"GRU": "gru", "feed-forward": None}.items():
        runs[label] = [out / f"{label}-{seed}" for seed in range(n_seeds)]
        scores = [
            train_and_score(recurrent, seed, iterations, folder)
            for seed, folder in enumerate(runs[label])
        ]
        print(f"{label}: right in", ", ".join(f"{score:.1%}" for score in scores))
    training.plot_runs(runs, out / "memory.png", title="Recalling a cue after 5 steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default="runs/memory")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=40)
    arguments = parser.parse_args()
    main(arguments.out, arguments.seeds, arguments.iterations)
