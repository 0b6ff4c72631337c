"""`conftest.py` keeps the quick tests quick."""

import os
import pathlib
import re
import subprocess
import sys

import pytest
from absl.testing import absltest

CASES = """
import pytest, tensorflow as tf

def test_plain():
    tf.function(tf.abs)(1.0)
    tf.function(tf.abs, jit_compile=False)(1.0)

def test_compiles():
    tf.function(tf.abs, jit_compile=True)(1.0)

def test_starts():
    from tests import quick_test
    quick_test.start_a_process()

@pytest.mark.slow
def test_marked():
    assert False
"""


def start_a_process():
    subprocess.run([sys.executable, "-c", ""], check=True)


class QuickTest(absltest.TestCase):
    @pytest.mark.slow
    def test_a_quick_test_may_neither_start_a_process_nor_compile(self):
        folder, root = self.create_tempdir(), pathlib.Path(__file__).parent.parent
        folder.create_file("cases_test.py", CASES)
        command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-m", "quick", "-q"]
        variables = os.environ | {"PYTHONPATH": f"{root}{os.pathsep}{os.environ['PYTHONPATH']}"}
        output = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        self.assertIn("2 failed, 1 passed, 1 deselected", output.stdout)
        found = re.findall(r"^It (.*): add", output.stdout, re.MULTILINE)
        self.assertEqual(found, ["compiles with XLA", "starts a process"])
