"""What all files share: atomic writes, and versions."""

import contextlib
import os
import pathlib
import uuid
from collections.abc import Iterator

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[pathlib.Path]:
    """Yields a path to write, which replaces `path` only if the block ends without an error."""
    target = pathlib.Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Keras, NumPy and Matplotlib choose the format by the suffix, so it is kept.
    partial = target.with_name(f".{target.stem}.partial-{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def check_version(subject: PathLike, found: int, known: int) -> None:
    if found < 1:
        raise ValueError(f"{subject} is damaged: there is no format version {found}.")
    if found > known:
        raise ValueError(
            f"{subject} has format version {found}, but this rollgrad reads up to {known}. "
            "Upgrade rollgrad."
        )
