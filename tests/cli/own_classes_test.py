"""Policies, wrappers and environments of the user's own, on the command line."""

import contextlib
import json
import pathlib
import subprocess
import sys

import hypothesis
import pytest
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import batch_env, wrappers
from rollgrad._support.recipes import Recipe
from tests.cli.run_commands_test import InFolder, command
from tests.training import runs
from tests.training.trainer_test import train

MINE = """
import gymnasium as gym, keras, tensorflow_probability as tfp
from rollgrad import policies

class Mine(policies.Policy):
    def __init__(self, action_space, width=3):
        super().__init__()
        self.layers_ = [keras.layers.Dense(width, "tanh"), keras.layers.Dense(int(action_space.n))]

    def get_dist(self, features):
        return tfp.distributions.Categorical(self.layers_[1](self.layers_[0](features)))
"""
MY_ENVS = """
import gymnasium as gym
gym.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)

class Pays(gym.RewardWrapper):
    def __init__(self, env, amount):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return self.amount
"""
IN_NEW_PROCESS = """
import sys
from rollgrad._cli import cli
sys.stderr = sys.stdout
for line in sys.argv[1:]:
    cli.main(line.split())
"""
FLAGS = (
    *("--env=Mine-v0", "--import=my_envs", "--policy=mine:Mine(width=5)", "--noprogress"),
    *("--wrapper=my_envs:Pays(2.0)", "--wrapper=rollgrad.wrappers:FrameStack(n_frames=2)"),
    *("--normalize_observations", "--n_envs=2", "--n_trajectories=2", "--noanneal"),
)


class OwnClassesTest(InFolder):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.folder))
        pathlib.Path("mine.py").write_text(MINE)
        pathlib.Path("my_envs.py").write_text(MY_ENVS)

    @pytest.mark.slow
    def test_each_command_takes_a_run_of_own_classes(self):
        self.succeed("train", *FLAGS, "--iterations=2", "--out=whole")
        self.succeed(
            "train", *FLAGS, "--iterations=1", "--out=run", "--backend=process", "--n_workers=1"
        )
        self.succeed(
            "train", "--out=run", "--resume", "--iterations=2", "--policy=mine:Mine(width = 5)"
        )
        runs.assert_same_run(pathlib.Path("run"), pathlib.Path("whole"))
        again = [flag for flag in FLAGS if flag.startswith(("--wrapper", "--policy", "--import"))]
        self.assertIn('"mean": 10.0', self.succeed("evaluate", "run", "--json", *again))
        changed = self.succeed("evaluate", "run", "--json", "--wrapper=my_envs:Pays(3)")
        self.assertIn('"mean": 15.0', changed)
        self.succeed("check", "run")
        self.succeed("landscape", "run", "whole", "--n_points=2", "--n_episodes=2")
        self.assertIn("observation, state_0 to action", self.succeed("export", "run"))
        for flag, message in (
            ("mine:Mine(width=6)", "width=5"),
            ("tests.own_policies:CNN", "a Mine"),
        ):
            self.assertRegex(command("evaluate", "run", f"--policy={flag}")[1], message)

    @pytest.mark.extras
    @pytest.mark.slow
    def test_record_takes_them_too(self):
        self.succeed("train", *FLAGS, "--iterations=1", "--out=run")
        self.succeed("record", "run", "--format=gif")
        self.assertLen(list(pathlib.Path("run/videos").glob("*.gif")), 1)

    @pytest.mark.slow
    def test_a_new_process_needs_at_most_the_modules_names(self):
        self.succeed("train", *FLAGS, "--iterations=1", "--out=flags")
        env = wrappers.Normalize(batch_env.make_batch_env("Mine-v0", 2))
        train(env, sys.modules["mine"].Mine(env.action_space), iterations=1, out="python")
        ends = "python", "python --import=my_envs", "flags --json", "python --import=mine"
        lines = [f"evaluate {end}" for end in ends]
        done = subprocess.run([sys.executable, "-Pc", IN_NEW_PROCESS, *lines], capture_output=True)
        no_id, no_class, of_flags, of_python = done.stdout.decode().splitlines()
        self.assertRegex(no_id, "Mine-v0.*--import")
        self.assertRegex(no_class, "class Mine of mine.*--import=mine")
        self.assertEqual(json.loads(of_flags)["mean"], 10)
        self.assertRegex(of_python, "Mine-v0: .*5")

    @parameterized.parameters(
        ("--baseline=leave_one_out", "--task=random_mdp"),
        ("--env=Mine-v0", "--import=my_envs", "--wrapper=my_envs:Pays(2)"),
    )
    @pytest.mark.slow
    def test_check_makes_a_new_policy(self, *flags):
        self.succeed("check", "--policy=mine:Mine", *flags)

    @parameterized.parameters(
        ("--policy=mine", "module:Class"),
        ("--policy=mine:Mine(width=2+2)", "plain numbers"),
        ("--policy=mine:Mine(open('made', 'w'))", "plain numbers"),
        ("--policy=mine:Yours", "no class Yours"),
        ("--policy=yours:Mine", "'yours' cannot be imported"),
        ("--policy=mine:Mine(depth=2)", "depth"),
        ("--policy=keras:Sequential", "get_dist"),
        ("--policy=mine:Mine --recurrent=gru", "--recurrent is for the built-in"),
        ("--policy=os:mkdir('made')", "not a subclass"),
        ("--wrapper=os:mkdir('made')", "not a subclass"),
        ("--wrapper=my_envs:Pays", "amount"),
        ("--wrapper=rollgrad.wrappers:FrameStack", "n_frames"),
        ("--wrapper=rollgrad.wrappers:FrameStack(2) --wrapper=my_envs:Pays(1)", "Name it first"),
        ("--import=mine.py", "'mine.py' cannot be imported"),
    )
    def test_a_mistake_is_named_and_nothing_is_made(self, flags, message):
        given = [f"--{flag}" for flag in f" {flags}".split(" --")[1:]]
        status, printed = command("train", "--env=CartPole-v1", "--out=made", *given)
        self.assertEqual((status, pathlib.Path("made").exists()), (2, False))
        self.assertIn(message, printed)


LITERALS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


class RecipesTest(parameterized.TestCase):
    @hypothesis.given(LITERALS, LITERALS)
    def test_any_literal_comes_back_from_one_line(self, first, second):
        text = str(Recipe.of(pathlib.Path, [first], {"name": second}))
        self.assertLen(text.splitlines(), 1)
        recipe = Recipe.parse(text)
        self.assertEqual(repr((recipe.args, recipe.kwargs)), repr(((first,), {"name": second})))

    @parameterized.parameters(
        "(" * 9999 + ")" * 9999, "(1)(2)", "(**{})", "(a=1, a=2)", "(" + "1," * 10**5 + ")"
    )
    def test_other_text_is_refused(self, arguments):
        with self.assertRaisesRegex(ValueError, "module:Class"):
            Recipe.parse(f"a:B{arguments}")
