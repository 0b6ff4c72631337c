"""Two roles on simple_tag: a gradient step's speed over that of a bare stepping loop.

python -m benchmarks.roles
"""

import numpy as np
import tensorflow as tf
from absl import app, flags
from mpe2 import simple_tag_v4

from benchmarks import harness
from rollgrad import batch_env, learners, policies, trajectory_collector

_ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns for each contender; the median counts.")


def bare_loop(n_worlds):
    """Steps the worlds with actions that were drawn beforehand, and keeps nothing."""
    worlds = [simple_tag_v4.parallel_env() for _ in range(n_worlds)]
    choices = np.random.default_rng(0).integers(5, size=(25, 4)).tolist()
    actions = [dict(zip(worlds[0].possible_agents, row, strict=True)) for row in choices]

    def run():
        for seed, world in enumerate(worlds):
            world.reset(seed=seed)
            for each in actions:
                world.step(each)
        return n_worlds * np.size(choices)

    return run


def gradient_step(env):
    team = policies.make_policies(env, hidden_sizes=(64, 64))
    collector, loss_of = trajectory_collector.Collector(env, team), learners.reinforce_loss(0.99)

    def run():
        with tf.GradientTape() as tape:
            results = collector.episodes().values()
            loss = sum(map(loss_of, results))
        tape.gradient(loss, [each.trainable_variables for each in team.values()])
        return sum(each.batch.n_steps for each in results)

    return run


def row(n_worlds, **backend):
    n_worlds = 2 if harness.TINY.value else n_worlds
    with batch_env.make_batch_env(simple_tag_v4.parallel_env, n_worlds, **backend) as env:
        contenders = {"ours": gradient_step(env), "bare": bare_loop(n_worlds)}
        ours, bare = harness.race(contenders, _ROUNDS.value, seconds=1.0)[0].values()
    ratio = "{:.2f} ({:.2f} to {:.2f})".format(*np.percentile(ours / bare, (50, 25, 75)))
    return backend["backend"], n_worlds, f"{np.median(bare) / 1e3:.1f}k", ratio


def main(_):
    backends = {"backend": "serial"}, {"backend": "process", "n_workers": 2}
    rows = (row(n_worlds, **each) for each in backends for n_worlds in (16, 64))
    harness.print_table(("backend", "worlds", "the bare loop's steps/s", "ratio"), rows)


if __name__ == "__main__":
    app.run(main)
