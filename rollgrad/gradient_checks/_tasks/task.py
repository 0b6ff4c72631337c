"""The base of the tasks."""

import copy
import functools
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf

from rollgrad import batch_env
from rollgrad._distributions import distributions
from rollgrad._support import checks
from rollgrad._tracing.view import PolicyView
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.gradient_checks._gradients import sampling
from rollgrad.policies import Policy, PolicyLike
from rollgrad.trajectory_collector import Collector, Trajectories


class Task(gym.Env[Any, Any]):
    """A Gymnasium environment that knows a policy's expected return exactly.

    A subclass defines `reset`, `step`, `make_policy` and `differentiable_return`.

    Attributes:
        horizon: No episode is longer.
    """

    horizon: int

    def make_policy(self) -> Any:
        """Returns a new policy with fixed weights, at which the gradient is well away from 0."""
        raise NotImplementedError

    def differentiable_return(self, policy: PolicyLike, discount: float) -> tf.Tensor:
        """Returns the expected discounted return as a scalar tensor, on any tape that is open."""
        raise NotImplementedError

    def make_batch_env(self, n_envs: int, *, backend: str = "serial") -> BatchEnv:
        """Returns a batch of copies of this environment.

        `backend="tensorflow"` takes a task with the method `as_native_env`, as `LinearQuadratic`.
        """
        if backend != "serial":
            return batch_env.make_batch_env(
                functools.partial(copy.copy, self), n_envs, backend=backend
            )
        copies = [copy.copy(self) for _ in range(checks.check_count("n_envs", n_envs))]
        return BatchEnv(copies)

    def collect(
        self, env: Any, policy: Any, n_episodes: int, seed: int, actor: str
    ) -> Trajectories:
        """Returns what a loss gets in `check_estimator`, under any tape that is open."""
        collector = Collector(env, policy, EnvSpec(self), max_steps=self.horizon, actor=actor)
        return collector.episodes(n_episodes, seed=seed)

    def expected_return(self, policy: PolicyLike, discount: float = 1.0) -> float:
        """Returns the expectation of `sum_t discount**t * reward[t]`."""
        discount = checks.check_fraction("discount", discount)
        return float(self.differentiable_return(policy, discount))

    def exact_gradient(self, policy: PolicyLike, discount: float = 1.0) -> np.ndarray:
        """Returns the `[P]` gradient of `expected_return` by the policy's trainable variables."""
        discount = checks.check_fraction("discount", discount)
        with tf.GradientTape() as tape:
            value = self.differentiable_return(policy, discount)
        return sampling.gradient_vector(tape, value, policy)

    def exact_values(self, policy: PolicyLike, discount: float = 1.0) -> np.ndarray:
        """Returns a table of each state's value, for a task that has finitely many."""
        raise NotImplementedError(f"{type(self).__name__} has no table of values; TabularMDP has.")

    def _distribution(self, policy: PolicyLike, features: Any) -> Any:
        spec = EnvSpec(self)
        view = PolicyView.through(policy, spec)
        if not view.capabilities.has_dist or view.capabilities.is_recurrent:
            raise ValueError(
                "An exact return needs a policy with get_dist(features) and no memory. "
                "check_policy works with any policy."
            )
        view.prepare(spec)
        sampling.check_samples(policy)
        return view.step(tf.constant(features, tf.float32), None, ())[0]

    def _normal_moments(self, policy: PolicyLike, features: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a Normal policy's float64 means and standard deviations, a row for each input."""
        dist = self._distribution(policy, features)
        if not distributions.is_normal(distributions.innermost(dist)):
            raise ValueError(
                f"The closed form of {type(self).__name__} holds for a diagonal Normal policy, "
                f"but this one gives a {type(dist).__name__}."
            )
        mean, std = (
            tf.cast(tf.reshape(moment, (len(features), -1)), tf.float64)
            for moment in (dist.mean(), dist.stddev())
        )
        return mean, std


def read_array(name: str, values: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """Returns a float64 copy of `values`, if they are finite and of one of the shapes."""
    array = np.array(values, np.float64)
    if array.shape not in shapes:
        needed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} has shape {array.shape}, but {needed} is needed.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds a NaN or an infinity.")
    return array


def with_weights(policy: Policy, kernel: Any, bias: Any) -> Policy:
    """Builds a linear built-in policy with the given output layer."""
    policy.build_for(np.shape(kernel)[:1])
    policy.output_layer.set_weights([np.asarray(kernel), np.asarray(bias)])
    return policy
