"""`rollgrad train` in a real process that is killed, interrupted or runs out of disk."""

import pathlib
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
from absl.testing import absltest

from rollgrad._cli import cli
from rollgrad._runs.checkpoints import Checkpoint
from tests.training import runs

FLAGS = [
    "train",
    "--env=CartPole-v1",
    "--algorithm=ppo",
    "--iterations=12",
    "--steps_per_iteration=300",
    "--epochs=2",
    "--hidden_sizes=8",
    "--eval_every=4",
    "--eval_episodes=2",
    "--monitor",
    "--noprogress",
]

# Stops half way through the bytes of its third checkpoint, and waits to be killed.
STALLS_IN_A_WRITE = """
import sys, time
import numpy as np
from rollgrad._cli import cli

savez, checkpoints = np.savez, []

def stalling_savez(file, **arrays):
    savez(file, **arrays)
    checkpoints.extend([file] * ("history" in arrays))
    if len(checkpoints) == 3:
        file.truncate(file.tell() // 2)
        print("writing", flush=True)
        time.sleep(600)

np.savez = stalling_savez
cli.main(sys.argv[1:])
"""

# Waits for a line of input after each of some iterations' rows. Left alone, a run this short could
# end before the test had its turn on the processor.
WAITS_AT_ROWS = """
import sys
from rollgrad._cli import cli
from rollgrad._runs import metrics_file

append, stops = metrics_file.append, sys.argv.pop().split(",")

def append_and_wait(path, row):
    append(path, row)
    if str(row["iteration"]) in stops:
        print("waiting", flush=True)
        sys.stdin.readline()

metrics_file.append = append_and_wait
sys.exit(cli.main())
"""


def n_rows(folder):
    return len(runs.metrics_of(folder)) if (folder / "metrics.csv").exists() else 0


@pytest.mark.slow
class CrashTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.undisturbed = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        assert cli.main([*FLAGS, f"--out={cls.undisturbed}"]) == 0

    def setUp(self):
        super().setUp()
        self.out = pathlib.Path(self.create_tempdir())

    def start(self, *flags, program):
        process = subprocess.Popen(
            [sys.executable, "-c", program, *FLAGS, f"--out={self.out}", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A test runner in the background may have inherited an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.enter_context(process)
        self.addCleanup(process.kill)
        return process

    def start_and_wait(self, *flags, at_rows):
        process = self.start(*flags, at_rows, program=WAITS_AT_ROWS)
        if process.stdout.readline() != "waiting\n":
            self.fail(f"The run ended early: {process.stderr.read()}")
        return process

    def assert_resumes_exactly(self):
        self.assertEqual(cli.main(["train", f"--out={self.out}", "--resume", "--noprogress"]), 0)
        runs.assert_same_run(self.out, self.undisturbed)
        self.assertEmpty(list(self.out.glob(".*")))

    def test_killed_in_a_checkpoint_write_and_then_at_a_random_moment(self):
        process = self.start("--checkpoint_every=2", program=STALLS_IN_A_WRITE)
        self.assertEqual(process.stdout.readline(), "writing\n")
        process.kill()
        process.wait()
        self.assertLen(Checkpoint.read(self.out / "checkpoint.npz").metrics, 2)
        self.assertEqual(n_rows(self.out), 4)

        process = self.start_and_wait("--resume", "--checkpoint_every=1", at_rows="5,11")
        print(file=process.stdin, flush=True)
        time.sleep(random.SystemRandom().uniform(0, 0.3))
        process.kill()
        self.assertEqual(process.wait(), -signal.SIGKILL)
        self.assert_resumes_exactly()

    def test_ctrl_c_saves_and_prints_one_line(self):
        process = self.start_and_wait("--checkpoint_every=1000", at_rows="3")
        process.send_signal(signal.SIGINT)
        process.wait()
        _, errors = process.communicate()
        saved = len(Checkpoint.read(self.out / "checkpoint.npz").metrics)
        self.assertEqual(saved, 2)
        message = f"interrupted. The run is saved as it was after iteration {saved}."
        self.assertEqual((process.returncode, errors), (130, f"rollgrad train: {message}\n"))
        self.assert_resumes_exactly()

    def test_a_full_disk_leaves_the_last_checkpoint_whole(self):
        process = self.start_and_wait("--checkpoint_every=2", at_rows="3")
        # From now on the kernel fails each write past a file's first 20 kB, as on a full disk.
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        _, errors = process.communicate()
        self.assertEqual(process.returncode, 2)
        if np.lib.NumpyVersion(np.__version__) < "2.2.0":  # Its savez leaves the archive open.
            errors = re.sub(r"Exception ignored .*ZipFile.*\nTraceback.*\n( .*\n)+.*\n", "", errors)
        self.assertRegex(errors, r"\Arollgrad train: .*too large.*last checkpoint is whole.*\n\Z")
        self.assertLen(Checkpoint.read(self.out / "checkpoint.npz").metrics, 2)
        self.assert_resumes_exactly()
