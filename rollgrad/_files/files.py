"""What all files share: atomic writes, and versions."""

import contextlib
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[pathlib.Path]:
    """Yields a path for a file or a folder. It replaces `path` unless an error ends the block."""
    target = pathlib.Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Keras, NumPy and Matplotlib choose the format by the suffix, so it is kept.
    partial = target.with_name(f".{target.stem}.partial-{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        yield partial
        for each in partial.rglob("*") if partial.is_dir() else [partial]:
            if each.is_file():
                with each.open("rb+") as file:
                    os.fsync(file.fileno())
        # Only a folder that is empty can be replaced in one step.
        old = partial.with_name(f"{partial.name}.old")
        if partial.is_dir() and target.is_dir():
            target.replace(old)
        partial.replace(target)
        remove(old)
    finally:
        remove(partial)


def remove(path: pathlib.Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def check_version(subject: PathLike, found: int, known: int) -> None:
    if found < 1:
        raise ValueError(f"{subject} is damaged: there is no format version {found}.")
    if found > known:
        raise ValueError(
            f"{subject} has format version {found}, but this rollgrad reads up to {known}. "
            "Upgrade rollgrad."
        )
