"""`snapshot_every`, and what takes its files."""

import pathlib
import shutil
import tempfile

import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, evaluation, landscapes, param_utils, policies, training
from rollgrad._support import global_random
from tests.cli.run_commands_test import command


def train(out, **options):
    """Returns the weights at the start and after each iteration."""
    global_random.seed(0)
    env = batch_env.make_batch_env("CartPole-v1", 4)
    policy = policies.make_policy(env)
    seen = [param_utils.get_flat_params(policy)]
    options = {"iterations": 4, "snapshot_every": 2, "learning_rate": 0.3, **options}
    callbacks = [lambda _: seen.append(param_utils.get_flat_params(policy))]
    training.train(
        env, policy, out=out, seed=0, callbacks=callbacks, show_progress=False, **options
    )
    return seen


class SnapshotsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.out = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.seen = train(cls.out)
        cls.snapshots = training.find_snapshots(cls.out)

    def copy(self):
        return shutil.copytree(self.out, pathlib.Path(self.create_tempdir(), "run"))

    def test_each_holds_the_weights_of_its_iteration(self):
        self.assertEqual(list(self.snapshots), [0, 2, 4])
        for iteration in self.snapshots:
            with training.load_run(self.out, snapshot=iteration) as run:
                found = param_utils.get_flat_params(run.policy)
            np.testing.assert_array_equal(found, self.seen[iteration])

    @pytest.mark.slow
    def test_a_resumed_run_keeps_them_but_none_from_past_its_checkpoint(self):
        out = self.copy()
        shutil.copy(self.snapshots[4], out / "snapshots" / "iteration-8.keras")
        train(out, resume=True, iterations=6)
        self.assertEqual(list(training.find_snapshots(out)), [0, 2, 4, 6])

    @pytest.mark.slow
    def test_overwriting_removes_them(self):
        train(out := self.copy(), overwrite=True, iterations=1, snapshot_every=0)
        self.assertEmpty(training.find_snapshots(out))

    def test_what_cannot_be_done_is_refused(self):
        with self.assertRaisesRegex(FileNotFoundError, "There are 0, 2, 4"):
            training.load_run(self.out, snapshot=3)
        with self.assertRaisesRegex(ValueError, "snapshot_every need out"):
            train(None)

    @pytest.mark.slow
    def test_a_line_runs_from_one_to_another(self):
        env, ends = batch_env.make_batch_env("CartPole-v1", 4), (self.snapshots[i] for i in (0, 4))
        options = {"deterministic": True, "seed": 0}
        line = landscapes.line(env, *ends, n_points=2, n_episodes=4, progress=False, **options)
        self.assertEqual(line.names, ("iteration-0", "iteration-4"))
        for returns, iteration in zip(line.returns, (0, 4), strict=True):
            policy = training.load_policy(self.snapshots[iteration])
            expected = evaluation.evaluate_policy(policy, env, 4, **options).returns
            np.testing.assert_array_equal(returns, expected)

    def test_the_command_takes_a_snapshot_and_a_file_of_flat_weights(self):
        folder = pathlib.Path(self.create_tempdir())
        np.save(folder / "last.npy", self.seen[-1])
        flags = "--n_points=2", "--n_episodes=2", f"--out={folder / 'line.md'}"
        tables = []
        for end in (folder / "last.npy", self.out):
            status, printed = command("landscape", self.snapshots[2], end, "--names=a,b", *flags)
            self.assertEqual(status, 0, printed)
            tables.append((folder / "line.md").read_text())
        self.assertIn("from a to b", tables[0])
        self.assertEqual(*tables)
