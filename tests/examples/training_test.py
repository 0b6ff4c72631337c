import contextlib
import io
import itertools
import pathlib
import re
import shutil

import optuna
import pytest
from absl.testing import absltest

from examples import baselines_study, beta_policy, entropy_study, memory_task, optuna_search
from tests.cli.run_commands_test import command
from tests.training import runs


@pytest.mark.slow
class TrainingExamplesTest(absltest.TestCase):
    def test_only_a_recurrent_policy_solves_the_memory_task(self):
        out = pathlib.Path(self.create_tempdir())
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            memory_task.main(out, n_seeds=1, iterations=30)
        recurrent, plain = (
            float(line.split()[-1][:-1]) for line in printed.getvalue().splitlines()
        )
        self.assertGreater(recurrent, 95)
        self.assertBetween(plain, 44, 56)  # Chance, within 4 standard errors.
        self.assertTrue((out / "memory.png").exists())

    def test_the_beta_policy_trains_by_the_command_in_its_docstring(self):
        words = beta_policy.__doc__.partition("rollgrad ")[2].replace("\\", " ").split()
        out = pathlib.Path(self.create_tempdir())
        smaller = "--total_steps=16", "--segment_steps=1", "--max_steps=1", f"--out={out}"
        self.assertEqual(command(*words, *smaller)[0], 0)
        self.assertEqual(runs.metrics_of(out)[0]["n_episodes"], "16")

    def test_the_study_of_baselines_makes_its_tables_and_its_figure(self):
        out = pathlib.Path(self.create_tempdir())
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            baselines_study.main(out, n_batches=3, seeds=1, steps=1, jobs=1)
        self.assertRegex(printed.getvalue(), r"(?s)GAE .*bootstrap.*learned value +1 .*GAE +1 ")
        self.assertTrue((out / "baselines.png").exists())

    def test_the_study_of_entropy_draws_a_line_under_each_spread(self):
        out = pathlib.Path(self.create_tempdir())
        flags = [
            "--env=Hopper-v5",
            "--hidden_sizes=",
            "--fixed_std",
            "--iterations=1",
            "--n_envs=1",
        ]
        self.assertEqual(command("train", *flags, f"--out={out / 'run'}")[0], 0)
        for rate, std in itertools.product(entropy_study.RATES, entropy_study.STDS):
            shutil.copytree(out / "run", entropy_study.arm(out, rate, std) / "seed-0")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            entropy_study.main(out, n_points=2, n_episodes=2)
        # Both ends are one policy, so a line is level; and each spread gives it another level.
        levels = re.findall(r"\n  0 +(\S+) .*\n  1 +\1 ", printed.getvalue())
        self.assertLen(set(levels), 3)
        self.assertTrue((out / "entropy.png").exists())

    def test_the_search_prunes_a_trial_that_lags(self):
        study = optuna_search.search("CartPole-v1", n_trials=1, iterations=4)
        # Acting at random lasts 22 steps, and an untrained policy's likeliest action under 10.
        curve = list(study.best_trial.intermediate_values.values())
        self.assertBetween(curve[0], 15, 35)
        self.assertGreater(curve[-1], 1.5 * curve[0])
        self.assertGreater(study.best_value, 100)
        unbeatable = optuna.create_trial(value=501, intermediate_values={1: 501, 2: 501})
        study.add_trials([unbeatable] * 2)
        study.optimize(lambda trial: optuna_search.score(trial, "CartPole-v1", 9), 1)
        self.assertEqual(study.trials[-1].state, optuna.trial.TrialState.PRUNED)
        self.assertEqual(study.trials[-1].last_step, 2)
