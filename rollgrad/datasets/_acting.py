"""What a dataset knows of how its policy acted, as flat arrays for a file."""

import itertools
from typing import Any

from rollgrad._files import array_files
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Arrays
from rollgrad.datasets._dataset import Dataset

_COLUMNS, _SAMPLES = ("log_probs", "action_masks"), ("raw_actions", "unsquashed_actions")


def to_arrays(dataset: Dataset) -> Arrays:
    arrays = {name: getattr(dataset, name) for name in _COLUMNS}
    paths = dict(trees.named_leaves(spaces.as_tree(dataset.action_space)))
    for name in _SAMPLES:
        found = dict(trees.named_leaves(getattr(dataset, name)))
        arrays |= {f"{name}/{index}": found.get(path) for index, path in enumerate(paths)}
    return {name: array for name, array in arrays.items() if array is not None}


def to_fields(arrays: Arrays, action_space: spaces.Space) -> dict[str, Any]:
    """The inverse of `to_arrays`. It ignores any other arrays."""
    fields = {name: arrays.get(name) for name in _COLUMNS}
    for name in _SAMPLES:
        if samples := array_files.under_prefix(name, arrays):
            leaves = (samples.get(str(index)) for index in itertools.count())
            fields[name] = trees.with_leaves(spaces.as_tree(action_space), leaves)
    return fields
