"""Code that came with a run does not run on the word of that run's own files."""

import contextlib
import importlib
import pathlib
import shutil
import sys
from unittest import mock

import pytest
from absl.testing import parameterized

from rollgrad import training
from rollgrad._batches.description import Origin
from rollgrad._cli import evaluate
from rollgrad._runs.blueprint import Blueprint
from tests.cli.run_commands_test import command

STORED = pathlib.Path(__file__).parents[1] / "data" / "run-v2"


class RunCodeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.create_tempdir())
        self.out = shutil.copytree(STORED, self.root / "arm" / "run")
        self.trace = self.root / "ran.txt"
        self.plant(self.out)
        self.enter_context(contextlib.chdir(self.out))
        for name in ("marker", "run", "run.marker"):
            self.addCleanup(sys.modules.pop, name, None)

    def plant(self, folder):
        (folder / "marker.py").write_text(f"open({str(self.trace)!r}, 'w').close()")

    def name_in_settings(self, flag):
        path = self.out / "settings.flags"
        path.write_text(path.read_text().replace("# end of", f"{flag}\n# end of"))

    def assert_refused(self, *arguments, module="marker"):
        status, printed = command(*arguments)
        self.assertEqual((status, self.trace.exists()), (2, False))
        self.assertRegex(printed, f"module {module}.*came with the run.*--import={module}")

    @parameterized.product(
        flag=[
            "--import=marker",
            "--env=marker:CartPole-v1",
            "--wrapper=marker:W",
            "--policy=marker:P",
        ],
        line=[
            "evaluate .",
            "export .",
            "check .",
            "landscape policy.keras",
            "train --resume --out=.",
            "train --flagfile=settings.flags --out=../again",
            "study --flagfile=settings.flags --out=../again",
        ],
    )
    def test_no_command_imports_what_a_run_names_from_its_folder(self, flag, line):
        self.name_in_settings(flag)
        self.assert_refused(*line.split())

    @parameterized.parameters(
        "train --resume --out=.",
        "train --resume --out=. --help",
        "train --flagfile=settings.flags --out=../again",
        "study --flagfile=settings.flags --out=../again",
    )
    def test_nor_its_learner(self, line):
        self.name_in_settings("--learner=marker:Mine")
        self.assert_refused(*line.split())

    def test_nor_as_a_package_of_the_folder_above(self):
        self.name_in_settings("--import=run.marker")
        with contextlib.chdir(self.out.parent):
            self.assert_refused("evaluate", "run", module="run.marker")

    def test_nor_from_the_folder_of_its_study(self):
        self.name_in_settings("--import=marker")
        self.plant(self.root)
        (self.root / "study.json").write_text("{}")
        with contextlib.chdir(self.root):
            self.assert_refused("evaluate", "arm/run")

    def test_nor_on_the_word_of_its_policy_file_in_python(self):
        (self.out / "settings.flags").unlink()
        shutil.copy(STORED.with_name("policy-v1.keras"), self.out / "policy.keras")
        Blueprint(Origin("marker:CartPole-v1", {}, ())).add_to(self.out / "policy.keras")
        self.enter_context(mock.patch.object(sys, "path", ["", *sys.path]))
        with self.assertRaisesRegex(ValueError, "module marker.*import it first"):
            training.load_run(".")
        self.assertFalse(self.trace.exists())

    def test_a_library_that_tries_an_optional_import_does_not_find_the_runs_module(self):
        def try_import(*_):
            importlib.import_module("marker")

        self.enter_context(mock.patch.object(evaluate, "run", try_import))
        self.assertIn("No module named 'marker'", command("evaluate", ".")[1])

    @parameterized.parameters("evaluate . --n_episodes=1", "train --resume --out=.")
    @pytest.mark.slow
    def test_the_user_may_import_it(self, line):
        self.name_in_settings("--import=marker")
        status, printed = command(*line.split(), "--import=marker")
        self.assertEqual((status, self.trace.exists()), (0, True), printed)
