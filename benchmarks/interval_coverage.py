"""How often the 95% intervals of `studies.compare` hold the true value.

python -m benchmarks.interval_coverage
"""

import numpy as np
from absl import app, flags

from benchmarks import harness
from rollgrad import studies

_TRIALS = flags.DEFINE_integer("trials", 1000, "Made-up studies for each cell.")
SEEDS = (2, 3, 5, 10, 20)


def sometimes_stuck(generator, size):
    return np.where(generator.random(size) < 0.3, 0.0, 5.0) + generator.normal(size=size)


# By name: what draws scores, and the number of tasks. Each task adds its own number to them.
SCORES = {
    "normal": (lambda generator, size: generator.normal(size=size), 1),
    "log-normal": (lambda generator, size: generator.lognormal(size=size), 1),
    "3 in 10 runs get stuck": (sometimes_stuck, 1),
    "the same, on 5 tasks": (sometimes_stuck, 5),
}


def row(name):
    (draw, n_tasks), generator = SCORES[name], np.random.default_rng(0)

    def scores(n_runs):
        return draw(generator, (n_runs, n_tasks)) + np.arange(n_tasks)

    many = np.sort(scores(4_000_000), axis=None)
    truths = many[many.size // 4 : -many.size // 4].mean(), many.mean()
    cells = []
    for n_seeds in SEEDS:
        hits = []
        for seed in range(_TRIALS.value):
            found = studies.compare({"": scores(n_seeds)}, n_resamples=2000, seed=seed)
            pairs = zip((found.iqm[""], found.mean[""]), truths, strict=True)
            hits.append([each.low <= truth <= each.high for each, truth in pairs])
        cells.append("{:.0%}, {:.0%}".format(*np.mean(hits, axis=0)))
    return name, *cells


def main(_):
    harness.print_table(("scores", *(f"{n} seeds" for n in SEEDS)), map(row, SCORES))


if __name__ == "__main__":
    app.run(main)
