"""How time and memory grow with the episodes, and what memory hard cases take. Linux only.

python -m benchmarks.growth [--only=episodes,bounds] [--scales=1,10]
"""

import concurrent.futures
import multiprocessing
import pathlib
import re
import statistics

import gymnasium as gym
import keras
import numpy as np
from absl import app, flags

from benchmarks import harness
from rollgrad import batch_env, policies, training

# Each pair: the environment, then (episodes, max_steps) for the base and for the larger case.
PAIRS = [
    ("Pendulum-v1", (128, 500), (1280, 500)),
    ("CartPole-v1", (1024, 500), (10240, 500)),
    ("CartPole-v1", (1024, 500), (1024, 10**9)),
]
TINY_PAIRS = [("Pendulum-v1", (16, 100), (32, 100))]
FRAMES, STATES = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8), gym.spaces.Discrete(100_000)

_ONLY = flags.DEFINE_list("only", ["episodes", "bounds"], "Tables to print.")
_SCALES = flags.DEFINE_list("scales", ["1", "10"], "Of the hard cases' steps.")


class Lasting(gym.Env):
    """Shows one observation for `length` steps. With `first`, its first episode lasts that long."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, space, length, first=None):
        self.observation_space, self.shown = space, space.sample()
        self.length, self.first = length, first

    def reset(self, *, seed=None, options=None):
        self.left, self.first = self.first or self.length, None
        return self.shown, {}

    def step(self, action):
        self.left -= 1
        return self.shown, float(action), not self.left, False, {}


def hard_case(name, scale):
    """Returns a run, its steps, and the most megabytes that it may add."""
    if name.startswith("one long episode"):
        long, n_short = round(20_000 * scale), round(1_000 * scale)
        space, n_steps = gym.spaces.Box(-1, 1, (4,)), long + 5 * n_short
        env = batch_env.BatchEnv([Lasting(space, 5, first) for first in (long, *[None] * 15)])
        options, bound = {"n_trajectories": n_short + 1, "max_steps": long}, 300
    else:
        space, length = (FRAMES, 1250) if name.startswith("frames") else (STATES, 100)
        n_steps = 16 * round(length * scale)
        env = batch_env.BatchEnv([Lasting(space, n_steps // 16) for _ in range(16)])
        options = {"n_trajectories": 16, "max_steps": n_steps}
        bound = 2 * n_steps * np.prod(FRAMES.shape) / 1e6 + 500 if space is FRAMES else 300
    if name.endswith("gradient"):
        return harness.gradient_step(env, max_steps=n_steps), n_steps, bound
    policy = policies.make_policy(env, hidden_sizes=(64, 64))
    options |= {"algorithm": "ppo", "epochs": 1} if name.endswith("PPO") else {}
    return (
        lambda: training.train(env, policy, iterations=1, show_progress=False, **options),
        n_steps,
        bound,
    )


def megabytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


def make_run(env_id, n_episodes, max_steps):
    env = batch_env.make_batch_env(env_id, 16, seed=0)
    keras.utils.set_random_seed(
        0
    )  # The first weights decide the longest episode, and so the padding.
    harness.gradient_step(env, 1)()
    return harness.gradient_step(env, n_episodes, max_steps=max_steps)


def peak_added_by(run):
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    run()
    return megabytes("VmHWM") - before


def added_memory(*case):
    """Returns the peak memory that the first gradient adds."""
    return peak_added_by(make_run(*case))


def hard_row(name, scale):
    run, n_steps, bound = hard_case(name, scale)
    added, seconds = harness.timed(lambda: peak_added_by(run))
    verdict = "" if added <= bound else " (missed)"
    return name, f"{n_steps:,}", f"{added:,.0f} MB", f"{bound:,.0f} MB{verdict}", f"{seconds:.0f} s"


def new_processes(n_at_once):
    """A new process for each case, since allocators keep what they once had."""
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(n_at_once, context, max_tasks_per_child=1)


def time_ratio(env_id, base, large):
    """The two cases take turns of about the same length."""
    runs = {"base": make_run(env_id, *base), "large": make_run(env_id, *large)}
    growth = large[0] / base[0]
    rates, _ = harness.race(runs, rounds=5, seconds=0.3 * growth)
    return growth * statistics.median(rates["base"] / rates["large"])


def rows():
    for env_id, *cases in TINY_PAIRS if harness.TINY.value else PAIRS:
        with new_processes(2) as pool:
            futures = [pool.submit(added_memory, env_id, *case) for case in cases]
            base, large = (future.result() for future in futures)
        yield (
            env_id,
            *(f"{small:,} to {big:,}" for small, big in zip(*cases, strict=True)),
            f"x{time_ratio(env_id, *cases):.1f}",
            f"x{large / base:.1f} ({base:.0f} to {large:.0f} MB)",
        )


def hard_rows():
    names = ["frames, gradient", "Discrete(100000), gradient", "one long episode, REINFORCE"]
    scales = [0.01] if harness.TINY.value else list(map(float, _SCALES.value))
    cases = [(name, scale) for name in names for scale in scales]
    if not harness.TINY.value:
        cases += [("frames, PPO", scales[0]), ("one long episode, PPO", scales[0])]
    with new_processes(1) as pool:
        yield from pool.map(hard_row, *zip(*cases, strict=True))


def main(_):
    if "episodes" in _ONLY.value:
        harness.print_table(("task", "episodes", "max_steps", "time", "peak memory"), rows())
    if "bounds" in _ONLY.value:
        harness.print_table(("case", "steps", "peak memory", "bound", "time"), hard_rows())


if __name__ == "__main__":
    app.run(main)
