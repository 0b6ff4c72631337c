"""Draws the study of Hopper in docs/two-studies.md: its curves, and a line between two solutions.

python examples/entropy_study.py runs/entropy
"""

import argparse
import pathlib

from matplotlib.figure import Figure

from rollgrad import batch_env, landscapes, param_utils, policies, studies, training

RATES, STDS = ("1e-05", "0.0001", "0.001"), ("0.1", "0.3", "1.0")


def arm(study, rate, std):
    return study / f"learning_rate={rate},init_std={std}"


def weights_of_two_solutions(study):
    """Returns those of the best run of the narrowest policy, and of the widest."""
    for std in (STDS[0], STDS[-1]):
        runs = sorted(study.glob(f"*,init_std={std}/seed-*"))
        (scores,) = studies.compare({std: runs}).scores[std].values()
        policy = training.load_policy(runs[scores.argmax()] / "policy.keras")
        yield param_utils.get_flat_params(policy)


def main(study, n_points, n_episodes):
    figure = Figure(figsize=(10, 7), layout="constrained")
    *of_curves, of_line = figure.subplots(2, 2).flat
    for ax, rate in zip(of_curves, RATES, strict=True):
        runs = {f"std {std}": arm(study, rate, std) / "seed-*" for std in STDS}
        training.plot_runs(runs, statistic="iqm", smooth=5, title=f"learning rate {rate}", ax=ax)
        ax.sharey(of_curves[0])

    env = batch_env.make_batch_env("Hopper-v5", n_episodes)
    start, end = weights_of_two_solutions(study)
    options = {"n_points": n_points, "n_episodes": n_episodes, "names": ("A", "B"), "seed": 0}
    for std in STDS:
        policy = policies.make_policy(env, init_std=float(std), fixed_std=True)
        line = landscapes.line(env, policy, end, weights=start, **options)
        line.plot(ax=of_line, label=f"std {std}")
        print(line)
    figure.savefig(study / "entropy.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=pathlib.Path)
    parser.add_argument("--n_points", type=int, default=21)
    parser.add_argument("--n_episodes", type=int, default=64)
    main(**vars(parser.parse_args()))
