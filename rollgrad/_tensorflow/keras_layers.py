"""What Keras keeps inside a layer."""

from typing import Any

import keras

# The starts of the names of Keras's and TensorFlow's lists of what an object also holds elsewhere.
BOOKKEEPING = ("_layers", "_trainable_variables", "_non_trainable_variables", "_self_", "_tracked")
# These attributes change in ordinary use and decide nothing, or repeat other ones.
VOLATILE = frozenset(
    {"_called", "_losses", "_loss_ids", "_inbound_nodes", "_outbound_nodes"}
    | {"_parent_path", "_nodes", "_nodes_by_depth", "_operations_by_depth"}
)


def inside(layer: keras.Layer) -> list[Any]:
    """Returns the layers that a layer holds at any depth, in the order that saved files rely on."""
    return layer._flatten_layers(include_self=False)


def own_trainable_weights(layer: keras.Layer) -> list[Any]:
    """Returns those that it made as trainable, frozen since or not, without its layers' weights."""
    return layer._trainable_variables


def check_keras_backend() -> None:
    if (backend := keras.config.backend()) != "tensorflow":
        raise RuntimeError(
            f"Keras runs on {backend} here, but rollgrad needs its tensorflow backend. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported."
        )
