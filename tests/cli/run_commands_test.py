"""The commands train, evaluate, record and plot."""

import contextlib
import importlib.metadata
import io
import json
import pathlib
import shutil
import subprocess
import sys

import gymnasium as gym
import keras
import numpy as np
import pytest
from absl.testing import parameterized
from PIL import Image

from rollgrad import training
from rollgrad._cli import cli
from rollgrad._runs.checkpoints import Checkpoint
from tests.training import runs

OLD_RUN = pathlib.Path(__file__).parents[1] / "data" / "run-v1"


def command(*arguments):
    """Returns the exit status and what was printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        return cli.main(list(map(str, arguments))), printed.getvalue()


class InFolder(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.out = self.folder / "run"

    def succeed(self, *arguments):
        status, printed = command(*arguments)
        self.assertEqual(status, 0, printed)
        return printed


class CommandsTest(InFolder):
    @pytest.mark.slow
    def test_the_defaults_solve_cartpole_for_plain_gymnasium_and_keras(self):
        self.assertIn("100%", self.succeed("train", "--env=CartPole-v1", f"--out={self.out}"))
        self.assertGreaterEqual(float(runs.metrics_of(self.out)[-1]["mean_return"]), 475)
        policy, env = keras.saving.load_model(self.out / "policy.keras"), gym.make("CartPole-v1")
        observation, _ = env.reset(seed=0)
        for _ in range(100):
            observation, _, terminated, _, _ = env.step(policy.act([observation])[0])
            self.assertFalse(terminated)
        self.succeed("evaluate", self.out, "--reward_threshold=475")

    @pytest.mark.slow
    def test_the_saved_settings_repeat_the_run_on_workers_too(self):
        flags = "--env=CartPole-v1", "--iterations=2", "--baseline=Mean", "--frame_stack=2"
        self.succeed("train", *flags, "--seed=4", f"--out={self.out}")
        again = self.folder / "again"
        flagfile = f"--flagfile={self.out / 'settings.flags'}"
        self.succeed("train", flagfile, "--backend=process", "--n_workers=2", f"--out={again}")
        runs.assert_same_run(again, self.out)

    @pytest.mark.slow
    def test_a_run_can_go_on_with_its_scoring_in_the_workers(self):
        flags, whole = ("--env=CartPole-v1", "--noanneal"), self.folder / "whole"
        self.succeed("train", *flags, "--iterations=3", f"--out={whole}")
        self.succeed("train", *flags, "--iterations=1", f"--out={self.out}")
        spread = "--scoring=workers", "--backend=process", "--n_workers=1"
        self.succeed("train", f"--out={self.out}", "--resume", "--iterations=3", *spread)
        self.assertIn("--scoring=workers", (self.out / "settings.flags").read_text())
        found, expected = (
            training.load_policy(each / "policy.keras") for each in (self.out, whole)
        )
        for ours, theirs in zip(found.get_weights(), expected.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)

    @pytest.mark.extras
    @pytest.mark.slow
    def test_a_cnn_takes_training_steps_on_atari_frames(self):
        flags = (
            "--env=ALE/Pong-v5 --atari --frame_stack=4 --algorithm=ppo --hidden_sizes= --n_envs=1"
        )
        small = "--n_trajectories=1 --max_steps=16 --minibatch_size=16 --epochs=2 --iterations=1"
        self.succeed("train", *flags.split(), *small.split(), f"--out={self.out}")
        with training.load_run(self.out) as run:
            frames = run.env.reset()
            self.assertEqual((frames.shape, frames.dtype), ((1, 4, 84, 84), np.uint8))
            first_convolution = run.policy.network.stack.layers[0]
            self.assertGreater(np.abs(first_convolution.bias).max(), 0)  # It starts at 0.

    @pytest.mark.extras
    @pytest.mark.slow
    def test_a_version_1_run_can_be_evaluated_recorded_and_plotted(self):
        result = json.loads(self.succeed("evaluate", OLD_RUN, "--n_episodes=3", "--json"))
        self.assertLen(result["returns"], 3)
        self.assertEqual(result["returns"], result["lengths"])  # CartPole pays 1 a step.
        self.assertEqual(command("evaluate", OLD_RUN, "--best", "--reward_threshold=501")[0], 1)

        self.succeed("record", OLD_RUN, "--format=gif", "--max_steps=3", f"--out={self.out}")
        with Image.open(self.out / "episode-0.gif") as video:
            self.assertEqual(video.n_frames, 4)

        for name in ("lr=1-a", "lr=1-b"):
            shutil.copytree(OLD_RUN, self.folder / name)
        self.succeed("plot", f"lr=1={self.folder}/lr=1-*", f"--out={self.out}/curves.svg")
        self.assertIn("<!-- lr=1 -->", (self.out / "curves.svg").read_text())

    @pytest.mark.slow
    def test_a_version_1_run_can_be_resumed_for_longer_but_not_changed(self):
        shutil.copytree(OLD_RUN, self.out)
        status, printed = command("train", f"--out={self.out}", "--resume", "--discount=0.5")
        self.assertEqual(status, 2)
        self.assertIn("has --discount=0.99, so it cannot be resumed", printed)
        self.succeed("train", f"--out={self.out}", "--resume", "--iterations=3")
        later = dict.fromkeys(
            ("clip_fraction", "n_updates", "explained_variance", "learning_rate"), ""
        )
        self.assertEqual(
            runs.metrics_of(self.out)[:2], [x | later for x in runs.metrics_of(OLD_RUN)]
        )
        self.assertLen(Checkpoint.read(self.out / "checkpoint.npz").evaluations, 3)

    def test_a_cut_checkpoint_is_named_and_nothing_is_lost(self):
        shutil.copytree(OLD_RUN, self.out)
        (self.out / "checkpoint.npz").write_bytes((OLD_RUN / "checkpoint.npz").read_bytes()[:999])
        self.assertRegex(
            command("train", f"--out={self.out}", "--resume")[1], "checkpoint.npz.*cut"
        )
        (self.out / "checkpoint.npz").unlink()
        self.assertIn("cannot be resumed", command("train", f"--out={self.out}", "--resume")[1])
        self.assertEqual(runs.metrics_of(self.out), runs.metrics_of(OLD_RUN))

    @parameterized.parameters(
        ("--env=CartPol-v1", "Unknown environment id"),
        ("--env=", "Name an environment"),
        ("--discount=2", "discount must lie between 0 and 1"),
        ("--n_trajectories=0", "n_trajectories must be at least 1"),
        ("--epochs=3", "epochs does not apply to reinforce"),
        ("--hidden_sizes=wide", "hidden_sizes must be widths"),
        ("--activation=tan", "tan"),
        ("--squash", "needs a Box action space"),
        ("--env_kwargs={g: 1}", "must be a JSON object"),
        ('--env_kwargs={"g": 1}', "unexpected keyword argument 'g'"),
        ("--backend=threads", "backend must be one of"),
        ("--flagfile=missing.flags", "missing.flags does not exist"),
        ("--colour=red", "Unknown command line flag"),
        ("CartPole-v1", "Unexpected argument"),
    )
    def test_a_mistake_gets_one_line_and_leaves_no_folder(self, flag, cause):
        status, printed = command("train", "--env=CartPole-v1", f"--out={self.out}", flag)
        self.assertEqual(status, 2)
        self.assertRegex(printed, rf"\Arollgrad train: .*{cause}.*\n\Z")
        self.assertFalse(self.out.exists())

    def test_scoring_in_workers_is_refused_without_any(self):
        flags = "--env=CartPole-v1", "--backend=serial", "--scoring=workers", f"--out={self.out}"
        self.assertRegex(command("train", *flags)[1], 'needs a batch .* backend="process" or "ray"')

    @parameterized.parameters("evaluate", "record", "plot")
    def test_a_folder_without_a_run_is_named(self, name):
        status, printed = command(name, self.folder)
        self.assertEqual(status, 2)
        self.assertRegex(printed, f"{self.folder.name}.*does not exist")

    def test_the_version_is_printed(self):
        self.assertEqual(self.succeed("--version"), f"{importlib.metadata.version('rollgrad')}\n")

    @pytest.mark.slow
    def test_keras_can_load_a_policy_where_only_the_trainer_was_imported(self):
        code = (
            "import keras, sys; from rollgrad import training; keras.saving.load_model(sys.argv[1])"
        )
        done = subprocess.run([sys.executable, "-c", code, OLD_RUN / "policy.keras"])
        self.assertEqual(done.returncode, 0)

    @pytest.mark.slow
    def test_help_and_early_mistakes_do_not_wait_for_tensorflow(self):
        code = f"""if True:
            import sys
            from rollgrad._cli import cli
            for name in ("evaluate", "record", "plot"):
                assert cli.main([name, "--help"]) == 0
            assert cli.main(["train", "--env=Nothing-v0", "--out={self.out}"]) == 2
            assert cli.main(["train", "--env=CartPole-v1", "--out={OLD_RUN}"]) == 2
            assert "tensorflow" not in sys.modules
        """
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("--reward_threshold", done.stdout)
        self.assertIn("already holds a run", done.stderr)
