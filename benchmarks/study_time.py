"""The time of 8 short CartPole runs as a study, beside a shell loop over `rollgrad train`.

python -m benchmarks.study_time
"""

import subprocess
import sys
import tempfile

import numpy as np
from absl import app

from benchmarks import harness

ROLLGRAD = sys.executable, "-m", "rollgrad"


def seconds_of(*commands):
    def run():
        with tempfile.TemporaryDirectory() as folder:
            for command in commands:
                subprocess.run([*ROLLGRAD, *command], cwd=folder, check=True, capture_output=True)

    return harness.timed(run)[1]


def row(iterations, n_runs, rounds):
    flags = "--env=CartPole-v1", f"--iterations={iterations}"
    study = "study", *flags, f"--seeds={n_runs}", "--jobs=2", "--out=study"
    loop = [("train", *flags, f"--seed={seed}", f"--out={seed}") for seed in range(n_runs)]
    times = np.array([(seconds_of(study), seconds_of(*loop)) for _ in range(rounds)])
    low, ratio, high = np.percentile(times[:, 0] / times[:, 1], (0, 50, 100))
    medians = (f"{each:.1f} s" for each in np.median(times, axis=0))
    return iterations, *medians, f"{ratio:.2f} ({low:.2f} to {high:.2f})"


def main(_):
    sizes = (1, 1, 1) if harness.TINY.value else (20, 8, 3)
    harness.print_table(("iterations", "study", "shell loop", "ratio"), [row(*sizes)])


if __name__ == "__main__":
    app.run(main)
