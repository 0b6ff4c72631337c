"""What the benchmarks share: rollgrad's side of each race, the timer and the table."""

import time

import keras
import numpy as np
import tensorflow as tf
from absl import flags

from benchmarks import own_policies
from rollgrad import env_spec, objectives, rl_utils, trajectory_collector

TINY = flags.DEFINE_boolean("tiny", False, "Only show that it runs: the figures mean nothing.")


def gradient_step(env, n_episodes=None, kind="built-in", *, differentiates=True, **options):
    """Returns a function that collects, takes the gradient, and says how many steps that was."""
    spec = env_spec.EnvSpec(env)
    policy = own_policies.MAKERS[kind](spec)
    objective = objectives.REINFORCE()

    def run():
        with tf.GradientTape() as tape:
            result = trajectory_collector.repeat_collect_trajectories(
                env, policy, n_episodes or len(env), spec, **options
            )
            returns = rl_utils.compute_discounted_return(result.rewards, 0.99, result.masks)
            loss = objective(result.log_probs, returns, result.masks)
        if differentiates:
            tape.gradient(loss, policy.trainable_variables)[0].numpy()
        return result.batch.n_steps

    return run


def compiled_step(env, kind="built-in", *, jit_compile=True, differentiates=True):
    """The same as one `tf.function`, with a step of Adam."""
    policy = own_policies.MAKERS[kind](env_spec.EnvSpec(env))
    max_steps = env.get_attr("max_episode_steps")[0]
    collector = trajectory_collector.Collector(env, policy, max_steps=max_steps)
    objective, optimizer = objectives.REINFORCE(), keras.optimizers.Adam(1e-4)
    optimizer.build(policy.trainable_variables)

    @tf.function(jit_compile=jit_compile)
    def step():
        with tf.GradientTape() as tape:
            result = collector.episodes(seed=(0, optimizer.iterations))
            returns = rl_utils.compute_discounted_return(result.rewards, 0.99, result.masks)
            loss = objective(result.log_probs, returns, result.masks)
        if differentiates:
            optimizer.apply(tape.gradient(loss, policy.trainable_variables))
        else:
            optimizer.iterations.assign_add(1)
        return result.batch.n_steps

    return lambda: int(step())


def race(contenders, rounds, seconds=0.3):
    """Returns each contender's steps a second in each round, and the seconds of its first call.

    The contenders take turns, so that a slow spell of the machine falls on all of them.
    """
    if TINY.value:
        rounds, seconds = 1, 0.001
    first_calls = {name: timed(run)[1] for name, run in contenders.items()}
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            n_steps, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                n_steps += run()
            rates[name].append(n_steps / elapsed)
    return {name: np.array(each) for name, each in rates.items()}, first_calls


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def print_table(header, rows):
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def megabytes(processes):
    # Without pages of files, which the kernel may drop at any time, and so hide a leak.
    infos = [process.memory_info() for process in processes]
    return sum(info.rss - info.shared for info in infos) // 2**20
