"""What the command's user sees of standard error, in a real process."""

import os
import pathlib
import subprocess
import sys

import pytest
from absl.testing import absltest

# Makes TensorFlow's C++ code log in mid-run on any processor, as oneDNN does on some.
NOISY = """
import os
import gymnasium as gym

def make():
    os.write(2, b"E0000 00:00:1798216091.635891    4976 util.cc:131] oneDNN supports DT_INT32\\n")
    os.write(2, b"=== Source Location Trace: === \\nexternal/xla/cuda_status.cc:50\\n\\n")
    if "NO_TENSORFLOW" not in os.environ:
        import tensorflow as tf

        tf.raw_ops.PrintV2(input="from TensorFlow", output_stream="log(error)")
    os.write(2, b"from the simulator\\n")
    if "CRASH" in os.environ:
        os.abort()
    return gym.make("CartPole-v1").unwrapped

gym.register("Noisy-v0", make, max_episode_steps=5)
"""


@pytest.mark.slow
class QuietTest(absltest.TestCase):
    def train(self, **variables):
        folder = pathlib.Path(self.create_tempdir())
        (folder / "noisy.py").write_text(NOISY)
        flags = "--env=noisy:Noisy-v0 --n_envs=1 --algorithm=ppo --iterations=1 --noprogress"
        inherited = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
        done = subprocess.run(
            [sys.executable, "-m", "rollgrad", "train", *flags.split(), "--out=run"],
            cwd=folder,
            env={**inherited, "TF_ENABLE_ONEDNN_OPTS": "1", **variables},
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stderr

    def test_tensorflows_logs_are_dropped_and_other_output_is_kept_on_any_keras_backend(self):
        self.assertEqual(self.train(KERAS_BACKEND="torch"), (0, "from the simulator\n"))

    def test_the_last_words_before_a_crash_get_through(self):
        status, errors = self.train(CRASH="", NO_TENSORFLOW="")
        self.assertLess(status, 0)
        self.assertEqual(errors, "from the simulator\n")

    def test_the_logs_are_shown_on_request(self):
        _, errors = self.train(CRASH="", TF_CPP_MIN_LOG_LEVEL="0")
        self.assertRegex(errors, "(?s)oneDNN supports DT_INT32.*from TensorFlow")
