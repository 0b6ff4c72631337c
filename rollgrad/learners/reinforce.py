"""REINFORCE (Williams, 1992), or one step down any loss of a collection."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from rollgrad.env_spec import EnvSpec
from rollgrad.learners import (
    Context,
    Critic,
    CriticFit,
    Descent,
    Schedule,
    check_settings,
    minibatches,
    reinforce_loss,
    scheduled,
)
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import EpisodeBatch, PackedTrajectories, Trajectories


@dataclasses.dataclass(eq=False)
class Reinforce:
    """One step on each collection, which weighs each action by its discounted reward-to-go.

    The other settings mean what those of `PPO` do.

    Attributes:
        baseline: `"leave_one_out"`, `"mean"` or `"none"`, as in `objectives.REINFORCE`; or
            `"value"`, a value network that is fitted after each step, with an Adam of its own. The
            policy's step is the same in all else. Only `"value"` can bootstrap cut fragments.
        value_learning_rate: Of that Adam.
        gae_lambda: With `"value"`: below 1, generalised advantage estimates weigh the actions.
        loss_fn: Your own loss, in place of `discount`, `baseline` and `entropy_weight`: a function
            from what the collector returns to a scalar. It runs eagerly.
    """

    policy: PolicyLike
    _: dataclasses.KW_ONLY
    optimizer: Any = "adam"
    learning_rate: float = 0.01
    anneal: bool = True
    max_gradient_norm: float = 1.0
    discount: float = 0.99
    baseline: str = "leave_one_out"
    entropy_weight: Schedule = 0.0
    value_network: Any = None
    value_learning_rate: float = 0.003
    gae_lambda: float = 1.0
    loss_fn: Callable[[Trajectories], Any] | None = None

    needs_tape: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_settings(self)
        of_values = ["value_network", "value_learning_rate", "gae_lambda"]
        idle = [] if self.baseline == "value" else [*of_values]
        idle += [] if self.loss_fn is None else ["discount", "baseline", "entropy_weight"]
        for name in idle:
            if getattr(self, name) != getattr(Reinforce, name):
                cause = (
                    'needs baseline="value"' if name in of_values else "does not apply to a loss_fn"
                )
                raise ValueError(f"{name} {cause}.")
        self.variables: list[Any] = []

    @property
    def needs_observations(self) -> bool:
        """Whether it reads them, as a value network does."""
        return self.baseline == "value"

    def build(self, spec: EnvSpec, seed: int | None = None) -> None:
        """Makes the optimiser's variables and any value network, unless they are there."""
        if self.variables:
            return
        self._descent = Descent(
            self.policy, optimizer=self.optimizer, max_gradient_norm=self.max_gradient_norm
        )
        self.optimizer, of_critic = self._descent.optimizer, []
        if self.baseline == "value":
            self._critic = Critic(self.policy, spec, self.value_network, seed=seed)
            self._fit = CriticFit(self._critic)
            self.value_network, of_critic = self._critic.network, self._fit.variables
        self.variables = [*of_critic, *self.optimizer.variables]

    def update(self, batch: EpisodeBatch, context: Context) -> dict[str, float]:
        """Takes the step, and returns its metrics."""
        self.build(batch.spec)
        done = context.share_done
        self._descent.set_learning_rate(self.learning_rate * (1 - done * self.anneal))
        bonus, tape, collected = (
            scheduled(self.entropy_weight, done),
            context.tape,
            context.collected,
        )
        if tape is None or collected is None or collected.batch is not batch:
            with tf.GradientTape() as tape:
                scores = minibatches(batch)[0].score(self.policy)
            collected = PackedTrajectories(batch, *scores, None, None)
        if self.baseline == "value":
            return self._step_with_values(collected, tape, bonus, context)
        with tape:
            if self.loss_fn is not None:
                loss = self.loss_fn(collected.padded())
            else:
                options = {"baseline": self.baseline, "entropy_weight": bonus}
                loss = reinforce_loss(self.discount, **options)(collected)
        return self._descent.step(tape, loss, batch)

    def finish(self) -> None:
        """Puts in any moving averages that the optimiser keeps."""
        self._descent.finish()

    def _step_with_values(
        self, collected: PackedTrajectories, tape: tf.GradientTape, bonus: float, context: Context
    ) -> dict[str, float]:
        batch = collected.batch
        # As with the other baselines, nothing counts after a truncation.
        estimates = self._critic.estimate(
            batch, self.discount, self.gae_lambda, bootstraps=batch.cut
        )
        count = len(np.unique(batch.slots)) if batch.has_fragments else len(batch)
        with tape:
            gains = collected.log_probs * estimates.advantages
            loss = -tf.reduce_sum(gains + bonus * collected.entropies if bonus else gains) / count
        metrics = self._descent.step(tape, loss, batch)
        fitted = self._fit(batch, estimates, self.value_learning_rate, generator=context.generator)
        return {**metrics, **fitted}
