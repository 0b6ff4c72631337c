"""What a warm start gains on a changed task, and whether PPO dips after cloning.

python -m benchmarks.warm_starts [--only=gravity,cloning] [--seeds=5]
"""

import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

from benchmarks import harness
from rollgrad import batch_env, datasets, evaluation, policies, training, wrappers

PPO = {"algorithm": "ppo", "discount": 0.95, "learning_rate": 0.002, "show_progress": False}
GOAL, STEPS = -200, 200_000

_ONLY = flags.DEFINE_list("only", ["gravity", "cloning"], "Tables to print.")
_SEEDS = flags.DEFINE_integer("seeds", 5, "Runs of each kind.")


def pendulum(g):
    return batch_env.make_batch_env("Pendulum-v1", 16, env_kwargs={"g": g})


def train_pendulum(g, seed, **options):
    keras.utils.set_random_seed(seed)
    env = wrappers.Normalize(pendulum(g))
    policy = policies.make_policy(env, hidden_sizes=(64, 64))
    options = {"total_steps": 1 if harness.TINY.value else STEPS, **PPO, **options}
    return training.train(env, policy, seed=seed, n_trajectories=10, **options).metrics


def steps_to_goal(rows):
    """The steps until the mean of five iterations' returns, 50 episodes, is above the goal."""
    means = np.convolve([row["mean_return"] for row in rows], np.ones(5) / 5)[4 : len(rows)]
    passed = np.flatnonzero(means > GOAL)
    return f"{rows[4 + passed[0]]['env_steps']:,}" if len(passed) else "never"


def gravity_rows(folder):
    for seed in range(_SEEDS.value):
        source = folder / f"gravity-{seed}"
        train_pendulum(10.0, seed, out=source)
        saved = training.load_policy(source / "policy.keras")
        before = evaluation.evaluate_policy(saved, pendulum(12.0), 200, seed=0, deterministic=False)
        warm, new = (train_pendulum(12.0, 100 + seed, init_from=each) for each in (source, None))
        yield (
            seed,
            f"{before.mean:.0f} ± {before.stderr:.0f}",
            f"{warm[0]['mean_return']:.0f} ± {warm[0]['stderr_return']:.0f}",
            steps_to_goal(warm),
            steps_to_goal(new),
        )


def clone(env, dataset):
    policy, optimizer = (
        policies.make_policy(env, hidden_sizes=(64, 64)),
        keras.optimizers.Adam(3e-3),
    )

    @tf.function
    def step(rows):
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(policy.log_prob(rows.observations, rows.actions))
        optimizer.apply(tape.gradient(loss, policy.trainable_variables), policy.trainable_variables)

    for rows in datasets.to_tf_data(dataset).shuffle(dataset.n_steps).repeat(10).batch(256):
        step(rows)
    return policy


def cloning_rows(folder):
    n_iterations = 1 if harness.TINY.value else 20
    for seed in range(_SEEDS.value):
        keras.utils.set_random_seed(seed)
        env = batch_env.make_batch_env("CartPole-v1", 16)
        teacher = policies.make_policy(env, hidden_sizes=(64, 64))
        options = {"iterations": 5 * n_iterations, "stop_at_return": 150, "show_progress": False}
        training.train(env, teacher, seed=seed, **options)
        policy = clone(env, datasets.collect(env, teacher, n_steps=500 * n_iterations, seed=seed))
        before = evaluation.evaluate_policy(policy, env, 200, seed=0, deterministic=False)
        training.save_policy(policy, path := folder / "clone.keras", env)
        worst = [worst_and_last(env, policy, path, seed, n_iterations, x) for x in (1.0, 0.95)]
        yield seed, f"{before.mean:.0f} ± {before.stderr:.0f}", *worst


def worst_and_last(env, policy, path, seed, n_iterations, gae_lambda):
    options = {"iterations": n_iterations, "n_trajectories": 16, "gae_lambda": gae_lambda}
    env = wrappers.Normalize(env, observations=False)
    options |= {"algorithm": "ppo", "init_from": path, "seed": seed, "show_progress": False}
    rows = training.train(env, policy, **options).metrics
    worst = min(rows, key=lambda row: row["mean_return"])
    return (
        f"{worst['mean_return']:.0f} ± {worst['stderr_return']:.0f}; {rows[-1]['mean_return']:.0f}"
    )


def main(_):
    with tempfile.TemporaryDirectory() as folder:
        if "gravity" in _ONLY.value:
            header = "seed", "evaluated at g=12", "first iteration", "steps to -200, warm", "new"
            harness.print_table(header, gravity_rows(pathlib.Path(folder)))
        if "cloning" in _ONLY.value:
            header = "seed", "the clone", "worst and last, gae_lambda=1", "with 0.95"
            harness.print_table(header, cloning_rows(pathlib.Path(folder)))


if __name__ == "__main__":
    app.run(main)
