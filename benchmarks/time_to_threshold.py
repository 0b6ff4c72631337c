"""Times rollgrad's PPO and Stable-Baselines3's until each reaches a task's threshold.

Both stop when the mean return of their latest 20 training episodes reaches it. Each run has a
fresh process, and its clock covers making the environments and the networks, tracing and
training, but not imports.

    python -m benchmarks.time_to_threshold
"""

import os
import statistics
import subprocess
import sys
import time

import numpy as np
from absl import app, flags

_SEEDS = flags.DEFINE_integer("seeds", 3, "Runs for each library and task.")
_LIMIT = flags.DEFINE_float("limit", 55.0, "A run is given up after this many seconds.")
_ONE = flags.DEFINE_list("one", None, "LIBRARY,ENV,SEED: do just that run, in this process.")

THRESHOLDS = {"CartPole-v1": 475, "InvertedPendulum-v5": 950}
WINDOW = 20
ROLLGRAD_OPTIONS = {
    "algorithm": "ppo",
    "steps_per_iteration": 4096,
    "learning_rate": 0.002,
    "anneal": False,
    "epochs": 10,
    "minibatch_size": 512,
}
SETTINGS = {
    "rollgrad": f"16 serial environments, Normalize, 64x64 tanh, {ROLLGRAD_OPTIONS}",
    "Stable-Baselines3": "its defaults: 1 environment, 64x64 tanh, 2048 steps a rollout, "
    "10 epochs, minibatches of 64, learning rate 0.0003; on the CPU, with one Torch thread",
}


def is_solved(env_id, returns):
    return len(returns) >= WINDOW and np.mean(returns[-WINDOW:]) >= THRESHOLDS[env_id]


def prepare_rollgrad():
    import keras

    from rollgrad import batch_env, policies, training, wrappers

    def run(env_id, seed, deadline):
        keras.utils.set_random_seed(seed)
        with wrappers.Normalize(batch_env.make_batch_env(env_id, 16)) as env:
            small = {"kernel_initializer": keras.initializers.Orthogonal(0.01)}
            policy = policies.make_policy(env, hidden_sizes=(64, 64), layer_arguments=small)
            returns = []

            def should_stop(progress):
                returns.extend(progress.trajectories.batch.raw_rewards.sum(axis=0))
                return is_solved(env_id, returns) or time.perf_counter() > deadline

            result = training.train(
                env,
                policy,
                seed=seed,
                iterations=10**6,
                callbacks=[should_stop],
                show_progress=False,
                **ROLLGRAD_OPTIONS,
            )
        return is_solved(env_id, returns), result.metrics[-1]["env_steps"]

    return run


def prepare_sb3():
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports more of Torch.

    def run(env_id, seed, deadline):
        env = make_vec_env(env_id, n_envs=1, seed=seed)
        returns = env.envs[0].get_episode_rewards()

        def should_go_on(variables, _):
            solved = variables["dones"][0] and is_solved(env_id, returns)
            return not solved and time.perf_counter() < deadline

        model = PPO("MlpPolicy", env, seed=seed, device="cpu").learn(10**9, should_go_on)
        return is_solved(env_id, returns), model.num_timesteps

    return run


def run_here(library, env_id, seed):
    import gymnasium as gym

    run = prepare_rollgrad() if library == "rollgrad" else prepare_sb3()
    gym.make(env_id).close()  # Imports the simulator.
    start, cpu_start = time.perf_counter(), time.process_time()
    solved, steps = run(env_id, int(seed), start + _LIMIT.value)
    print(time.perf_counter() - start, time.process_time() - cpu_start, steps, int(solved))


def run_apart(library, env_id, seed):
    """Returns the seconds, the CPU seconds, the steps and whether the threshold was reached."""
    command = [sys.executable, "-m", "benchmarks.time_to_threshold", f"--limit={_LIMIT.value}"]
    done = subprocess.run(
        [*command, f"--one={library},{env_id},{seed}"],
        capture_output=True,
        text=True,
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"},
    )
    if done.returncode:
        sys.exit(done.stderr)
    return [float(each) for each in done.stdout.splitlines()[-1].split()]


def main(_):
    if _ONE.value:
        return run_here(*_ONE.value)
    for library, settings in SETTINGS.items():
        print(f"{library}: {settings}")
    print(f"A run marked > was given up after {_LIMIT.value:g} s, and counts as that long.\n")
    print("| task | library | seconds, by seed | median | steps, median | share of the time |")
    print("|---|---|---|---|---|---|")
    for env_id, threshold in THRESHOLDS.items():
        runs = {
            library: [run_apart(library, env_id, seed) for seed in range(_SEEDS.value)]
            for library in SETTINGS
        }
        medians = {name: statistics.median(run[0] for run in each) for name, each in runs.items()}
        for library, each in runs.items():
            seconds = ", ".join(f"{'' if solved else '>'}{wall:.1f}" for wall, _, _, solved in each)
            steps = statistics.median(run[2] for run in each)
            print(
                f"| {env_id} to {threshold} | {library} | {seconds} | {medians[library]:.1f} | "
                f"{steps:,.0f} | {medians[library] / medians['Stable-Baselines3']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    app.run(main)
