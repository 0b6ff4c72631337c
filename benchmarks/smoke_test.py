"""Runs each benchmark at a tiny size, so that none rots. It judges no figure.

scripts/loopback-only pytest benchmarks
"""

import pathlib
import re
import subprocess
import sys
import tempfile

from absl.testing import parameterized

FOLDER = pathlib.Path(__file__).parent
# By program, and after a comma any label: its flags, and a row that it prints last, or writes.
RUNS = {
    "check_time": ("", r"check 2: [\d.]+ s, consistent"),
    "estimator_table": ("--n_batches=2", r"at discount 0.99 \| \d+%"),
    "groups_and_infos": ("--tiny", r"\| tensorflow \| 8 \| [\d.]+k \| [\d.]+ "),
    "growth": ("--tiny", r"one long episode, REINFORCE \| 250 \| \d+ MB"),
    "interval_coverage": ("--trials=1", r"on 5 tasks \| \d+%, \d+%"),
    "planted_mistakes": ("--n_seeds=1", r"the first N episodes to finish \| \d/1"),
    "roles": ("--tiny", r"\| process \| 2 \| [\d.]+k \| [\d.]+ "),
    "sb3_learning_curve": ("--env=CartPole-v1 --steps=1 --out={folder}/run", r"\n1,2048,"),
    "soak": ("--tiny", r"\| ray \| \d+ to \d+"),
    "soak_training": ("--tiny", r"\| process \| none \| \d+ to \d+"),
    "study_time": ("--tiny", r"\| 1 \| [\d.]+ s \| [\d.]+ s"),
    "throughput": (
        "--tiny",
        r"\| ray \| built-in \| HalfCheetah-v5 x 2 \| [\d.]+k \| process backend",
    ),
    "warm_starts": ("--tiny --seeds=1", r"\| 0 \| \d+ ± \d+ \| \d+ ± \d+; \d+ \|"),
    "whole_iterations": (
        "--tiny --only=Normalize|monitor|LSTM|workers",
        r"\| Pong, two workers \| Stable-Baselines3 \| [\d,]+ \|",
    ),
    "whole_iterations, more": (
        "--tiny --only=Pendulum|HalfCheetah",
        r"RLtools \| [\d,]+ (.*\n){2}\| train --env=HalfCheetah.* \| 8678c9b \| [\d,]+ \|",
    ),
    "worker_costs": ("--tiny", r"\| HalfCheetah-v5 \| process \| workers \| \d+ kB"),
}


class BenchmarksTest(parameterized.TestCase):
    def test_every_benchmark_is_listed(self):
        is_program = re.compile(r'^if __name__ == "__main__"', re.MULTILINE).search
        programs = [path.stem for path in FOLDER.glob("*.py") if is_program(path.read_text())]
        self.assertCountEqual(programs, {name.partition(",")[0] for name in RUNS})

    @parameterized.named_parameters((name, name, *run) for name, run in RUNS.items())
    def test_it_runs_to_its_last_row(self, name, flags, last_row):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        arguments = [flag.format(folder=folder) for flag in flags.split()]
        done = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{name.partition(',')[0]}", *arguments],
            cwd=FOLDER.parent,
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        written = "".join(path.read_text() for path in folder.glob("*/metrics.csv"))
        self.assertRegex(done.stdout + written, last_row)
