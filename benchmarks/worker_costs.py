"""What workers cost to start, what their messages weigh, and where the learner becomes the limit.

scripts/loopback-only python -m benchmarks.worker_costs [--only=starting,steps,limit]
"""

import concurrent.futures
import contextlib
import multiprocessing
import statistics
import time
from typing import NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
from absl import app, flags

from benchmarks import harness, loopback, own_policies
from rollgrad import batch_env, wrappers
from rollgrad._workers import pool
from rollgrad._workers.transport import Addend
from rollgrad._workers.worker import Worker

_ONLY = flags.DEFINE_list("only", ["starting", "steps", "limit"], "Tables to make.")

CHEETAH, PONG = "HalfCheetah-v5", "ALE/Pong-v5"
SCORINGS = ("parent", "workers")
SLOTS_PER_WORKER = 8
MORE_WORKERS = 8
NETWORK_BYTES_PER_SECOND = 10e9 / 8


def start_up(kind):
    def make():
        return batch_env.make_batch_env("Pendulum-v1", 16, backend="process", n_workers=2)

    times, first_calls = [], []
    for _ in range(3):
        env, seconds = harness.timed(make)
        with env:
            times.append(seconds)
            first_calls.append(harness.timed(harness.gradient_step(env, kind=kind))[1])
            largest = max(child.memory_info().rss for child in psutil.Process().children())
    return (
        kind,
        f"{statistics.median(times):.2f} s",
        f"{first_calls[0]:.1f} s",
        f"{largest / 1e6:.0f} MB",
    )


def start_up_rows():
    """Each in a new process, so that its first call also pays for all that is loaded once."""
    context = multiprocessing.get_context("spawn")
    kinds = ["own MLP"] if harness.TINY.value else list(own_policies.MAKERS)
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        yield from processes.map(start_up, kinds)


class Cost(NamedTuple):
    """Of one collection and its gradient. `received` leaves the workers' gradients out."""

    steps: int
    sent: int
    received: int
    gradients: int
    waiting: float
    cpu: float


def cost_of(env, run):
    """Measures the parent of one batch."""
    requests, answers, waits = [], [], []

    def spy(owner, name, note):
        original = getattr(owner, name)

        def call(*arguments):
            result, seconds = harness.timed(lambda: original(*arguments))
            note(result, seconds)
            return result

        return mock.patch.object(owner, name, call)

    def note_answer(answer, _):
        answers.append((len(answer), Addend.__name__.encode() in answer[:100]))

    transport = env.batch_core.backend._transport
    with (
        spy(pool, "encode", lambda request, _: requests.append(len(request))),
        spy(Worker, "receive", note_answer),
        spy(transport, "wait", lambda _, seconds: waits.append(seconds)),
        spy(transport, "add_up", lambda _, seconds: waits.append(seconds)),
    ):
        start = time.process_time()
        n_steps = run()
        cpu = time.process_time() - start
    sizes = (sum(size for size, flag in answers if flag == each) for each in (False, True))
    return Cost(n_steps, sum(requests), *sizes, sum(waits), cpu)


def nap(env, seconds):
    """Returns a run in which the parent only waits."""
    return lambda: len(env.batch_core.backend.run(lambda _: time.sleep(seconds)))


def median_costs(envs_and_runs, rounds):
    """They take turns, so that a slow spell of the machine falls on all of them."""
    for _, run in envs_and_runs:
        run()
    rounds = 1 if harness.TINY.value else rounds
    costs = [[cost_of(env, run) for env, run in envs_and_runs] for _ in range(rounds)]
    return [Cost(*each) for each in np.median(costs, axis=0)]


def make(env_id, n_workers, backend="process", n_slots=SLOTS_PER_WORKER):
    options = {"backend": backend, "n_workers": n_workers}
    if env_id != PONG:
        return batch_env.make_batch_env(env_id, n_workers * n_slots, **options)
    options |= {"env_kwargs": {"frameskip": 1}, "wrappers": [gym.wrappers.AtariPreprocessing]}
    return wrappers.FrameStack(batch_env.make_batch_env(env_id, n_workers * n_slots, **options), 4)


def step_row(env_id):
    """Compares collections of short episodes and of longer ones, on the same workers."""
    n_slots, lengths = {CHEETAH: (80, (100, 1000)), PONG: (8, (25, 250))}[env_id]
    n_workers = 2
    if harness.TINY.value:
        n_workers, n_slots, lengths = 1, 1, (2, 4)
    with make(env_id, n_workers, n_slots=n_slots) as env:
        runs = [
            (env, harness.gradient_step(env, scoring=scoring, max_steps=length))
            for scoring in SCORINGS
            for length in lengths
        ]
        costs = median_costs(runs, 5)
    pairs = costs[:2], costs[2:]
    per_step = [(long.cpu - short.cpu) / (long.steps - short.steps) for short, long in pairs]
    return (
        env_id,
        *(f"{long.received / long.steps:,.1f}" for _, long in pairs),
        *(f"{1e6 * each:,.2f}" for each in per_step),
        f"{per_step[1] / per_step[0]:.3f}",
    )


def limit_rows(env_id, backend):
    """Compares one worker with several, each of which runs as many episodes.

    Several take longer only because they share the cores here, so what the parent spends on merely
    waiting that much longer is taken off.
    """
    more, options = (1, {"max_steps": 5}) if harness.TINY.value else (MORE_WORKERS, {})
    naps = 0.1, 0.2 if harness.TINY.value else 2.1
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(make(env_id, n, backend)) for n in (1, 1 + more)]
        for scoring in SCORINGS:
            runs = [(env, harness.gradient_step(env, scoring=scoring, **options)) for env in envs]
            runs += [(envs[1], nap(envs[1], seconds)) for seconds in naps]
            one, many, short, long = median_costs(runs, 25)
            idle_rate = (long.cpu - short.cpu) / (long.waiting - short.waiting)
            cpu = (many.cpu - one.cpu - idle_rate * (many.waiting - one.waiting)) / more
            back = one.received + one.gradients
            network = (one.sent + back) / NETWORK_BYTES_PER_SECOND if backend == "ray" else 0
            yield (
                env_id,
                backend,
                scoring,
                f"{one.sent / 1e3:,.0f} kB",
                f"{back / 1e3:,.0f} kB",
                f"{1e3 * one.waiting:.0f} ms",
                f"{1e3 * cpu:.2f} ms",
                f"{1e3 * network:.2f} ms",
                f"{one.waiting / (cpu + network):.0f}",
            )


def main(_):
    if "starting" in _ONLY.value:
        harness.print_table(("policy", "workers ready", "first call", "a worker"), start_up_rows())
    if "steps" in _ONLY.value:
        header = [f"{each}, {scoring}" for each in ("bytes", "us of CPU") for scoring in SCORINGS]
        tasks = [PONG] if harness.TINY.value else [CHEETAH, PONG]
        harness.print_table(["task", *header, "ratio"], map(step_row, tasks))
    if "limit" in _ONLY.value:
        loopback.require_loopback_only()
        cases = [("Pendulum-v1", "ray"), (CHEETAH, "ray"), (CHEETAH, "process")]
        header = ["task", "backend", "scoring", "out", "back", "worker's time", "parent's CPU"]
        rows = (
            row for case in cases[-1 if harness.TINY.value else 0 :] for row in limit_rows(*case)
        )
        harness.print_table([*header, "network", "break-even"], rows)


if __name__ == "__main__":
    app.run(main)
