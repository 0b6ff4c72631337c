"""The value networks that a learner gets unless it is given one."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, Self

import keras
import tensorflow as tf

from rollgrad._spaces import spaces
from rollgrad._tracing import protocols, variables
from rollgrad.env_spec import EnvSpec
from rollgrad.policies import JoinedCNN, PolicyLike, SmallCNN, image_network

_LEAST_WIDTH = 64
_FIRST, _LAST = "default_value_hidden_0", "default_value_hidden_1"


def make(
    spec: EnvSpec,
    policy: PolicyLike,
    seed: int | None,
    *,
    joins_images: bool = True,
    may_remember: bool = True,
) -> Any:
    """Returns a CNN for each image, else two tanh layers as wide as the policy's; then 1 output.

    For a recurrent policy, a GRU comes before the output.
    """
    is_recurrent = protocols.capabilities_of(protocols.for_spec(policy, spec)).is_recurrent
    spec = spec.for_critics()
    width = max([_LEAST_WIDTH, *(e.units for e in getattr(policy, "hidden_layers", ()))])
    features = example_features(spec)
    with contextlib.nullcontext() if seed is None else _seeded_initializers(seed):
        network = image_network.network_for(spec)
        body = [] if isinstance(network, JoinedCNN) and not joins_images else [network]
        if not isinstance(network, SmallCNN):
            body += [keras.layers.Dense(width, "tanh", name=name) for name in (_FIRST, _LAST)]
        layers = [keras.Input(features.shape[1:]), *filter(None, body)]
        if not (may_remember and is_recurrent):
            return keras.Sequential([*layers, keras.layers.Dense(1)])
        recurrent = RecurrentValueNetwork(keras.Sequential(layers), width)
        recurrent(features)
        return recurrent


def activation_of(network: Any) -> str | None:
    """Names that of the last hidden layer from `make`, if the network has one."""
    return next((layer.activation.__name__ for layer in _last_hidden(network)), None)


def set_activation(network: Any, name: str) -> None:
    """Changes that of the last hidden layer from `make`.

    The first keeps its tanh: with ReLU there, PPO never finds the goal of Acrobot-v1.
    """
    for layer in _last_hidden(network):
        layer.activation = keras.activations.get(name)


def _last_hidden(network: Any) -> list[Any]:
    return [layer for layer in variables.layers_in(network) if layer.name == _LAST]


@keras.saving.register_keras_serializable("rollgrad")
class RecurrentValueNetwork(keras.Model):
    """A value network with a GRU. Without a state, it takes the episode to have just begun."""

    def __init__(self, body: Any, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.body, self.cell, self.head = body, keras.layers.GRUCell(width), keras.layers.Dense(1)

    def initial_state(self, batch_size: Any) -> tf.Tensor:
        return tf.zeros((batch_size, self.cell.units), self.cell.compute_dtype)

    def get_values_and_state(self, features: tf.Tensor, state: tf.Tensor) -> tuple[Any, Any]:
        hidden, (state,) = self.cell(self.body(features), [state])
        return self.head(hidden), state

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return self.get_values_and_state(features, self.initial_state(tf.shape(features)[0]))[0]

    def get_config(self) -> dict[str, Any]:
        body = keras.saving.serialize_keras_object(self.body)
        return {**super().get_config(), "body": body, "width": self.cell.units}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        body = keras.saving.deserialize_keras_object(config["body"], custom_objects)
        return cls(**{**config, "body": body})


def example_features(spec: EnvSpec) -> tf.Tensor:
    return tf.cast(spec.convert_obs_gym_to_tf(spaces.example(spec.observation_space, 2)), "float32")


@contextlib.contextmanager
def _seeded_initializers(seed: int) -> Iterator[None]:
    # Keras draws each initializer's seed from Python's generator.
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)
