"""What the built-in policies share: the network from features to a head's outputs."""

import inspect
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from rollgrad._agents import by_hand, old_normalizers
from rollgrad._agents.by_hand import EnvInterface
from rollgrad._distributions import heads
from rollgrad._files import files
from rollgrad._spaces import space_config, spaces
from rollgrad._support import checks
from rollgrad._tensorflow import keras_layers
from rollgrad._tracing import dense, protocols, variables
from rollgrad._tracing.protocols import Capabilities
from rollgrad.policies.base import FORMAT_VERSION, Policy
from rollgrad.policies.image_network import JoinedCNN, SmallCNN

_MAX_HIDDEN_LAYERS = 1000
_CELLS = {"lstm": keras.layers.LSTMCell, "gru": keras.layers.GRUCell}


class NetworkPolicy(Policy, described=True):
    """Features pass through `network`, the hidden layers, the recurrent cell and an output layer.

    Args:
        output_size: The number of outputs that the head reads.
        layer_arguments: For the output `Dense` layer.
        hidden_sizes: The widths of the hidden layers. Without any, the policy is linear.
        activation: Of the hidden layers.
        network: Any Keras model, applied first.
        recurrent: `"lstm"` or `"gru"`, for a policy with memory.
        recurrent_size: The width of the recurrent cell.
    """

    def __init__(
        self,
        output_size: int,
        layer_arguments: Mapping[str, Any] | None = None,
        *,
        hidden_sizes: Sequence[int] = (),
        activation: Any = "tanh",
        network: Any = None,
        recurrent: str | None = None,
        recurrent_size: int = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        checks.check_choice("recurrent", recurrent, (None, *_CELLS))
        if not np.iterable(hidden_sizes):
            raise TypeError(f"hidden_sizes must be a sequence, such as ({hidden_sizes},).")
        if network is not None and not isinstance(network, keras.Layer):
            raise TypeError(f"network must be a Keras model or layer, got {network!r}.")
        self.action_space_size = checks.check_count("action_space_size", output_size)
        sizes = [checks.check_count("Each of hidden_sizes", size) for size in hidden_sizes]
        if len(sizes) > _MAX_HIDDEN_LAYERS:
            raise ValueError(f"The limit is {_MAX_HIDDEN_LAYERS} hidden layers, got {len(sizes)}.")
        self.autocast = False  # Keras would round raw features before an agent normalises them.
        self.network = network
        self.hidden_layers = [keras.layers.Dense(size, activation) for size in sizes]
        recurrent_size = checks.check_count("recurrent_size", recurrent_size)
        self.cell = None if recurrent is None else _CELLS[recurrent](recurrent_size)
        self.output_layer = keras.layers.Dense(self.action_space_size, **(layer_arguments or {}))
        arguments = {
            "layer_arguments": dict(layer_arguments or {}),
            "hidden_sizes": sizes,
            # A file must not ask for a function that no layer uses.
            "activation": activation if sizes or not callable(activation) else "tanh",
            "recurrent": recurrent,
            "recurrent_size": recurrent_size,
        }
        self._set_untracked("_arguments", arguments)

    @property
    def capabilities(self) -> Capabilities:
        """NumPy can stand in for it only while no subclass has changed its forward pass."""
        if self._overridden_names():
            return super().capabilities
        layers = keras_layers.inside(self)
        has_known_layers = self.network is None or type(self.network) in (SmallCNN, JoinedCNN)
        return Capabilities(
            is_recurrent=self.is_recurrent,
            is_pure=has_known_layers and all(map(variables.is_stock, layers)),
            choice_dtype="int64",
            in_numpy=self._in_numpy,
        )

    @property
    def is_recurrent(self) -> bool:
        return self.cell is not None

    def initial_state(self, batch_size: Any) -> Any:
        if self.cell is None:
            return ()
        sizes = tf.nest.flatten(self.cell.state_size)
        return tuple(tf.zeros((batch_size, size), self.cell.compute_dtype) for size in sizes)

    def get_dist(self, features: Any) -> Any:
        """Takes `[B, ...]` or `[T, N, ...]`. A recurrent policy takes the latter, and unrolls."""
        features = self.as_features(features)
        batch_rank = self._batch_rank(features)
        if self.is_recurrent and batch_rank != 2:
            return super().get_dist(features)
        if batch_rank == 1:
            return self._distribution(self._outputs(features, ())[0])
        encoded = self._encode(tf.reshape(features, (-1, *features.shape[batch_rank:])))
        shape = tf.concat([tf.shape(features)[:batch_rank], encoded.shape[1:]], 0)
        encoded = tf.reshape(encoded, shape)
        return self._distribution(self._decode(self._unroll(encoded)))

    def get_dist_and_state(self, features: Any, state: Any) -> tuple[Any, Any]:
        if not self.is_recurrent:
            return self.get_dist(features), state
        outputs, state = self._outputs(self.as_features(features), state)
        return self._distribution(outputs), state

    def build(self, input_shape: Any) -> None:
        if self._feature_shape is None:
            self._set_untracked("_feature_shape", tuple(input_shape[1:]))
        self._outputs(tf.zeros((1, *input_shape[1:])), self.initial_state(1))

    def drop_network(self) -> None:
        """Becomes the same policy without its `network`, with new weights."""
        plain = type(self).from_config({**self.get_config(), "network": None})
        plain.build_from_config(self.get_build_config())
        # Keras lets no built layer change its parts. The routines are bound to their own layer.
        self.__dict__.update({k: v for k, v in vars(plain).items() if not inspect.isroutine(v)})

    def get_config(self) -> dict[str, Any]:
        interface = self.env_interface
        stored_spaces = interface and list(map(space_config.to_config, vars(interface).values()))
        arguments = {**self._arguments, "network": self.network}
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "trainable": self.trainable,
            # As text, because Keras would read a Dict space's keys as its own config.
            "spaces": json.dumps(stored_spaces),
            **{key: keras.saving.serialize_keras_object(value) for key, value in arguments.items()},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        version = config.pop("format_version", FORMAT_VERSION)
        files.check_version("This policy", version, FORMAT_VERSION)
        stored_spaces = json.loads(config.pop("spaces", "null"))
        normalizations = json.loads(config.pop("normalizations", "[]"))
        for key in ("network", "layer_arguments", "activation"):
            if key in config:
                config[key] = keras.saving.deserialize_keras_object(config[key], custom_objects)
        policy = cls(**config)
        if stored_spaces:
            observed, acted = map(space_config.from_config, stored_spaces)
            policy.env_interface = EnvInterface(observed, acted)
            if normalizations:
                old = old_normalizers.surroundings_of(observed, acted, normalizations)
                policy._set_untracked("_surroundings_to_take", old)
        return policy

    def _distribution(self, outputs: tf.Tensor) -> Any:
        """Returns the head's distribution."""
        raise NotImplementedError

    def _numpy_head(self) -> tuple[heads.Head, list[slice | np.ndarray], float]:
        """Returns the same head, and the `parameters` and `temperature` of a `DenseEngine`."""
        raise NotImplementedError

    def _in_numpy(self) -> tuple[dense.DenseEngine, heads.Head] | None:
        if self.network is not None or self.is_recurrent:
            return None
        layers = []
        for layer in (*self.hidden_layers, self.output_layer):
            if type(layer) is not keras.layers.Dense or layer.dtype_policy.name != "float32":
                return None
            name = getattr(layer.activation, "__name__", None)
            is_known = name in dense.ACTIVATIONS and layer.activation is keras.activations.get(name)
            if not (is_known and layer.built):
                return None
            bias = layer.bias.numpy() if layer.use_bias else None
            layers.append(dense.DenseLayer(layer.kernel.numpy(), bias, str(name)))
        head, parameters, temperature = self._numpy_head()
        return dense.DenseEngine(tuple(layers), parameters, temperature), head

    def _as_own_features(self, features: Any) -> tf.Tensor:
        """Also takes raw observations, if it knows their space."""
        if self.env_interface is not None:
            seen = spaces.narrowed(self.env_interface.observation_space, protocols.inputs_of(self))
            features = by_hand.as_features(seen, features)
        features = super()._as_own_features(features)
        expected = self._feature_shape or ()
        if features.shape.rank <= len(expected) or features.shape[-len(expected) :] != expected:
            raise ValueError(
                f"This policy was built for a batch of features of shape {expected}, got "
                f"{features.shape}. Use the environment, wrappers and spec that it was built for."
            )
        return features

    def _outputs(self, features: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        """Takes one step of `[B, ...]` features."""
        values = self._encode(features)
        if self.cell is not None:
            values, state = self._cell_step(values, state)
        return self._decode(values), state

    def _encode(self, features: tf.Tensor) -> tf.Tensor:
        values = features if self.network is None else self.network(features, training=False)
        if values.shape.rank != 2:
            values = tf.reshape(values, (-1, math.prod(values.shape[1:])))
        for layer in self.hidden_layers:
            values = layer(values)
        return values

    def _unroll(self, sequence: tf.Tensor) -> tf.Tensor:
        """Runs the cell, if there is one, over `[T, N, size]` from the initial state."""
        if self.cell is None:
            return sequence
        state = self.initial_state(tf.shape(sequence)[1])
        return tf.scan(
            lambda before, values: self._cell_step(values, before[1]), sequence, (state[0], state)
        )[0]

    def _cell_step(self, values: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        assert self.cell is not None
        values, state = self.cell(values, list(state), training=False)
        return values, tuple(state)

    def _decode(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.output_layer(values), tf.float32)
