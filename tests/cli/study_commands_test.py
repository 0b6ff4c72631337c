"""The commands study and compare."""

import contextlib
import itertools
import json
import os
import pathlib
import shutil
import sys
import time

import psutil
import pytest
from absl.testing import parameterized

from rollgrad._cli import varied_flags
from rollgrad._runs import metrics_file
from tests.cli.run_commands_test import command
from tests.training import runs

DATA = pathlib.Path(__file__).parents[1] / "data"
ROLLGRAD = sys.executable, "-m", "rollgrad"
SMALL = "--env=CartPole-v1", "--n_envs=4", "--n_trajectories=4", "--max_steps=30", "--noprogress"


class StudyCommandsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.out = self.folder / "study"

    @pytest.mark.slow
    def test_neither_the_jobs_nor_a_kill_change_a_run_from_the_same_one_alone(self):
        flags = *SMALL, "--iterations=12", "--snapshot_every=6", "--checkpoint_every=4"
        study = "study", *flags, "--seeds=2", "--vary=baseline=none,mean"
        process = psutil.Popen([*ROLLGRAD, *study, "--jobs=2", f"--out={self.out}"])
        self.addCleanup(process.wait)
        while not (self.out / "baseline=none" / "seed-1" / "snapshots/iteration-6.keras").exists():
            self.assertIsNone(process.poll())
            time.sleep(0.005)
        children = process.children(recursive=True)
        process.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.05)
        self.assertIn("unfinished", command("compare", self.out)[1])
        status, table = command(*study, "--jobs=1", f"--out={self.out}")
        self.assertEqual(status, 0, table)
        self.assertNotIn("unfinished", table)
        self.assertLen(list(self.out.glob("*/seed-*")), 4)

        for arm, seed in itertools.product(("baseline=none", "baseline=mean"), (0, 1)):
            run, alone = (each / arm / f"seed-{seed}" for each in (self.out, self.folder / "alone"))
            status, printed = command(
                "train", *flags, f"--{arm}", f"--seed={seed}", f"--out={alone}"
            )
            self.assertEqual(status, 0, printed)
            for name in ("log.txt", "outcome.json"):  # Only a study writes these.
                shutil.copy(run / name, alone)
            runs.assert_same_files(run, alone)
            self.assertEqual(*((each / "settings.flags").read_text() for each in (run, alone)))
        shutil.copy(self.out / "study.json", self.folder / "alone")
        self.assertIn(command("compare", self.folder / "alone")[1], table)

    @parameterized.parameters(
        ("--vary=baselin=none,mean", "Is it baseline?"),
        ("--vary=baseline=none,median", "leave_one_out"),
        ("--vary=discount=0.9,2", "discount"),
        ("--vary=learning_rate=0.1,fast", "fast"),
        ("--vary=learning_rate=0.1,1e-1", "a value twice"),
        ("--vary=baseline", "has no values"),
        ("--vary=seed=1,2", "--seeds"),
        ("--vary=hidden_sizes=[4,4],[8", "closing ]"),
        ("--vary=baseline=none --vary=baseline=mean", "twice"),
        ("--vary=baseline=none,mean --vary=algorithm=reinforce,ppo", "baseline"),
        ("--seeds=0", "seeds"),
        ("--noresume", "delete its folder"),
        ("--epoch=2", "epoch"),
    )
    def test_a_bad_flag_is_refused_before_any_run(self, flags, cause):
        status, printed = command("study", *SMALL, *flags.split(), f"--out={self.out}")
        self.assertEqual(status, 2)
        self.assertIn(cause, printed)
        self.assertFalse(self.out.exists())

    @pytest.mark.slow
    def test_an_arm_that_only_its_environment_can_refuse_stops_the_study_too(self):
        flags = "--vary=env=CartPole-v1,CartPol-v1", "--jobs=1", f"--out={self.out}"
        status, printed = command("study", *flags)
        self.assertEqual(status, 2)
        self.assertRegex(printed, "No run was started.*env=CartPol-v1")
        self.assertFalse(self.out.exists())

    @parameterized.parameters(("study", "holds another study"), ("train", "holds a study"))
    def test_a_folder_that_holds_another_study_is_refused(self, name, cause):
        shutil.copytree(DATA / "study-v1", self.out)
        status, printed = command(name, *SMALL, f"--out={self.out}")
        self.assertEqual(status, 2)
        self.assertIn(cause, printed)

    @parameterized.parameters(
        ("--Learning-Rate= 1e-2 , 0.1", {"learning_rate": [0.01, 0.1]}),
        ("baseline=None,MEAN", {"baseline": ["none", "mean"]}),
        ("anneal=true,false", {"anneal": [True, False]}),
        ("hidden_sizes=[64,64],'32,16',8,", {"hidden_sizes": ["64,64", "32,16", "8", ""]}),
    )
    def test_values_are_read_as_people_type_them(self, text, expected):
        self.assertEqual(varied_flags.parse([text], {"env": "CartPole-v1"}), expected)

    def test_compare_prints_and_saves(self):
        outs = [f"--out={self.folder / name}" for name in ("a.md", "a.csv")]
        profiles = f"--profiles={self.folder / 'profiles.tex'}"
        status, printed = command("compare", DATA / "study-v1", *outs, profiles)
        self.assertEqual(status, 0, printed)
        self.assertRegex(printed, r"(?s)factor=10 +2 +5\b.*Too few seeds")
        self.assertCountEqual(os.listdir(self.folder), ["a.md", "a.csv", "profiles.tex"])

    def test_compare_takes_tasks_from_the_runs_and_normalises_them(self):
        for name, env, returns in [("a", "X-v0", (0, 20)), ("b", "Y-v0", (0, 3))]:
            (self.folder / name).mkdir()
            (self.folder / name / "params.json").write_text(json.dumps({"env": env}))
            rows = [{"env_steps": i + 1, "mean_return": x} for i, x in enumerate(returns)]
            metrics_file.write(self.folder / name / "metrics.csv", rows)
        ranges = "--normalize=X-v0=0,40", "--normalize=Y-v0=1,3"
        status, printed = command("compare", f"lr=1={self.folder}/*", *ranges)
        self.assertEqual(status, 0, printed)
        self.assertRegex(printed, r"lr=1 +2 +0\.75 ")
