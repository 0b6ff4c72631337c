"""Proximal policy optimisation (Schulman et al., 2017)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from rollgrad import objectives
from rollgrad.env_spec import EnvSpec
from rollgrad.learners import (
    Context,
    Critic,
    Descent,
    MinibatchUpdate,
    Sample,
    Schedule,
    check_settings,
    minibatches,
    option,
    scheduled,
)
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import EpisodeBatch


@dataclasses.dataclass(eq=False)
class PPO:
    """Several passes of clipped steps on minibatches, with generalised advantage estimates."""

    policy: PolicyLike
    _: dataclasses.KW_ONLY
    value_network: Any = option(None, "As for Critic.")
    optimizer: Any = option(
        "adam", "In Python, it may also be a Keras optimiser.", choices=("adam", "sgd", "rmsprop")
    )
    learning_rate: float = option(0.001, "The optimiser's.", above=0, replaced_by="optimizer")
    anneal: bool = option(
        True,
        "Lower that rate along a straight line, to 0 at the end of the run.",
        replaced_by="optimizer",
    )
    max_gradient_norm: float = option(
        0.5, "Scale a longer gradient down to this norm; inf never does.", above=0, at_most=math.inf
    )
    discount: float = option(0.99, "Of future rewards.", at_least=0, at_most=1)
    gae_lambda: float = option(0.95, "Of generalised advantage estimation.", at_least=0, at_most=1)
    whiten: bool = option(True, "Bring advantages to mean 0 and variance 1.")
    clip: Schedule = option(0.2, "How far a probability ratio may move from 1.", above=0)
    entropy_weight: Schedule = option(0.0, "The bonus for each step's entropy.")
    value_weight: float = option(0.5, "What the value network's loss is multiplied by.", above=0)
    epochs: int = option(10, "Passes over each collection.", at_least=1)
    minibatch_size: int = option(
        256,
        "The most steps in each update. A recurrent policy gets whole episodes or fragments that "
        "add up to about this many.",
        at_least=1,
    )
    target_kl: float | None = option(
        None,
        "End the passes at the first minibatch whose approximate KL divergence from the policy "
        "that acted is above this, without its step.",
        above=0,
    )
    extra_loss: Callable[[Sample], tf.Tensor] | None = option(
        None,
        "From each minibatch's Sample, which also has advantages and targets, to a scalar that is "
        "added to the loss. It is compiled with the rest.",
    )

    steps_per_iteration: ClassVar[int] = 2048
    wants_segments: ClassVar[bool] = True
    wants_normalizer: ClassVar[bool] = True
    wants_value_activation: ClassVar[str] = "relu"

    @staticmethod
    def wants_std(n_dimensions: int) -> float:
        """Returns the first standard deviation: the noise of many dimensions adds up."""
        return min(max(2.7 / n_dimensions, 0.45), 1.0)

    def __post_init__(self) -> None:
        check_settings(self)
        self.variables: list[Any] = []

    def build(self, spec: EnvSpec, seed: int | None = None) -> None:
        """Makes the value network and the optimiser's variables, unless they are there."""
        if self.variables:
            return
        self._critic = Critic(self.policy, spec, self.value_network, seed=seed)
        self._descent = Descent(
            self.policy,
            self._critic,
            optimizer=self.optimizer,
            max_gradient_norm=self.max_gradient_norm,
        )
        # A pure loss is traced once, so any number that changes must come through its sample.
        self._update = MinibatchUpdate(
            self._descent, self._policy_loss, _critic_loss, is_pure=self.extra_loss is None
        )
        self.value_network, self.optimizer = self._critic.network, self._descent.optimizer
        self.variables = [*self._critic.variables, *self.optimizer.variables]

    def update(self, batch: EpisodeBatch, context: Context) -> dict[str, float]:
        """Takes the passes over one collection, and returns their metrics."""
        self.build(batch.spec)
        done = context.share_done
        self._descent.set_learning_rate(self.learning_rate * (1 - done * self.anneal))
        learning_rate, clip = self._descent.learning_rate, scheduled(self.clip, done)
        if clip < 0:
            raise ValueError(
                f"At {done:.3g} of the run the clip is {clip:g}; it must be at least 0."
            )
        estimates = self._critic.estimate(batch, self.discount, self.gae_lambda)
        metrics = self._update(
            minibatches(
                batch,
                self.policy,
                self._critic,
                size=self.minibatch_size,
                epochs=self.epochs,
                generator=context.generator,
            ),
            advantages=estimates.advantages,
            targets=estimates.targets,
            whiten=self.whiten,
            clip=clip,
            # Without a bonus, the entropy needs no gradient.
            entropy_weight=scheduled(self.entropy_weight, done) if self.entropy_weight else None,
            value_weight=self.value_weight,
            target_kl=self.target_kl,
        )
        explained = estimates.explained_variance
        return {**metrics, "explained_variance": explained, "learning_rate": learning_rate}

    def finish(self) -> None:
        """Puts in any moving averages that the optimiser keeps."""
        self._descent.finish()

    def _policy_loss(self, sample: Sample) -> tuple[tf.Tensor, dict[str, Any]]:
        bonus = 0.0 if sample.entropy_weight is None else sample.entropy_weight
        objective = objectives.PPO(clip=sample.clip, entropy_weight=bonus, whiten=sample.whiten)
        # The objectives take [T, N]: here, one column of steps.
        scores = (x[:, None] for x in (sample.log_probs, sample.old_log_probs, sample.advantages))
        loss = objective(*scores, entropies=sample.entropies[:, None])
        log_ratios = sample.log_probs - sample.old_log_probs
        changes = tf.math.expm1(log_ratios)
        metrics = {
            "approximate_kl": tf.reduce_mean(changes - log_ratios),
            "clip_fraction": tf.reduce_mean(tf.cast(tf.abs(changes) > sample.clip, tf.float32)),
        }
        if sample.stds.shape[1]:
            metrics["policy_std"] = tf.reduce_mean(sample.stds)
        if self.extra_loss is not None:
            metrics["extra_loss"] = tf.cast(self.extra_loss(sample), tf.float32)
            loss += metrics["extra_loss"]
        if sample.target_kl is not None:
            metrics["stop"] = metrics["approximate_kl"] > sample.target_kl
        return loss, metrics


def _critic_loss(sample: Sample) -> tuple[tf.Tensor, dict[str, Any]]:
    value_loss = objectives.value_loss(sample.values[:, None], sample.targets[:, None])
    return sample.value_weight * value_loss, {"value_loss": value_loss}
