"""Runs `ray_cases.py` where Ray can reach nothing but this machine."""

import os
import subprocess
import sys

import pytest
from absl.testing import absltest


class RayTest(absltest.TestCase):
    @pytest.mark.timeout(900)
    def test_ray_cases_pass_in_a_loopback_only_namespace(self):
        command = [sys.executable, "-m", "pytest", "-q", "tests/batch_env/backends/ray_cases.py"]
        result = subprocess.run(
            ["scripts/loopback-only", *command],
            # Ray lowers its workers' priority, so the tests that run alongside would starve them.
            env=os.environ | {"RAY_worker_niceness": "0"},
            capture_output=True,
            text=True,
        )
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertNotIn("skipped", result.stdout.splitlines()[-1])
