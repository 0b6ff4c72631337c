"""A bonus for observations that a predictor has yet to learn (Burda et al., 2018).

python examples/curiosity.py
"""

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from rollgrad import batch_env, learners, policies, training

N_CELLS = 24


class Corridor(gym.Env):
    """Only the last cell pays, and two of the three actions lead back."""

    observation_space, action_space = gym.spaces.Discrete(N_CELLS), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return self.cell, {}

    def step(self, action):
        self.cell = max(0, self.cell + (1 if action == 0 else -1))
        has_arrived = self.cell == N_CELLS - 1
        return self.cell, float(has_arrived), has_arrived, False, {}


def network():
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(16)]
    return keras.Sequential([keras.Input((N_CELLS,)), *layers])


class Curious:
    """PPO, which is also paid the predictor's error in imitating a fixed random network."""

    def __init__(self, policy, bonus_weight):
        self.ppo, self.bonus_weight = (
            learners.PPO(policy, learning_rate=0.01, epochs=4),
            bonus_weight,
        )
        self.target, self.predictor = network(), network()
        self.optimizer = keras.optimizers.Adam(0.003)
        self.optimizer.build(self.predictor.trainable_variables)

    def build(self, spec, seed):
        self.ppo.build(spec, seed)

    def update(self, batch, context):
        reached, weights = batch.next_features(packed=True), self.predictor.trainable_variables
        wanted = self.target(reached)
        with tf.GradientTape() as tape:
            errors = tf.reduce_sum((self.predictor(reached) - wanted) ** 2, axis=1)
            error = tf.reduce_mean(errors)
        self.optimizer.apply(tape.gradient(error, weights), weights)
        # Centred, since a bonus for every step would pay for never arriving.
        rewards = batch.packed.rewards + self.bonus_weight * (errors - error).numpy()
        return {**self.ppo.update(batch.with_rewards(rewards), context), "error": float(error)}


def main(iterations=60, seed=0):
    returns = {}
    for name, bonus_weight in (("plain", 0.0), ("curious", 0.1)):
        keras.utils.set_random_seed(seed)
        with batch_env.make_batch_env(Corridor, 16, max_episode_steps=2 * N_CELLS) as env:
            policy = policies.make_policy(env)
            options = {"iterations": iterations, "seed": seed, "show_progress": False}
            result = training.train(env, policy, learner=Curious(policy, bonus_weight), **options)
        returns[name] = np.mean([row["mean_return"] for row in result.metrics[-5:]])
        print(f"{name}: {returns[name]:.0%} of the last episodes reach the end")
    return returns


if __name__ == "__main__":
    main()
