"""Advantage actor-critic (Mnih et al., 2016)."""

import dataclasses
import math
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
class A2C:
    """One step on each collection, with generalised advantage estimates."""

    policy: PolicyLike
    _: dataclasses.KW_ONLY
    value_network: Any = option(None, "As for Critic.")
    optimizer: Any = option(
        "adam", "In Python, it may also be a Keras optimiser.", choices=("adam", "sgd", "rmsprop")
    )
    learning_rate: float = option(0.01, "The optimiser's.", above=0, replaced_by="optimizer")
    anneal: bool = option(
        True,
        "Lower that rate along a straight line, to 0 at the end of the run.",
        replaced_by="optimizer",
    )
    max_gradient_norm: float = option(
        1.0, "Scale a longer gradient down to this norm; inf never does.", above=0, at_most=math.inf
    )
    discount: float = option(0.99, "Of future rewards.", at_least=0, at_most=1)
    gae_lambda: float = option(0.95, "Of generalised advantage estimation.", at_least=0, at_most=1)
    whiten: bool = option(True, "Bring advantages to mean 0 and variance 1.")
    entropy_weight: Schedule = option(0.0, "The bonus for each step's entropy.")
    value_weight: float = option(0.5, "What the value network's loss is multiplied by.", above=0)

    wants_normalizer: ClassVar[bool] = True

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
        self._update = MinibatchUpdate(self._descent, _policy_loss, _critic_loss, is_pure=True)
        self.value_network, self.optimizer = self._critic.network, self._descent.optimizer
        self.variables = [*self._critic.variables, *self.optimizer.variables]

    def update(self, batch: EpisodeBatch, context: Context) -> dict[str, float]:
        """Takes the step, and returns its metrics."""
        self.build(batch.spec)
        done = context.share_done
        self._descent.set_learning_rate(self.learning_rate * (1 - done * self.anneal))
        estimates = self._critic.estimate(batch, self.discount, self.gae_lambda)
        metrics = self._update(
            minibatches(batch),
            advantages=estimates.advantages,
            targets=estimates.targets,
            whiten=self.whiten,
            entropy_weight=scheduled(self.entropy_weight, done) if self.entropy_weight else None,
            value_weight=self.value_weight,
        )
        del metrics["n_updates"]
        return {**metrics, "explained_variance": estimates.explained_variance}

    def finish(self) -> None:
        """Puts in any moving averages that the optimiser keeps."""
        self._descent.finish()


def _policy_loss(sample: Sample) -> tuple[tf.Tensor, dict[str, Any]]:
    bonus = 0.0 if sample.entropy_weight is None else sample.entropy_weight
    objective = objectives.REINFORCE(
        whiten=sample.whiten, entropy_weight=bonus, reduction="step_mean"
    )
    # The objectives take [T, N]: here, one column of steps.
    loss = objective(
        sample.log_probs[:, None], sample.advantages[:, None], entropies=sample.entropies[:, None]
    )
    log_ratios = sample.log_probs - sample.old_log_probs
    return loss, {"approximate_kl": tf.reduce_mean(tf.math.expm1(log_ratios) - log_ratios)}


def _critic_loss(sample: Sample) -> tuple[tf.Tensor, dict[str, Any]]:
    value_loss = objectives.value_loss(sample.values[:, None], sample.targets[:, None])
    return sample.value_weight * value_loss, {"value_loss": value_loss}
