"""Times whole iterations of PPO beside a peer with equal settings and networks.

Each run has a fresh process, and the libraries take turns. The speed is that of the median
iteration. The whole run also counts making the environments and the networks, tracing and
compiling, but not imports. Memory is the peak of the process that trains.

    python -m benchmarks.whole_iterations
"""

import dataclasses
import itertools
import json
import os
import pathlib
import resource
import statistics
import subprocess
import sys
import time

from absl import app, flags

from benchmarks import ppo_runs
from benchmarks.ppo_runs import Case

_ROUNDS = flags.DEFINE_integer("rounds", 3, "Runs of each library in each case.")
_ONLY = flags.DEFINE_string("only", "", "Run only the cases whose names hold this.")
_TINY = flags.DEFINE_boolean("tiny", False, "Only show that it runs: the figures mean nothing.")
_ONE = flags.DEFINE_string("one", None, "With --only: do that library's run in this process.")

_COMPILED = Case("CartPole-v1", "rejax", "tensorflow", normalize=True, n_iterations=128)
_PONG = Case("ALE/Pong-v5", n_envs=8, epochs=2, n_iterations=6)
_BUILT_IN = "the built-in policy"
CASES = {
    "CartPole-v1, tensorflow backend, Normalize": _COMPILED,
    "the same, 1,024 environments": dataclasses.replace(
        _COMPILED, n_envs=1024, epochs=2, minibatch=8192, n_iterations=32
    ),
    "the same at 16, own LayerNorm policy, monitor": dataclasses.replace(
        _COMPILED, peer=_BUILT_IN, layer_norm=True, monitor=True
    ),
    "Pendulum-v1, serial": Case("Pendulum-v1", "RLtools", n_iterations=40),
    "CartPole-v1, serial": Case("CartPole-v1"),
    "CartPole-v1, LSTM": Case("CartPole-v1", "sb3-contrib", lstm=True, n_iterations=8),
    "Pendulum-v1, own LayerNorm policy": Case("Pendulum-v1", layer_norm=True),
    "Pong, serial": _PONG,
    "Pong, two workers": dataclasses.replace(_PONG, backend="process", n_workers=2),
}


def run_here(library, case):
    if library == _BUILT_IN:
        library, case = "rollgrad", dataclasses.replace(case, layer_norm=False, monitor=False)
    run = ppo_runs.LIBRARIES[library](case)
    times = [time.perf_counter()]
    run(case.n_iterations, lambda: times.append(time.perf_counter()))
    seconds = statistics.median(b - a for a, b in itertools.pairwise(times[1:]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps([case.n_envs * case.n_steps / seconds, times[-1] - times[0], peak]))


def run_apart(library, name):
    """Returns the steps a second, the seconds of the whole run, and the peak gigabytes."""
    own = pathlib.Path(__file__).parent.parent / "scripts" / "rejax-python"
    flags = [f"--one={library}", f"--only={name}", f"--tiny={_TINY.value}"]
    done = subprocess.run(
        [own if library == "rejax" else sys.executable, "-m", __spec__.name, *flags],
        capture_output=True,
        text=True,
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"},
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main(_):
    cases = {name: case for name, case in CASES.items() if _ONLY.value in name}
    if _TINY.value:
        tiny = {"n_iterations": 2, "epochs": 1, "n_steps": 32}
        cases = {name: dataclasses.replace(case, **tiny) for name, case in cases.items()}
    if _ONE.value:
        return run_here(_ONE.value, *cases.values())
    print("| case | peer | steps/s | the peer's | ratio | whole run, s | GB |\n" + "|---" * 7 + "|")
    for name, case in cases.items():
        rounds = [
            [run_apart(library, name) for library in ("rollgrad", case.peer)]
            for _ in range(1 if _TINY.value else _ROUNDS.value)
        ]
        ours, theirs = (
            list(map(statistics.median, zip(*runs, strict=True)))
            for runs in zip(*rounds, strict=True)
        )
        ratios = sorted(mine[0] / peers[0] for mine, peers in rounds)
        print(
            f"| {name} | {case.peer} | {ours[0]:,.0f} | {theirs[0]:,.0f} | "
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) | "
            f"{ours[1]:.1f} and {theirs[1]:.1f} | {ours[2]:.2f} and {theirs[2]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    app.run(main)
