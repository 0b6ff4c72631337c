"""A dataset as a record that can be scored."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._records.records import EpisodeBatch, Steps
from rollgrad._spaces import spaces
from rollgrad._support import trees


def record_of(dataset: Any, spec: Any) -> EpisodeBatch:
    """Takes a `Dataset` and an `EnvSpec` that fits it."""
    conversions, actions = spec.numpy_conversions(), dataset.raw_actions
    if actions is None:
        if conversions.converts_actions:
            raise ValueError(
                "This dataset has only the environment's actions, which a spec with its own "
                "convert_act_tf_to_gym cannot turn back into the policy's."
            )
        actions = trees.map_leaves(_as_raw, spaces.as_tree(dataset.action_space), dataset.actions)
    unknown = np.full(dataset.n_steps, np.nan, np.float32)
    steps = Steps(
        dataset.observations,
        actions,
        conversions.convert_rewards(spaces.narrow(dataset.rewards, np.float32, "A reward")),
        dataset.rewards,
        unknown if dataset.log_probs is None else dataset.log_probs,
        dataset.action_masks,
        dataset.unsquashed_actions,
    )
    flags, episodes = (dataset.terminated, dataset.truncated), np.arange(len(dataset))
    finals, slots = dataset.final_observations, np.zeros_like(episodes)
    return EpisodeBatch(steps, dataset.lengths, *flags, finals, episodes, slots, spec=spec)


def _as_raw(leaf: Any, actions: np.ndarray) -> np.ndarray:
    if isinstance(leaf, gym_spaces.Box):
        return actions.astype(np.float32)
    return actions.astype(np.int64) - spaces.bounds(leaf)[0]
