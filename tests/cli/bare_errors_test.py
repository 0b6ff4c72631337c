"""An error of the user's code that has no text is named by its type, its file and its line."""

import contextlib
import pathlib
import sys

import pytest
from absl.testing import parameterized

from tests.cli.run_commands_test import command

MAZE = """import gymnasium as gym
class Maze(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def __init__(self, size=3):
        assert size % 2 == 1
    def reset(self, *, seed=None, options=None):
        raise ValueError
gym.register("BareMaze-v0", "bare_maze:Maze")
"""


class BareErrorsTest(parameterized.TestCase):
    def assert_says(self, pattern, *flags):
        self.enter_context(contextlib.chdir(self.create_tempdir().full_path))
        pathlib.Path("bare_maze.py").write_text(MAZE)
        pathlib.Path("bare_module.py").write_text("\nraise ImportError")
        self.addCleanup(sys.modules.pop, "bare_maze", None)
        status, error = command("train", "--env=bare_maze:BareMaze-v0", "--out=run", *flags)
        self.assertEqual(status, 2)
        self.assertRegex(error, pattern)

    @parameterized.parameters(
        ('--env_kwargs={"size": 4}', r"AssertionError in .*bare_maze.py, line 5"),
        ("--n_envs=1", r"ValueError in .*bare_maze.py, line 7"),
        ("--import=bare_module", r"ImportError in .*bare_module.py, line 2"),
    )
    @pytest.mark.slow
    def test_its_place_is_named(self, flag, pattern):
        self.assert_says(pattern, flag)

    @pytest.mark.slow
    def test_so_it_is_from_a_worker(self):
        flags = '--env_kwargs={"size": 4}', "--backend=process", "--n_envs=1"
        self.assert_says(r"settings: AssertionError in .*bare_maze.py, line 5", *flags)
