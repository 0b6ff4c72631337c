"""An exported policy, in each format and on raw environments, takes the live policy's actions."""

import functools
import pathlib
import subprocess
import sys
import warnings

import gymnasium as gym
import keras
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, policies, training, trajectory_collector, wrappers
from rollgrad.wrappers.flatten_dict import FlattenDict
from tests import custom_policies, envs, own_policies
from tests._exports import runtimes
from tests.cli.run_commands_test import command
from tests.own_policies import VECTOR, FromOutputs, tfd
from tests.training.remembering_test import stack
from tests.training.trainer_test import train
from tests.wrappers import helpers

Normalize, MIXED = wrappers.Normalize, envs.MIXED_SPACE

ON_LITERT = """
import sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter

run = Interpreter("policy.tflite").get_signature_runner("serving_default")
state = np.zeros((1, 8), np.float32)
for observation in np.load("raw.npy"):
    found = run(observation=observation[None], state_0=state)
    state = found["next_state_0"]
    print(found["action"][0])
assert not {"tensorflow", "rollgrad"} & sys.modules.keys()
"""


class Noting(envs.AnySpaces):
    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        self.steps_left, self.seen, self.done = 5, [observation], []
        return observation, info

    def step(self, action):
        observation, *rest = super().step(action)
        self.seen.append(observation)
        self.done.append(action)
        return observation, *rest


def built_in(**options):
    return lambda env: policies.make_policy(env, **options)


class ExportTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.paths = [self.folder / name for name in runtimes.FILES]
        self.path = self.paths[0]

    @parameterized.named_parameters(
        ("nested", MIXED, MIXED, built_in(), [Normalize]),
        (
            "flattened",
            MIXED,
            VECTOR,
            built_in(squash=True),
            [FlattenDict, stack],
        ),
        ("lstm", VECTOR, VECTOR, built_in(recurrent="lstm"), [Normalize, stack, Normalize]),
        ("images", envs.IMAGE_SPACE, VECTOR, built_in(), [stack, wrappers.EpisodeMonitor]),
        ("image_in_dict", own_policies.IMAGE_AND_VECTOR, VECTOR, built_in(), [Normalize]),
        (
            "learned_start",
            VECTOR,
            envs.SPACES["discrete"],
            lambda _: custom_policies.RunningSum(),
            [],
        ),
        ("beta", VECTOR, own_policies.UNIT, lambda _: own_policies.BetaHead(), [Normalize]),
    )
    @pytest.mark.slow
    def test_it_acts_as_the_live_policy(self, observed, acted, make, layers):
        raw = Noting(observed, acted)
        env = functools.reduce(lambda inner, wrap: wrap(inner), layers, batch_env.BatchEnv([raw]))
        policy = make(env)
        trajectory_collector.Collector(env, policy).act(3, seed=0)  # For the statistics.
        trajectory_collector.Collector(env, policy, deterministic=True, learn=False).act(seed=1)
        seen, done = raw.seen[:-1], [runtimes.by_name(each, "action") for each in raw.done]
        for path in self.paths:
            training.export_policy(policy, path, env)
            for found, expected in zip(runtimes.replay(path, seen), done, strict=True):
                for name, value in expected.items():
                    np.testing.assert_allclose(found[name], value, atol=1e-4, strict=True)

    @parameterized.product(where=("observation", "info", "method"), name=runtimes.FILES)
    def test_it_obeys_a_mask_unasked(self, where, name):
        raw = envs.OneAllowed(where)
        env = batch_env.BatchEnv([raw])
        inputs, _ = training.export_policy(policies.make_policy(env), self.folder / name, env)
        self.assertEqual("action_mask" in inputs, where != "observation")
        for seed in range(4):
            observation, masks = raw.reset(seed=seed)[0], [raw.mask] * (where != "observation")
            (found,) = runtimes.replay(self.folder / name, [observation], masks)
            self.assertEqual(found["action"], raw.mask.argmax())

    def test_taxi_takes_no_forbidden_action_in_any_state(self):
        env = batch_env.make_batch_env(envs.TAXI, 2, max_episode_steps=20)
        training.export_policy(policies.make_policy(env), self.path, env)
        masks = np.array([env.action_mask(state) for state in range(500)], bool)
        run, _ = runtimes.opened(self.path)
        actions = run(observation=np.arange(500), action_mask=masks)["action"]
        self.assertTrue(masks[np.arange(500), actions].all())
        found = training.export_policy(
            policies.make_policy(env), self.path, env, action_masks=False
        )
        self.assertEqual(found, (["observation"], ["action"]))

    @pytest.mark.slow
    def test_what_cannot_go_into_the_file_is_named(self):
        env = batch_env.BatchEnv([envs.AnySpaces()])
        with self.assertRaisesRegex(ValueError, "Scaled.*graph_stage"):
            training.export_policy(policies.make_policy(env), self.path, helpers.Scaled(env, 2.0))
        odd = FromOutputs(lambda x: tfd.Categorical(tfd.Gamma(1 + x**2, 1.0).entropy()), 3)
        for path in self.paths[::2]:
            with self.assertRaisesRegex(ValueError, "lacks the operation.*gamma"):
                training.export_policy(odd, path, env)
        self.assertEmpty(list(self.folder.iterdir()))

    @parameterized.parameters([], [gym.wrappers.FlattenObservation])
    def test_a_file_that_is_wrong_only_on_visited_observations_is_not_written(self, *own):
        # LiteRT has no float64, in which alone these observations differ from each other.
        make = functools.partial(envs.Cue, gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), 1e9)
        env = Normalize(batch_env.make_batch_env(make, wrappers=own))
        policy = policies.make_policy(env)
        policy.output_layer.set_weights([np.float32([[-1, 1]]), np.zeros(2)])
        trajectory_collector.Collector(env, policy).act(4, seed=0)
        self.paths[2].write_text("before")
        with self.assertRaisesRegex(ValueError, "As LiteRT, the policy would give another action"):
            training.export_policy(policy, self.paths[2], env)
        self.assertEqual([each.read_text() for each in self.folder.iterdir()], ["before"])
        training.export_policy(policy, self.path, env)
        found = runtimes.replay(self.path, [[1e9], [1e9 + 1]])
        self.assertEqual([each["action"] for each in found], [0, 1])

    def test_the_batch_keeps_its_statistics_and_its_open_episodes(self):
        env = batch_env.make_batch_env(envs.Cue, wrappers=[gym.wrappers.NormalizeObservation])
        policy = policies.make_policy(env)
        training.export_policy(policy, self.path, env)
        self.assertLess(env.obs_rms.count, 1)
        env.reset(seed=0)
        training.export_policy(policy, self.path, env)
        env.step([0])
        self.assertEqual((env.time, round(env.obs_rms.count)), (1, 2))
        env.close()
        training.export_policy(policy, self.path, env)

    @pytest.mark.slow
    def test_a_run_on_segments_goes_on_exactly_in_a_batch_that_cannot_be_made_again(self):
        def weights_after(*callbacks):
            keras.utils.set_random_seed(0)
            policy = policies.make_policy(env := batch_env.BatchEnv([envs.Cue(), envs.Cue()]))
            own = [lambda _, each=each: each(policy, self.path, env) for each in callbacks]
            options = {"segment_steps": 3, "iterations": 2, "show_progress": False, "seed": 0}
            training.train(env, policy, algorithm="a2c", callbacks=own, **options)
            return policy.get_weights()

        def export(*arguments):
            training.export_policy(*arguments)

        with self.assertWarnsRegex(UserWarning, "checked only on made-up observations"):
            np.testing.assert_equal(weights_after(export), weights_after())

    def test_a_closed_batch_that_cannot_be_made_again_still_gives_a_file(self):
        with batch_env.BatchEnv([envs.Cue()]) as env:
            policy = policies.make_policy(env)
        with self.assertWarnsRegex(UserWarning, "checked only on made-up observations"):
            training.export_policy(policy, self.path, env)
        self.assertTrue(self.path.exists())

    def test_keys_that_would_give_two_inputs_one_name_are_refused(self):
        space = gym.spaces.Dict({"a.b": VECTOR, "a": gym.spaces.Dict(b=VECTOR)})
        env = batch_env.BatchEnv([envs.AnySpaces(space)])
        with self.assertRaisesRegex(ValueError, "both be named observation.a.b"):
            training.export_policy(policies.make_policy(env), self.path, env)

    def test_a_finished_run_on_segments_leaves_its_batch_free_to_be_played(self):
        env = batch_env.BatchEnv([envs.Cue()])
        policy = train(env, algorithm="a2c", segment_steps=3, iterations=1).policy
        with warnings.catch_warnings(action="error", category=UserWarning):
            training.export_policy(policy, self.path, env)
        self.assertEqual(env.time, 8)

    def test_a_saved_model_replaces_only_another(self):
        env = batch_env.BatchEnv([envs.Cue()])
        export = functools.partial(training.export_policy, policies.make_policy(env), env=env)
        for _ in range(2):
            export(self.paths[1])
        self.assertEqual(list(self.folder.iterdir()), [self.paths[1]])
        with self.assertRaisesRegex(FileExistsError, "and so lose saved_model"):
            export(self.folder)
        with self.assertRaisesRegex(ValueError, "ends in .onnx or .tflite"):
            export(self.folder / "policy.pt")

    @pytest.mark.slow
    def test_litert_runs_its_file_without_tensorflow_or_rollgrad(self):
        env = wrappers.FrameStack(Normalize(batch_env.make_batch_env("CartPole-v1", 2)), 2)
        policy = policies.make_policy(env, hidden_sizes=(8,))
        trajectory_collector.Collector(env, policy).act(seed=0)
        training.export_policy(policy, self.paths[2], env)
        collector = trajectory_collector.Collector(env, policy, deterministic=True, learn=False)
        batch = collector.act(1, seed=0)
        raw = env.env.unnormalize_observations(batch.packed.observations[:, 4:])
        np.save(self.folder / "raw.npy", np.float32(raw))
        printed = subprocess.check_output([sys.executable, "-c", ON_LITERT], cwd=self.folder)
        self.assertEqual(printed.decode().split(), list(map(str, batch.packed.actions)))

    @pytest.mark.slow
    def test_the_command_writes_each_format_and_they_go_with_their_run(self):
        out = self.folder / "run"
        flags = "train", "--iterations=1", "--n_trajectories=2", "--max_steps=9", f"--out={out}"
        self.assertEqual(command(*flags, "--env=CartPole-v1")[0], 0)
        for chosen, name in zip(("onnx", "saved_model", "LiteRT"), runtimes.FILES, strict=True):
            printed = f"{out / name}: from observation to action\n"
            self.assertEqual(command("export", out, f"--format={chosen}"), (0, printed))
        self.assertIn(
            "must end in .tflite", command("export", out, "--format=litert", "--out=a.onnx")[1]
        )
        (out / "videos").mkdir()
        for name in ("videos/episode-0.mp4", "notes.txt"):
            (out / name).touch()
        self.assertEqual(command(*flags, "--env=Acrobot-v1", "--overwrite")[0], 0)
        left = [
            (out / name).exists() for name in (*runtimes.FILES, "videos/episode-0.mp4", "notes.txt")
        ]
        self.assertEqual(left, [False] * 4 + [True])
