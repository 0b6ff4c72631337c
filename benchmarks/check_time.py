"""Times a default `check_estimator`, from a process's first check on, after imports.

python -m benchmarks.check_time
"""

import time

from rollgrad import gradient_checks


def main():
    for seed in range(3):
        start = time.perf_counter()
        report = gradient_checks.check_estimator(gradient_checks.reinforce_loss(), seed=seed)
        elapsed = time.perf_counter() - start
        print(f"check {seed}: {elapsed:.1f} s, {report.verdict} after {report.n_batches} batches")


if __name__ == "__main__":
    main()
