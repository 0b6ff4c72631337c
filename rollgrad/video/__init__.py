"""Videos of a policy's episodes, streamed to disk. Importing this does not import TensorFlow."""

import pathlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from rollgrad._files.files import PathLike
from rollgrad._support import checks
from rollgrad._support.seeding import Seed
from rollgrad.batch_env import BatchEnv
from rollgrad.video import _camera, _opengl, _writer

if TYPE_CHECKING:
    from rollgrad.policies import PolicyLike

__all__ = ["record_episodes"]

_USUAL_FPS = 30


def record_episodes(
    env: BatchEnv,
    policy: "PolicyLike | Mapping[str, Any]",
    folder: PathLike,
    *,
    n_episodes: int = 1,
    format: str = "mp4",
    max_steps: int | None = None,
    seed: Seed | None = None,
    deterministic: bool = True,
    env_spec: Any = None,
    fps: float | None = None,
    actor: str = "auto",
    use_action_masks: bool = True,
) -> list[pathlib.Path]:
    """Writes `episode-0.mp4`, `episode-1.mp4`, ... into `folder`, and returns their paths.

    A video has a frame for the reset and one for each step. No frame or observation is kept in
    memory, and the batch's wrappers do not update their statistics. It needs the `video` extra.

    Args:
        env: A batch whose environments have `render_mode="rgb_array"`.
        policy: Anything that the collector takes.
        folder: It is made if need be. A video of the same name is replaced.
        n_episodes: How many videos. All the agents of a multi-agent episode share one.
        format: `"mp4"` or `"gif"`. A gif drops frames to stay at 50 a second or fewer.
        max_steps: As for the collector.
        seed: As for the collector: video `k` shows episode `k` of a collection with this seed.
        deterministic: Take the most likely action in place of a sample.
        env_spec: Converts observations and actions; `EnvSpec(env)` by default.
        fps: Frames a second; by default the environment's `metadata["render_fps"]`, or 30.
        actor: As for the collector.
        use_action_masks: As for the collector.
    """
    from rollgrad.trajectory_collector import Collector

    checks.check_choice("format", format, _writer.FORMATS)
    n_episodes = checks.check_count("n_episodes", n_episodes)
    spec = Collector(env, policy, env_spec).spec
    _writer.find_ffmpeg()
    _check_render_mode(env)
    fps = checks.check_positive("fps", _own_fps(env) if fps is None else fps)
    paths = [pathlib.Path(folder) / f"episode-{index}.{format}" for index in range(n_episodes)]

    filmed = _camera.Camera(env, paths, fps)
    env.batch_core.apply(range(len(filmed)), _opengl.prepare)
    collector = Collector(
        filmed,
        policy,
        spec,
        max_steps=max_steps,
        actor=actor,
        use_action_masks=use_action_masks,
        deterministic=deterministic,
        learn=False,
    )
    with filmed.filming():
        # For pixels, the observations would be the video over again.
        count = n_episodes * (1 if isinstance(policy, Mapping) else env.batch_layout.world_size)
        collector.act(count, seed=seed, keep_observations=False)
    return paths


def _check_render_mode(env: BatchEnv) -> None:
    """An environment may give frames without declaring a mode; the first frame shows that."""
    mode = getattr(env, "render_mode", None)
    render = getattr(getattr(env[0], "unwrapped", env[0]), "render", None)
    can_render = render is not None and getattr(render, "__func__", None) is not gym.Env.render
    if mode != "rgb_array" and not (mode is None and can_render):
        raise ValueError(
            f'A video needs render_mode="rgb_array", but the environments have {mode!r}. '
            'Make the batch with env_kwargs={"render_mode": "rgb_array"}.'
        )


def _own_fps(env: BatchEnv) -> float:
    return (getattr(env, "metadata", None) or {}).get("render_fps") or _USUAL_FPS
