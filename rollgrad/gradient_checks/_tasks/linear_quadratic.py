"""Linear-quadratic control, whose return follows from the state's second moments."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces
from scipy import special

from rollgrad import policies
from rollgrad._distributions.heads import EDGE
from rollgrad._support import checks
from rollgrad.gradient_checks._tasks.task import Task, read_array, with_weights
from rollgrad.native_envs import NativeEnv
from rollgrad.policies import PolicyLike

_N_PROBES = 4


class LinearQuadratic(Task):
    """`next = dynamics @ state + control @ action + noise`, at a quadratic cost.

    A step pays `-(next @ state_cost @ next + action @ action_cost @ action)`. The exact methods
    take a Normal policy whose mean is linear in the state and whose spread is the same everywhere.

    Args:
        dynamics: `[n, n]`.
        control: `[n, m]`.
        horizon: The length of every episode.
        state_cost: `[n, n]`; the identity by default.
        action_cost: `[m, m]`; a tenth of the identity by default.
        start_mean: `[n]`, of the Normal first state; ones by default.
        start_std: Of each part of the first state.
        noise_std: Of each part of the Normal noise.
    """

    def __init__(
        self,
        dynamics: Any = ((0.8, 0.2), (0.0, 0.6)),
        control: Any = ((0.5,), (1.0,)),
        horizon: int = 3,
        *,
        state_cost: Any = None,
        action_cost: Any = None,
        start_mean: Any = None,
        start_std: float = 0.3,
        noise_std: float = 0.1,
    ) -> None:
        if np.ndim(control) != 2:
            raise ValueError(f"control has shape {np.shape(control)}, but [n, m] is needed.")
        n, m = np.shape(control)

        def read(name: str, value: Any, default: np.ndarray) -> np.ndarray:
            return read_array(name, default if value is None else value, default.shape)

        self.dynamics = read_array("dynamics", dynamics, (n, n))
        self.control = read_array("control", control, (n, m))
        self.state_cost = read("state_cost", state_cost, np.eye(n))
        self.action_cost = read("action_cost", action_cost, np.eye(m) / 10)
        self.start_mean = read("start_mean", start_mean, np.ones(n))
        if not (0 <= start_std < math.inf and 0 <= noise_std < math.inf):
            raise ValueError(
                f"start_std and noise_std must be finite and at least 0, got {start_std} and "
                f"{noise_std}."
            )
        self.start_std, self.noise_std = start_std, noise_std
        self.horizon = checks.check_count("horizon", horizon)
        self.observation_space = spaces.Box(-np.inf, np.inf, (n,))
        self.action_space = spaces.Box(-np.inf, np.inf, (m,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._time = self.start_mean + self._noise(self.start_std), 0
        return self._state.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state = self.dynamics.dot(self._state) + self.control.dot(action)
        state = self._state = state + self._noise(self.noise_std)
        self._time += 1
        cost = self.state_cost.dot(state).dot(state) + self.action_cost.dot(action).dot(action)
        return state.astype(np.float32), -float(cost), False, self._time >= self.horizon, {}

    def as_native_env(self) -> NativeEnv:
        """Returns the same task for `backend="tensorflow"`, with the same episodes for a seed."""
        if (type(self).reset, type(self).step) != (LinearQuadratic.reset, LinearQuadratic.step):
            raise ValueError(
                f"{type(self).__name__} has a reset or a step of its own, which TensorFlow cannot "
                "run. Give it a method as_native_env that returns a NativeEnv with the same."
            )
        return _InTensorFlow(self)

    def make_policy(self) -> Any:
        policy = policies.NormalPolicyLearnedStd(self.control.shape[1], 0.7)
        return with_weights(policy, np.zeros(self.control.shape), np.zeros(self.control.shape[1]))

    def differentiable_return(self, policy: PolicyLike, discount: float) -> tf.Tensor:
        gain, offset, std = self._read_policy(policy)
        dynamics, control = tf.constant(self.dynamics), tf.constant(self.control)
        closed_loop, identity = dynamics + control @ gain, np.eye(len(self.dynamics))
        exploration = tf.linalg.diag(std**2)
        added = control @ exploration @ tf.transpose(control) + self.noise_std**2 * identity
        mean = tf.constant(self.start_mean[:, None])
        covariance = tf.constant(self.start_std**2 * identity)
        total = 0.0
        for time in range(self.horizon):
            action_mean = gain @ mean + offset
            action_covariance = gain @ covariance @ tf.transpose(gain) + exploration
            mean = dynamics @ mean + control @ action_mean
            covariance = closed_loop @ covariance @ tf.transpose(closed_loop) + added
            cost = _expected_cost(self.state_cost, mean, covariance)
            cost += _expected_cost(self.action_cost, action_mean, action_covariance)
            total -= discount**time * cost
        return total

    def _noise(self, std: float) -> np.ndarray:
        # From uniform numbers, as a `NativeEnv` gets them, so that a seed means the same there.
        uniform = self.np_random.random(len(self.dynamics)).astype(np.float32)
        return std * special.ndtri(np.clip(uniform, 1 - EDGE, EDGE), dtype=np.float64)

    def _read_policy(self, policy: PolicyLike) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the `[m, n]` gain, `[m, 1]` offset and `[m]` spread of a linear policy."""
        n = len(self.dynamics)
        generator = np.random.default_rng(0)
        probes = generator.normal(0.0, 2.0, (_N_PROBES, n))
        with tf.GradientTape() as tape:
            means, stds = self._normal_moments(policy, np.vstack([np.zeros(n), np.eye(n), probes]))
            slopes = means[1 : n + 1] - means[0]
            predicted = tf.constant(probes) @ slopes + means[0]
            misfit = tf.concat([means[n + 1 :] - predicted, stds - stds[0]], 0)
            mixture = tf.reduce_sum(misfit * generator.normal(size=misfit.shape))
        # A network that is linear only at its present weights would give a wrong gradient.
        changes = tape.gradient(mixture, list(tape.watched_variables()))
        errors = [misfit, *(tf.convert_to_tensor(each) for each in changes if each is not None)]
        if max(np.abs(error).max() for error in errors) > 1e-4 * (1 + np.abs(means).max()):
            raise ValueError(
                "The closed form of LinearQuadratic needs a mean that is linear in the state and a "
                "spread that does not depend on it. Drop the hidden layers, or use ClippedBandit."
            )
        return tf.transpose(slopes), means[0][:, None], stds[0]


class _InTensorFlow(NativeEnv):
    def __init__(self, task: LinearQuadratic) -> None:
        self._task, self.max_episode_steps = task, task.horizon
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self.noise_size = self.reset_noise_size = len(task.dynamics)

    def reset_from_noise(self, noise: tf.Tensor) -> tf.Tensor:
        return self._task.start_mean + self._task.start_std * _normal(noise)

    def step(self, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> tuple[Any, ...]:
        task = self._task
        states = states @ task.dynamics.T + actions @ task.control.T
        states += task.noise_std * _normal(noise)
        costs = tf.reduce_sum(states @ task.state_cost * states, axis=1)
        costs += tf.reduce_sum(actions @ task.action_cost * actions, axis=1)
        return states, -costs, tf.zeros_like(costs, tf.bool)


def _normal(uniform: tf.Tensor) -> tf.Tensor:
    return tf.math.ndtri(tf.clip_by_value(uniform, 1 - EDGE, EDGE))


def _expected_cost(cost: np.ndarray, mean: tf.Tensor, covariance: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum((covariance + mean @ tf.transpose(mean)) * cost)
