"""Conversions between an environment's values and a policy's tensors."""

import copy
import enum
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces
from gymnasium import vector

from rollgrad._batches import old_api
from rollgrad._batches.batch import BatchEnv
from rollgrad._spaces import conversions, spaces
from rollgrad._support import checks, trees

__all__ = ["EnvSpec", "RBFEnvSpec", "SpaceEnum"]


class SpaceEnum(enum.Enum):
    """The kinds of space."""

    box = gym_spaces.Box
    discrete = gym_spaces.Discrete
    multi_discrete = gym_spaces.MultiDiscrete
    multi_binary = gym_spaces.MultiBinary
    dict = gym_spaces.Dict
    tuple = gym_spaces.Tuple


class EnvSpec:
    """Describes an environment's spaces and converts their values.

    A subclass may override any `convert_` method. It then runs in the calling process, on batches
    of any size, so it must treat each row by itself.

    Args:
        env: A `BatchEnv`, a single environment, or anything else with the two spaces.

    Attributes:
        observation_space: Of one environment.
        action_space: Of one environment.
        obs_type: The observation space's kind.
        act_type: The action space's kind.
        total_obs_dim: The number of features, with choices one-hot.
        total_sampled_act_dim: The number of outputs that a policy needs: one for each choice or
            continuous dimension.
        inputs: The keys of a Dict that the features are made of; `None` for the whole observation.
        state_space: Of a world's `state()`, where critics get that; otherwise `None`.
    """

    inputs: tuple[Any, ...] | None = None
    state_space: Any = None
    # For a policy that holds wrappers, a collector notes in its copy which of them the batch has.
    batch_parts: tuple[Any, ...] | None = None

    def __init__(self, env: Any) -> None:
        if isinstance(env, str | vector.VectorEnv):
            raise TypeError(
                f"EnvSpec takes a BatchEnv or one environment, got {env!r}. Make a batch first, "
                "with make_batch_env(id, n_envs) or BatchEnv.from_vector_env(vector_env)."
            )
        layout = env.batch_layout if isinstance(env, BatchEnv) else None
        if layout is not None and layout.agents is not None:
            layout.agents.check_are_alike()
        self.state_space = None if layout is None else layout.state_space
        self.observation_space = old_api.to_gymnasium_space(env.observation_space)
        self.action_space = old_api.to_gymnasium_space(env.action_space)
        spaces.check_supported(self.observation_space, "The observation space")
        spaces.check_supported(self.action_space, "The action space")
        self.obs_type = _kind(self.observation_space)
        self.act_type = _kind(self.action_space)
        self.total_obs_dim = spaces.flat_size(self.observation_space)
        self.total_sampled_act_dim = spaces.flat_size(self.action_space)
        self._featurizer: Any = conversions.Featurizer(self.observation_space)
        self._action_converter = conversions.ActionConverter(self.action_space)

    @property
    def feature_space(self) -> spaces.Space:
        """The part of the observation space that the features are made of."""
        return self.observation_space if self.inputs is None else self._featurizer.space

    def seeing(self, inputs: Sequence[Any] | None) -> "EnvSpec":
        """Returns a spec whose features are these keys of a Dict, in its order; `None` is all."""
        if (inputs := None if inputs is None else tuple(inputs)) == self.inputs:
            return self
        if type(self.numpy_conversions().featurize) is not conversions.Featurizer:
            raise ValueError(
                f"The policy's inputs cannot choose among the features of a {type(self).__name__}, "
                "which makes its own. Use a plain EnvSpec, and convert in get_dist."
            )
        spec, space = copy.copy(self), spaces.narrowed(self.observation_space, inputs)
        vars(spec).update(inputs=inputs, _featurizer=conversions.Featurizer(space))
        spec.total_obs_dim = spaces.flat_size(space)
        return spec

    def for_critics(self) -> "EnvSpec":
        """Returns that of all keys. With a world's state, it takes `(observation, state)`."""
        if self.state_space is None:
            return self.seeing(None)
        if type(self.numpy_conversions().featurize) is not conversions.Featurizer:
            raise ValueError(
                f"A world's state cannot join the features of a {type(self).__name__}, which makes "
                "its own. Use a plain EnvSpec, or leave world_state out."
            )
        both = gym_spaces.Tuple((self.observation_space, self.state_space))
        return EnvSpec(
            types.SimpleNamespace(observation_space=both, action_space=self.action_space)
        )

    def convert_obs_gym_to_tf(self, observations: Any) -> tf.Tensor:
        """Returns float32 features: `[B, total_obs_dim]`, or `[B, *shape]` for images.

        Choices are one-hot, and the parts of a Dict or Tuple follow the space's order. Pixels keep
        their scale. Any leading axes work, and so does a list of single observations.
        """
        batch = spaces.as_batch(self.feature_space, observations, "observations")
        return self.to_tensor(self._featurizer(batch))

    def convert_act_tf_to_gym(self, actions: Any) -> Any:
        """Returns a batch of raw actions as the environment takes them: clipped, in its dtype."""
        actions = trees.map_leaves(np.asarray, actions)
        conversions.check_raw_actions(self.action_space, actions)
        return self._action_converter(actions)

    def convert_reward_gym_to_tf(self, rewards: Any) -> tf.Tensor:
        """Returns the rewards as a float32 tensor."""
        return self.to_tensor(rewards)

    @staticmethod
    def to_tensor(values: Any) -> tf.Tensor:
        """Returns an array as a constant float32 tensor."""
        return tf.constant(np.asarray(values, np.float32))

    def numpy_conversions(self, *, precise: bool = False) -> conversions.Conversions:
        """Returns the conversions as a collection runs them: without TensorFlow where they can.

        Args:
            precise: Keep plain features in float64 where float32 would round them.
        """
        own_features = self._overrides("convert_obs_gym_to_tf")
        own_actions = self._overrides("convert_act_tf_to_gym")
        own_rewards = self._overrides("convert_reward_gym_to_tf")
        is_plain = type(self._featurizer) is conversions.Featurizer
        featurize = self._featurizer
        if precise and is_plain:
            featurize = conversions.Featurizer(self.feature_space, precise=True)
        return conversions.Conversions(
            self._own_features if own_features else featurize,
            self._own_actions if own_actions else self._action_converter,
            self._own_rewards if own_rewards else np.asarray,
            need_tensorflow=own_features or own_actions,
            converts_actions=own_actions,
            follow_from_spaces=is_plain and not (own_features or own_actions),
        )

    def _own_features(self, observations: Any) -> np.ndarray:
        return np.asarray(self.convert_obs_gym_to_tf(trees.copy(observations)), np.float32)

    def _own_actions(self, actions: Any) -> Any:
        converted = self.convert_act_tf_to_gym(trees.map_leaves(tf.constant, actions))
        n_rows = len(trees.leaves(actions)[0])
        return spaces.check_actions(self.action_space, converted, n_rows, np.arange(n_rows))

    def _own_rewards(self, rewards: np.ndarray) -> np.ndarray:
        converted = np.array(self.convert_reward_gym_to_tf(rewards.copy()), np.float32)
        if converted.shape != rewards.shape:
            raise ValueError(
                f"convert_reward_gym_to_tf turned rewards of shape {rewards.shape} into "
                f"{converted.shape}. It must keep the shape."
            )
        return converted

    def _overrides(self, conversion: str) -> bool:
        method = getattr(self, conversion)
        return getattr(method, "__func__", None) is not getattr(EnvSpec, conversion)


class RBFEnvSpec(EnvSpec):
    """Gives random Fourier features, so that a linear policy can act non-linearly.

    The inner product of two feature vectors approximates `exp(-|x - y|^2 / (2 bandwidth^2))`
    (Rahimi and Recht, 2007).

    Args:
        env: As for `EnvSpec`.
        n_features: How many features to give.
        bandwidth: The distance between observations over which their features part.
        seed: Fixes the features. A policy works only with the ones that it was trained on.
    """

    def __init__(
        self, env: Any, n_features: int = 100, *, bandwidth: float = 1.0, seed: int = 0
    ) -> None:
        super().__init__(env)
        self.total_obs_dim = checks.check_count("n_features", n_features)
        self._featurizer = conversions.FourierFeaturizer(
            self.observation_space, n_features, checks.check_positive("bandwidth", bandwidth), seed
        )


def fitting_spec(env: Any, spec: Any) -> EnvSpec:
    """Returns the spec that was given, if it is for these spaces; or else a plain one."""
    if spec is None:
        return EnvSpec(env)
    if not isinstance(spec, EnvSpec):
        raise TypeError(f"env_spec must be an EnvSpec, got {spec!r}. Pass max_steps by name.")
    for name in ("observation_space", "action_space"):
        ours, theirs = getattr(spec, name), getattr(env, name)
        if ours is not theirs and ours != theirs:
            raise ValueError(
                f"env_spec has the {name} {ours}, but the batch has {theirs}. "
                "Make the spec from this batch, with its wrappers: EnvSpec(env)."
            )
    state_space = env.batch_layout.state_space if isinstance(env, BatchEnv) else spec.state_space
    if (state_space is None) != (spec.state_space is None):
        spec = copy.copy(spec)
        spec.state_space = state_space
    return spec


def _kind(space: spaces.Space) -> SpaceEnum:
    return next(kind for kind in SpaceEnum if isinstance(space, kind.value))
