"""A dataset as a versioned `.npz` of plain arrays."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollgrad._files import array_files
from rollgrad._files.files import PathLike
from rollgrad._spaces import space_config, spaces
from rollgrad._support import trees
from rollgrad.datasets import _acting
from rollgrad.datasets._dataset import Dataset

VERSION = 2
MAX_HEADER_BYTES = 2**24

_KIND = "dataset"
_NESTS = {
    "observations": "observation_space",
    "final_observations": "observation_space",
    "actions": "action_space",
}
_COLUMNS = ("rewards", "lengths", "terminated", "truncated")
_ROOM_FOR_EACH_ARRAY = 1024
# What json and Gymnasium's spaces raise at values of the wrong kind.
_MALFORMED = (ValueError, TypeError, AttributeError, AssertionError, OverflowError, RecursionError)


def save(dataset: Dataset, path: PathLike) -> None:
    """Writes a dataset to one file, atomically. It may hold at most 4 GiB."""
    if not isinstance(dataset, Dataset):
        raise TypeError(f"save takes a Dataset and then a path, got {dataset!r}.")
    arrays = {name: getattr(dataset, name) for name in _COLUMNS} | _acting.to_arrays(dataset)
    for name, space_name in _NESTS.items():
        # In the space's order, whichever the dataset's own dicts have.
        tree = spaces.as_tree(getattr(dataset, space_name))
        leaves = trees.leaves(trees.map_leaves(lambda _, leaf: leaf, tree, getattr(dataset, name)))
        arrays.update({f"{name}/{index}": leaf for index, leaf in enumerate(leaves)})
    arrays["header"] = np.frombuffer(_header(dataset), np.uint8)
    size = sum(array.nbytes + _ROOM_FOR_EACH_ARRAY for array in arrays.values())
    if size > array_files.MAX_BYTES:
        raise ValueError(
            f"The dataset has {size:,} bytes, but a file may hold {array_files.MAX_BYTES:,}. "
            "Save it in parts, such as dataset[:1000], and join them with Dataset.concatenate."
        )
    array_files.write(path, _KIND, VERSION, arrays)


def load(path: PathLike) -> Dataset:
    """Reads a dataset. Nothing is unpickled, and a file that claims over 4 GiB is not read.

    Raises:
        ValueError: If the file is cut short, damaged, of another kind or of a newer version.
    """
    arrays = array_files.read(path, _KIND, VERSION)
    try:
        return _assemble(arrays)
    except KeyError as error:
        raise ValueError(f"{path} is a damaged dataset: it lacks {error}.") from None
    except _MALFORMED as error:
        raise ValueError(f"{path} is a damaged dataset: {error}") from None


def _header(dataset: Dataset) -> bytes:
    header = {name: space_config.to_config(getattr(dataset, name)) for name in _NESTS.values()}
    header["metadata"] = dict(dataset.metadata)
    try:
        text = json.dumps(header).encode()
        for name in set(_NESTS.values()):
            space_config.from_config(json.loads(text)[name])
    except _MALFORMED as error:
        raise ValueError(
            f"metadata and the keys of Dict spaces must be JSON values to be saved: {error}"
        ) from None
    _check_header_size(len(text))
    return text


def _check_header_size(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise ValueError(
            f"The spaces and metadata take {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}."
        )


def _assemble(arrays: trees.Arrays) -> Dataset:
    _check_header_size(arrays["header"].nbytes)
    header = json.loads(arrays["header"].tobytes())
    # A file from a machine of the other byte order is as good as any.
    arrays = {name: a.astype(a.dtype.newbyteorder("="), copy=False) for name, a in arrays.items()}
    fields: dict[str, Any] = {name: arrays[name] for name in _COLUMNS}
    for name, space_name in _NESTS.items():
        leaves = []
        for index, shape in enumerate(_leaf_shapes(header[space_name])):
            leaf = arrays[f"{name}/{index}"]
            # Before the space is built, which allocates its bounds at whatever shape it claims.
            if not leaf.ndim or not len(leaf) or leaf.shape[1:] != shape:
                raise ValueError(f"{name}/{index} has shape {leaf.shape}, not rows of {shape}.")
            leaves.append(leaf)
        fields[space_name] = space_config.from_config(header[space_name])
        fields[name] = _nest(fields[space_name], iter(leaves))
    fields |= _acting.to_fields(arrays, fields["action_space"])
    return Dataset(**fields, metadata=dict(header["metadata"]))


def _nest(space: spaces.Space, leaves: Iterator[np.ndarray]) -> trees.Tree:
    return trees.map_leaves(lambda _: next(leaves), spaces.as_tree(space))


def _leaf_shapes(config: dict[str, Any], depth: int = 0) -> Iterator[tuple[int, ...]]:
    if depth > spaces.MAX_NESTING:
        raise ValueError(f"The space nests more than {spaces.MAX_NESTING} levels deep.")
    if config["kind"] in ("dict", "tuple"):
        for part in config["parts"]:
            yield from _leaf_shapes(part, depth + 1)
    else:
        shape = config["n" if config["kind"] == "multi_binary" else "shape"]
        yield tuple(np.ravel(shape).tolist())
