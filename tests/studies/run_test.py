"""`studies.run`, with a function of one's own."""

import contextlib
import io
import json
import pathlib
import random
import re
import shutil
import threading

import pytest
from absl.testing import parameterized

from rollgrad import studies
from tests.studies import functions

OLD_STUDY = pathlib.Path(__file__).parents[1] / "data" / "study-v1"
OLD_VARY = {"factor": [1, 10]}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class RunTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.out = self.folder / "study"

    def study(self, function=functions.product, **options):
        return studies.run(function, self.out, **{"jobs": 1, "progress": False, **options})

    @pytest.mark.slow
    def test_failures_stop_no_other_run_and_only_they_and_new_ones_are_made_next_time(self):
        (broken := self.folder / "broken").touch()
        options = {"settings": {"broken": broken}, "progress": True}
        with (
            contextlib.redirect_stderr(io.StringIO()) as printed,
            pytest.warns(UserWarning, match="The same in each run") as warned,
        ):
            first = self.study(seeds=3, vary={"factor": [10, 1]}, **options)
        self.assertLen(warned, 1)
        self.assertRegex(printed.getvalue(), "(?s)seed-1 failed: KeyError.*6/6.*2 failed")
        lava, killed = (self.out / "factor=1" / f"seed-{seed}" for seed in (1, 2))
        self.assertEqual(list(first.failures), [lava, killed])
        self.assertIn("SIGKILL", first.failures[killed])
        self.assertIn("Traceback", (lava / "log.txt").read_text())
        logs = "".join(path.read_text() for path in self.out.glob("*/*/log.txt"))
        self.assertLen(set(re.findall(r"pid \d+", logs)), 6)
        self.assertLen(set(re.findall(r"job \d+", logs)), 1)  # TensorFlow was loaded only once.
        table = first.compare()
        self.assertEqual(table.mean, {"factor=10": 10, "factor=1": 0})
        self.assertRegex(repr(table), r"(?s)1 of 3.*lava")

        broken.unlink()
        finished = {p: p.stat().st_mtime_ns for p in self.out.glob("factor=10/*/*")}
        with contextlib.redirect_stderr(io.StringIO()), self.assertWarns(UserWarning):
            second = self.study(seeds=4, vary={"factor": [1, 10, 100]}, **options)
        self.assertEqual(finished, {path: path.stat().st_mtime_ns for path in finished})
        self.assertEmpty(second.failures)
        self.assertEqual(
            second.compare().mean, {"factor=10": 15, "factor=1": 1.5, "factor=100": 150}
        )
        for runs in second.runs.values():  # Each began seeded, and in an empty folder.
            drawn = [(run / "tries").read_text() for run in runs]
            self.assertEqual(drawn, [f"{random.Random(seed).random()}\n" for seed in range(4)])

    def test_a_version_1_study_opens_and_has_nothing_left_to_do(self):
        shutil.copytree(OLD_STUDY, self.out)
        before = contents(self.out)
        table = self.study(seeds=2, vary=OLD_VARY).compare()
        self.assertEqual(table.mean, {"factor=1": 0.5, "factor=10": 5})
        self.assertEqual(contents(self.out), before)

    def test_runs_that_were_planned_but_never_made_are_counted(self):
        shutil.copytree(OLD_STUDY, self.out)
        shutil.rmtree(self.out / "factor=10" / "seed-1")
        for runs in (self.out, {"factor=10": self.out / "factor=10"}):
            self.assertEqual(studies.compare(runs).n_missing["factor=10"], 1)

    @parameterized.parameters(
        ({"vary": {"broken": ["a"]}}, "varies"),
        ({"vary": OLD_VARY, "settings": {"broken": "a"}}, "has broken = None, not 'a'"),
        ({"vary": OLD_VARY, "function": lambda out, seed, factor: 0}, "with 'product'"),
    )
    def test_a_folder_that_holds_another_study_is_refused_and_left_alone(self, options, cause):
        shutil.copytree(OLD_STUDY, self.out)
        before = contents(self.out)
        with self.assertRaisesRegex(FileExistsError, f"another study.*{cause}"):
            self.study(**options)
        self.assertEqual(contents(self.out), before)

    def test_files_that_are_not_the_studys_are_never_touched(self):
        self.out.mkdir()
        (self.out / "thesis.tex").touch()
        with self.assertRaisesRegex(FileExistsError, r"thesis\.tex"):
            self.study()
        shutil.copytree(OLD_STUDY, self.out, dirs_exist_ok=True)
        (stranger := self.out / "factor=1" / "seed-2").mkdir()
        (stranger / "notes.txt").touch()
        with self.assertRaisesRegex(FileExistsError, "seed-2 holds files"):
            self.study(seeds=3, vary=OLD_VARY)
        self.assertTrue((stranger / "notes.txt").exists())

    @parameterized.parameters(
        ({"vary": {"factr": [1]}}, TypeError, "must take out, seed, factr"),
        ({"vary": {"factor": "12"}}, TypeError, "list of values"),
        ({"vary": {"factor": []}}, ValueError, "values that all differ"),
        ({"vary": {"factor": [1, 1]}}, ValueError, "values that all differ"),
        ({"vary": {"factor": ["a", "A"]}}, ValueError, "letter case"),
        ({"vary": {"seed": [1]}}, ValueError, "seed is set twice"),
        ({"vary": {"factor": range(2000)}}, ValueError, "20,000 runs"),
        ({"settings": {"factor": threading.Lock()}}, ValueError, "cannot be pickled"),
        ({"seeds": 0}, ValueError, "seeds"),
        ({"seeds": [1, 1]}, ValueError, "seeds that all differ"),
        ({"jobs": 0}, ValueError, "jobs"),
    )
    def test_bad_arguments_are_refused_before_anything_is_written(self, options, error, cause):
        with self.assertRaisesRegex(error, cause):
            self.study(**options)
        self.assertFalse(self.out.exists())

    @parameterized.parameters(
        ("study.json", {"format_version": 3}, "version 3"),
        ("study.json", {"format_version": 2}, "lacks digests"),
        ("study.json", {"format_version": 2, "digests": 1}, "damaged"),
        ("study.json", {"arms": {"..": {}}, "seeds": {"..": [0]}}, "damaged"),
        ("study.json", {"seeds": {"factor=1": ["0"], "factor=10": [0]}}, "damaged"),
        ("factor=1/seed-0/outcome.json", {"score": "high"}, "damaged"),
        ("factor=1/seed-0/outcome.json", {"score": float("inf")}, "damaged"),
    )
    def test_a_bad_file_is_named(self, name, changes, cause):
        path = shutil.copytree(OLD_STUDY, self.out) / name
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        with self.assertRaisesRegex(ValueError, f"{name}.*{cause}"):
            studies.compare(self.out)
