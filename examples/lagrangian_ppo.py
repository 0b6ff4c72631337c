"""PPO under a budget of costs, whose price is a Lagrange multiplier that is learned alongside.

python examples/lagrangian_ppo.py
"""

import gymnasium as gym
import keras
import numpy as np

from rollgrad import batch_env, learners, objectives, policies, training

BUDGET, N_STEPS = 4.0, 10


class Gamble(gym.Env):
    """The safe action pays 1, and the risky one pays 2 and costs 1. The budget allows 14."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.left = N_STEPS
        return np.ones(1, np.float32), {}

    def step(self, is_risky):
        self.left -= 1
        observation = np.float32([self.left / N_STEPS])
        return observation, 1.0 + is_risky, self.left == 0, False, {"cost": is_risky}


def loss(sample):
    scores = (x[:, None] for x in (sample.log_probs, sample.old_log_probs, sample.advantages))
    total = objectives.PPO(whiten=False)(*scores)
    for name, targets in (("reward", sample.reward_targets), ("cost", sample.cost_targets)):
        total += objectives.value_loss(sample.values[name][:, None], targets[:, None])
    return total, {}


class LagrangianPPO:
    step_infos = ("cost",)

    def __init__(self, policy):
        self.policy, self.multiplier = policy, 0.0

    def build(self, spec, seed):
        self.critics = {name: learners.Critic(self.policy, spec) for name in ("reward", "cost")}
        descent = learners.Descent(self.policy, self.critics, learning_rate=0.01)
        self.passes = learners.MinibatchUpdate(descent, loss, is_pure=True)

    def update(self, batch, context):
        costs = batch.with_rewards(batch.step_infos["cost"])
        of_reward = self.critics["reward"].estimate(batch, 1.0, 0.5)
        of_cost = self.critics["cost"].estimate(costs, 1.0, 0.5)
        excess = float(costs.rewards.sum(axis=0).mean()) - BUDGET
        self.multiplier = max(0.0, self.multiplier + 0.01 * excess)
        # By the multiplier alone, policy and price would circle each other (Stooke et al., 2020).
        price = max(0.0, self.multiplier + 0.2 * excess)
        self.passes(
            learners.minibatches(batch, size=320, epochs=2, generator=context.generator),
            advantages=of_reward.advantages - price * of_cost.advantages,
            reward_targets=of_reward.targets,
            cost_targets=of_cost.targets,
        )
        return {"cost": BUDGET + excess, "multiplier": self.multiplier}


def main(iterations=200, seed=0):
    keras.utils.set_random_seed(seed)
    with batch_env.make_batch_env(Gamble, 64) as env:
        policy = policies.make_policy(env)
        options = {"n_trajectories": 64, "iterations": iterations, "seed": seed}
        rows = training.train(env, policy, learner=LagrangianPPO(policy), **options).metrics
    names = "mean_return", "cost", "multiplier"
    means = {name: np.mean([row[name] for row in rows[iterations // 2 :]]) for name in names}
    print("Over the last half:", ", ".join(f"{name} {x:.2f}" for name, x in means.items()))
    return means


if __name__ == "__main__":
    main()
