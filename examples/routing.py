"""Learns short tours of 20 random cities, by comparing several tours of the same cities.

python examples/routing.py
"""

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from rollgrad import batch_env, evaluation, policies, training

N_CITIES, WIDTH = 20, 32


class Tour(gym.Env):
    """Starts at city 0, and pays minus the tour's length at its end."""

    # For each city: whether it is left, and its offset and distance from here and from home.
    observation_space = gym.spaces.Box(-2, 2, (N_CITIES, 7))
    action_space = gym.spaces.Discrete(N_CITIES)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cities = self.np_random.random((N_CITIES, 2), np.float32)
        offsets = cities - cities[:, None]
        self.ways = np.dstack([offsets, np.linalg.norm(offsets, axis=2)])
        self.left, self.here, self.length = np.ones(N_CITIES, bool), 0, 0.0
        observation, *_, info = self.step(0)
        return observation, info

    def step(self, city):
        self.length += self.ways[self.here, city, 2]
        self.left[city], self.here = False, city
        is_over = not self.left.any()
        reward = -(self.length + self.ways[city, 0, 2]) * is_over
        observation = np.hstack([self.left[:, None], self.ways[city], self.ways[0]])
        return observation, reward, is_over, False, {"action_mask": self.left.copy()}


class Attention(policies.Policy):
    """Each city looks at those that are left, twice, and then gets a logit."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = keras.layers.Dense(WIDTH, "relu"), keras.layers.Dense(1)
        self.projections = [keras.layers.Dense(3 * WIDTH) for _ in range(2)]
        self.mixers = [keras.layers.Dense(WIDTH, "relu") for _ in range(2)]

    def get_dist(self, features):
        cities = tf.reshape(features, (-1, N_CITIES, 7))
        hidden, visited = self.embed(4 * cities), 1 - cities[:, None, :, 0]
        for project, mix in zip(self.projections, self.mixers, strict=True):
            queries, keys, values = tf.split(project(hidden), 3, axis=2)
            scores = tf.matmul(queries, keys, transpose_b=True) / WIDTH**0.5 - 30 * visited
            hidden += mix(tf.concat([hidden, tf.nn.softmax(scores) @ values], axis=2))
        return tfp.distributions.Categorical(self.head(hidden)[..., 0])


def main(iterations=2000, seed=0):
    keras.utils.set_random_seed(seed)
    policy = Attention()
    with batch_env.make_batch_env(Tour, 128) as env:
        options = {"n_trajectories": 128, "group_size": 8, "discount": 1.0, "learning_rate": 0.003}
        training.train(env, policy, iterations=iterations, seed=seed, **options)
        length = -evaluation.evaluate_policy(policy, env, 1000, seed=seed, deterministic=True).mean
    print(f"Greedy tours of 1,000 new maps have a mean length of {length:.3f}.")
    return length


if __name__ == "__main__":
    main()
