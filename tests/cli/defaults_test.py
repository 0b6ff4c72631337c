"""What the commands choose unasked: the backend, and PPO's size, first spread and critic."""

import json
import os
import pathlib
import shutil
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import training
from rollgrad._cli import auto_backend
from rollgrad._runs import settings, settings_flags
from tests.cli import drawing
from tests.cli.run_commands_test import command
from tests.training import runs

DATA = pathlib.Path(__file__).parents[1] / "data"


def with_cores(count):
    return mock.patch.object(os, "sched_getaffinity", lambda _: set(range(count)))


def chosen(env=drawing.ID, **given):
    return auto_backend.choose(settings.as_given({"env": env, **given}))


class Commands(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.out = pathlib.Path(self.create_tempdir(), "run")
        self.enter_context(with_cores(2))

    def succeed(self, *arguments, out=None):
        status, printed = command(*arguments, "--noprogress", f"--out={out or self.out}")
        self.assertEqual(status, 0, printed)
        return printed


class BackendTest(Commands):
    @parameterized.parameters(
        {"env": "CartPole-v1"}, {"n_envs": 1}, {"n_workers": 1}, {"actor": "taped"}
    )
    def test_where_workers_gain_nothing_none_is_even_tried(self, **given):
        self.assertEqual(chosen(**given), "serial")

    def test_one_core_gets_no_workers_unless_they_are_to_score(self):
        with with_cores(1):
            self.assertEqual((chosen(), chosen(scoring="workers")), ("serial", "process"))

    @parameterized.parameters(
        ('{"draw": "numpy"}',),
        ('{"draw": "python"}',),
        ('{"draw": "shared"}',),
        ('{"draw": "unseen"}',),
        ('{"draw": "numpy", "when": "made"}',),
        ('{"misspelt": 1}',),
    )
    @pytest.mark.slow
    def test_a_task_that_shares_a_generator_or_fails_stays_here_untouched(self, env_kwargs):
        before = drawing.SHARED.bit_generator.state
        self.assertEqual(chosen(env_kwargs=env_kwargs), "serial")
        self.assertEqual(drawing.SHARED.bit_generator.state, before)

    @pytest.mark.slow
    def test_any_other_gets_workers_and_the_run_says_so_and_is_the_serial_one(self):
        flags, serial = (
            ("train", f"--env={drawing.ID}", "--iterations=2"),
            self.out.with_name("serial"),
        )
        self.succeed(*flags)
        self.succeed(*flags, "--backend=serial", out=serial)
        self.assertEqual(settings_flags.read(self.out)["backend"], "process")
        returns = ([row["mean_return"] for row in runs.metrics_of(x)] for x in (self.out, serial))
        self.assertEqual(*returns)
        self.succeed("train", "--resume", "--iterations=3", out=serial)
        self.assertEqual(settings_flags.read(serial)["backend"], "serial")

    @pytest.mark.extras
    @pytest.mark.slow
    def test_mujoco_gets_workers(self):
        self.assertEqual(chosen("HalfCheetah-v5"), "process")

    @pytest.mark.slow
    def test_a_studys_jobs_get_none(self):
        self.succeed("study", f"--env={drawing.ID}", "--iterations=1", "--seeds=1")
        self.assertEqual(settings_flags.read(self.out / "all/seed-0")["backend"], "serial")


class PPOTest(Commands):
    FLAGS = "--env=HalfCheetah-v5", "--algorithm=ppo", "--epochs=1", "--iterations=1"

    @parameterized.parameters(
        ({"algorithm": "ppo"}, 0.45),
        ({"algorithm": "ppo", "init_std": 1.0}, 1.0),
        ({"algorithm": "ppo", "fixed_std": True}, 1.0),
        ({"algorithm": "a2c"}, 1.0),
        ({"algorithm": "ppo", "policy": "mine:Policy"}, None),
        ({"algorithm": "ppo", "policy": "mine:Policy", "init_std": 1.0}, 1.0),  # As once stored.
        ({"algorithm": "ppo", "init_from": "earlier"}, None),
    )
    def test_only_its_new_and_learned_spread_starts_lower(self, given, expected):
        space = gym.spaces.Box(-1, 1, (6,))
        self.assertEqual(settings.resolve({"env": "Any-v0", **given}, space).init_std, expected)

    @parameterized.parameters(((1,), 1), ((2,), 1), ((3,), 0.9), ((2, 2), 0.675), ((17,), 0.45))
    def test_the_spread_narrows_as_an_action_gains_dimensions(self, shape, expected):
        found = settings.resolve(
            {"env": "Any-v0", "algorithm": "ppo"}, gym.spaces.Box(-1, 1, shape)
        )
        self.assertAlmostEqual(found.init_std, expected)

    @pytest.mark.slow
    def test_a_run_stores_what_it_chose_and_says_that_no_episode_has_ended(self):
        printed = self.succeed("train", *self.FLAGS, "--learning_rate=1e-9", "--max_steps=200")
        self.assertStartsWith(printed, "No episode has ended after 1 iterations and 2,048 steps")
        saved = settings_flags.read(self.out)
        self.assertEqual((saved["segment_steps"], saved["init_std"]), (128, 0.45))
        self.assertEqual(saved["value_activation"], "relu")
        self.assertNotIn("steps_per_iteration", saved)
        np.testing.assert_allclose(training.load_policy(self.out / "policy.keras").std, 0.45, 1e-5)
        # Episodes end in the second iteration, and none in the third.
        self.assertStartsWith(self.succeed("train", "--resume", "--iterations=3"), "Mean return -")

    @pytest.mark.slow
    def test_a_study_that_began_with_the_earlier_defaults_goes_on_with_them(self):
        study = "study", *self.FLAGS, "--max_steps=5"
        self.succeed(*study, "--seeds=1")
        path = self.out / "all/seed-0/settings.flags"
        earlier = path.read_text().replace("segment_steps=128", "steps_per_iteration=2048")
        earlier = earlier.replace("--value_activation=relu\n", "")
        path.write_text(earlier.replace("init_std=0.45", "init_std=1.0"))
        plan = json.loads((self.out / "study.json").read_text())
        (self.out / "study.json").write_text(json.dumps(plan | {"format_version": 1}))
        for n_seeds in (2, 3):
            self.succeed(*study, f"--seeds={n_seeds}")
        saved = settings_flags.read(self.out / "all/seed-2")
        self.assertEqual((saved["steps_per_iteration"], saved["init_std"]), (2048, 1.0))
        self.assertEqual(saved["value_activation"], "tanh")

    @pytest.mark.slow
    def test_no_task_of_a_new_study_takes_the_spread_of_another(self):
        study = "study", *self.FLAGS[1:], "--max_steps=5", "--vary=env=Pendulum-v1,HalfCheetah-v5"
        for n_seeds in (1, 2):
            self.succeed(*study, f"--seeds={n_seeds}")
        later = sorted(self.out.glob("*/seed-1"))
        self.assertEqual([settings_flags.read(run)["init_std"] for run in later], [0.45, 1.0])

    @pytest.mark.slow
    def test_a_run_of_the_first_release_keeps_its_tanh(self):
        shutil.copytree(DATA / "run-v1", self.out, dirs_exist_ok=True)
        self.succeed("train", "--resume", "--iterations=4")
        self.assertEqual(settings_flags.read(self.out)["value_activation"], "tanh")
