"""Small convolutional networks, for images alone and among other observations."""

import contextvars
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from rollgrad._spaces import conversions, spaces
from rollgrad._support import trees

# (filters, kernel size, stride). The large stack is that of Mnih et al. (2015).
_LARGE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((16, 3, 2), (32, 3, 2))
_LEAST_LARGE_SIDE = 36
_CHANNELS_LAST = "channels_last"  # Whatever Keras's setting is: the images are brought to it.

# Whether a new `SmallCNN` looks for the channels of stacked frames, or takes them to come last. It
# is a context's setting, since a policy that is being loaded may make one in its own constructor.
finding_stacked_channels = contextvars.ContextVar("finding_stacked_channels", default=True)


@keras.saving.register_keras_serializable("rollgrad")
class SmallCNN(keras.Model):
    """Maps images to vectors; pass it as a policy's `network`.

    It takes `[B, H, W]`, `[B, H, W, C]` or, if the first axis is the shortest, `[B, C, H, W]`.
    Further axes in front, such as those of `FrameStack`, are joined with the channels.

    Args:
        output_size: The length of the vectors.
        pixel_scale: What pixels are multiplied by first.
    """

    def __init__(self, output_size: int = 256, pixel_scale: float = 1 / 255, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_size = output_size
        self.pixel_scale = self._unadapted_scale = pixel_scale
        self._finds_stacked_channels = finding_stacked_channels.get()

    @classmethod
    def for_space(cls, space: Any) -> Self:
        """Returns one that scales the pixels of an observation space to at most 1."""
        network = cls(pixel_scale=1 / 255 if space.dtype == np.uint8 else 1.0)
        network.pixel_scale = 1 / (spaces.top_of_pixels(space) or 1)
        return network

    def build(self, input_shape: Any) -> None:
        self._image_shape = tf.TensorShape(input_shape[1:])
        self.stack = keras.Sequential()
        self._fill_stack()

    def call(self, images: Any) -> tf.Tensor:
        return self.stack(self._channels_last(images) * self.pixel_scale)

    def stop_adapting(self) -> None:
        """Scales pixels by their dtype alone, and takes the channels of stacked frames as last."""
        self.pixel_scale = self._unadapted_scale
        self._finds_stacked_channels = False
        if self.built and self._stack_input() != self.stack.input_shape[1:]:
            while self.stack.layers:
                self.stack.pop(rebuild=False)
            self.stack.pop(rebuild=False)  # Its input layer, which `layers` hides.
            self._fill_stack()

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "output_size": self.output_size,
            "pixel_scale": self.pixel_scale,
            "finds_stacked_channels": self._finds_stacked_channels,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        finds_stacked_channels = config.pop("finds_stacked_channels", False)
        network: Self = cls(**config)
        network._finds_stacked_channels = finds_stacked_channels
        return network

    def _stack_input(self) -> tuple[int, ...]:
        return tuple(self._channels_last(tf.zeros((0, *self._image_shape))).shape[1:])

    def _fill_stack(self) -> None:
        shape = self._stack_input()
        is_large = min(shape[:2]) >= _LEAST_LARGE_SIDE
        padding = "valid" if is_large else "same"
        convolutions = [
            keras.layers.Conv2D(*sizes, padding, _CHANNELS_LAST, activation="relu")
            for sizes in (_LARGE if is_large else _SMALL)
        ]
        dense = keras.layers.Dense(self.output_size, activation="relu")
        for layer in (*convolutions, keras.layers.Flatten(_CHANNELS_LAST), dense):
            self.stack.add(layer, rebuild=False)
        self.stack.build((None, *shape))

    def _channels_last(self, images: tf.Tensor) -> tf.Tensor:
        shape = tuple(images.shape[1:])
        if len(shape) < 2:
            raise ValueError(f"SmallCNN takes images of 2 or more axes, got shape {shape}.")
        if len(shape) == 2:
            return images[..., None]
        may_come_first = len(shape) == 3 or self._finds_stacked_channels
        come_first = may_come_first and shape[-3] < min(shape[-2:])
        if len(shape) == 3 and not come_first:
            return images
        height = len(shape) - (1 if come_first else 2)  # Its axis, counting the batch's.
        others = [axis for axis in range(1, len(shape) + 1) if axis not in (height, height + 1)]
        sides, n_channels = shape[height - 1 : height + 1], math.prod(shape[i - 1] for i in others)
        moved = tf.transpose(images, (0, height, height + 1, *others))
        return tf.reshape(moved, (tf.shape(images)[0], *sides, n_channels))


@keras.saving.register_keras_serializable("rollgrad")
class JoinedCNN(keras.Model):
    """Takes the flat features of a Dict or Tuple, and gives each image among them a `SmallCNN`.

    Its output is the other features as they are, with each image's vector in the image's place.

    Args:
        images: For each, the column where it starts, its shape and its `pixel_scale`.
    """

    def __init__(self, images: Sequence[tuple[int, Sequence[int], float]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._images = tuple((int(start), tuple(shape), scale) for start, shape, scale in images)
        self.networks = [SmallCNN(pixel_scale=scale) for *_, scale in self._images]

    @classmethod
    def for_space(cls, space: Any) -> Self:
        """Returns one for the features of an observation space."""
        leaves = trees.leaves(spaces.as_tree(space))
        starts = itertools.accumulate(map(spaces.flat_size, leaves), initial=0)
        return cls(
            [
                (start, leaf.shape, 1 / (spaces.top_of_pixels(leaf) or 1))
                for leaf, start in zip(leaves, starts, strict=False)
                if spaces.is_image(leaf)
            ]
        )

    def build(self, input_shape: Any) -> None:
        for network, (_, shape, _) in zip(self.networks, self._images, strict=True):
            network.build((None, *shape))

    def call(self, features: Any) -> tf.Tensor:
        parts, end = [], 0
        for network, (start, shape, _) in zip(self.networks, self._images, strict=True):
            parts.append(features[:, end:start])
            end = start + math.prod(shape)
            parts.append(network(tf.reshape(features[:, start:end], (-1, *shape))))
        parts.append(features[:, end:])
        return tf.concat([part for part in parts if part.shape[1]], axis=1)

    def get_config(self) -> dict[str, Any]:
        images = [[start, list(shape), scale] for start, shape, scale in self._images]
        return {**super().get_config(), "images": images}


def network_for(spec: Any) -> SmallCNN | JoinedCNN | None:
    """Returns the network for the images among an `EnvSpec`'s features, if there are any."""
    space = spec.feature_space
    if spec.convert_obs_gym_to_tf(spaces.example(space, 1)).shape.rank > 2:
        return SmallCNN.for_space(space)
    has_image = any(map(spaces.is_image, trees.leaves(spaces.as_tree(space))))
    is_plain = type(spec.numpy_conversions().featurize) is conversions.Featurizer
    return JoinedCNN.for_space(space) if has_image and is_plain else None
