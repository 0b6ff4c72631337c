"""The base class of policies."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from rollgrad._agents import agent as agents
from rollgrad._agents import by_hand, whole
from rollgrad._agents.agent import Surroundings
from rollgrad._agents.by_hand import EnvInterface
from rollgrad._distributions import distributions
from rollgrad._spaces import spaces
from rollgrad._support import forks, trees
from rollgrad._tensorflow import keras_layers
from rollgrad._tracing import protocols
from rollgrad._tracing.protocols import Capabilities
from rollgrad.policies import own_classes

FORMAT_VERSION = 3

# What Keras adds to every config, though a subclass's constructor need not take it.
_KERAS_KEYS = ("name", "trainable", "dtype")
_CALLS = frozenset({"call", "__call__"})
_DISTS = frozenset({"get_dist", "get_dist_and_state"})
# Overriding these leaves the forward pass as it is.
_HARMLESS = frozenset(
    {"__init__", "__repr__", "__str__", "get_config", "from_config", "copy", "capabilities"}
)


class Policy(keras.Model):
    """A Keras model from features to a distribution over actions.

    A subclass defines `get_dist(features)`. A recurrent one defines `initial_state(batch_size)`
    and `get_dist_and_state(features, state)` instead.

    Attributes:
        CONTINUOUS: Whether actions have real-valued parts.
        DISCRETE: Whether they have choices.
        env_interface: The two spaces of its network, for `act`. `make_policy` sets it.
        inputs: The keys of a Dict observation that its features are made of; `None` for all.
    """

    CONTINUOUS = False
    DISCRETE = False
    env_interface: EnvInterface | None = None
    inputs: Sequence[str] | None = None
    _deterministic = False
    _surroundings_to_take: Surroundings | None = None  # Of an old file, once it is built.
    _action_tree: trees.Tree = None  # For the keys of a Dict of actions, where they are not text.
    _feature_shape: tuple[int, ...] | None = None
    # The nearest class whose forward pass is the one that its capabilities describe.
    _described: ClassVar[type | None] = None

    def __init_subclass__(cls, *, described: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if described:
            cls._described = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        keras_layers.check_keras_backend()
        forks.TENSORFLOW.claim()
        # Past keras.Model, which drops the arguments: a subclass would load with its defaults.
        named = {name: own_classes.encode(value) for name, value in kwargs.items()}
        policy: Self = keras.Layer.__new__(cls, *map(own_classes.encode, args), **named)
        # In a partial, where Keras does not look for layers to save.
        policy._set_untracked("_make_again", functools.partial(cls, *args, **kwargs))
        return policy

    def get_dist(self, features: Any) -> Any:
        """Returns a TensorFlow Probability distribution over one action for each row."""
        if self.is_recurrent:
            raise ValueError(
                "A recurrent policy needs its state: start from state = policy.initial_state(n), "
                "and call policy.step(features, state) at each step."
            )
        raise NotImplementedError(f"{type(self).__name__} must define get_dist(features).")

    def initial_state(self, batch_size: Any) -> Any:
        """Returns the state at an episode's start: a nest of `[batch_size, ...]` tensors."""
        return ()

    def get_dist_and_state(self, features: Any, state: Any) -> tuple[Any, Any]:
        """Returns the distribution for one step, and the state after it."""
        return self.get_dist(features), state

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy carries a state from step to step."""
        return type(self).initial_state is not Policy.initial_state

    @property
    def capabilities(self) -> Capabilities:
        """What it can do. A subclass that overrides `call` alone can only be called."""
        overridden = self._overridden_names()
        has_dist = bool(overridden & _DISTS) or not overridden & _CALLS
        return Capabilities(has_dist=has_dist, is_recurrent=self.is_recurrent)

    def __call__(self, features: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns `(action, log_prob, entropy)`. No gradient flows through the action."""
        return super().__call__(self.as_features(features), *args, **kwargs)

    def call(self, features: Any) -> Any:
        return self._choose(self.get_dist(features), features)

    def step(self, features: Any, state: Any) -> tuple[Any, tf.Tensor, tf.Tensor, Any]:
        """Returns `(action, log_prob, entropy, next_state)`: the call of a recurrent policy."""
        features = self.as_features(features)
        dist, state = self.get_dist_and_state(features, state)
        return (*self._choose(dist, features), state)

    def act(self, observations: Any, action_masks: Any = None, *, state: Any = None) -> Any:
        """Returns the environment's actions for a batch of its observations.

        It needs the spaces, which a loaded policy and one from `make_policy` know.

        Args:
            observations: A batch, or a list of single ones. A loaded policy takes raw ones.
            action_masks: `[B, choices]`, which choices are allowed, or `True` for all; by default
                as a Dict observation's `"action_mask"` says.
            state: For a policy that is recurrent or stacks frames: `initial_state(B)` at the
                episodes' start. It then returns the actions and the next state.
        """
        return by_hand.act(self, observations, action_masks, state=state)

    def log_prob(self, features: Any, actions: Any) -> tf.Tensor:
        """Returns the log-probability of one raw action for each row."""
        features = self.as_features(features)
        dist = self.get_dist(features)
        actions = trees.map_leaves(tf.stop_gradient, actions)
        try:
            return distributions.score(dist, actions, self._batch_rank(features))
        except tf.errors.InvalidArgumentError as error:
            shapes = trees.map_leaves(lambda leaf: leaf.shape.as_list(), actions)
            raise ValueError(
                f"Actions of shape {shapes} do not fit features of shape {features.shape} and "
                f"{dist}. Give one valid action for each row."
            ) from error

    def build(self, input_shape: Any) -> None:
        self.built = True  # A subclass's get_dist may call the model itself.
        features = tf.zeros((1, *input_shape[1:]))
        self.get_dist_and_state(features, self.initial_state(1))

    @property
    def deterministic(self) -> bool:
        """Whether the policy takes its most likely action in place of a sample."""
        return self._deterministic

    def set_deterministic(self, deterministic: bool) -> None:
        """Makes the policy take the mode (or, failing that, the mean), or sample again."""
        self._deterministic = bool(deterministic)

    @contextlib.contextmanager
    def evaluation_mode(self) -> Iterator[Self]:
        """Makes the policy deterministic inside a `with` block."""
        before = self._deterministic
        self.set_deterministic(True)
        try:
            yield self
        finally:
            self.set_deterministic(before)

    def copy(self) -> Self:
        """Returns an independent policy with equal weights and settings."""
        return self._copy()

    def get_deterministic_copy(self) -> Self:
        """Returns a deterministic policy with its own copy of the present weights."""
        copy = self._copy()
        copy.set_deterministic(True)
        return copy

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        parameters = inspect.signature(cls.__init__).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            config = {k: v for k, v in config.items() if k in parameters or k not in _KERAS_KEYS}
        config = {name: own_classes.decode(value) for name, value in config.items()}
        return super().from_config(config, custom_objects)

    def get_build_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "feature_shape": self._feature_shape,
            "deterministic": self._deterministic,
            "inputs": protocols.inputs_of(self),
            "frozen": [
                i
                for i, own in enumerate(keras_layers.own_trainable_weights(self))
                if not own.trainable
            ],
            "quantized": [
                [index, layer.quantization_mode]
                for index, layer in enumerate(keras_layers.inside(self))
                if layer.quantization_mode
            ],
            **whole.config_of(self),
        }

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.set_deterministic(config["deterministic"])
        if (inputs := config.get("inputs")) and tuple(inputs) != protocols.inputs_of(self):
            self._set_untracked("inputs", tuple(inputs))
        if config["feature_shape"] is not None:
            spaces.check_size(config["feature_shape"])
            self.build_for(config["feature_shape"])
        for index, own in enumerate(keras_layers.own_trainable_weights(self)):
            own.trainable = own.trainable and index not in config.get("frozen", ())
        layers = keras_layers.inside(self)
        for index, mode in config.get("quantized", ()):
            if not layers[index].quantization_mode:
                layers[index].quantize(mode)
        if surroundings := whole.surroundings_in(config) or self._surroundings_to_take:
            whole.attach(self, surroundings)

    def __reduce__(self) -> Any:
        """Keras pickles and copies a model as its file, which lacks a trained policy's agent."""
        with whole.saving(self, None):
            load, arguments = super().__reduce__()
        classes = {type(each).__name__: type(each) for each in (self, *keras_layers.inside(self))}
        # Keras finds a registered class by itself.
        own = {k: x for k, x in classes.items() if keras.saving.get_registered_name(x) == k}
        return _unpickle, (load, arguments, own, whole.state_of(self))

    def __setattr__(self, name: str, value: Any) -> None:
        is_container = isinstance(value, list | tuple | dict)
        parts = (value.values() if isinstance(value, dict) else value) if is_container else [value]
        if any(isinstance(part, tf.Variable) for part in parts):
            raise TypeError(
                f"{type(self).__name__}.{name} is a bare tf.Variable, which Keras 3 does not "
                f"track, so it would never be trained. Use self.{name} = self.add_weight(...)."
            )
        super().__setattr__(name, value)

    def _copy(self) -> Self:
        if type(self).get_config is not Policy.get_config:
            copy = type(self).from_config(self.get_config())
        else:
            make = self._make_again
            args, kwargs = tf.nest.map_structure(_clone_if_layer, (make.args, make.keywords))
            copy = type(self)(*args, **kwargs)
        with whole.saving(self, None):
            copy.build_from_config(self.get_build_config())
        whole.restore(copy, whole.state_of(self))
        layers = ([each, *keras_layers.inside(each)] for each in (self, copy))
        # What was done to a layer since it was made is in no config.
        for ours, theirs in zip(*layers, strict=False):
            if getattr(ours, "lora_enabled", False) and not theirs.lora_enabled:
                theirs.enable_lora(ours.lora_rank, ours.lora_alpha)
            if ours.trainable != theirs.trainable:
                theirs.trainable = ours.trainable
        copy.set_weights(self.get_weights())
        return copy

    def build_for(self, feature_shape: Any) -> None:
        """Makes the weights for features of this shape, without the batch's axis, if not yet."""
        if self._feature_shape is None:
            self._set_untracked("_feature_shape", tuple(feature_shape))
        if not self.built:
            with tf.init_scope():
                self.build((None, *feature_shape))

    def as_features(self, features: Any) -> tf.Tensor:
        """Returns a batch of features as a checked tensor, and builds the policy."""
        if agents.outside(self):
            return by_hand.for_features(self, features)[1]
        return self._as_own_features(features)

    def _as_own_features(self, features: Any) -> tf.Tensor:
        if not tf.is_tensor(features):
            features = spaces.narrow(np.asarray(features), np.float32, "An observation")
        features = tf.cast(features, np.float32)
        if features.shape.rank < 2:
            raise ValueError(
                f"A policy takes a batch of features, [B, ...], got shape {features.shape}. "
                "For one observation, pass obs[None]; for choices, spec.convert_obs_gym_to_tf(obs)."
            )
        if self._feature_shape is None:
            self.build_for(features.shape[1:])
        return features

    def _set_untracked(self, name: str, value: Any) -> None:
        """Sets what holds no weights, past Keras, which would wrap any container to track it."""
        object.__setattr__(self, name, value)

    def _overridden_names(self) -> set[str]:
        base, classes = self._described or Policy, type(self).__mro__
        return {
            name
            for owner in (self, *classes[: classes.index(base)])
            for name, value in vars(owner).items()
            # Keras puts wrappers of its own on each instance.
            if name not in _HARMLESS and not isinstance(value, whole.Forward)
            if (owner is not self or name in _DISTS or name in _CALLS)
            if (callable(value) or isinstance(value, property)) and hasattr(base, name)
        }

    def _batch_rank(self, features: tf.Tensor) -> int:
        if agents.outside(self):
            return by_hand.for_features(self, features)[2]
        return features.shape.rank - len(self._feature_shape or ())

    def _choose(self, dist: Any, features: tf.Tensor) -> tuple[Any, tf.Tensor, tf.Tensor]:
        action, log_prob = by_hand.choose(self, dist, features, self._batch_rank(features))
        return (
            trees.with_keys_of(self._action_tree, action),
            log_prob,
            distributions.entropy(dist, log_prob),
        )


def _unpickle(load: Any, arguments: Any, classes: dict[str, type], agent: whole.AgentState) -> Any:
    with keras.saving.custom_object_scope(classes):
        policy = load(*arguments)
    whole.restore(policy, agent)
    return policy


def _clone_if_layer(value: Any) -> Any:
    return type(value).from_config(value.get_config()) if isinstance(value, keras.Layer) else value
