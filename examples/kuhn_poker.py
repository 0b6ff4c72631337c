"""Self-play on Kuhn poker, judged by how much a best response would win against it.

python examples/kuhn_poker.py
"""

import keras

from rollgrad import gradient_checks, policies, training


def main(n_hands=1_000_000, hands_per_iteration=500, seed=0):
    keras.utils.set_random_seed(seed)
    game = gradient_checks.KuhnPoker()
    with game.make_batch_env(hands_per_iteration) as env:
        policy = policies.make_policy(env)  # Without hidden layers, it is a table.
        training.train(
            env,
            policy,
            self_play=True,
            entropy_weight=0.1,
            discount=1.0,
            learning_rate=0.03,
            n_trajectories=hands_per_iteration,
            iterations=n_hands // hands_per_iteration,
            seed=seed,
        )
    nash_conv, value = game.nash_conv(policy), game.value(policy)
    print(f"NashConv {nash_conv:.3f}; the first player's value {value:.3f}, against {-1 / 18:.3f}.")
    return nash_conv, value


if __name__ == "__main__":
    main()
