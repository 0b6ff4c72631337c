"""Gymnasium's classic control tasks, in TensorFlow and float32.

Each starts from the state that Gymnasium's draws from the same seed. The attributes have
Gymnasium's names and effects, so that `set_attr` does the same on either backend.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rollgrad.native_envs._protocol import NativeEnv

Step = tuple[tf.Tensor, tf.Tensor, tf.Tensor]

_FIXED = int | float | str | tuple | None | np.generic | spaces.Space | tf.Variable


class _Classic(NativeEnv):
    @property
    def is_pure(self) -> bool:
        """A subclass may read anything, and an array may be changed in place."""
        is_ours = type(self).__module__ == __name__
        return is_ours and all(isinstance(each, _FIXED) for each in vars(self).values())


class CartPole(_Classic):
    """CartPole-v1: the cart and pole of Barto, Sutton and Anderson (1983)."""

    max_episode_steps = 500
    reset_noise_size = 4

    def __init__(self) -> None:
        self.gravity = 9.8
        self.masscart, self.masspole = 1.0, 0.1
        self.length = 0.5  # To the pole's centre.
        # As in Gymnasium, these two do not follow a later change of the three above.
        self.total_mass, self.polemass_length = 1.1, 0.05
        self.kinematics_integrator = "euler"  # Any other is semi-implicit.
        self.force_mag = 10.0
        self.tau = 0.02
        self.x_threshold, self.theta_threshold_radians = 2.4, math.radians(12)
        limits = [2 * self.x_threshold, np.inf, 2 * self.theta_threshold_radians, np.inf]
        self.observation_space = _symmetric_box(limits)
        self.action_space = spaces.Discrete(2)

    def reset(self, generator: np.random.Generator) -> Any:
        return generator.uniform(-0.05, 0.05, 4)

    def reset_from_noise(self, noise: tf.Tensor) -> tf.Tensor:
        return 0.1 * noise - 0.05

    def step(self, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        _, speed, angle, spin = tf.unstack(states, axis=1)
        sin, cos = tf.sin(angle), tf.cos(angle)
        pole_share, lever = self.masspole / self.total_mass, self.polemass_length / self.total_mass
        force = self.force_mag * (2 * tf.cast(actions, tf.float32) - 1)
        push = force / self.total_mass + lever * spin**2 * sin
        spin_rate = (self.gravity * sin - cos * push) / (
            self.length * (4 / 3 - pole_share * cos**2)
        )
        acceleration = push - lever * spin_rate * cos
        if self.kinematics_integrator != "euler":
            speed, spin = speed + self.tau * acceleration, spin + self.tau * spin_rate
        states += self.tau * tf.stack([speed, acceleration, spin, spin_rate], axis=1)
        off_track = tf.abs(states[:, 0]) > self.x_threshold
        has_fallen = tf.abs(states[:, 2]) > self.theta_threshold_radians
        return states, tf.ones_like(speed), off_track | has_fallen


class Pendulum(_Classic):
    """Pendulum-v1: swing a rod upright with a weak motor."""

    max_episode_steps = 200
    reset_noise_size = 2

    def __init__(self, g: float = 10.0) -> None:
        self.g, self.m, self.l = g, 1.0, 1.0
        self.dt, self.max_speed, self.max_torque = 0.05, 8.0, 2.0
        self.observation_space = _symmetric_box([1, 1, self.max_speed])
        self.action_space = _symmetric_box([2])

    def reset(self, generator: np.random.Generator) -> Any:
        return generator.uniform(-np.pi, np.pi), generator.uniform(-1, 1)

    def reset_from_noise(self, noise: tf.Tensor) -> tf.Tensor:
        return (2 * noise - 1) * [math.pi, 1.0]

    def observe(self, states: tf.Tensor) -> tf.Tensor:
        angle, spin = tf.unstack(states, axis=1)
        return tf.stack([tf.cos(angle), tf.sin(angle), spin], axis=1)

    def step(self, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        angle, spin = tf.unstack(states, axis=1)
        torque = tf.clip_by_value(actions[:, 0], -self.max_torque, self.max_torque)
        costs = angle**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin_rate = 1.5 * self.g / self.l * tf.sin(angle) + 3 / (self.m * self.l**2) * torque
        spin = tf.clip_by_value(spin + self.dt * spin_rate, -self.max_speed, self.max_speed)
        states = tf.stack([_wrap(angle + self.dt * spin), spin], axis=1)
        return states, -costs, tf.zeros_like(spin, tf.bool)


class _Valley(_Classic):
    """The car in a valley of Moore (1990)."""

    goal_position: float
    reset_noise_size = 1

    def __init__(self, goal_velocity: float = 0.0) -> None:
        self.goal_velocity = goal_velocity
        self.gravity = 0.0025
        self.min_position, self.max_position, self.max_speed = -1.2, 0.6, 0.07
        self.observation_space = spaces.Box(*np.array([[-1.2, -0.07], [0.6, 0.07]], np.float32))

    def reset(self, generator: np.random.Generator) -> Any:
        return generator.uniform(-0.6, -0.4), 0.0

    def reset_from_noise(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.concat([0.2 * noise - 0.6, tf.zeros_like(noise)], axis=1)

    def _drive(self, states: tf.Tensor, thrust: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        position, speed = tf.unstack(states, axis=1)
        speed += thrust - self.gravity * tf.cos(3 * position)
        speed = tf.clip_by_value(speed, -self.max_speed, self.max_speed)
        position = tf.clip_by_value(position + speed, self.min_position, self.max_position)
        speed = tf.where(position <= self.min_position, tf.maximum(speed, 0.0), speed)
        has_arrived = (position >= self.goal_position) & (speed >= self.goal_velocity)
        return tf.stack([position, speed], axis=1), has_arrived


class MountainCar(_Valley):
    """MountainCar-v0: push left, not at all, or right."""

    max_episode_steps = 200
    goal_position = 0.5
    force = 0.001
    action_space = spaces.Discrete(3)

    def step(self, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        states, has_arrived = self._drive(states, self.force * (tf.cast(actions, tf.float32) - 1))
        return states, -tf.ones_like(states[:, 0]), has_arrived


class MountainCarContinuous(_Valley):
    """MountainCarContinuous-v0: any push in -1..1, at a price."""

    max_episode_steps = 999
    goal_position = 0.45
    power = 0.0015
    min_action, max_action = -1.0, 1.0
    action_space = spaces.Box(-1.0, 1.0, (1,))

    def step(self, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        push = tf.clip_by_value(actions[:, 0], self.min_action, self.max_action)
        states, has_arrived = self._drive(states, self.power * push)
        rewards = 100 * tf.cast(has_arrived, tf.float32) - 0.1 * actions[:, 0] ** 2
        return states, rewards, has_arrived


class Acrobot(_Classic):
    """Acrobot-v1: two links with a motor between them, as in Sutton and Barto's book."""

    max_episode_steps = 500
    reset_noise_size = 4
    LINK_LENGTH_1 = LINK_MASS_1 = LINK_MASS_2 = LINK_MOI = 1.0
    LINK_COM_POS_1 = LINK_COM_POS_2 = 0.5
    MAX_VEL_1, MAX_VEL_2 = 4 * math.pi, 9 * math.pi
    AVAIL_TORQUE = (-1.0, 0.0, 1.0)
    book_or_nips = "book"  # The paper of 1996 leaves out a centrifugal term.

    def __init__(self) -> None:
        self.dt, self.gravity = 0.2, 9.8
        self.observation_space = _symmetric_box([1, 1, 1, 1, 4 * np.pi, 9 * np.pi])
        self.action_space = spaces.Discrete(3)

    def reset(self, generator: np.random.Generator) -> Any:
        return generator.uniform(-0.1, 0.1, 4)

    def reset_from_noise(self, noise: tf.Tensor) -> tf.Tensor:
        return 0.2 * noise - 0.1

    def observe(self, states: tf.Tensor) -> tf.Tensor:
        upper, lower, *spins = tf.unstack(states, axis=1)
        return tf.stack(
            [tf.cos(upper), tf.sin(upper), tf.cos(lower), tf.sin(lower), *spins], axis=1
        )

    def step(self, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        torque = tf.gather(np.array(self.AVAIL_TORQUE, np.float32), actions)
        # One step of the classical Runge-Kutta method.
        slopes = [self._rates(states, torque)]
        for fraction in (0.5, 0.5, 1.0):
            slopes.append(self._rates(states + fraction * self.dt * slopes[-1], torque))
        states += self.dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        top_spins = tf.cast(tf.stack([self.MAX_VEL_1, self.MAX_VEL_2]), tf.float32)
        angles, spins = _wrap(states[:, :2]), tf.clip_by_value(states[:, 2:], -top_spins, top_spins)
        is_high = -tf.cos(angles[:, 0]) - tf.cos(angles[:, 0] + angles[:, 1]) > 1
        return tf.concat([angles, spins], axis=1), tf.cast(is_high, tf.float32) - 1, is_high

    def _rates(self, states: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        """Solves `inertia @ accelerations = forces` for the two joints."""
        upper, lower, upper_spin, lower_spin = tf.unstack(states, axis=1)
        sin, cos = tf.sin(lower), tf.cos(lower)
        coupling = self.LINK_MASS_2 * self.LINK_LENGTH_1 * self.LINK_COM_POS_2
        upper_moment = self.LINK_MASS_1 * self.LINK_COM_POS_1
        carried_moment = self.LINK_MASS_2 * self.LINK_LENGTH_1
        lower_moment = self.LINK_MASS_2 * self.LINK_COM_POS_2
        inertia_lower = lower_moment * self.LINK_COM_POS_2 + self.LINK_MOI
        own = upper_moment * self.LINK_COM_POS_1 + carried_moment * self.LINK_LENGTH_1
        inertia_upper = own + self.LINK_MOI + inertia_lower + 2 * coupling * cos
        inertia_mixed = inertia_lower + coupling * cos
        lower_weight = lower_moment * self.gravity * tf.sin(upper + lower)
        weight = (upper_moment + carried_moment) * self.gravity * tf.sin(upper) + lower_weight
        upper_force = coupling * sin * lower_spin * (lower_spin + 2 * upper_spin) - weight
        centrifugal = 0.0 if self.book_or_nips == "nips" else coupling * sin * upper_spin**2
        lower_force = torque - centrifugal - lower_weight
        determinant = inertia_upper * inertia_lower - inertia_mixed**2
        upper_rate = (inertia_lower * upper_force - inertia_mixed * lower_force) / determinant
        lower_rate = (inertia_upper * lower_force - inertia_mixed * upper_force) / determinant
        return tf.stack([upper_spin, lower_spin, upper_rate, lower_rate], axis=1)


BY_ID: dict[str, type[NativeEnv]] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}


def _symmetric_box(limits: list[float]) -> spaces.Box:
    high = np.array(limits, np.float32)
    return spaces.Box(-high, high)


def _wrap(angles: tf.Tensor) -> tf.Tensor:
    return angles - 2 * math.pi * tf.round(angles / (2 * math.pi))
