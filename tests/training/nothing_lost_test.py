"""No call of `train` destroys what an earlier one, or an environment, has written."""

import csv
import functools
import logging
import pathlib
import shutil
import sys
import tempfile

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, training, wrappers
from rollgrad._batches import open_files
from tests import envs
from tests.cli.run_commands_test import command
from tests.training import runs
from tests.training.trainer_test import train

DATA = pathlib.Path(__file__).parents[1] / "data"
make = batch_env.make_batch_env


class Still:
    """A learner that changes nothing, and so needs no tracing."""

    variables = ()

    def update(self, batch, context):
        return {}


def idle(env, policy=None, **options):
    options = {"iterations": 1, "n_trajectories": 2, "max_steps": 8, **options}
    return train(env, policy, learner=Still(), **options)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class FolderTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.create_tempdir())
        self.out = self.root / "run"


@pytest.mark.slow
class GymStatisticsTest(FolderTestCase):
    def batch(self, n_envs=2, **options):
        layers = [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward]
        return self.enter_context(make("CartPole-v1", n_envs, wrappers=layers, **options))

    def saved_mean(self):
        with training.load_run(self.out) as run:
            return run.env.obs_rms.mean

    def test_resuming_a_finished_run_keeps_the_statistics_of_its_policy(self):
        idle(first := self.batch(), out=self.out)
        idle(self.batch(3), out=self.out, resume=True)
        np.testing.assert_array_equal(self.saved_mean(), first.obs_rms.mean)

    @parameterized.parameters("serial", "process")
    def test_a_resumed_run_has_the_statistics_of_an_undisturbed_one_slot_by_slot(self, backend):
        idle(whole := self.batch(), iterations=2)
        idle(self.batch(), out=self.out)
        resumed = self.batch(backend=backend, n_workers=1)
        idle(resumed, out=self.out, iterations=2, resume=True)
        for name in ("obs_rms", "return_rms"):
            found, expected = (list(map(vars, x.get_attr(name))) for x in (resumed, whole))
            np.testing.assert_equal(found, expected)

    def test_an_older_run_takes_them_from_its_policy(self):
        shutil.copytree(DATA / "run-v3-gym", self.out)
        before = self.saved_mean()
        env = make("CartPole-v1", 2, wrappers=[gym.wrappers.NormalizeObservation])
        train(env, out=self.out, resume=True, iterations=1, n_trajectories=2)
        self.assertGreater(np.abs(before).max(), 0.01)
        np.testing.assert_array_equal(self.saved_mean(), before)

    def test_an_older_run_is_held_to_the_task_that_its_policy_names(self):
        shutil.copytree(DATA / "run-v3-gym", self.out)
        with self.assertRaisesRegex(ValueError, "wrappers.*NormalizeObservation.*none"):
            train(make("CartPole-v1"), out=self.out, resume=True, iterations=1, n_trajectories=2)


@pytest.mark.slow
class NormalizingTwiceTest(FolderTestCase):
    def test_a_run_of_a_loaded_policy_is_not_resumed_without_its_normaliser(self):
        idle(wrappers.Normalize(make(envs.Cue, 2)), out=self.root / "first")
        load = functools.partial(training.load_policy, self.root / "first/policy.keras")
        batch = lambda: wrappers.Normalize(make(envs.Cue, 2), observations=False)  # noqa: E731
        idle(batch(), load(), out=self.out)
        with self.assertRaisesRegex(ValueError, "wrappers inside the policy"):
            idle(batch(), out=self.out, resume=True)
        self.assertLen(idle(batch(), load(), out=self.out, resume=True, iterations=2).metrics, 2)


class Logs(envs.Counter):
    def __init__(self, path, is_late=False):
        super().__init__()
        self.path, self.file = path, None if is_late else open(path, "w", buffering=1)  # noqa: SIM115

    def step(self, action):
        self.file = self.file or open(self.path, "w", buffering=1)  # noqa: SIM115
        self.file.write("step\n")
        return super().step(action)

    def close(self):
        if self.file:
            self.file.close()


class OpenFilesTest(FolderTestCase):
    @parameterized.parameters(False, True)
    def test_an_environment_that_writes_a_file_is_not_made_again(self, is_late):
        log = self.root / "log.txt"
        env = self.enter_context(make(lambda: Logs(log, is_late)))
        if not is_late:
            idle(env)
        with self.assertRaisesRegex(ValueError, "log.txt open for writing.*eval_env"):
            idle(env, eval_every=1)
        self.assertEqual(log.read_text(), "step\n" * 6)
        idle(env, eval_every=1, eval_env=make(envs.Counter))
        self.assertEqual(log.read_text(), "step\n" * 12)

    def test_a_file_is_found_wherever_the_environment_keeps_it(self):
        path = self.root / "log"
        file = self.enter_context(path.open("w"))
        logger = logging.Logger("own")
        logger.parent = logging.root
        logger.addHandler(logging.StreamHandler(file))
        mapped = np.memmap(path, mode="w+", shape=3)
        for held in ({"a": [file]}, csv.writer(file), file.write, lambda: file, logger, mapped):
            env = gym.Wrapper(envs.Counter(reward=held))
            self.assertEqual(open_files.first_being_written(env), str(path), held)

    def test_what_a_second_copy_cannot_harm_does_not_count(self):
        path = self.root / "log"
        with path.open("w") as closed:
            pass
        logging.root.addHandler(handler := logging.FileHandler(path))
        self.addCleanup(handler.close)
        self.addCleanup(logging.root.removeHandler, handler)
        files = map(self.enter_context, (path.open(), tempfile.TemporaryFile()))  # noqa: SIM115
        held = [closed, *files, sys.__stdout__, sys, logging.getLogger("rollgrad.test")]
        self.assertIsNone(open_files.first_being_written(envs.Counter(reward=held)))


def pendulum(*layers, **options):
    return make("Pendulum-v1", 2, wrappers=layers, **options)


def times(factor):
    return lambda env: gym.wrappers.TransformReward(env, lambda reward: factor * reward)


class Pays(gym.RewardWrapper):
    def __init__(self, env, amount=1.0):
        super().__init__(env)
        self.reward = lambda _: amount


@pytest.mark.slow
class SameTaskTest(FolderTestCase):
    @parameterized.parameters(
        (lambda g: pendulum(env_kwargs={"g": g}), "argument g: it has 2, and this call has 3"),
        (lambda g: make(lambda: gym.make("Pendulum-v1", g=g)), "argument g"),
        (lambda g: batch_env.BatchEnv([gym.make("Pendulum-v1", g=g)]), "argument g"),
        (lambda n: make(f"CartPole-v{3 - n}"), "environment: it has CartPole-v1.*CartPole-v0"),
        (lambda n: make("CartPole-v1", max_episode_steps=n), "max_episode_steps"),
        (lambda n: make("CartPole-v1", max_episode_steps=n, backend="tensorflow"), "max_episode"),
        (lambda n: make(envs.Cue, env_kwargs={"base": np.full(1, n)}), "argument base"),
        (lambda n: make(lambda: envs.Counter(n)), "factory.*n=2.*n=3"),
        (lambda n: pendulum(*[gym.wrappers.ClipAction] * (n - 2)), "wrappers.*none.*ClipAction"),
        (lambda n: pendulum(lambda e: gym.wrappers.ClipReward(e, -n)), "ClipReward's argument min"),
        (lambda n: pendulum(times(n)), "TransformReward's argument func"),
        (lambda n: pendulum(functools.partial(Pays, amount=n)), "Pays's given argument amount"),
        (lambda n: pendulum(lambda env: Pays(env, n)), "wrapping function"),
        (lambda n: pendulum(reward_scale=n), "ScaleReward's argument reward_scale"),
        (lambda n: wrappers.Normalize(pendulum(), clip_observations=n), "clip_observations"),
    )
    def test_another_task_is_refused_by_name_and_no_file_changes(self, make_env, cause):
        idle(make_env(2), out=self.out)
        before = files_in(self.out)
        with self.assertRaisesRegex(ValueError, f"cannot be resumed.*{cause}"):
            idle(make_env(3), out=self.out, resume=True, iterations=2)
        self.assertEqual(files_in(self.out), before)
        self.assertLen(idle(make_env(2), out=self.out, resume=True, iterations=2).metrics, 2)

    def test_a_factory_may_count_its_calls(self):
        n_calls = 0

        def factory():
            nonlocal n_calls
            n_calls += 1
            return envs.Counter()

        for iterations in (1, 2):
            result = idle(make(factory), out=self.out, resume=True, iterations=iterations)
        self.assertLen(result.metrics, 2)

    def test_the_same_task_resumes_however_it_is_asked_for(self):
        changed = make("Pendulum-v1", env_kwargs={"g": 3.0})
        changed.set_attr("g", 4.0)
        watched = gym.wrappers.RecordEpisodeStatistics
        for env in (
            make("Pendulum-v1", env_kwargs={"g": 3.0}),
            make("gymnasium:Pendulum", 3, env_kwargs={"g": 3}, max_episode_steps=200),
            make(lambda: gym.make("Pendulum-v1", g=np.float32(3)), wrappers=[watched]),
            make("Pendulum-v1", env_kwargs={"g": 3.0, "render_mode": "rgb_array"}),
            make("Pendulum-v1", env_kwargs={"g": 3.0}, backend="tensorflow"),
            changed,
        ):
            self.assertLen(idle(env, out=self.out, resume=True).metrics, 1)


@pytest.mark.slow
class OverwritingTest(FolderTestCase):
    def run_in(self, out, length, **options):
        env = make(envs.Counter, 2, env_kwargs={"length": length}, monitor_dir=out / "monitor")
        return idle(env, out=out, snapshot_every=1, eval_every=1, **options)

    def test_the_old_run_is_whole_until_the_new_one_has_finished_an_iteration(self):
        self.run_in(self.out, 3, iterations=2)
        before = files_in(self.out)

        def look_and_fail(_):
            self.assertLessEqual(before.items(), files_in(self.out).items())
            raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt):
            self.run_in(self.out, 4, overwrite=True, callbacks=[look_and_fail])
        with self.assertRaisesRegex(ValueError, "clip"):
            train(
                make(envs.Counter),
                out=self.out,
                overwrite=True,
                algorithm="ppo",
                clip=lambda _: -1.0,
                n_trajectories=2,
            )
        flags = "--env=CartPole-v1", "--overwrite", "--algorithm=ppo", "--segment_steps=100000000"
        status, printed = command("train", *flags, f"--out={self.out}")
        self.assertEqual(status, 2)
        self.assertRegex(printed, "steps_per_iteration.*was to replace is unchanged")
        self.assertEqual(files_in(self.out), before)

    def test_then_the_folder_is_as_if_it_had_been_empty(self):
        self.run_in(self.out, 3, iterations=3)
        self.run_in(self.out, 4, iterations=2, overwrite=True)
        self.run_in(fresh := self.root / "fresh", 4, iterations=2)
        found, expected = ({x.relative_to(f) for x in files_in(f)} for f in (self.out, fresh))
        self.assertEqual(found, expected)
        runs.assert_same_files(self.out, fresh)

    @pytest.mark.extras
    def test_tensorboard_goes_on_in_the_runs_folder(self):
        for _ in range(2):
            self.run_in(self.out, 3, iterations=2, overwrite=True, tensorboard=True)
        (events,) = (self.out / "tensorboard").iterdir()
        self.assertEqual(events.read_bytes().count(b"mean_length"), 2)
