"""What an environment written in TensorFlow provides."""

from typing import Any

import numpy as np
import tensorflow as tf


class NativeEnv:
    """The dynamics of a whole batch, as pure functions that XLA can compile.

    It holds no state and draws no random numbers in TensorFlow: all chance comes from each
    episode's own generator, so that a seed means what it does on the other backends.

    Define `step`, and `reset_from_noise` or `reset`. Only the former works inside `tf.function`.
    Where a subclass defines one alone, the other is not inherited. Either may also take
    `options=None`, for one dict of reset options.

    Attributes:
        observation_space: A Box or a Discrete.
        action_space: A Box or a Discrete.
        max_episode_steps: Where an episode is truncated, or `None`.
        noise_size: How many random numbers `step` gets for each episode.
        reset_noise_size: How many `reset_from_noise` gets.
    """

    observation_space: Any
    action_space: Any
    max_episode_steps: int | None = None
    noise_size: int = 0
    reset_noise_size: int = 0
    render_mode: str | None = None

    @property
    def is_pure(self) -> bool:
        """Whether it reads only variables, and attributes that are never changed in place.

        Its graphs are then not compared with it, and stepping by hand uses them too.
        """
        return False

    def reset(self, generator: np.random.Generator) -> Any:
        """Returns one episode's first state: a vector of numbers, drawn with NumPy."""
        raise NotImplementedError

    def reset_from_noise(self, noise: tf.Tensor) -> tf.Tensor:
        """Returns float32 `[B, state size]` first states.

        Args:
            noise: float32, `[B, reset_noise_size]`, uniform in 0..1.
        """
        raise NotImplementedError

    def observe(self, states: tf.Tensor) -> tf.Tensor:
        """Returns the observations of float32 `[B, state size]` states; by default, themselves."""
        return states

    def step(self, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> tuple[Any, ...]:
        """Returns the next states, `[B]` rewards, and `[B]` flags that say which have terminated.

        A fourth result, if any, is the steps' info: a dict of `[B, ...]` numbers or flags.

        Args:
            states: float32, `[B, state size]`.
            actions: `[B, ...]`, in the action space.
            noise: float32, `[B, noise_size]`, uniform in 0..1.
        """
        raise NotImplementedError
