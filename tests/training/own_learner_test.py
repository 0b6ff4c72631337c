"""`train` with `learner=`, with `segment_steps` and with `info_keywords`."""

import functools
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, learners, policies, training, trajectory_collector, wrappers
from rollgrad._runs.checkpoints import Checkpoint
from rollgrad._support import global_random
from tests import envs
from tests.cli.run_commands_test import command
from tests.training import runs
from tests.training.trainer_test import own_loss, train

DATA = pathlib.Path(__file__).parents[1] / "data"


class Mine:
    """It has a running baseline, and an optimiser that makes its variables in its first step."""

    def __init__(self, policy, metrics=dict):
        self.policy, self.metrics, self.adam = policy, metrics, keras.optimizers.Adam(0.05)
        self.variables = [tf.Variable(0.0)]

    def update(self, batch, context):
        (baseline,), weights = self.variables, self.policy.trainable_variables
        with tf.GradientTape() as tape:
            rewards, log_probs, *_ = trajectory_collector.score_trajectories(self.policy, batch)
            loss = -tf.reduce_sum(log_probs * (rewards - baseline)) * context.generator.random()
        self.adam.apply(tape.gradient(loss, weights), weights)
        baseline.assign(0.5 * baseline + 0.5 * batch.packed.rewards.mean())
        return {"loss": loss, "baseline": baseline, "done": context.share_done, **self.metrics()}


def run_mine(out, kill_at=None, fault=None, **backend):
    def kill(progress):
        if progress.iteration == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault and progress.iteration == 3:
            raw.set_attr("once", f"{out}-fault")
            raw.set_attr("fault", fault, 1)

    global_random.seed(0)
    with batch_env.make_batch_env(envs.Faulty, 3, monitor_dir=f"{out}/monitor", **backend) as raw:
        env = wrappers.FrameStack(wrappers.Normalize(raw), 2)
        policy = policies.make_policy(env, hidden_sizes=(3,))
        options = {"segment_steps": 3, "iterations": 7, "checkpoint_every": 3, "resume": True}
        train(env, policy, learner=Mine(policy), out=out, callbacks=[kill], **options)


class Succeeds(envs.CoinLength):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"is_success": self.length == 1, "label": "text"}


class FolderTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.create_tempdir())
        self.out = self.root / "run"


class OwnLearnerTest(FolderTestCase):
    @pytest.mark.slow
    def test_a_run_that_is_killed_or_loses_a_worker_ends_as_an_undisturbed_one(self):
        run_mine(self.root / "whole")
        self.assertEqual(float(runs.metrics_of(self.root / "whole")[2]["done"]), 2 / 7)
        script = f"import sys, {__name__} as test; test.run_mine(sys.argv[1], kill_at=5)"
        killed = subprocess.run([sys.executable, "-c", script, self.out], cwd=DATA.parents[1])
        self.assertEqual(killed.returncode, -signal.SIGKILL)
        self.assertLen(Checkpoint.read(self.out / "checkpoint.npz").metrics, 3)
        run_mine(self.out)
        runs.assert_same_files(self.out, self.root / "whole")

        workers = {"backend": "process", "n_workers": 2, "max_restarts": 1}
        run_mine(self.root / "workers", **workers)
        with self.assertWarnsRegex(RuntimeWarning, "A new one takes over"):
            run_mine(self.root / "lost", fault="kill", **workers)
        runs.assert_same_files(self.root / "lost", self.root / "workers")

    @parameterized.parameters(
        ({"note": "good"}, "'note' is not a number"),
        ({"all": np.zeros(2)}, "'all' is not a number"),
        ({"none": None}, "'none' is not a number"),
        ({"ratio": np.nan}, "diverged.*ratio is nan"),
        ({"mean_return": 1}, "'mean_return' needs another name"),
    )
    def test_a_bad_metric_is_named_and_its_update_undone(self, metrics, cause):
        env, seen = batch_env.make_batch_env(envs.Faulty, 2), []
        policy = policies.make_policy(env)
        learner = Mine(policy, functools.partial(next, iter([{}, metrics])))
        note = lambda _: seen.append([*policy.get_weights(), learner.variables[0].numpy()])  # noqa: E731
        with self.assertRaisesRegex((ValueError, TypeError), cause):
            train(env, policy, learner=learner, segment_steps=3, out=self.out, callbacks=[note])
        note(None)
        np.testing.assert_equal(*seen)
        self.assertLen(Checkpoint.read(self.out / "checkpoint.npz").metrics, 1)

    @parameterized.parameters(
        ({"segment_steps": 0, "algorithm": "ppo"}, "segment_steps must be at least 1"),
        ({"segment_steps": 4, "n_trajectories": 4}, "not both"),
        ({"segment_steps": 4}, "need a value network"),
        ({"segment_steps": 4, "algorithm": "a2c", "eval_every": 1}, "Pass eval_env="),
        ({"learner": Mine, "algorithm": "ppo"}, "algorithm does not apply to learner="),
        ({"learner": Mine, "learning_rate": 0.1}, "learning_rate does not apply to learner="),
        ({"learner": Mine, "anneal": False}, "anneal does not apply"),
        ({"learner": Mine, "loss_fn": own_loss}, "loss_fn does not apply to learner="),
        ({"learner": lambda _: Mine(policies.CategoricalPolicy(2))}, "another policy"),
        ({"learner": lambda _: print}, "must be an object with update"),
        (
            {"learner": lambda _: type("Bare", (), {"update": print, "variables": [1.0]})()},
            "variables must be a list of the variables",
        ),
        ({"algorithm": "trpo", "max_gradient_norm": 1.0}, "does not apply to trpo"),
        (
            {"algorithm": "a2c", "extra_loss": print},
            "extra_loss does not apply to a2c, only to ppo",
        ),
        ({"algorithm": "ppo", "clip": abs, "final_clip": 0.0}, "a schedule already"),
        ({"info_keywords": "is_success"}, "must be a list"),
        ({"info_keywords": ["return"]}, "column is taken"),
    )
    def test_contradictions_are_named_before_anything_moves(self, options, cause):
        env = batch_env.BatchEnv([envs.Counter()])
        policy = policies.make_policy(env)
        made = {"learner": options["learner"](policy)} if "learner" in options else {}
        with self.assertRaisesRegex((ValueError, TypeError), cause):
            train(env, policy, out=self.out, **options | made)
        self.assertEqual((env[0].n_resets, self.out.exists()), (0, False))

    @pytest.mark.slow
    def test_an_algorithms_name_picks_its_learner_with_its_schedules(self):
        def weights(make_options):
            global_random.seed(0)
            env = batch_env.make_batch_env(envs.AnySpaces, 2)
            policy = policies.make_policy(env)
            result = train(env, policy, iterations=2, n_trajectories=3, **make_options(policy))
            return policy.get_weights(), result.value_network.get_weights()

        shared = {"optimizer": "rmsprop", "whiten": False}
        by_name = {"algorithm": "a2c", "entropy_weight": 1.0, "final_entropy_weight": 0.0, **shared}
        make = functools.partial(learners.A2C, entropy_weight=lambda done: 1 - done, **shared)
        np.testing.assert_equal(weights(lambda _: by_name), weights(lambda p: {"learner": make(p)}))


class SegmentsTest(FolderTestCase):
    def test_metrics_are_of_whole_episodes_and_empty_until_one_ends(self):
        env = batch_env.BatchEnv([envs.Counter(5, reward=2.0), envs.Counter(6, reward=3.0)])
        options = {"loss_fn": own_loss, "segment_steps": 2, "out": self.out, "resume": True}
        train(env, iterations=2, **options)
        rows = train(env, iterations=5, **options).metrics
        found = [(row["n_episodes"], row["mean_return"], row["mean_length"]) for row in rows]
        nothing = (0, None, None)
        self.assertEqual(found, [nothing, nothing, (2, 14, 5.5), nothing, (1, 10, 5)])
        self.assertEqual(rows[-1]["env_steps"], 20)
        self.assertTrue((self.out / "learning_curve.png").exists())

    @pytest.mark.slow
    def test_a_recurrent_run_on_the_compiled_actor_resumes_exactly_from_the_command_line(self):
        flags = "--env=Pendulum-v1 --backend=tensorflow --n_envs=2 --algorithm=a2c --recurrent=gru"
        flags += " --hidden_sizes= --segment_steps=4 --max_steps=6 --noanneal --fixed_std"
        flags += " --init_std=0.5 --optimizer=SGD"
        whole = self.root / "whole"
        for out, lengths in ((whole, [3]), (self.out, [1, 3])):
            for length in lengths:
                arguments = *flags.split(), f"--iterations={length}", f"--out={out}", "--resume"
                self.assertEqual(command("train", *arguments)[0], 0)
        runs.assert_same_run(self.out, whole)
        self.assertEqual(training.load_policy(self.out / "policy.keras").std, 0.5)

    @pytest.mark.slow
    def test_a_version_3_run_resumes_its_open_episodes(self):
        shutil.copytree(DATA / "run-v3", self.out)
        before = Checkpoint.read(self.out / "checkpoint.npz").metrics
        status, printed = command("train", f"--out={self.out}", "--resume", "--iterations=3")
        self.assertEqual((status, "given up" in printed), (0, False))
        *earlier, last = Checkpoint.read(self.out / "checkpoint.npz").metrics
        # Two segments of 3 steps came before, and max_steps is 8.
        self.assertEqual((earlier, last["n_episodes"], last["mean_length"]), (before, 2, 8))

    @pytest.mark.slow
    def test_info_keywords_become_columns_and_appear_in_evaluations(self):
        env = batch_env.make_batch_env(Succeeds, 3, env_kwargs={"lengths": (1, 3)})
        options = {"loss_fn": own_loss, "iterations": 1, "segment_steps": 8, "eval_every": 1}
        with self.assertWarnsRegex(UserWarning, "No episode so far has 'sucess'"):
            (row,) = train(
                env, info_keywords=["is_success", "sucess"], out=self.out, **options
            ).metrics
        # A success takes 1 step, and a failure 3.
        self.assertAlmostEqual(row["is_success"], (3 - row["mean_length"]) / 2)
        self.assertAlmostEqual(row["eval_is_success"], (3 - row["eval_return"]) / 2)
        self.assertIsNone(row["sucess"])
        with np.load(self.out / "evaluations.npz") as saved:
            np.testing.assert_array_equal(saved["successes"], saved["ep_lengths"] == 1)
        with self.assertRaisesRegex(ValueError, r"info\['label'\] is 'text'"):
            train(env, info_keywords=["label"], **options)

    @pytest.mark.slow
    def test_the_commands_take_info_keywords(self):
        flags = "--env=FrozenLake-v1", "--iterations=1", "--info_keywords=prob", "--noprogress"
        self.assertEqual(command("train", *flags, f"--out={self.out}")[0], 0)
        self.assertAlmostEqual(float(runs.metrics_of(self.out)[0]["prob"]), 1 / 3)
        self.assertIn("prob 0.333333", command("evaluate", self.out, "--n_episodes=2")[1])
