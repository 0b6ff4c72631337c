"""Three slow hunters and a fast prey each learn a policy, and then meet their untrained selves.

    python examples/simple_tag.py

It needs the `pettingzoo` extra and the package `mpe2`.
"""

import keras
from mpe2 import simple_tag_v4

from rollgrad import batch_env, evaluation, policies, training, wrappers


def main(iterations=250, n_worlds=300, backend="process", seed=0):
    keras.utils.set_random_seed(seed)
    worlds = batch_env.make_batch_env(simple_tag_v4.parallel_env, 16, backend=backend)
    with wrappers.Normalize(worlds) as env:
        team = policies.make_policies(env, hidden_sizes=(64, 64))
        named = {role: {"untrained": each.copy(), "trained": each} for role, each in team.items()}
        options = {"n_trajectories": 64, "discount": 0.9, "epochs": 4, "learning_rate": 2e-3}
        # With snapshots as opponents, the prey goes on meeting weak hunters too.
        training.train(
            env, team, algorithm="ppo", self_play=True, iterations=iterations, seed=seed, **options
        )
        report = evaluation.cross_play(env, named, n_worlds, deterministic=False, seed=1)
    print(report)
    return report


if __name__ == "__main__":
    main()
