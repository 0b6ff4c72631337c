"""Datasets to and from Minari's local store."""

import contextlib
import dataclasses
import json
import shutil
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._files import array_files
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.extras import import_extra
from rollgrad.datasets import _acting
from rollgrad.datasets._dataset import Dataset

_METADATA_KEY = "rollgrad_metadata"
_INFO_PREFIX = "rollgrad."
_SPACES = ("observation_space", "action_space")


def to_minari(dataset: Dataset, dataset_id: str, **details: Any) -> Any:
    """Writes a dataset into Minari's local store, and returns it as a `MinariDataset`.

    Images are stored without loss, and `log_probs` and the like among the infos. It needs the
    `minari` extra.

    Args:
        dataset: The episodes.
        dataset_id: A new one, such as `"cartpole/expert-v0"`.
        **details: For `minari.create_dataset_from_buffers`: `env`, `author`, `description`, ...
    """
    minari = import_extra("minari", "minari")
    for name in _SPACES:
        _check_keys(getattr(dataset, name))
    notes = json.dumps(dict(dataset.metadata))
    folder = _folder_of(minari, dataset_id)
    if folder.exists():
        raise FileExistsError(
            f"Minari already has {dataset_id}, in {folder}. Choose another version, or call "
            "minari.delete_dataset first."
        )
    buffers = [_as_buffer(minari, dataset[index : index + 1]) for index in range(len(dataset))]
    details = {"jpeg_encoding": False, **{n: getattr(dataset, n) for n in _SPACES}, **details}
    with contextlib.ExitStack() as on_error, warnings.catch_warnings():
        on_error.callback(shutil.rmtree, folder, ignore_errors=True)
        # Minari warns of each optional detail that is left out.
        warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")
        created = minari.create_dataset_from_buffers(dataset_id, buffers, **details)
        created.storage.update_metadata({_METADATA_KEY: notes})
        on_error.pop_all()
    return created


def from_minari(source: Any) -> Dataset:
    """Reads a Minari dataset into memory. It needs the `minari` extra.

    An episode that stops with neither flag counts as truncated. Infos are left out, but for those
    that `to_minari` wrote.

    Args:
        source: A `MinariDataset`, or the id of one in the local store. Its observations and actions
            may take at most 4 GiB; `minari.split_dataset` makes smaller ones.
    """
    minari = import_extra("minari", "minari")
    if isinstance(source, str):
        source = _open(minari, source)
    elif not isinstance(source, minari.MinariDataset):
        raise TypeError(f"source must be a MinariDataset or its id, got {source!r}.")
    stored = source.storage.read_raw_metadata(source.storage.data_path)
    both = []
    for name in _SPACES:
        spaces.check_supported(getattr(source, name), f"The {name} of {source.id}")
        both.append(_in_stored_order(getattr(source, name), json.loads(stored.get(name, "{}"))))
    _check_size(source, both)
    episodes = [_as_dataset(source.id, episode, *both) for episode in source.iterate_episodes()]
    if not episodes:
        raise ValueError(f"{source.id} has no episodes.")
    metadata = {**json.loads(stored.get(_METADATA_KEY, "{}")), "minari_id": source.id}
    return dataclasses.replace(Dataset.concatenate(episodes), metadata=metadata)


def _folder_of(minari: Any, dataset_id: str) -> Any:
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise ValueError(
            f'{dataset_id!r} is not a Minari id. One looks like "cartpole/expert-v0".'
        ) from None
    return minari.storage.get_dataset_path(dataset_id)


def _open(minari: Any, dataset_id: str) -> Any:
    data = _folder_of(minari, dataset_id) / "data"
    if not data.is_dir():
        raise FileNotFoundError(
            f"Minari has no {dataset_id} in {data.parent}. Fetch it with minari.download_dataset."
        )
    try:
        stored = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data)
    except ValueError as error:
        raise ValueError(f"{data} is a damaged Minari dataset: {error}") from None
    if not set(_SPACES) <= set(stored):
        raise ValueError(
            f"{data} stores no spaces, so Minari would run the environment code that it names. "
            "If you trust it, pass minari.load_dataset(dataset_id)."
        )
    return minari.load_dataset(dataset_id)


def _check_keys(space: Any) -> None:
    if isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
        for key, child in spaces.children(space):
            is_plain = isinstance(key, str) and key not in ("", ".") and "/" not in key
            if isinstance(space, gym_spaces.Dict) and not is_plain:
                raise ValueError(f"Minari cannot store the key {key!r}. Use names without a slash.")
            _check_keys(child)


def _check_size(source: Any, both: list[Any]) -> None:
    leaves = trees.leaves(tuple(map(spaces.as_tree, both)))
    size = int(source.total_steps) * sum(int(np.prod(s.shape)) * s.dtype.itemsize for s in leaves)
    if size > array_files.MAX_BYTES:
        raise ValueError(
            f"{source.id} claims to hold {size:,} bytes, and the limit is "
            f"{array_files.MAX_BYTES:,}. Read it in parts, from minari.split_dataset."
        )


def _in_stored_order(space: Any, config: dict[str, Any]) -> Any:
    """Minari sorts a Dict's keys as it reads them, which would reorder a policy's features."""
    parts = config.get("subspaces")
    if parts is None:
        return space
    if isinstance(parts, dict):
        return gym_spaces.Dict([(key, _in_stored_order(space[key], parts[key])) for key in parts])
    return gym_spaces.Tuple(map(_in_stored_order, space, parts))


def _as_buffer(minari: Any, alone: Dataset) -> Any:
    (episode,) = alone
    # An episode has one more info than steps.
    infos = {
        _INFO_PREFIX + name.replace("/", "."): np.concatenate([rows, np.zeros_like(rows[:1])])
        for name, rows in _acting.to_arrays(alone).items()
    }
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return minari.data_collector.EpisodeBuffer(
        observations=episode.observations,
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=is_last & episode.terminated,
        truncations=is_last & episode.truncated,
        infos=infos,
    )


def _as_dataset(name: str, episode: Any, observation_space: Any, action_space: Any) -> Dataset:
    def typed(space: Any, values: Any) -> Any:
        return trees.map_leaves(
            lambda leaf, rows: spaces.cast_exactly(np.asarray(rows), leaf.dtype, "It"),
            spaces.as_tree(space),
            values,
        )

    acting = {
        key.removeprefix(_INFO_PREFIX).replace(".", "/"): np.asarray(rows)[:-1]
        for key, rows in (episode.infos or {}).items()
        if key.startswith(_INFO_PREFIX)
    }
    try:
        observations = typed(observation_space, episode.observations)
        terminated = np.array(episode.terminations[-1:], bool)
        return Dataset(
            observation_space,
            action_space,
            observations=trees.take(observations, slice(-1)),
            actions=typed(action_space, episode.actions),
            rewards=np.asarray(episode.rewards, np.float64),
            lengths=np.array([len(episode.rewards)], np.int64),
            terminated=terminated,
            truncated=np.array(episode.truncations[-1:], bool) | ~terminated,
            final_observations=trees.take(observations, slice(-1, None)),
            **_acting.to_fields(acting, action_space),
        )
    except ValueError as error:
        raise ValueError(f"Episode {episode.id} of {name} is malformed: {error}") from None
