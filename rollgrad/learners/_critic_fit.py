"""Fitting a critic by itself, for a learner that moves the policy in another way."""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._records.records import EpisodeBatch
from rollgrad.learners._critic import Critic, Estimates
from rollgrad.learners._minibatch_update import MinibatchUpdate
from rollgrad.learners._minibatches import minibatches
from rollgrad.learners._sample_loss import Sample
from rollgrad.learners.descent import Descent


class CriticFit:
    """Least squares on minibatches. It leaves alone any weights that the policy shares.

    Attributes:
        optimizer: The Keras optimiser that `Descent` makes of the one given.
    """

    def __init__(self, critic: Critic, optimizer: Any = "adam") -> None:
        self._critic, self._descent = critic, Descent(None, critic, optimizer=optimizer)
        self._update = MinibatchUpdate(self._descent, _squared_error, is_pure=True)
        self.optimizer = self._descent.optimizer

    @property
    def variables(self) -> list[Any]:
        """The critic's and the optimiser's, for a checkpoint."""
        return self._descent.variables

    def __call__(
        self,
        batch: EpisodeBatch,
        estimates: Estimates,
        learning_rate: float = 0.001,
        *,
        epochs: int = 5,
        minibatch_size: int = 256,
        generator: np.random.Generator | None = None,
    ) -> dict[str, float]:
        """Moves the values towards the targets. Returns `value_loss` and `explained_variance`."""
        self._descent.set_learning_rate(learning_rate)
        parts = minibatches(
            batch, self._critic, size=minibatch_size, epochs=epochs, generator=generator
        )
        loss = self._update(parts, targets=estimates.targets)["loss"]
        return {"value_loss": loss, "explained_variance": estimates.explained_variance}


def _squared_error(sample: Sample) -> tuple[tf.Tensor, dict[str, Any]]:
    return 0.5 * tf.reduce_mean(tf.square(sample.values - sample.targets)), {}
