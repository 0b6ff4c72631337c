"""Times whole iterations of PPO beside a peer with equal settings and networks.

Each run has a fresh process, and the libraries take turns. The speed is that of the median
iteration. The whole run also counts making the environments and the networks, tracing and
compiling, but not imports. Memory is the peak of the process that trains.

The last rows run a command with its defaults, beside the same command of a release from Git. Their
speed is over all the iterations, and their whole run is that of the process.

    python -m benchmarks.whole_iterations
"""

import csv
import dataclasses
import itertools
import json
import os
import pathlib
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from absl import app, flags

from benchmarks import ppo_runs
from benchmarks.ppo_runs import Case

_ROUNDS = flags.DEFINE_integer("rounds", 3, "Runs of each library in each case.")
_ONLY = flags.DEFINE_string("only", "", "Run only the cases whose names match this.")
_TINY = flags.DEFINE_boolean("tiny", False, "Only show that it runs: the figures mean nothing.")
_ONE = flags.DEFINE_string("one", None, "With --case: do that library's run in this process.")
_CASE = flags.DEFINE_string("case", None, "The name of that run's case.")
_RELEASE = flags.DEFINE_string("release", "8678c9b", "The commit that commands are compared with.")

ROOT = pathlib.Path(__file__).parent.parent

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
COMMANDS = "train --env=HalfCheetah-v5 --algorithm=ppo", "train --env=CartPole-v1"


def run_here(library, case):
    if library == _BUILT_IN:
        library, case = "rollgrad", dataclasses.replace(case, layer_norm=False, monitor=False)
    run = ppo_runs.LIBRARIES[library](case)
    times = [time.perf_counter()]
    run(case.n_iterations, lambda: times.append(time.perf_counter()))
    seconds = statistics.median(b - a for a, b in itertools.pairwise(times[1:]))
    peak = peak_gigabytes(resource.RUSAGE_SELF)
    print(json.dumps([case.n_envs * case.n_steps / seconds, times[-1] - times[0], peak]))


def run_apart(library, name):
    """Returns the steps a second, the seconds of the whole run, and the peak gigabytes."""
    python = ROOT / "scripts" / "rejax-python" if library == "rejax" else sys.executable
    flags = [f"--one={library}", f"--case={name}", f"--tiny={_TINY.value}"]
    flags.append(f"--release={_RELEASE.value}")
    done = subprocess.run(
        [python, "-m", __spec__.name, *flags],
        capture_output=True,
        text=True,
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"},
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def run_command(library, command):
    with tempfile.TemporaryDirectory() as name:
        source = ROOT if library == "rollgrad" or _TINY.value else pathlib.Path(name)
        if source != ROOT:
            archive = ["git", "-C", ROOT, "archive", _RELEASE.value, "rollgrad"]
            subprocess.run(
                ["tar", "-xC", source], input=subprocess.check_output(archive), check=True
            )
        subprocess.run([sys.executable, "-m", "compileall", "-q", source / "rollgrad"], check=True)
        arguments = [*command.split(), f"--out={name}/run", *["--iterations=1"] * _TINY.value]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rollgrad", *arguments], cwd=source, check=True)
        seconds = time.perf_counter() - start
        with open(f"{name}/run/metrics.csv") as file:
            *_, last = csv.DictReader(file)
    speed = int(last["env_steps"]) / float(last["wall_time"])
    print(json.dumps([speed, seconds, peak_gigabytes(resource.RUSAGE_CHILDREN)]))


def peak_gigabytes(whose):
    return resource.getrusage(whose).ru_maxrss * 1024 / 1e9


def main(_):
    if _CASE.value in COMMANDS:
        return run_command(_ONE.value, _CASE.value)
    if _CASE.value:
        tiny = {"n_iterations": 2, "epochs": 1, "n_steps": 32} if _TINY.value else {}
        return run_here(_ONE.value, dataclasses.replace(CASES[_CASE.value], **tiny))
    print("| case | peer | steps/s | the peer's | ratio | whole run, s | GB |\n" + "|---" * 7 + "|")
    peers = {name: case.peer for name, case in CASES.items()}
    for name, peer in (peers | dict.fromkeys(COMMANDS, _RELEASE.value)).items():
        if not re.search(_ONLY.value, name):
            continue
        rounds = [
            [run_apart(library, name) for library in ("rollgrad", peer)]
            for _ in range(1 if _TINY.value else _ROUNDS.value)
        ]
        ours, theirs = (
            list(map(statistics.median, zip(*runs, strict=True)))
            for runs in zip(*rounds, strict=True)
        )
        ratios = sorted(mine[0] / other[0] for mine, other in rounds)
        print(
            f"| {name} | {peer} | {ours[0]:,.0f} | {theirs[0]:,.0f} | "
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) | "
            f"{ours[1]:.1f} and {theirs[1]:.1f} | {ours[2]:.2f} and {theirs[2]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    app.run(main)
