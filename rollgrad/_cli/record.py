"""usage: rollgrad record RUN [--flags]

Makes a video of each of some episodes of the policy in a run's folder. It needs the video extra,
but no display.
"""

import pathlib
from collections.abc import Sequence

from absl import flags

from rollgrad._cli import run_flags
from rollgrad._runs import run_folder


def define_flags(flag_values: flags.FlagValues) -> None:
    run_flags.define(flag_values, n_episodes=1)
    flags.DEFINE_string("out", None, "The videos' folder; RUN/videos by default.", flag_values)
    flags.DEFINE_enum("format", "mp4", ["mp4", "gif"], "Of the videos.", flag_values)
    flags.DEFINE_float(
        "fps", None, "By default the environment's own, or 30.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    env_kwargs = {"render_mode": "rgb_array"}
    with run_flags.load(
        flag_values, arguments, takes_roles=True, n_envs=1, env_kwargs=env_kwargs
    ) as saved:
        from rollgrad import video

        paths = video.record_episodes(
            saved.env,
            saved.policy,
            flag_values.out or pathlib.Path(arguments[0], run_folder.VIDEOS),
            format=flag_values.format,
            fps=flag_values.fps,
            **run_flags.episode_options(flag_values, saved),
        )
    print(*paths, sep="\n")
