"""Whatever happens to a run, its folder is that of one whole iteration."""

import contextlib
import itertools
import json
import linecache
import pathlib
import random
import shutil
import sys
import traceback
from unittest import mock

import gymnasium as gym
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies as st

import rollgrad
from rollgrad import batch_env, evaluation, policies, training, wrappers
from rollgrad._files import array_files
from rollgrad._runs import run_history
from rollgrad._runs.checkpoints import Checkpoint
from tests import envs
from tests.cli.run_commands_test import command
from tests.training import runs
from tests.training.trainer_test import PaysForOne, train

DATA = pathlib.Path(__file__).parents[1] / "data"
SOURCE = str(pathlib.Path(rollgrad.__file__).parent)
CARTPOLE = ("train", "--env=CartPole-v1", "--hidden_sizes=", "--noprogress")


def stop_at(iteration):
    def interrupt(progress):
        if progress.iteration == iteration:
            raise KeyboardInterrupt

    return interrupt


class FolderTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.create_tempdir())
        self.out = self.root / "run"


class Saboteur:
    """Raises at the `nth` line that rollgrad runs after `arm`, in the trainer or anywhere."""

    def __init__(self, error=None, nth=None, where=""):
        self.error, self.nth, self.where, self.count = error, nth, SOURCE + where, 0

    def arm(self, progress):
        if progress.iteration == 1:
            sys.settrace(self.enter)
            frame = sys._getframe()
            while frame := frame.f_back:
                frame.f_trace = self.enter(frame)

    def enter(self, frame, *_):
        is_past = frame.f_code.co_name == "close"
        if is_past and "_evaluation_env" in frame.f_code.co_filename:
            self.where = "nowhere"  # The run has ended.
        return self.see if frame.f_code.co_filename.startswith(self.where) else None

    def see(self, frame, event, _):
        # Python delivers no interrupt between a with block's last line and its __exit__.
        is_with = event == "line" and line_of(frame).lstrip().startswith("with ")
        if event == "line" and not is_with and self.where != "nowhere":
            self.count += 1
            if self.count == self.nth and is_probed_by_keras(frame):
                self.nth += 1
            elif self.count == self.nth:
                raise self.error
        return self.see


def is_probed_by_keras(frame):
    """While it saves a model, Keras tries each property, and ignores what one raises."""
    return any(each.f_code.co_name == "_walk_saveable" for each, _ in traceback.walk_stack(frame))


def line_of(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


@pytest.mark.slow
class AnyInterruptionTest(FolderTestCase):
    def run_in(self, out, *callbacks, iterations=3):
        def note(progress):
            progress.metrics["twice"] = 2 * progress.iteration

        raw = batch_env.make_batch_env(
            envs.Cue, 2, env_kwargs={"base": 3.0}, monitor_dir=out / "monitor"
        )
        options = {"n_trajectories": 3, "eval_every": 1, "eval_episodes": 3, "checkpoint_every": 2}
        options |= {"eval_deterministic": False, "anneal": False, "learning_rate": 0.5}
        with contextlib.ExitStack() as stack:
            stack.callback(sys.settrace, None)
            env = stack.enter_context(wrappers.Normalize(raw))
            callbacks = [note, *callbacks]
            train(env, out=out, resume=True, iterations=iterations, callbacks=callbacks, **options)

    def test_the_folder_is_that_of_a_whole_iteration_and_resumes_exactly(self):
        wholes = {count: self.root / f"whole-{count}" for count in (1, 2, 3)}
        places = ("", "/training", "/_runs", "/wrappers")
        counters = {where: Saboteur(where=where) for where in places}
        for count, folder in wholes.items():
            self.run_in(folder, iterations=count)
        for index, counter in enumerate(counters.values()):
            self.run_in(self.root / f"counted-{index}", counter.arm)

        @hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
        @hypothesis.given(st.integers(0, 2**32))
        def check(seed):
            generator = random.Random(seed)
            where = generator.choice(places)
            error = generator.choice([KeyboardInterrupt, MemoryError])
            saboteur = Saboteur(error, generator.randint(1, counters[where].count), where)
            shutil.rmtree(self.out, ignore_errors=True)
            with self.assertRaises(error):
                self.run_in(self.out, saboteur.arm)
            count = len(Checkpoint.read(self.out / "checkpoint.npz").metrics)
            if count:
                runs.assert_same_files(self.out, wholes[count])
            self.run_in(self.out)
            runs.assert_same_files(self.out, wholes[3])

        check()

    def test_a_save_that_is_interrupted_anywhere_leaves_the_live_policy_as_it_was(self):
        env = wrappers.Normalize(batch_env.make_batch_env(envs.Cue, 2))
        policy = policies.make_policy(env, hidden_sizes=())
        save_policy = training.save_policy  # Imported now, and not under the saboteur.
        self.addCleanup(sys.settrace, None)
        for nth in itertools.count(1):
            saboteur = Saboteur(KeyboardInterrupt, nth, "/_runs/policy_files")
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(saboteur.enter)
                save_policy(policy, self.root / "policy.keras", env)
            sys.settrace(None)
            self.assertNotIn("agent", policy.get_build_config())
            if saboteur.count < nth:
                break
        self.assertGreater(nth, 10)


class FilesAgreeTest(FolderTestCase):
    def test_a_dropped_iteration_leaves_no_best_policy_and_no_evaluation(self):
        def improve(progress):
            progress.policy.output_layer.bias.assign([0, 9])

        env = batch_env.make_batch_env(PaysForOne, 2)
        bias = {"bias_initializer": keras.initializers.Constant([9, 0])}
        policy = policies.make_policy(env, layer_arguments=bias)
        with self.assertRaises(KeyboardInterrupt):
            train(env, policy, out=self.out, eval_every=1, callbacks=[improve, stop_at(2)])
        best = training.load_policy(self.out / "best_policy.keras")
        self.assertEqual(evaluation.evaluate_policy(best, env).mean, 0)
        self.assertLen(runs.arrays_of(self.out / "evaluations.npz")["timesteps"], 1)

    @pytest.mark.slow
    def test_a_key_that_a_callback_adds_becomes_a_column(self):
        def add(progress):
            if progress.iteration in (2, 3):
                progress.metrics.update({"mine": tf.constant(0.5), "=note": "=1+1", "all": [1, 2]})

        with self.assertWarnsRegex(UserWarning, r"metrics\['all'\] gets no column"):
            result = train(
                batch_env.make_batch_env(PaysForOne), out=self.out, iterations=4, callbacks=[add]
            )
        rows = runs.metrics_of(self.out)
        self.assertEqual([row["mine"] for row in rows], ["", "0.5", "0.5", ""])
        self.assertEqual((rows[1]["'=note"], result.metrics[1]["mine"]), ("'=1+1", 0.5))

    @parameterized.parameters(shutil.move, lambda out, _: shutil.rmtree(out))
    @pytest.mark.slow
    def test_a_folder_that_goes_away_is_an_error_and_the_run_is_saved_whole(self, remove):
        class Remover(envs.Counter):
            def step(env, action):
                if env.n_resets == 3 and env.time == 0 and not (self.root / "once").exists():
                    (self.root / "once").touch()
                    remove(self.out, self.root / "moved")
                return super().step(action)

        gym.register("Remover-v0", Remover, disable_env_checker=True)
        self.addCleanup(gym.registry.pop, "Remover-v0")
        flags = (
            "--env=Remover-v0",
            "--n_envs=1",
            "--n_trajectories=1",
            "--iterations=4",
            "--monitor",
        )
        status, printed = command("train", *flags, f"--out={self.out}")
        self.assertEqual(status, 2)
        self.assertRegex(printed, "moved or deleted.*saved there anew.*after iteration 2")
        for folder in self.root.glob("*/"):
            self.assertEqual(command("train", f"--out={folder}", "--resume")[0], 0)
            self.assertLen(runs.metrics_of(folder), 4)

    @pytest.mark.slow
    def test_a_callback_may_change_the_working_directory(self):
        with contextlib.chdir(self.root), contextlib.ExitStack() as stack:
            leave = lambda _: stack.enter_context(contextlib.chdir(self.create_tempdir()))  # noqa: E731
            train(batch_env.make_batch_env(PaysForOne), out="run", iterations=2, callbacks=[leave])
        self.assertLen(runs.metrics_of(self.out), 2)

    @pytest.mark.slow
    def test_the_same_command_resumes_however_its_values_are_spelt(self):
        flags = *CARTPOLE, "--iterations=1", "--resume", f"--out={self.out}"
        spelling = '--env_kwargs={"sutton_barto_reward": true,\n "render_mode": null}'
        other = '--env_kwargs={"render_mode":null,"sutton_barto_reward":true}', "--hidden_sizes=[]"
        for more in ((spelling,), (spelling,), other):
            self.assertEqual(command(*flags, *more)[0], 0)
        self.assertIn("cannot be resumed", command(*flags, "--env_kwargs={}")[1])

    @pytest.mark.extras
    @pytest.mark.slow
    def test_monitor_files_keep_their_header_when_their_episodes_are_dropped(self):
        from stable_baselines3.common.monitor import load_results

        env = batch_env.make_batch_env(PaysForOne, 16, monitor_dir=self.out / "monitor")
        with self.assertRaises(KeyboardInterrupt):
            train(env, out=self.out, steps_per_iteration=48, callbacks=[stop_at(2)])
        self.assertLen(load_results(self.out / "monitor"), runs_episodes(self.out))

    @pytest.mark.slow
    def test_overwriting_gives_the_monitor_a_new_start(self):
        starts = []
        for _ in range(2):
            command(*CARTPOLE, "--iterations=1", "--monitor", "--overwrite", f"--out={self.out}")
            header = (self.out / "monitor/0.monitor.csv").read_text().splitlines()[0]
            starts.append(json.loads(header[1:])["t_start"])
        self.assertGreater(starts[1], starts[0])


def runs_episodes(folder):
    return sum(int(row["n_episodes"]) for row in runs.metrics_of(folder))


@pytest.mark.slow
class LongRunTest(FolderTestCase):
    def test_a_checkpoint_does_not_grow_with_the_run_and_all_of_the_history_comes_back(self):
        self.enter_context(mock.patch.object(run_history, "_BLOCK", 4))
        env, sizes = batch_env.make_batch_env(PaysForOne), []
        options = {"n_trajectories": 1, "eval_every": 2, "eval_episodes": 1, "anneal": False}

        def run(out, iterations):
            note = lambda _: sizes.append((out / "checkpoint.npz").stat().st_size)  # noqa: E731
            train(env, out=out, resume=True, iterations=iterations, callbacks=[note], **options)

        run(self.root / "whole", 60)
        self.assertLess(sizes[-1] - sizes[25], 500)  # A row takes 250 bytes.
        run(self.out, 24)
        with (self.out / "history.jsonl").open("a") as file:
            file.write("what a killed run had sealed, but not saved")
        run(self.out, 60)
        runs.assert_same_run(self.out, self.root / "whole")
        (self.out / "history.jsonl").unlink()
        with self.assertRaisesRegex(ValueError, "history.jsonl, which belongs beside it"):
            run(self.out, 61)


def change_history(change):
    def apply(arrays):
        history = json.loads(arrays["history"].tobytes())
        change(history)
        arrays["history"] = np.frombuffer(json.dumps(history).encode(), np.uint8)

    return apply


def fill(name, value):
    return lambda arrays: arrays.update({name: np.full(arrays[name].shape, value)})


class DamagedCheckpointTest(FolderTestCase):
    def assert_refused(self, change, cause=""):
        shutil.copytree(DATA / "run-v1", self.out, dirs_exist_ok=True)
        arrays = array_files.read(self.out / "checkpoint.npz", "checkpoint", 1)
        change(arrays)
        array_files.write(self.out / "checkpoint.npz", "checkpoint", 1, arrays)
        status, printed = command("train", f"--out={self.out}", "--resume", "--iterations=3")
        self.assertEqual(status, 2)
        self.assertRegex(printed, rf"\A.*checkpoint.npz.*{cause}.*\n\Z")
        self.assertEqual(runs.metrics_of(self.out), runs.metrics_of(DATA / "run-v1"))

    @pytest.mark.slow
    def test_a_checkpoint_without_any_one_kind_of_array_is_refused_by_name(self):
        names = array_files.read(DATA / "run-v1/checkpoint.npz", "checkpoint", 1)
        for name in {name.split("/")[0]: name for name in names}.values():
            with self.subTest(name):
                self.assert_refused(lambda arrays, name=name: arrays.pop(name))

    @parameterized.parameters(
        (fill("policy/0", np.nan), "NaN or an infinity in policy/0"),
        (fill("policy/0", "x"), "policy/0 is not numbers"),
        (fill("random", np.uint8(49)), "random state"),
        (fill("wrappers/0/['returns']/variance", -1.0), "variance cannot be"),
        (change_history(lambda h: h["metrics"][1].pop("env_steps")), "lacks 'env_steps'"),
        (change_history(lambda h: h["metrics"][1].update(mean_length=0)), "iteration 2"),
        (change_history(lambda h: h["evaluations"].pop()), "differ in number"),
    )
    def test_an_impossible_value_is_refused_by_name(self, change, cause):
        self.assert_refused(change, cause)


@pytest.mark.slow
class StoredRunsTest(FolderTestCase):
    """The expected values are what commit 273a593 gave."""

    def test_a_version_1_run_keeps_the_network_and_the_statistics_that_it_began_with(self):
        space = gym.spaces.Box(0, np.inf, (2, 3, 4))
        arguments = {"observation_space": space, "base": 1.0, "pay": 1e-4}
        shutil.copytree(DATA / "run-v1-images", self.out)
        stored = training.load_policy(self.out / "policy.keras")
        chances = evaluation.action_probability(stored, np.arange(48.0).reshape(2, 2, 3, 4) / 9)
        np.testing.assert_allclose(chances, [0.49842826, 0.5015718], rtol=1e-6)
        for iterations in (3, 3):  # The second time from a checkpoint of today's version.
            raw = batch_env.make_batch_env(envs.Cue, 2, env_kwargs=arguments)
            env = wrappers.Normalize(wrappers.FrameStack(raw, 2))
            options = {"iterations": iterations, "n_trajectories": 4, "learning_rate": 1e-3}
            result = train(env, out=self.out, resume=True, **options)
        found = [(row["loss"], row["gradient_norm"]) for row in result.metrics[1:]]
        np.testing.assert_allclose(found, [(-0.011882, 0.982299), (-0.015284, 0.775153)], atol=1e-4)
        saved = training.load_policy(self.out / "policy.keras")
        self.assertEqual(saved.network.stack.input_shape, (None, 2, 3, 8))

    def test_a_version_2_run_resumes(self):
        shutil.copytree(DATA / "run-v2", self.out)
        before = Checkpoint.read(self.out / "checkpoint.npz").metrics
        self.assertEqual(command("train", f"--out={self.out}", "--resume", "--iterations=9")[0], 0)
        after = Checkpoint.read(self.out / "checkpoint.npz").metrics
        self.assertEqual((after[:8], len(after)), (before, 9))
        self.assertEqual(command("evaluate", DATA / "run-v2", "--best", "--n_episodes=2")[0], 0)
        normalizer = wrappers.Normalize(batch_env.make_batch_env("CartPole-v1"))
        normalizer.load_statistics(DATA / "run-v2/statistics.npz")
        self.assertEqual(normalizer.reward_statistics.count, before[-1]["env_steps"])
