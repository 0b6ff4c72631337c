"""A task that only a policy with its normaliser can do, and policies that do it."""

import functools
import pathlib

import gymnasium as gym
import keras
from absl.testing import parameterized

from rollgrad import batch_env, evaluation, policies, training, wrappers
from rollgrad._support import global_random
from tests import envs
from tests.tiny import tfd

Cue = functools.partial(envs.Cue, gym.spaces.Box(0.0, 200.0, (1,)), base=100.0)


def raw(**options):
    return batch_env.make_batch_env(Cue, 8, **options)


NORMALIZED = {
    "batch": lambda: wrappers.Normalize(raw()),
    "gymnasium": lambda: raw(wrappers=[gym.wrappers.NormalizeObservation]),
}


class Own(policies.Policy):
    def __init__(self):
        super().__init__()
        self.head = keras.layers.Dense(2)

    def get_dist(self, features):
        return tfd.Categorical(self.head(features))


def score(policy, env, **options):
    """Chance scores 4, and the best policy 8."""
    return evaluation.evaluate_policy(policy, env, 50, seed=1, **options).mean


def train(env, policy=None, **options):
    global_random.seed(0)
    options = {"iterations": 30, "learning_rate": 0.4, "seed": 0, "show_progress": False, **options}
    return training.train(env, policy or policies.make_policy(env), **options)


class WithFolder(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.out = self.folder / "run"
        self.path = self.out / "policy.keras"
