"""Episodes as data: collect, iterate, save and exchange them.

Importing this module, and loading or saving a dataset, does not import TensorFlow.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rollgrad._batches.backends import time_limits
from rollgrad._records import records
from rollgrad._support import checks, seeding, trees
from rollgrad._support.seeding import Seed
from rollgrad.batch_env import BatchEnv
from rollgrad.datasets._dataset import Dataset, Episode, Transitions
from rollgrad.datasets._file import load, save
from rollgrad.datasets._minari import from_minari, to_minari

if TYPE_CHECKING:
    from rollgrad.policies import PolicyLike

__all__ = [
    "Dataset",
    "Episode",
    "Transitions",
    "collect",
    "from_batch",
    "from_minari",
    "load",
    "save",
    "to_minari",
    "to_tf_data",
]

_FIRST_ROUND = 8


def collect(
    env: BatchEnv,
    policy: "PolicyLike",
    *,
    n_episodes: int | None = None,
    n_steps: int | None = None,
    max_steps: int | None = None,
    seed: Seed | None = None,
    deterministic: bool | None = None,
    env_spec: Any = None,
    metadata: Mapping[str, Any] | None = None,
    actor: str = "auto",
    use_action_masks: bool = True,
) -> Dataset:
    """Collects whole episodes, in the order that they start, until there are enough.

    Observations are as the batch's wrappers give them, and rewards are raw. The wrappers do not
    update their statistics.

    Args:
        env: Any batch.
        policy: Anything that the collector takes.
        n_episodes: Stop at this many episodes.
        n_steps: Stop with the episode that brings the steps to this many or more. With both
            limits, the first that is reached counts.
        max_steps: As for the collector.
        seed: Makes it repeatable. With a built-in policy, the batch's size makes no difference.
        deterministic: Take the most likely action; by default as the policy is set.
        env_spec: As for the collector.
        metadata: Your own notes, as JSON values.
        actor: As for the collector.
        use_action_masks: As for the collector.
    """
    if n_episodes is None and n_steps is None:
        raise ValueError("Say how much to collect, with n_episodes or n_steps.")
    episodes_left, steps_left = (
        math.inf if limit is None else checks.check_count(name, limit)
        for name, limit in (("n_episodes", n_episodes), ("n_steps", n_steps))
    )
    from rollgrad.trajectory_collector import Collector

    collector = Collector(
        env,
        policy,
        env_spec,
        max_steps=max_steps,
        actor=actor,
        use_action_masks=use_action_masks,
        deterministic=deterministic,
        learn=False,
    )
    longest = env.batch_core.max_steps(max_steps or time_limits.FOR_COLLECTIONS)
    count = max(_FIRST_ROUND, steps_left / longest)
    parts: list[Dataset] = []
    while episodes_left > 0 and steps_left > 0:
        own_seed = (*seeding.as_tuple(seed), len(parts)) if parts and seed is not None else seed
        count = math.ceil(min(count, episodes_left))
        batch = collector.act(count, seed=own_seed)
        n_needed = int(np.searchsorted(np.cumsum(batch.lengths), steps_left)) + 1
        parts.append(from_batch(batch if n_needed >= len(batch) else batch[:n_needed]))
        episodes_left -= len(parts[-1])
        steps_left -= parts[-1].n_steps
        count = steps_left / batch.lengths.mean()
    joined = parts[0] if len(parts) == 1 else Dataset.concatenate(parts)
    return dataclasses.replace(joined, metadata=dict(metadata or {}))


def from_batch(batch: Any) -> Dataset:
    """Makes a dataset, with raw rewards, of what a collector returned or of its `.batch`."""
    batch = records.record_of(batch)
    if batch.has_fragments:
        raise ValueError(
            "A dataset holds whole episodes, but this record has fragments. Select the whole ones, "
            "batch[~batch.cut & (batch.first_steps == 0)], or call datasets.collect."
        )
    batch = batch if batch.lengths.all() else batch[batch.lengths > 0]  # Agents without a turn.
    steps = batch.packed
    acting: dict[str, Any] = {"log_probs": steps.log_probs, "raw_actions": steps.actions}
    acting |= {"unsquashed_actions": steps.unsquashed_actions, "action_masks": steps.action_masks}
    convert_action = batch.spec.numpy_conversions().convert_action
    return Dataset(
        batch.spec.observation_space,
        batch.spec.action_space,
        observations=batch.packed.observations,
        actions=convert_action(batch.packed.actions),
        rewards=np.asarray(batch.packed.raw_rewards, np.float64),
        lengths=batch.lengths.astype(np.int64),
        terminated=batch.terminated,
        truncated=batch.truncated,
        final_observations=batch.final_observations,
        **({} if batch.deterministic else acting),
    )


def to_tf_data(dataset: Dataset, *, by: str = "transition") -> Any:
    """Returns a `tf.data.Dataset`, in order. Shuffle and batch it as you like.

    Args:
        dataset: The episodes.
        by: `"transition"` for one row of `Transitions` at a time, or `"episode"` for one `Episode`,
            which `padded_batch` can join.
    """
    checks.check_choice("by", by, ("transition", "episode"))
    import tensorflow as tf

    if by == "transition":
        return tf.data.Dataset.from_tensor_slices(dataset.transitions())

    def any_length(leaf: Any) -> Any:
        leaf = np.asarray(leaf)
        return tf.TensorSpec((None, *leaf.shape[1:]) if leaf.ndim else (), leaf.dtype)

    signature = Episode(*trees.map_leaves(any_length, dataset[0]))
    episodes = tf.data.Dataset.from_generator(dataset.__iter__, output_signature=signature)
    return episodes.apply(tf.data.experimental.assert_cardinality(len(dataset)))
