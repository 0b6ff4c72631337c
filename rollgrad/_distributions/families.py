"""The families of distributions that are sampled from an episode's own noise.

Each draws `[..., size]` from parameters of shape `[..., width]`, whose leading axes broadcast.
`draw` takes the array library as `xp`: NumPy, or TensorFlow's imitation of it in compiled code.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from rollgrad._support.checks import all_finite

Parameters = Sequence[Any]

# A value that is this near to a point, times one plus its size, counts as that point.
SLACK = 1e-3

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# Each try at a gamma variate succeeds 95 times in 100 or more, so all fail once in 10**8 draws.
_N_TRIES = 6


@dataclasses.dataclass(frozen=True)
class Family:
    """`size` independent values."""

    size: int
    subject: ClassVar[str] = "distribution"  # What an error blames for a NaN.

    @property
    def noise_size(self) -> int:
        return self.size

    @property
    def draws_in_one_piece(self) -> bool:
        """Whether a long block of noise holds the numbers of several short ones."""
        return True

    def draw_noise(self, generator: np.random.Generator, n_steps: int) -> np.ndarray:
        """Returns `[n_steps, noise_size]`."""
        raise NotImplementedError

    def draw(self, xp: Any, parameters: Parameters, noise: Any) -> Any:
        raise NotImplementedError

    def log_prob(self, parameters: Parameters, draws: np.ndarray) -> np.ndarray:
        """Returns terms along the last axis, whose sum is the log-probability."""
        raise NotImplementedError

    def is_sound(self, parameters: Parameters, draws: np.ndarray) -> bool:
        """Says whether the draws come of usable parameters."""
        return all_finite(draws)


class Normal(Family):
    """Of a mean and a standard deviation. Zero noise gives the mode."""

    subject = "mean or standard deviation"

    def draw_noise(self, generator: np.random.Generator, n_steps: int) -> np.ndarray:
        return generator.standard_normal((n_steps, self.size), np.float32)

    def draw(self, xp: Any, parameters: Parameters, noise: Any) -> Any:
        return parameters[0] + noise * parameters[1]

    def log_prob(self, parameters: Parameters, draws: np.ndarray) -> np.ndarray:
        mean, std = parameters
        return -0.5 * np.square((draws - mean) / std) - (np.log(std) + _LOG_SQRT_TWO_PI)


class Uniform(Family):
    """Of a lower and an upper bound."""

    def draw_noise(self, generator: np.random.Generator, n_steps: int) -> np.ndarray:
        return generator.random((n_steps, self.size), np.float32)

    def draw(self, xp: Any, parameters: Parameters, noise: Any) -> Any:
        low, high = parameters
        return xp.minimum(low + noise * (high - low), high)

    def log_prob(self, parameters: Parameters, draws: np.ndarray) -> np.ndarray:
        low, high = parameters
        return np.where((low <= draws) & (draws <= high), -np.log(high - low), -np.inf)


class Point(Uniform):
    """Of its only value. It takes noise all the same, and leaves it unused."""

    def draw(self, xp: Any, parameters: Parameters, noise: Any) -> Any:
        return parameters[0] + 0 * noise

    def log_prob(self, parameters: Parameters, draws: np.ndarray) -> np.ndarray:
        (point,) = parameters
        return np.where(np.abs(draws - point) <= SLACK * (1 + np.abs(point)), 0.0, -np.inf)


class Bernoulli(Family):
    """Of logits. Zero noise gives the mode."""

    subject = "logits"

    def draw_noise(self, generator: np.random.Generator, n_steps: int) -> np.ndarray:
        return generator.logistic(size=(n_steps, self.size))

    def draw(self, xp: Any, parameters: Parameters, noise: Any) -> Any:
        return xp.where(parameters[0] + noise > 0, 1, 0)

    def log_prob(self, parameters: Parameters, draws: np.ndarray) -> np.ndarray:
        return -np.logaddexp(0, np.where(draws, -parameters[0], parameters[0]))

    def is_sound(self, parameters: Parameters, draws: np.ndarray) -> bool:
        return not np.isnan(parameters[0]).any()


@dataclasses.dataclass(frozen=True)
class Categorical(Family):
    """Of the logits of all its choices, end to end. Zero noise gives the mode."""

    subject = "logits"

    n_choices: tuple[int, ...]

    @property
    def noise_size(self) -> int:
        return sum(self.n_choices)

    @property
    def draws_in_one_piece(self) -> bool:
        return self.size == 1

    def draw_noise(self, generator: np.random.Generator, n_steps: int) -> np.ndarray:
        # The largest of logits + Gumbel noise is a draw from the softmax.
        parts = [generator.gumbel(size=(n_steps, n)) for n in self.n_choices]
        return parts[0] if self.size == 1 else np.concatenate(parts, axis=1)

    def draw(self, xp: Any, parameters: Parameters, noise: Any) -> Any:
        noisy = parameters[0] + noise
        if self.size == 1:
            return xp.argmax(noisy, -1)[..., None]
        return xp.stack([xp.argmax(part, -1) for part in self._split(noisy)], -1)

    def log_prob(self, parameters: Parameters, draws: np.ndarray) -> np.ndarray:
        terms = [
            np.take_along_axis(logits, draws[..., [index]], -1)[..., 0] - _log_sum_exp(logits, -1)
            for index, logits in enumerate(self._split(parameters[0]))
        ]
        return np.stack(terms, axis=-1)

    def is_sound(self, parameters: Parameters, draws: np.ndarray) -> bool:
        # A logit of -inf is fine, as long as its choice has a finite one.
        logits = parameters[0]
        return all_finite(logits) or all(all_finite(part.max(-1)) for part in self._split(logits))

    def allowed(self, parameters: Parameters, choices: np.ndarray) -> np.ndarray:
        """Returns the choices, with the likeliest in place of any whose logit is -inf."""
        logits = np.broadcast_to(parameters[0], (len(choices), self.noise_size))
        starts = np.cumsum(self.n_choices) - self.n_choices
        is_forbidden = np.take_along_axis(logits, choices + starts, -1) == -np.inf
        return np.where(is_forbidden, self.draw(np, [logits], 0), choices)

    def _split(self, values: Any) -> list[Any]:
        ends = itertools.accumulate(self.n_choices, initial=0)
        return [values[..., start:end] for start, end in itertools.pairwise(ends)]


class LogitBeta(Family):
    """The logit of a Beta, which float32 still tells apart where the Beta rounds to 0 or 1.

    It is `log(X / Y)` for gamma variates, drawn by the method of Marsaglia and Tsang (2000).
    """

    @property
    def noise_size(self) -> int:
        return 2 * self.size * (2 * _N_TRIES + 1)

    @property
    def draws_in_one_piece(self) -> bool:
        return False

    def draw_noise(self, generator: np.random.Generator, n_steps: int) -> np.ndarray:
        shape = n_steps, 2 * self.size
        normals = generator.standard_normal((*shape, _N_TRIES), np.float32)
        log_uniforms = -generator.standard_exponential((*shape, _N_TRIES + 1), np.float32)
        log_uniforms[..., :_N_TRIES] -= 0.5 * np.square(normals)
        return np.concatenate([normals, log_uniforms], axis=-1).reshape(n_steps, -1)

    def draw(self, xp: Any, parameters: Parameters, noise: Any) -> Any:
        first, second = parameters
        if first.shape != second.shape:
            first, second = first + 0 * second, second + 0 * first
        shapes = xp.concatenate([first, second], -1)
        noise = xp.reshape(noise, (*noise.shape[:-1], 2 * self.size, -1))
        # The method needs a shape of 1 or more, and Gamma(a) is Gamma(a + 1) * U**(1 / a).
        centres = shapes[..., None] + 2 / 3
        roots = xp.maximum(1 + noise[..., :_N_TRIES] / xp.sqrt(9 * centres), np.float32(1e-10))
        logs = 3 * xp.log(roots)
        accepted = noise[..., _N_TRIES:-1] < centres * (1 + logs - roots * roots * roots)
        # The first try that was accepted. take_along_axis would take as long as all the rest.
        firsts = np.arange(0, math.prod(logs.shape), _N_TRIES).reshape(logs.shape[:-1])
        chosen = xp.take(logs, firsts + xp.argmax(accepted, -1))
        log_gammas = xp.log(centres[..., 0]) + chosen + noise[..., -1] / shapes
        return log_gammas[..., : self.size] - log_gammas[..., self.size :]

    def log_prob(self, parameters: Parameters, draws: np.ndarray) -> np.ndarray:
        from scipy import special  # Here, so that only workers with a Beta pay for it.

        first, second = (each.astype(np.float64) for each in parameters)
        tails = first * np.logaddexp(0, -draws) + second * np.logaddexp(0, draws)
        return -tails - special.betaln(first, second)

    def is_sound(self, parameters: Parameters, draws: np.ndarray) -> bool:
        return all_finite(draws) and 0 not in (np.minimum(*parameters) > 0).tobytes()


@dataclasses.dataclass(frozen=True)
class Mixture(Family):
    """`n_groups` runs of values, each from one of its own components.

    Its parameters are the logits, `[B, n_components, n_groups]`, and then the component's, with
    the same second axis.
    """

    component: Family
    n_components: int
    n_groups: int

    @property
    def noise_size(self) -> int:
        return self.n_components * self.n_groups + self.component.noise_size

    @property
    def draws_in_one_piece(self) -> bool:
        return False

    def draw_noise(self, generator: np.random.Generator, n_steps: int) -> np.ndarray:
        gates = generator.gumbel(size=(n_steps, self.n_components * self.n_groups))
        return np.concatenate([gates, self.component.draw_noise(generator, n_steps)], axis=1)

    def draw(self, xp: Any, parameters: Parameters, noise: Any) -> Any:
        shape, n_gates = (-1, self.n_components, self.n_groups), self.n_components * self.n_groups
        choices = xp.argmax(parameters[0] + xp.reshape(noise[:, :n_gates], shape), 1)
        draws = self.component.draw(xp, parameters[1:], noise[:, None, n_gates:])
        by_value = xp.repeat(choices, self.size // self.n_groups, 1)
        return xp.take_along_axis(draws, by_value[:, None], 1)[:, 0]

    def log_prob(self, parameters: Parameters, draws: np.ndarray) -> np.ndarray:
        logits, terms = parameters[0], self.component.log_prob(parameters[1:], draws[:, None])
        by_group = terms.reshape(len(draws), self.n_components, self.n_groups, -1).sum(axis=-1)
        return _log_sum_exp(logits + by_group, 1) - _log_sum_exp(logits, 1)

    def is_sound(self, parameters: Parameters, draws: np.ndarray) -> bool:
        return all_finite(parameters[0].max(1)) and self.component.is_sound(parameters[1:], draws)


def _log_sum_exp(values: np.ndarray, axis: int) -> np.ndarray:
    # NumPy reduces a short last axis slowly, so it goes first.
    values = np.ascontiguousarray(np.moveaxis(values, axis, 0))
    largest = values.max(axis=0)
    return np.log(np.exp(values - largest).sum(axis=0)) + largest
