"""Versioned `.npz` files of plain arrays: statistics, checkpoints and evaluations."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from rollgrad._files import files
from rollgrad._files.files import PathLike
from rollgrad._support.trees import Arrays

MAX_BYTES = 4 * 2**30

# What zipfile and NumPy raise at damaged bytes.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError)


def write(path: PathLike, kind: str, version: int, arrays: Mapping[str, Any]) -> None:
    with files.atomic_path(path) as partial, partial.open("wb") as file:
        dump(file, path, kind, version, arrays)


def dump(
    file: IO[bytes], path: PathLike, kind: str, version: int, arrays: Mapping[str, Any]
) -> None:
    """Writes to an open file, which errors call `path`."""
    for name, array in arrays.items():
        # savez would pickle it, and has no switch for that before NumPy 2.2.
        if np.asarray(array).dtype.hasobject:
            raise ValueError(f"{path} cannot hold {name}: it is not an array of numbers or text.")
    np.savez(file, format=f"rollgrad {kind}", version=version, **arrays)


def read(path: PathLike, kind: str, version: int) -> Arrays:
    """Returns the arrays of a file of this kind, of `version` or older."""
    with open(path, "rb") as file:
        return load(file, path, kind, version)


def load(file: IO[bytes], path: PathLike, kind: str, version: int) -> Arrays:
    """Does the same with an open file, which errors call `path`."""
    arrays = _load_all(file, path, f"a rollgrad {kind} file")
    found = arrays.pop("version", np.zeros(0))
    is_ours = str(arrays.pop("format", "")) == f"rollgrad {kind}"
    if not is_ours or found.shape or found.dtype.kind != "i":
        raise ValueError(f"{path} is an archive, but not a rollgrad {kind} file.")
    files.check_version(path, int(found), version)
    return arrays


def read_foreign(path: PathLike) -> Arrays:
    """Returns the arrays of an `.npz` file that any program may have written."""
    with open(path, "rb") as file:
        return _load_all(file, path, "an archive of arrays")


def check_size(archive: zipfile.ZipFile) -> None:
    claimed = sum(member.file_size for member in archive.infolist())
    if claimed > MAX_BYTES:
        raise ValueError(f"it claims to hold {claimed:,} bytes, and the limit is {MAX_BYTES:,}.")


def with_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """The inverse of `with_prefix`, which leaves other arrays out."""
    start = f"{prefix}/"
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}


def _load_all(file: IO[bytes], path: PathLike, what: str) -> Arrays:
    try:
        with zipfile.ZipFile(file) as archive:
            check_size(archive)
            return {
                member.filename.removesuffix(".npy"): _read_member(archive, member)
                for member in archive.infolist()
            }
    except DAMAGE as error:
        raise ValueError(
            f"{path} cannot be read as {what}. It is cut short, damaged or of another kind: {error}"
        ) from None


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    npy = np.lib.format
    with archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        # NumPy allocates what the header claims before it reads a byte.
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} claims the shape {shape}, more than it holds.")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
