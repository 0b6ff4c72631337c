"""Trust region policy optimisation (Schulman et al., 2015), and the natural policy gradient."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from scipy.sparse import linalg

from rollgrad import param_utils, rl_utils
from rollgrad.env_spec import EnvSpec
from rollgrad.learners import (
    Context,
    Critic,
    CriticFit,
    Schedule,
    TrustRegion,
    check_settings,
    minibatches,
    option,
    penalties,
    scheduled,
)
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import EpisodeBatch

# Each try of the line search is this much shorter than the last.
_SHRINK = 0.7


@dataclasses.dataclass(eq=False)
class TRPO:
    """One step along the natural gradient, shortened until it keeps within `max_kl` and gains.

    A weight's `constraint` is applied to each step before that is judged.

    `optimizer`, `learning_rate`, `anneal`, `epochs` and `minibatch_size` concern only the value
    network.
    """

    policy: PolicyLike
    _: dataclasses.KW_ONLY
    max_kl: float = option(0.01, "The most that a step's mean KL divergence may be.", above=0)
    cg_iterations: int = option(10, "Of the conjugate gradients.", at_least=1)
    damping: float = option(0.1, "Added to the diagonal of the Fisher matrix.", at_least=0)
    line_search_steps: int = option(
        10,
        "The most step lengths to try; if none will do, the policy stays. With 0 the full step is "
        "taken unchecked: the natural policy gradient (Kakade, 2001).",
        at_least=0,
    )
    discount: float = option(0.99, "Of future rewards.", at_least=0, at_most=1)
    gae_lambda: float = option(0.95, "Of generalised advantage estimation.", at_least=0, at_most=1)
    whiten: bool = option(True, "Bring advantages to mean 0 and variance 1.")
    entropy_weight: Schedule = option(0.0, "The bonus for each step's entropy.")
    value_network: Any = option(None, "As for Critic.")
    optimizer: Any = option(
        "adam", "In Python, it may also be a Keras optimiser.", choices=("adam", "sgd", "rmsprop")
    )
    learning_rate: float = option(0.001, "The value network's.", above=0, replaced_by="optimizer")
    anneal: bool = option(
        True,
        "Lower that rate along a straight line, to 0 at the end of the run.",
        replaced_by="optimizer",
    )
    epochs: int = option(10, "The value network's passes over each collection.", at_least=1)
    minibatch_size: int = option(256, "The most steps in each of its updates.", at_least=1)

    steps_per_iteration: ClassVar[int] = 2048
    wants_normalizer: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_settings(self)
        self.variables: list[Any] = []

    def build(self, spec: EnvSpec, seed: int | None = None) -> None:
        """Makes the value network and the optimiser's variables, unless they are there."""
        if not self.variables:
            self._critic = Critic(self.policy, spec, self.value_network, seed=seed)
            self._fit = CriticFit(self._critic, self.optimizer)
            self.value_network, self.optimizer = self._critic.network, self._fit.optimizer
            self.variables = self._fit.variables

    def update(self, batch: EpisodeBatch, context: Context) -> dict[str, float]:
        """Moves the policy, fits the value network, and returns the metrics of both."""
        self.build(batch.spec)
        estimates = self._critic.estimate(batch, self.discount, self.gae_lambda)
        advantages = estimates.advantages
        if self.whiten:
            advantages = rl_utils.masked_whiten(advantages[:, None])[:, 0]
        metrics = self._step(batch, advantages, scheduled(self.entropy_weight, context.share_done))
        fitted = self._fit(
            batch,
            estimates,
            self.learning_rate * (1 - context.share_done * self.anneal),
            epochs=self.epochs,
            minibatch_size=self.minibatch_size,
            generator=context.generator,
        )
        return {**metrics, **fitted}

    def _step(self, batch: EpisodeBatch, advantages: Any, bonus: float) -> dict[str, float]:
        policy: Any = self.policy
        (whole,) = minibatches(batch)

        def loss() -> tf.Tensor:
            log_probs, entropies = whole.score(policy)
            gains = tf.exp(log_probs - batch.packed.log_probs) * advantages
            gain = tf.reduce_mean(gains + bonus * entropies if bonus else gains)
            return penalties(policy, batch) - gain

        with tf.GradientTape() as tape:
            before = loss()
        own = policy.trainable_variables
        gradients = [
            tf.zeros_like(variable) if gradient is None else gradient
            for gradient, variable in zip(tape.gradient(before, own), own, strict=True)
        ]
        ascent = -np.asarray(param_utils.get_flat_params(gradients), np.float64)
        metrics = {"loss": float(before), "gradient_norm": float(np.linalg.norm(ascent))}
        region, start = TrustRegion(policy, batch), param_utils.get_flat_params(own).numpy()
        if 0 < metrics["gradient_norm"] < np.inf:
            step = self._full_step(region, ascent)
            for share in _SHRINK ** np.arange(max(1, self.line_search_steps)):
                param_utils.set_flat_params(policy, start + share * step)
                for variable in own:
                    if variable.constraint is not None:
                        variable.assign(variable.constraint(variable))
                kl = float(region.mean_kl())
                if not self.line_search_steps or (kl <= self.max_kl and loss() < before):
                    return {**metrics, "kl": kl, "step_share": float(share)}
            param_utils.set_flat_params(policy, start)
        return {**metrics, "kl": 0.0, "step_share": 0.0}

    def _full_step(self, region: TrustRegion, ascent: np.ndarray) -> np.ndarray:
        def times_fisher(vector: np.ndarray) -> np.ndarray:
            return region.fisher_times(vector) + self.damping * vector

        fisher = linalg.LinearOperator((len(ascent),) * 2, times_fisher, dtype=np.float64)
        direction, _ = linalg.cg(fisher, ascent, rtol=1e-4, maxiter=self.cg_iterations)
        # To second order, a step of x has a KL divergence of x . F x / 2.
        curvature = direction @ times_fisher(direction)
        return direction * np.sqrt(2 * self.max_kl / curvature) if curvature > 0 else 0 * ascent
