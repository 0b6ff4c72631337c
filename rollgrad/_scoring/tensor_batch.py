"""The record of a collection inside `tf.function`."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from rollgrad._tensorflow.loops import masked
from rollgrad._tracing.features import Features
from rollgrad.env_spec import EnvSpec
from rollgrad.native_envs.alarm import Alarm


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TensorBatch:
    """The record inside `tf.function`: an `EpisodeBatch`'s padded arrays, as tensors.

    They are `[max_steps, N, ...]` or `[N, ...]`, and constants to a tape. To see one outside the
    function, return it.

    Attributes:
        observations: What each action was chosen on.
        actions: The policy's raw samples.
        unsquashed_actions: For a squashed policy, its samples before the tanh. Otherwise `None`.
        rewards: As the wrappers gave them.
        raw_rewards: float32, before any batch wrapper.
        log_probs: At the time of acting.
        masks: 1 where the episode took the step.
        lengths: The steps in each episode.
        terminated: Whether it reached a terminal state.
        truncated: Whether it was cut off, by the environment or by `max_steps`.
        final_observations: After its last step.
        spec: The `EnvSpec` in use.
        deterministic: Whether the actions were the policy's modes.
        alarm: Under `jit_compile=True`, it keeps an error for the next use of the batch.
        groups: `[N]`, as an `EpisodeBatch` has them: a NumPy array, or `None`.
        step_infos: For each of the collector's, that entry of each step's info, as float32.
    """

    observations: tf.Tensor
    actions: tf.Tensor
    unsquashed_actions: tf.Tensor | None
    rewards: tf.Tensor
    raw_rewards: tf.Tensor
    log_probs: tf.Tensor
    masks: tf.Tensor
    lengths: tf.Tensor
    terminated: tf.Tensor
    truncated: tf.Tensor
    final_observations: tf.Tensor
    spec: EnvSpec
    deterministic: bool
    alarm: Alarm = dataclasses.field(default_factory=Alarm)
    groups: np.ndarray | None = None
    step_infos: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)

    has_fragments: ClassVar[bool] = False

    def __len__(self) -> int:
        return self.lengths.shape[0]

    def __repr__(self) -> str:
        return f"TensorBatch({len(self)} episodes of up to {self.masks.shape[0]} steps)"

    @property
    def n_steps(self) -> tf.Tensor:
        """The number of steps in all episodes."""
        return tf.reduce_sum(self.lengths)

    @property
    def episode_returns(self) -> tf.Tensor:
        """`[N]`, the sum of each episode's raw rewards; NaN if a fault has left it empty."""
        return tf.where(self.lengths > 0, tf.reduce_sum(self.raw_rewards, axis=0), np.nan)

    @property
    def worlds(self) -> np.ndarray:
        """`[N]` numbers that all differ, since each episode has one agent."""
        return np.arange(len(self))

    def features(self) -> tf.Tensor:
        """Returns the observations as `get_dist` takes them, but `[max_steps, N, ...]`."""
        return self._features_by_step(self.observations)

    def next_features(self) -> tf.Tensor:
        """Returns, as `features` does, the observation that followed each step."""
        goes_on = tf.range(1, self.masks.shape[0] + 1)[:, None] < self.lengths
        later = tf.roll(self.observations, -1, 0)
        return self._features_by_step(masked(goes_on, later, self.final_observations))

    def with_rewards(self, rewards: Any) -> "TensorBatch":
        """Returns a record in which only `rewards` differs. They are `[max_steps, N]` constants."""
        rewards = tf.ensure_shape(tf.cast(rewards, tf.float32), self.masks.shape)
        return dataclasses.replace(self, rewards=masked(self.masks > 0, tf.stop_gradient(rewards)))

    def final_features(self) -> tf.Tensor:
        """Returns the features of the final observations, `[N, ...]`, for bootstrapping."""
        return self._features(self.final_observations)

    # A graph's observations are no Dict, so a critic sees what the policy does.
    critic_features, final_critic_features = features, final_features

    def _features_by_step(self, observations: tf.Tensor) -> tf.Tensor:
        rows = self._features(merged(observations))
        return masked(self.masks > 0, tf.reshape(rows, (*self.masks.shape, *rows.shape[1:])))

    def _features(self, observations: tf.Tensor) -> tf.Tensor:
        return Features(self.spec).in_graph([observations])


def merged(values: tf.Tensor) -> tf.Tensor:
    """Turns `[T, N, ...]` into `[T * N, ...]`."""
    return tf.reshape(values, (values.shape[0] * values.shape[1], *values.shape[2:]))
