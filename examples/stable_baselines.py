"""Stable-Baselines3's PPO and DDPG, and sb3-contrib's TRPO, on a rollgrad batch.

    python examples/stable_baselines.py --algorithm=ppo

It needs the `sb3` extra, and TRPO needs the package `sb3-contrib`.
"""

import stable_baselines3 as sb3
from absl import app, flags
from stable_baselines3.common.evaluation import evaluate_policy

from rollgrad import adapters, batch_env


def train(algorithm, n_steps, backend="process"):
    """Returns the trained model and its mean return."""
    env_id = "Pendulum-v1" if algorithm == "ddpg" else "CartPole-v1"
    with batch_env.make_batch_env(env_id, 4, seed=0, backend=backend) as batch:
        env = adapters.to_sb3(batch)
        if algorithm == "ppo":
            model = sb3.PPO("MlpPolicy", env, n_steps=128, seed=0)
        elif algorithm == "ddpg":
            model = sb3.DDPG("MlpPolicy", env, gradient_steps=2, seed=0)
        else:
            from sb3_contrib import TRPO

            model = TRPO("MlpPolicy", env, n_steps=128, seed=0)
        model.learn(n_steps)
        return model, evaluate_policy(model, env, n_eval_episodes=4, warn=False)[0]


if __name__ == "__main__":
    name = flags.DEFINE_enum("algorithm", "ppo", ["ppo", "ddpg", "trpo"], "Which to train.")
    steps = flags.DEFINE_integer("steps", 20_000, "Environment steps to train for.")
    app.run(lambda _: print(f"mean return: {train(name.value, steps.value)[1]:.1f}"))
