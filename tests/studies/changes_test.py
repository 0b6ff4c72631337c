"""A study keeps its runs apart, and never mixes those of different code or values."""

import argparse
import dataclasses
import functools
import importlib
import json
import os
import pathlib
import pickle
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from unittest import mock

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from scipy import stats

from rollgrad import studies
from rollgrad._runs import study_folder
from rollgrad.studies import _job, _study
from tests.cli.run_commands_test import command

DATA = pathlib.Path(__file__).parents[1] / "data"
MODULE = """
import helper
from math import e

SCALE = 1
UNUSED = 1

def inner():
    return 1

def plot():
    return 1

def experiment(out, seed):
    import late
    return inner() * SCALE * helper.value() * late.VALUE

if __name__ == "__main__":
    run(seeds=2)
"""


class InProcess:
    """A pool whose runs all score their seed, for the rules that need no real one."""

    def __init__(self, on_start=lambda: None):
        self.calls, self.on_start = [], on_start
        self.default_jobs, self.close = lambda: 1, lambda: None

    def start(self, call):
        self.calls.append(call)
        self.on_start()

    def next_answer(self):
        call = self.calls.pop()
        return call, _job.Answer(study_folder.RunOutcome(study_folder.FINISHED, call.seed))


class Config:
    def __init__(self, value):
        self._held = {"deep": [value]}
        self.itself = self


@dataclasses.dataclass
class Record:
    value: object


def takes_v(out, seed, v):
    return 0


def in_notebook(source, **names):
    names["__name__"] = "__main__"
    exec(textwrap.dedent(source), names)
    return names["experiment"]


def dense(value):
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    layer.build((1, 1))
    layer.bias.assign([value])
    return layer


class StudyCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.out = self.folder / "study"
        self.enter_context(mock.patch.object(sys, "path", [str(self.folder), *sys.path]))

    def study(self, function, **options):
        return studies.run(function, self.out, **{"jobs": 1, "progress": False, **options})

    def write(self, name, source):
        (self.folder / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        self.addCleanup(sys.modules.pop, name, None)


class ChangesTest(StudyCase):
    def setUp(self):
        super().setUp()
        self.pool = InProcess()
        self.enter_context(mock.patch.object(_study, "LocalPool", lambda: self.pool))

    def assert_refused(self, function, cause, **options):
        before = {path: path.read_bytes() for path in self.out.rglob("*.json")}
        for seeds in (2, 4):
            with self.assertRaisesRegex(FileExistsError, f"another study.*{cause}.*allow_changes"):
                self.study(function, seeds=seeds, **options)
        self.assertEqual({path: path.read_bytes() for path in self.out.rglob("*.json")}, before)

    def imported(self):
        self.write("helper", "def value():\n    return 1\n\ndef other():\n    return 1")
        self.write("late", "VALUE = 1")
        self.write("trial", MODULE)
        return importlib.import_module("trial").experiment

    def edit(self, name, old, new):
        text = (self.folder / f"{name}.py").read_text()
        self.assertIn(old, text)
        self.write(name, text.replace(old, new, 1))

    @parameterized.named_parameters(
        ("code", lambda x: eval(f"lambda _: {x}")),
        ("closure", lambda x: lambda _: x),
        ("default", lambda x: lambda _, y=x: y),
        ("object", Config),
        ("method", lambda x: Config(x).__init__),
        ("text_in_object", lambda x: Config(str(x))),
        ("set_in_object", lambda x: Config({"a", "b", x})),
        ("tensor", lambda x: tf.constant([float(x)])),
        ("variable", lambda x: tf.Variable(float(x))),
        ("array_in_object", lambda x: Config(np.append(np.zeros(5000), x))),
        ("object_in_record", lambda x: Record(Config(x))),
        ("object_in_partial", lambda x: functools.partial(print, Config(x))),
        ("class", lambda x: type("Local", (), {"value": property(lambda _: x)})),
        ("weights", dense),
        ("optimizer", lambda x: keras.optimizers.Adam(beta_1=1 / (1 + x))),
        ("schedule", lambda x: keras.optimizers.schedules.CosineDecay(0.1, x)),
        ("generator", np.random.default_rng),
        ("initializer", lambda x: keras.initializers.Orthogonal(gain=x)),
        ("loss", lambda x: keras.losses.Huber(float(x))),
        ("space", lambda x: gym.spaces.Discrete(x + 1)),
    )
    def test_an_equal_value_goes_on_and_another_one_is_refused(self, make):
        for cause, options in {
            "value v=": lambda x: {"vary": {"v": [make(x)]}},
            "value v=a": lambda x: {"vary": {"v": {"a": make(x)}}},
            "setting v": lambda x: {"settings": {"v": make(x)}},
        }.items():
            self.out = self.folder / cause
            self.study(takes_v, seeds=1, **options(1))
            self.study(takes_v, seeds=2, **options(1))
            self.assert_refused(takes_v, cause, **options(100))

    def test_to_have_used_a_value_is_no_change(self):
        used = [gym.spaces.Discrete(2).sample, random.random, np.random.rand]
        for seeds in (1, 2):
            study = self.study(takes_v, seeds=seeds, settings={"v": Config(used)})
            for each in used:
                each()
        self.assertLen(study.runs["all"], 2)

    def test_a_draw_that_was_imported_by_name_follows_the_seed_of_its_run(self):
        draws = [random.random, np.random.rand, stats.uniform.rvs]
        self.pool = InProcess(lambda: sent.append(self.pool.calls[-1].pickled))
        sent, source = [], "def experiment(out, seed): return [each() for each in draws]"
        self.study(in_notebook(source, draws=draws), seeds=1)
        experiment, _ = pickle.loads(sent[0])
        keras.utils.set_random_seed(3)
        expected = [random.Random(3).random(), *np.random.RandomState(3).rand(2)]
        self.assertEqual(experiment(None, 3), expected)

    def test_a_value_with_a_new_label_gets_an_arm_of_its_own(self):
        self.study(takes_v, seeds=1, vary={"v": {"a": Config(1)}})
        self.assertLen(self.study(takes_v, seeds=1, vary={"v": {"b": Config(2)}}).runs, 2)
        self.assert_refused(takes_v, "value v=a", vary={"v": {"a": Config(2)}})

    def test_a_number_is_the_same_in_numpy(self):
        self.study(takes_v, seeds=1, vary={"v": np.arange(2)})
        self.assertLen(self.study(takes_v, seeds=1, vary={"v": [0, 1, 2]}).runs, 3)

    @parameterized.parameters(
        ("trial", "return inner()", "return 100 * inner()"),
        ("trial", "return 1", "return 100"),
        ("trial", "SCALE = 1", "SCALE = 100"),
        ("trial", "UNUSED = 1", "helper.value = lambda: 100"),
        ("helper", "return 1", "return 100"),
        ("late", "1", "100"),
    )
    def test_an_edit_of_a_file_is_refused_even_if_it_is_not_reloaded(self, *edit):
        self.study(experiment := self.imported(), seeds=2)
        self.edit(*edit)
        self.assert_refused(experiment, "the function")
        self.study(experiment, seeds=3, allow_changes=True)
        self.assertLen(self.study(experiment, seeds=4).runs["all"], 4)

    def test_a_definition_that_a_setting_chooses_by_its_name_counts(self):
        module = self.imported().__globals__["helper"]
        source = "def experiment(out, seed, name): return getattr(found, name)()"
        experiment, settings = in_notebook(source, found=module), {"name": "other"}
        self.study(experiment, seeds=1, settings=settings)
        self.edit("helper", "other():\n    return 1", "other():\n    return 100")
        self.assert_refused(experiment, "the function", settings=settings)

    def test_an_edit_that_no_run_can_notice_is_no_change(self):
        self.study(experiment := self.imported(), seeds=2)
        self.edit("trial", "    import late", '    """Doc."""\n\n    import late  # Why.')
        self.edit("trial", "UNUSED = 1", "UNUSED = 2")
        self.edit("trial", "import e", "import e, pi")
        self.edit("trial", "def plot():", "def plot(ax):")
        self.edit("trial", "seeds=2", "seeds=4")
        self.edit("helper", "other():", "other(x):")
        sys.modules["trial"].SCALE = 5  # A job imports the module anew.
        self.assertLen(self.study(experiment, seeds=4).runs["all"], 4)

    def test_a_function_of_a_notebook_counts_with_what_it_reads(self):
        source = """
            class Model:
                def value(self):
                    return 1

            def experiment(out, seed):
                import late
                return [RATE * args.steps * Model().value() * late.VALUE for _ in "a"][0]
        """
        self.write("late", "VALUE = 1")

        def made(old="", new="", rate=1, steps=1, seeds=2):
            args = argparse.Namespace(steps=steps, seeds=seeds)
            return in_notebook(source.replace(old, new), RATE=rate, args=args)

        self.study(made(), seeds=1)
        self.study(made("seed):", 'seed):  # Why.\n\n                "Doc."', seeds=4), seeds=2)
        for other in (made("[0]", "[0] + 1"), made("n 1", "n 2"), made(rate=2), made(steps=2)):
            self.assert_refused(other, "the function")
        self.edit("late", "1", "2")
        self.assert_refused(made(), "the function")

    def test_a_study_without_a_finished_run_takes_any_edit(self):
        self.study(experiment := self.imported(), seeds=1)
        study_folder.RunOutcome(study_folder.FAILED, error="lava").write(self.out / "all/seed-0")
        self.edit("trial", "return 1", "return 100")
        self.study(experiment, seeds=1)
        self.assertEmpty(self.study(experiment, seeds=2).failures)

    def test_no_run_starts_after_an_edit_in_mid_study(self):
        experiment = self.imported()
        self.pool = InProcess(lambda: self.edit("late", "1", "100"))
        with self.assertRaisesRegex(ValueError, "edited while the study ran, so 2 runs"):
            self.study(experiment, seeds=3)
        self.assertEqual(studies.compare(self.out).n_missing["all"], 2)

    @parameterized.parameters("--env=tasks:Own-v0", "--import=tasks", "--policy=tasks:Own")
    def test_the_command_refuses_an_edit_of_a_module_that_it_names(self, flag):
        self.write("tasks", "class Own:\n    pay = 1\n\nstr(Own)")
        self.enter_context(mock.patch.object(studies.Study, "compare"))
        study = "study", "--env=CartPole-v1", flag, "--noprogress", f"--out={self.out}"
        self.assertEqual(command(*study, "--seeds=1")[0], 0)
        self.edit("tasks", "1", "100")
        self.assertRegex(command(*study, "--seeds=2")[1], "another study.*--allow_changes")
        self.assertEqual(command(*study, "--seeds=2", "--allow_changes")[0], 0)

    @parameterized.parameters("study-v1", "study-v2")
    def test_a_stored_study_goes_on_and_from_then_on_is_held_to_its_values(self, name):
        shutil.copytree(DATA / name, self.out)
        self.write("stored", "def product(out, seed, factor):\n    return factor * seed")
        product = importlib.import_module("stored").product
        self.assertLen(self.study(product, seeds=3, vary={"factor": [1, 10]}).runs["factor=1"], 3)
        self.assertEqual(json.loads((self.out / "study.json").read_text())["format_version"], 2)
        self.assert_refused(product, "value factor=1", vary={"factor": {"1": 2}})


class ProcessesTest(StudyCase):
    @pytest.mark.slow
    def test_each_run_has_a_new_process_in_which_tensorflow_works(self):
        self.write(
            "counting",
            """
            import os, random
            import tensorflow as tf

            calls = 0
            random.seed(99)

            def experiment(out, seed):
                global calls
                calls += 1
                assert "SEEN" not in os.environ and random.random() == random.Random(seed).random()
                os.environ["SEEN"] = "1"
                return tf.function(lambda x: x * calls, jit_compile=True)(tf.constant(1.0))
            """,
        )
        study = self.study(importlib.import_module("counting").experiment, seeds=3)
        self.assertEqual(study.compare().scores["all"][None].tolist(), [1, 1, 1])

    @pytest.mark.slow
    def test_a_script_goes_on_in_a_new_process_and_an_interrupted_run_may_save_itself(self):
        self.write(
            "script",
            """
            import dataclasses, enum, sys, time
            from rollgrad import studies

            Kind = enum.Enum("Kind", "A B")

            @dataclasses.dataclass
            class Config:
                kind: Kind = Kind.A

            class Held:
                def __init__(self):
                    self.names, self.config = {"a", "b", "c", "d"}, Config()

            def experiment(out, seed, held):
                try:
                    (out / "begun").touch()
                    time.sleep(600 * seed)
                finally:
                    (out / "saved").touch()
                return 1

            seeds = int(sys.argv[1])
            studies.run(experiment, "study", seeds=seeds, settings={"held": Held()}, jobs=1)
            """,
        )

        def start(n_seeds):
            environment = os.environ | {"PYTHONHASHSEED": n_seeds}
            return subprocess.Popen(
                [sys.executable, "script.py", n_seeds], cwd=self.folder, env=environment
            )

        self.enter_context(process := start("2"))
        self.addCleanup(process.kill)
        while not (self.out / "all" / "seed-1" / "begun").exists():
            self.assertIsNone(process.poll())
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        process.wait()
        self.assertTrue((self.out / "all" / "seed-1" / "saved").exists())
        self.assertEqual(start("1").wait(), 0)
