"""One-step MAML (Finn et al., 2017): weights from which one policy-gradient step solves a task.

python examples/maml.py
"""

import keras
import numpy as np
import tensorflow as tf

from rollgrad import gradient_checks, objectives, policies, rl_utils, trajectory_collector

STEP_SIZE = 0.2


def corridor(paying_end):
    """Five cells, with the start in the middle. Nothing shows which end pays."""
    transitions, rewards = np.zeros((2, 5, 2, 5))
    for cell in range(5):
        transitions[cell, [0, 1], [max(cell - 1, 0), min(cell + 1, 4)]] = 1
    rewards[:, :, paying_end] = 1
    start = np.arange(5) == 2
    return gradient_checks.TabularMDP(transitions, rewards, 4, start=start, terminal_states=(0, 4))


def loss_of(result):
    # REINFORCE's loss has the right gradient, but the outer tape needs the right Hessian too.
    rewards, log_probs, masks, _ = result
    returns = rl_utils.compute_discounted_return(rewards, 1.0, masks)
    baselines = rl_utils.leave_one_out_baseline(returns, masks)
    return objectives.DiCE()(log_probs, rewards, masks, baselines=baselines)


def loss_after_one_step(collector, n_episodes, inner_loss=loss_of, step_size=STEP_SIZE):
    """Returns it under any open tape, as a function of the weights from before the step."""
    weights = collector.policy.trainable_variables
    with tf.GradientTape() as tape:
        loss = inner_loss(collector.episodes(n_episodes))
    pairs = zip(weights, tape.gradient(loss, weights), strict=True)
    adapted = [weight - step_size * gradient for weight, gradient in pairs]
    return loss_of(collector.episodes(n_episodes, weights=adapted))


def main(n_iterations=30, n_episodes=128):
    keras.utils.set_random_seed(0)
    tasks = [corridor(0), corridor(4)]
    policy = policies.make_policy(tasks[0], hidden_sizes=(16, 16))
    collectors = [
        trajectory_collector.Collector(task.make_batch_env(n_episodes), policy, seed=seed)
        for seed, task in enumerate(tasks)
    ]
    optimizer, history = keras.optimizers.Adam(0.02), []
    for iteration in range(n_iterations):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean([loss_after_one_step(each, n_episodes) for each in collectors])
        optimizer.apply(tape.gradient(loss, policy.trainable_variables), policy.trainable_variables)
        before = np.mean([task.expected_return(policy) for task in tasks])
        history.append((before, -float(loss)))
        if iteration % 10 == 0 or iteration == n_iterations - 1:
            print(f"iteration {iteration}: return {before:.2f}, and after one step {-loss:.2f}")
    return history


if __name__ == "__main__":
    main()
