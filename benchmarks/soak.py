"""Memory, open files and child processes over many collections on each backend.

scripts/loopback-only python -m benchmarks.soak
"""

import gc
import os

import gymnasium as gym
import psutil
from absl import app, flags

from benchmarks import harness, loopback
from rollgrad import batch_env

# By name: the backend, and what differs from a collection with its gradient, scored in the parent.
CASES = {
    **{name: (name, {}) for name in ("serial", "process", "envpool", "tensorflow", "vector")},
    "compiled": ("tensorflow", {}),
    "compiled, no gradient": ("tensorflow", {"differentiates": False}),
    "process, scoring in workers": ("process", {"scoring": "workers"}),
    "process, scoring in workers, no gradient": (
        "process",
        {"scoring": "workers", "differentiates": False},
    ),
    "ray, scoring in workers": ("ray", {"scoring": "workers"}),
    "ray, scoring in workers, no gradient": (
        "ray",
        {"scoring": "workers", "differentiates": False},
    ),
    "ray": ("ray", {}),
}
_BACKENDS = flags.DEFINE_list("backends", [each for each, _ in CASES.values()], "Which to run.")
_COLLECTIONS = flags.DEFINE_integer("collections", 2000, "How many, after the warm-up.")
WARM_UP = 300


def held(worker_ids):
    gc.collect()
    parent = psutil.Process()
    children = parent.children(recursive=True)
    workers = [child for child in children if child.pid in worker_ids]
    memory = map(harness.megabytes, ([parent], workers, set(children) - set(workers)))
    return *memory, sum(process.num_fds() for process in (parent, *children)), len(children)


def row(name):
    backend, options = CASES[name]
    if backend == "vector":
        env = batch_env.BatchEnv.from_vector_env(gym.make_vec("CartPole-v1", 8, "sync"))
    else:
        env = batch_env.make_batch_env("CartPole-v1", 8, backend=backend, n_workers=2)
    with env:
        worker_ids = env.batch_core.backend.run(lambda _: os.getpid())
        make_run = harness.compiled_step if name.startswith("compiled") else harness.gradient_step
        run, readings = make_run(env, **options), []
        for count in (1, 2) if harness.TINY.value else (WARM_UP, _COLLECTIONS.value):
            for _ in range(count):
                run()
            readings.append(held(worker_ids))
    return name, *(f"{before} to {after}" for before, after in zip(*readings, strict=True))


def main(_):
    if "ray" in _BACKENDS.value:
        loopback.require_loopback_only()
    names = [name for name, (backend, _) in CASES.items() if backend in _BACKENDS.value]
    if harness.TINY.value:  # Their workers take long to start, and other benchmarks run them.
        names = [name for name in names if "," not in name]
    header = ("case", "parent, MB", "workers, MB", "other children, MB", "open files", "children")
    harness.print_table(header, map(row, names))


if __name__ == "__main__":
    app.run(main)
