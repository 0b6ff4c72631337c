"""Memory over many iterations of PPO, with its defaults.

python -m benchmarks.soak_training
"""

import gc
import threading

import psutil
from absl import app

from benchmarks import harness
from rollgrad import batch_env, policies, training, wrappers

WARM_UP, ITERATIONS = 200, 1000
# The backend, and the policy's memory.
CASES = ("tensorflow", None), ("tensorflow", "gru"), ("process", None)


def row(backend, recurrent):
    first, last = (1, 2) if harness.TINY.value else (WARM_UP, WARM_UP + ITERATIONS)
    readings = []

    def read(progress):
        if progress.iteration in (first, last):
            gc.collect()
            parent = psutil.Process()
            held = harness.megabytes([parent]), harness.megabytes(parent.children())
            readings.append((*held, threading.active_count()))

    with batch_env.make_batch_env("CartPole-v1", 16, backend=backend) as raw:
        env = wrappers.Normalize(raw)
        policy = policies.make_policy(env, hidden_sizes=(64, 64), recurrent=recurrent)
        # A recurrent pass takes twenty times as long.
        options = {"epochs": 1} if recurrent or harness.TINY.value else {}
        options |= {"iterations": last, "callbacks": [read], "show_progress": False}
        training.train(env, policy, algorithm="ppo", seed=0, **options)
    changes = (f"{before} to {after}" for before, after in zip(*readings, strict=True))
    return backend, recurrent or "none", *changes


def main(_):
    header = "backend", "memory", "parent, MB", "workers, MB", "Python's threads"
    harness.print_table(header, (row(*case) for case in CASES))


if __name__ == "__main__":
    app.run(main)
