"""Group relative policy optimisation (Shao et al., 2024), without the paper's biases."""

import dataclasses
import math
import os
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from rollgrad import objectives
from rollgrad.env_spec import EnvSpec
from rollgrad.learners import (
    Context,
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
from rollgrad.trajectory_collector import EpisodeBatch, score_trajectories

_KL_WEIGHT = 0.04


@dataclasses.dataclass(eq=False)
class GRPO:
    """PPO's clipped passes without a critic: each episode is compared with others of its start.

    By default, the gradient at the weights that acted is unbiased for the undiscounted return less
    `kl_weight` times the divergence of whole episodes from the reference.
    """

    policy: PolicyLike
    group_size: int = option(8, "The episodes from each start.", at_least=2)
    reference: str | PolicyLike | None = option(
        None,
        "A run's folder, a snapshot or a policy's file to stay near; by default init_from. In "
        "Python, it may also be a policy.",
    )
    kl_weight: float | None = option(
        None,
        "The cost of an episode's KL divergence from the reference; 0.04 if there is one.",
        at_least=0,
    )
    scale_by_spread: bool = option(
        False,
        "Standardise the returns inside each group, as the paper does. That is biased towards "
        "starts whose returns vary little.",
    )
    _: dataclasses.KW_ONLY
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
    clip: Schedule = option(0.2, "How far a probability ratio may move from 1.", above=0)
    entropy_weight: Schedule = option(0.0, "The bonus for each step's entropy.")
    epochs: int = option(4, "Passes over each collection.", at_least=1)
    minibatch_size: int = option(
        256,
        "The most steps in each update. A recurrent policy gets whole episodes or fragments that "
        "add up to about this many.",
        at_least=1,
    )

    steps_per_iteration: ClassVar[int] = 2048
    needs_whole_episodes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_settings(self)
        if self.reference is self.policy:
            raise ValueError("The reference must stay as it is: pass policy.copy(), not policy.")
        self.variables: list[Any] = []

    @property
    def wants_reference(self) -> bool:
        """Whether `train` is to make a policy of `reference`, or else of `init_from`."""
        return self.reference is not None or self.kl_weight != 0

    def build(self, spec: EnvSpec, seed: int | None = None) -> None:
        """Makes the optimiser's variables, unless they are there."""
        if self.kl_weight and self.reference is None:
            raise ValueError("kl_weight needs a policy to stay near: give reference or init_from.")
        if isinstance(self.reference, str | os.PathLike):
            raise TypeError("Outside train, reference must be a policy: pass load_policy(path).")
        if self.variables:
            return
        self._descent = Descent(
            self.policy, optimizer=self.optimizer, max_gradient_norm=self.max_gradient_norm
        )
        self._update = MinibatchUpdate(self._descent, _loss, is_pure=True)
        self.optimizer = self._descent.optimizer
        self.variables = [*self.optimizer.variables]

    def update(self, batch: EpisodeBatch, context: Context) -> dict[str, float]:
        """Takes the passes over one collection, and returns their metrics."""
        self.build(batch.spec)
        if batch.groups is None:
            raise ValueError(
                f"GRPO needs whole episodes, collected with group_size={self.group_size}."
            )
        done = context.share_done
        self._descent.set_learning_rate(self.learning_rate * (1 - done * self.anneal))
        learning_rate, clip = self._descent.learning_rate, scheduled(self.clip, done)
        if clip < 0:
            raise ValueError(
                f"At {done:.3g} of the run the clip is {clip:g}; it must be at least 0."
            )
        advantages, of_reference = self._advantages(batch)
        metrics = self._update(
            minibatches(
                batch,
                self.policy,
                size=self.minibatch_size,
                epochs=self.epochs,
                generator=context.generator,
            ),
            advantages=advantages,
            mean_length=batch.n_steps / len(batch),
            clip=clip,
            entropy_weight=scheduled(self.entropy_weight, done) if self.entropy_weight else None,
        )
        return {**metrics, **of_reference, "learning_rate": learning_rate}

    def finish(self) -> None:
        """Puts in any moving averages that the optimiser keeps."""
        self._descent.finish()

    def _advantages(self, batch: EpisodeBatch) -> tuple[np.ndarray, dict[str, float]]:
        """Returns the weight that the objectives give to each step's log-probability."""
        returns, metrics = batch.rewards.sum(axis=0, dtype=float), {}
        if self.scale_by_spread:
            for group in np.unique(np.asarray(batch.groups)):
                own = returns[rows := batch.groups == group]
                # A spread that is only rounding must not be blown up.
                returns[rows] = (own - own.mean()) / (own.std() + 1e-6 * abs(own.mean()) + 1e-30)
        baseline = "none" if self.scale_by_spread else "leave_one_out"
        log_probs = tf.constant(batch.log_probs)
        with tf.GradientTape() as tape:
            tape.watch(log_probs)
            # Each episode counts as one step, so that all its actions share one advantage.
            whole = tf.reduce_sum(log_probs, axis=0, keepdims=True)
            objective = objectives.REINFORCE(baseline=baseline, reduction="sum")
            loss = objective(whole, returns[None], batch.masks[:1])
            if self.reference is not None:
                with tape.stop_recording():
                    theirs = self._scored_by_reference(batch)
                divergence = objectives.KLPenalty(reduction="sum")(log_probs, theirs, batch.masks)
                loss += (_KL_WEIGHT if self.kl_weight is None else self.kl_weight) * divergence
                metrics["reference_kl"] = float(divergence) / len(batch)
        return -batch.pack(tape.gradient(loss, log_probs).numpy()), metrics

    def _scored_by_reference(self, batch: EpisodeBatch) -> np.ndarray:
        reference: Any = self.reference
        log_probs = score_trajectories(reference, batch.unnormalized()).log_probs.numpy()
        if not np.isfinite(log_probs).all():
            raise ValueError(
                "The reference could never take one of the policy's actions, so the divergence is "
                "infinite. Use one whose distribution covers the policy's."
            )
        return log_probs


def _loss(sample: Sample) -> tuple[tf.Tensor, dict[str, Any]]:
    bonus = 0.0 if sample.entropy_weight is None else sample.entropy_weight
    objective = objectives.PPO(clip=sample.clip, entropy_weight=bonus, whiten=False)
    # The objectives take [T, N]: here, one column of steps.
    scores = (x[:, None] for x in (sample.log_probs, sample.old_log_probs, sample.advantages))
    # A mean over episodes. One over steps would favour the collections whose episodes are short.
    loss = sample.mean_length * objective(*scores, entropies=sample.entropies[:, None])
    log_ratios = sample.log_probs - sample.old_log_probs
    changes = tf.math.expm1(log_ratios)
    return loss, {
        "approximate_kl": tf.reduce_mean(changes - log_ratios),
        "clip_fraction": tf.reduce_mean(tf.cast(tf.abs(changes) > sample.clip, tf.float32)),
    }
