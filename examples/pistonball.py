"""Pistons learn to roll a ball from resized, stacked frames, with one shared CNN.

    python examples/pistonball.py

It needs the packages `pettingzoo[butterfly]` and `supersuit`.
"""

import functools

import pettingzoo
import supersuit
from absl import app, flags

from rollgrad import batch_env, policies, training, wrappers


def train(iterations, n_pistons=8, max_steps=50):
    """Returns the batch's observation space and each iteration's metrics."""
    batch = batch_env.make_batch_env(
        functools.partial(pettingzoo.make, "parallel", "butterfly/pistonball-v6"),
        n_envs=2,
        env_kwargs={"n_pistons": n_pistons, "max_cycles": max_steps},
        wrappers=[
            functools.partial(supersuit.color_reduction_v0, mode="B"),
            functools.partial(supersuit.resize_v1, x_size=42, y_size=42),
        ],
    )
    with wrappers.FrameStack(batch, 3) as env:
        policy = policies.make_policy(env, squash=True)
        result = training.train(
            env,
            policy,
            algorithm="ppo",
            iterations=iterations,
            n_trajectories=len(env),
            learning_rate=3e-4,
            epochs=3,
            seed=0,
        )
        return env.observation_space, result.metrics


if __name__ == "__main__":
    count = flags.DEFINE_integer("iterations", 100, "Collections of two worlds each.")
    app.run(lambda _: print(f"last mean return: {train(count.value)[1][-1]['mean_return']:.1f}"))
