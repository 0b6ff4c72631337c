"""Natural-gradient steps of a fixed KL divergence, on a task whose return is known exactly.

python examples/natural_gradient.py
"""

import numpy as np
import tensorflow as tf
from scipy.sparse import linalg

from rollgrad import gradient_checks, param_utils, trajectory_collector

LOSS = gradient_checks.reinforce_loss(baseline="leave_one_out")


def natural_step(env, policy, *, n_trajectories, step_kl, seed):
    """Moves the policy along `F^-1 g`, by about `step_kl`, and returns the episodes it used."""
    with tf.GradientTape() as tape:
        result = trajectory_collector.repeat_collect_trajectories(
            env, policy, n_trajectories, seed=seed
        )
        loss = LOSS(result)
    gradients = tape.gradient(loss, policy.trainable_variables)
    ascent = -gradient_checks.flatten_gradients(gradients, policy).numpy()

    def times_fisher(vector):
        return gradient_checks.fisher_vector_product(policy, result, vector, damping=1e-3).numpy()

    fisher = linalg.LinearOperator((len(ascent),) * 2, times_fisher, dtype=np.float32)
    direction, _ = linalg.cg(fisher, ascent, rtol=1e-3, maxiter=10)
    # To second order, a step of x has a KL divergence of x . F x / 2.
    curvature = direction @ times_fisher(direction)
    step = direction * np.sqrt(2 * step_kl / curvature) if curvature else 0.0
    param_utils.set_flat_params(policy, param_utils.get_flat_params(policy) + step)
    return result.batch


def main(n_steps=10, n_trajectories=256, step_kl=0.02):
    task = gradient_checks.delayed_reward_mdp()
    policy, before = task.make_policy(), task.make_policy()
    history = []
    with task.make_batch_env(64) as env:
        for step in range(n_steps):
            before.set_weights(policy.get_weights())
            batch = natural_step(
                env, policy, n_trajectories=n_trajectories, step_kl=step_kl, seed=step
            )
            moved = float(gradient_checks.mean_kl(before, policy, batch))
            history.append((task.expected_return(policy), moved))
            print(f"step {step}: exact return {history[-1][0]:.2f}, KL {moved:.4f}")
    return history


if __name__ == "__main__":
    main()
