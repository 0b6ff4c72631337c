"""Streams frames to an mp4 or a gif through ffmpeg."""

import contextlib
import pathlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rollgrad._files import files
from rollgrad._support.extras import import_extra

FORMATS = ("mp4", "gif")
# A gif counts time in hundredths of a second, and viewers slow down any frame shorter than two.
MAX_GIF_FPS = 50


def find_ffmpeg() -> str:
    return import_extra("imageio_ffmpeg", "video").get_ffmpeg_exe()


@contextlib.contextmanager
def open_video(path: pathlib.Path, first_frame: Any, fps: float) -> Iterator[Callable[[Any], None]]:
    """Writes `first_frame` and yields `write(frame)`. The file appears when the block ends well."""
    shape = _as_rgb(first_frame).shape
    with files.atomic_path(path) as partial, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(_command(partial, shape, fps), stdin=subprocess.PIPE, stderr=log)
        pipe: Any = process.stdin

        def failure() -> OSError:
            status = process.wait()
            log.seek(0)
            reason = log.read().decode(errors="replace").strip()
            return OSError(f"ffmpeg could not write {path} (exit status {status}): {reason}")

        def write(frame: Any) -> None:
            frame = _as_rgb(frame)
            if frame.shape != shape:
                raise ValueError(
                    f"render() gave a frame of shape {frame.shape} after one of shape {shape}. "
                    "All the frames of an episode must have one size."
                )
            try:
                pipe.write(frame.tobytes())
            except BrokenPipeError:
                raise failure() from None

        try:
            write(first_frame)
            yield write
        except BaseException:
            process.kill()
            raise
        finally:
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
            process.wait()
        if process.returncode:
            raise failure()


def _command(path: pathlib.Path, shape: tuple[int, ...], fps: float) -> list[str]:
    source = f"-f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {fps} -i -"
    if path.suffix == ".gif":
        thin_out = f"fps={MAX_GIF_FPS}:eof_action=pass," if fps > MAX_GIF_FPS else ""
        # One palette for the whole video would make ffmpeg hold every frame until the end.
        encoding = f"-vf {thin_out}split[a][b];[a]palettegen=stats_mode=single[p];"
        encoding += "[b][p]paletteuse=new=1:dither=none"
    else:
        # Players need yuv420p, which needs an even width and height.
        encoding = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset fast -pix_fmt yuv420p"
    options = f"-v error -y {source} {encoding}".split()
    return [find_ffmpeg(), *options, f"file:{path}"]


def _as_rgb(frame: Any) -> np.ndarray:
    pixels = np.asarray(frame)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        found = "None" if frame is None else f"{pixels.dtype} of shape {np.shape(frame)}"
        raise ValueError(
            f"render() must give uint8 pixels of shape (height, width, 3), got {found}. "
            'Make the batch with env_kwargs={"render_mode": "rgb_array"}.'
        )
    return np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
