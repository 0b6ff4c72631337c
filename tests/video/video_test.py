import os
import pathlib
import subprocess
import sys
import tracemalloc
from unittest import mock

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import psutil
import pytest
from absl.testing import parameterized
from gymnasium import spaces
from mpe2 import simple_spread_v4
from PIL import Image, ImageSequence

from rollgrad import batch_env, policies, trajectory_collector, video, wrappers
from rollgrad.video import _writer as video_writer
from tests import envs
from tests.video.bodies import DrawsItself, HoldsABody


class Lamp(envs.CoinLength):
    """Its frame is a grey that brightens by 40 with each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}
    render_mode = "rgb_array"

    def __init__(self, lengths=(3,), shape=(15, 21, 3)):
        super().__init__(lengths)
        self.shape = shape

    def render(self):
        return np.full(self.shape, 40 * self.time % 256, np.uint8)


class Screen(Lamp):
    """Observes its own frames."""

    observation_space = spaces.Box(0, 255, (128 * 160 * 3,), np.uint8)

    def observe(self):
        return self.render().ravel()


def without_a_display():
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    return {name: value for name, value in os.environ.items() if name not in hidden}


def read(path):
    """Returns a video's frames and frame rate."""
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
            return np.array(frames), 1000 / gif.info["duration"]
    reader = imageio_ffmpeg.read_frames(str(path))
    header = next(reader)
    frames = [np.frombuffer(frame, np.uint8).reshape(*header["size"][::-1], 3) for frame in reader]
    return np.array(frames), header["fps"]


class VideoTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir().full_path) / "-a b:c%d"

    def record(self, env, **options):
        return video.record_episodes(env, policies.make_policy(env), self.folder, **options)

    @parameterized.parameters("mp4", "gif")
    @pytest.mark.slow
    def test_three_steps_give_four_frames_at_the_environments_rate(self, format):
        (path,) = self.record(batch_env.BatchEnv([Lamp()]), format=format)
        frames, fps = read(path)
        self.assertEqual(path, self.folder / f"episode-0.{format}")
        np.testing.assert_allclose(frames[:, 5, 5, 0], [0, 40, 80, 120], atol=3)
        self.assertEqual(fps, 20)

    @pytest.mark.slow
    def test_masks_that_do_not_fit_can_be_ignored_as_their_error_says(self):
        lamp = Lamp()
        lamp.action_masks = lambda: np.ones(7)
        with self.assertRaisesRegex(ValueError, "use_action_masks=False"):
            self.record(batch_env.BatchEnv([lamp]))
        self.assertLen(self.record(batch_env.BatchEnv([lamp]), use_action_masks=False), 1)

    @parameterized.parameters(None, "gru")
    @pytest.mark.slow
    def test_video_k_shows_episode_k_of_the_same_seed(self, recurrent):
        env = batch_env.BatchEnv([Lamp(lengths=(1, 2, 5)) for _ in range(3)])
        policy = policies.make_policy(env, recurrent=recurrent)
        paths = video.record_episodes(env, policy, self.folder, n_episodes=4, seed=1)
        lengths = trajectory_collector.repeat_collect_trajectories(
            env, policy, 4, seed=1
        ).batch.lengths
        self.assertGreater(len(set(lengths)), 1)
        self.assertEqual([len(read(path)[0]) for path in paths], list(lengths + 1))

    @pytest.mark.slow
    def test_policy_sees_the_real_observations(self):
        env = batch_env.BatchEnv([Lamp(lengths=(4,))])
        policy = policies.make_policy(env)
        policy.set_weights([np.array(1.0), np.array([[0.0, 1.0]]), np.array([1.5, 0.0])])
        video.record_episodes(env, policy, self.folder)
        self.assertEqual(env[0].actions, [0, 0, 1, 1])

    @pytest.mark.slow
    def test_wrappers_around_workers_are_used_and_learn_nothing(self):
        def make_lamp():
            lamp = envs.Counter(length=2)
            lamp.render_mode, lamp.render = "rgb_array", lambda: np.zeros((8, 8, 3), np.uint8)
            return lamp

        with batch_env.make_batch_env(make_lamp, 2, backend="process", n_workers=1) as raw:
            env, untouched = (wrappers.Normalize(wrappers.FrameStack(raw, 2)) for _ in range(2))
            paths = self.record(env, n_episodes=2, fps=5)
            seen = [
                trajectory_collector.collect_trajectories(each, policies.ZeroPolicy(raw)).batch
                for each in (env, untouched)
            ]
        self.assertEqual([len(read(path)[0]) for path in paths], [3, 3])
        np.testing.assert_array_equal(seen[0].observations, seen[1].observations)

    @pytest.mark.slow
    def test_agents_of_one_world_share_a_video(self):
        options = {"render_mode": "rgb_array", "max_cycles": 2}
        with batch_env.make_batch_env(simple_spread_v4.parallel_env, 2, env_kwargs=options) as env:
            paths = self.record(env, n_episodes=2)
        self.assertEqual([len(read(path)[0]) for path in paths], [3, 3])
        self.assertLen(list(self.folder.iterdir()), 2)

    @pytest.mark.slow
    def test_max_steps_and_fps_are_obeyed(self):
        (path,) = self.record(batch_env.BatchEnv([Lamp(shape=(8, 8))]), max_steps=2, fps=5)
        frames, fps = read(path)
        self.assertEqual((len(frames), fps), (3, 5))

    @pytest.mark.slow
    def test_fast_gif_drops_frames_and_keeps_its_duration(self):
        (path,) = self.record(batch_env.BatchEnv([Lamp(lengths=(19,))]), format="gif", fps=100)
        frames, fps = read(path)
        self.assertEqual((len(frames), fps), (10, 50))

    @pytest.mark.slow
    def test_a_long_episode_keeps_neither_frames_nor_observations(self):
        env = batch_env.BatchEnv([Screen(lengths=(1000,), shape=(128, 160, 3))])
        policy = policies.make_policy(env)
        video.record_episodes(env, policy, self.folder, max_steps=2)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        (path,) = video.record_episodes(env, policy, self.folder, max_steps=1000)
        all_frames = 1000 * 128 * 160 * 3
        self.assertLess(tracemalloc.get_traced_memory()[1], all_frames / 8)
        self.assertEqual(imageio_ffmpeg.count_frames_and_secs(str(path))[0], 1001)

    @parameterized.parameters("mp4", "gif")
    @pytest.mark.slow
    def test_encoders_memory_does_not_grow_with_length(self, format):
        frame, sizes = np.zeros((96, 96, 3), np.uint8), []
        before = set(psutil.Process().children())
        with video_writer.open_video(self.folder / f"long.{format}", frame, 20) as write:
            (encoder,) = set(psutil.Process().children()) - before
            for _ in range(2):
                for index in range(600):
                    write(frame + index % 256)
                sizes.append(encoder.memory_info().rss)
        self.assertLess(sizes[1] - sizes[0], 600 * frame.nbytes / 4)

    @parameterized.parameters(
        ("CartPole-v1", (400, 600), 50), ("InvertedPendulum-v5", (480, 480), 25)
    )
    @pytest.mark.slow
    def test_real_environment_records_without_a_display(self, env_id, size, own_fps):
        with (
            mock.patch.dict(os.environ, without_a_display(), clear=True),
            batch_env.BatchEnv([gym.make(env_id, render_mode="rgb_array")]) as env,
        ):
            (path,) = self.record(env, max_steps=3, seed=0)
        frames, fps = read(path)
        self.assertEqual((frames.shape, fps), ((4, *size, 3), own_fps))
        self.assertGreater(frames.std(), 5)

    @pytest.mark.slow
    def test_frames_are_enough_without_a_declared_mode_or_rate(self):
        lamp = Lamp(shape=(8, 8))
        lamp.render_mode, lamp.metadata = None, {"render_modes": ["rgb_array"]}
        frames, fps = read(*self.record(batch_env.BatchEnv([lamp])))
        self.assertEqual((len(frames), fps), (4, 30))

    @parameterized.parameters(HoldsABody, DrawsItself)
    @pytest.mark.slow
    def test_a_model_that_is_kept_anywhere_records_without_a_display(self, kind):
        with (
            mock.patch.dict(os.environ, without_a_display(), clear=True),
            batch_env.make_batch_env(kind, backend="process") as env,  # MuJoCo is new to it.
        ):
            frames, _ = read(*self.record(env, max_steps=3, seed=0))
        self.assertLen(frames, 4)
        self.assertGreater(frames.std(), 5)

    @pytest.mark.slow
    def test_error_in_mid_episode_leaves_no_file_and_no_encoder(self):
        lamp = Lamp()
        lamp.render = lambda: np.zeros((8 + lamp.time, 8, 3), np.uint8)
        before = set(psutil.Process().children())
        with self.assertRaisesRegex(ValueError, r"\(9, 8, 3\) after one of shape \(8, 8, 3\)"):
            self.record(batch_env.BatchEnv([lamp]))
        self.assertEmpty(list(self.folder.iterdir()))
        self.assertEmpty(set(psutil.Process().children()) - before)

    @pytest.mark.slow
    def test_encoders_failure_is_reported(self):
        too_wide = np.zeros((2, 70_000, 3), np.uint8)
        with (
            self.assertRaisesRegex(OSError, "ffmpeg could not write .*wide.gif"),
            video_writer.open_video(self.folder / "wide.gif", too_wide, 20),
        ):
            pass
        self.assertEmpty(list(self.folder.iterdir()))

    @parameterized.parameters(
        ({"render_mode": "ansi"}, {}, 'needs render_mode="rgb_array"'),
        ({"render_mode": None, "render": None}, {}, 'needs render_mode="rgb_array"'),
        ({"render_mode": None, "render": lambda: None}, {}, "got None.*rgb_array"),
        ({"render": lambda: np.zeros((4, 4, 3))}, {}, "got float64"),
        ({}, {"format": "avi"}, "format must be one of"),
        ({}, {"fps": 0}, "fps must be"),
    )
    def test_mistake_is_named(self, attributes, options, message):
        lamp = Lamp()
        vars(lamp).update(attributes)
        with self.assertRaisesRegex(ValueError, message):
            self.record(batch_env.BatchEnv([lamp]), **options)

    @pytest.mark.slow
    def test_import_leaves_tensorflow_alone(self):
        code = "import sys, rollgrad.video; print('tensorflow' in sys.modules)"
        self.assertEqual(subprocess.check_output([sys.executable, "-c", code]).strip(), b"False")
