"""A run's first policy has no stages for the dark images that its later ones stretch."""

import pathlib

import numpy as np
import pytest
from absl.testing import parameterized
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from rollgrad import batch_env, landscapes, policies, training, wrappers
from rollgrad.trajectory_collector import Collector
from tests import envs


class DarkImagesTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_a_line_joins_the_two_and_each_end_acts_as_it_was_saved(self):
        image = spaces.Box(0, 255, (2, 2, 1), np.uint8)
        bright = envs.AnySpaces(image, envs.SPACES["box"])
        env = batch_env.BatchEnv([TransformObservation(bright, lambda x: x % 8, image)])
        normalized, ends = wrappers.Normalize(env, rewards=False), []
        policy = policies.make_policy(env, network=None)
        for _ in range(2):
            path = pathlib.Path(self.create_tempdir(), "policy.keras")
            training.save_policy(policy, path, normalized, part_of_env=["TransformObservation"])
            ends.append(training.load_policy(path))
            Collector(normalized, policy, seed=0, max_steps=1).act(9)
        self.assertTrue(normalized.stretches_images)
        line = landscapes.line(env, *ends, n_points=2, n_episodes=4, seed=5, progress=False)
        for end, returns in zip(ends, line.returns, strict=True):
            expected = Collector(env, end, seed=5).act(4).episode_returns
            np.testing.assert_allclose(returns, expected, atol=1e-4)
