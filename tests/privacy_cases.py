"""ONNX Runtime reports to nobody. `scripts/test-ray` runs these, under `scripts/loopback-only`."""

import os
import pathlib
import subprocess
import sys

import pytest
from absl.testing import absltest

from benchmarks import loopback

SWITCH = "ORT_DISABLE_TELEMETRY"
PROGRAM = """
from rollgrad import batch_env, training, trajectory_collector
from tests import own_policies

policy = own_policies.LayerNormMLP(1)
with batch_env.make_batch_env("Pendulum-v1", 1, backend="process") as env:
    print(trajectory_collector.collect_trajectories(env, policy, 2).engine)
    training.export_policy(policy, "policy.onnx", env)
"""


pytestmark = pytest.mark.slow


def setUpModule():
    loopback.require_loopback_only()


class TelemetryTest(absltest.TestCase):
    def run_at_home(self, program, **variables):
        """Returns its output, and what ONNX Runtime has left in an empty home folder."""
        home, root = pathlib.Path(self.create_tempdir()), pathlib.Path(__file__).parent.parent
        # It also keeps quiet where it sees signs of CI, so no other variable is handed down.
        variables |= {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(root)}
        command = [sys.executable, "-c", program]
        output = subprocess.check_output(command, cwd=home, env=variables, text=True)
        return output, list(home.glob(".cache/Microsoft/**/*.*"))

    def test_collecting_in_a_worker_and_exporting_queue_nothing(self):
        self.assertEqual(self.run_at_home(PROGRAM), ("onnxruntime\n", []))

    def test_a_users_own_setting_stands(self):
        program = f"import os, rollgrad; print(os.environ['{SWITCH}'])"
        self.assertEqual(self.run_at_home(program)[0], "1\n")
        self.assertEqual(self.run_at_home(program, **{SWITCH: "0"})[0], "0\n")
