"""How time and memory grow with the episodes, and that `max_steps` costs nothing. Linux only.

python -m benchmarks.growth
"""

import concurrent.futures
import multiprocessing
import pathlib
import re
import statistics

from benchmarks import harness
from rollgrad import batch_env

# Each pair: the environment, then (episodes, max_steps) for the base and for the larger case.
PAIRS = [
    ("Pendulum-v1", (128, 500), (1280, 500)),
    ("CartPole-v1", (1024, 500), (10240, 500)),
    ("CartPole-v1", (1024, 500), (1024, 10**9)),
]


def megabytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def measure(env_id, n_episodes, max_steps):
    """Returns the median seconds of a gradient, and the peak memory that the first one adds."""
    env = batch_env.make_batch_env(env_id, 16, seed=0)
    harness.gradient_step(env, 1)()
    run = harness.gradient_step(env, n_episodes, max_steps=max_steps)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    run()
    added = megabytes("VmHWM") - before
    return statistics.median(harness.timed(run)[1] for _ in range(5)), added


def rows():
    # A new process for each case, since allocators keep what they once had.
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for env_id, *cases in PAIRS:
            base, large = (pool.submit(measure, env_id, *case).result() for case in cases)
            yield (
                env_id,
                *(f"{small:,} to {big:,}" for small, big in zip(*cases, strict=True)),
                f"{base[0]:.2f} to {large[0]:.2f} s (x{large[0] / base[0]:.1f})",
                f"{base[1]:.0f} to {large[1]:.0f} MB (x{large[1] / base[1]:.1f})",
            )


if __name__ == "__main__":
    harness.print_table(("task", "episodes", "max_steps", "time", "peak memory"), rows())
