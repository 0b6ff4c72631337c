"""Three agents learn to cover three landmarks with one shared policy.

    python examples/simple_spread.py

It needs the `pettingzoo` extra and the package `mpe2`.
"""

import keras
from absl import app, flags
from mpe2 import simple_spread_v4

from rollgrad import batch_env, evaluation, policies, training


def train(iterations, n_episodes=600, backend="process", world_state=False, seed=0):
    """Returns the evaluations of a random policy and of the trained one."""
    keras.utils.set_random_seed(seed)
    # 16 worlds of 3 agents make 48 slots.
    options = {"backend": backend, "world_state": world_state}
    with batch_env.make_batch_env(simple_spread_v4.parallel_env, 16, **options) as env:
        policy = policies.make_policy(env, hidden_sizes=(64, 64))
        training.train(
            env,
            policy,
            algorithm="ppo",
            iterations=iterations,
            n_trajectories=96,
            discount=0.9,
            seed=seed,
        )
        return [
            evaluation.evaluate_policy(each, env, n_episodes, deterministic=False, seed=1)
            for each in (policies.RandomPolicy(env), policy)
        ]


if __name__ == "__main__":
    count = flags.DEFINE_integer("iterations", 100, "Collections of 32 worlds each.")
    central = flags.DEFINE_boolean("world_state", False, "Give the critic the world's state.")
    seed = flags.DEFINE_integer("seed", 0, "Of the first weights and the episodes.")

    def main(_):
        found = train(count.value, world_state=central.value, seed=seed.value)
        print("random: {}\ntrained: {}".format(*found))

    app.run(main)
