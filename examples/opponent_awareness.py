"""Learning with opponent-learning awareness (Foerster et al., 2018), beside naive learners.

In the iterated prisoner's dilemma, mutual defection pays -2 a step, and cooperation -1.

    python examples/opponent_awareness.py
"""

import keras
import numpy as np
import tensorflow as tf

from rollgrad import gradient_checks, objectives, policies, rl_utils, trajectory_collector

HORIZON, DISCOUNT, THEIR_STEP = 30, 0.96, 1.0


def prisoners_dilemma():
    """Action 1 defects. The state is 4 at the start, and then the last two actions."""
    paid = np.array([[-1, -3], [0, -2]])
    transitions = np.broadcast_to(np.eye(5)[:4].reshape(2, 2, 5), (5, 2, 2, 5))
    rewards = [np.broadcast_to(each, (5, 2, 2)) for each in (paid, paid.T)]
    return gradient_checks.TabularGame(transitions, rewards, HORIZON, start=np.eye(5)[4])


def loss_of(role, results):
    rewards, _, masks, _ = results[role]
    returns = rl_utils.compute_discounted_return(rewards, DISCOUNT, masks)
    baselines = rl_utils.leave_one_out_baseline(returns, masks)
    return objectives.DiCE(discount=DISCOUNT).over_world(results, role, baselines=baselines)


def loss_after_their_step(collector, role, other):
    """Returns it as a function of the role's own weights, on which the other's step depends."""
    theirs = collector.policy[other].trainable_variables
    with tf.GradientTape() as tape:
        loss = loss_of(other, collector.episodes())
    stepped = [x - THEIR_STEP * y for x, y in zip(theirs, tape.gradient(loss, theirs), strict=True)]
    return loss_of(role, collector.episodes(weights={other: stepped}))


def train(is_aware, iterations, seed):
    """Returns the exact mean reward of a step, for the two players together."""
    game = prisoners_dilemma()
    env = game.make_batch_env(128)
    team = policies.make_policies(
        env, layer_arguments={"kernel_initializer": "zeros", "use_bias": False}
    )
    collector = trajectory_collector.Collector(env, team, seed=seed)
    optimizers = {role: keras.optimizers.Adam(0.1) for role in team}
    for _ in range(iterations):
        gradients = {}
        for role, other in (game.roles, game.roles[::-1]):
            with tf.GradientTape() as tape:
                if is_aware:
                    loss = loss_after_their_step(collector, role, other)
                else:
                    loss = loss_of(role, collector.episodes())
            gradients[role] = tape.gradient(loss, team[role].trainable_variables)
        for role, policy in team.items():
            optimizers[role].apply(gradients[role], policy.trainable_variables)
    return float(np.mean(list(game.differentiable_returns(team).values()))) / HORIZON


def main(iterations=60, seed=0):
    found = {name: train(name == "aware", iterations, seed) for name in ("naive", "aware")}
    print("A step pays:", ", ".join(f"{name} {reward:.2f}" for name, reward in found.items()))
    return found


if __name__ == "__main__":
    main()
