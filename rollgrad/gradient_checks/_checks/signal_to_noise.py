"""How noisy a gradient is at each batch size, and how large a batch it needs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tqdm

from rollgrad._reports import figures
from rollgrad._reports.reports import Report
from rollgrad._support import checks
from rollgrad._support.seeding import Seed
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.gradient_checks._gradients import sampling
from rollgrad.learners import reinforce_loss
from rollgrad.policies import PolicyLike

_MIN_BATCHES = 8


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SignalToNoiseReport(Report):
    """The signal-to-noise ratio, `|mean gradient|**2 / total variance`, at each batch size.

    Attributes:
        batch_sizes: `[K]`, in episodes.
        n_batches: `[K]`, how many of each size were drawn.
        ratios: `[K]`. One may come out below 0 where the signal is lost in the noise.
        standard_errors: `[K]`, of the ratios, by the jackknife.
        wanted_cosine: The one for which the printed report gives a batch size.
    """

    batch_sizes: np.ndarray
    n_batches: np.ndarray
    ratios: np.ndarray
    standard_errors: np.ndarray
    wanted_cosine: float

    @property
    def cosines(self) -> np.ndarray:
        """`[K]`, the typical cosine of a batch's gradient with the mean: `sqrt(r / (1 + r))`."""
        ratios = np.maximum(self.ratios, 0.0)
        return np.sqrt(1 - 1 / (1 + ratios))

    def batch_size_for(self, cosine: float) -> int | None:
        """Returns the episodes that `cosine` needs, or `None` if no signal could be measured.

        It takes the ratio to grow in proportion to the batch size.
        """
        cosine = _check_cosine(cosine)
        if np.isinf(self.ratios).any():
            return 1
        # Without any signal, a ratio would scatter about 0 by at most about sqrt(2) / n_batches.
        scatter = math.sqrt(2) / (self.n_batches * self.batch_sizes)
        if not self._ratio_of_one_episode > 4 * np.linalg.norm(scatter) / len(scatter):
            return None
        return math.ceil(cosine**2 / (1 - cosine**2) / self._ratio_of_one_episode)

    @property
    def _ratio_of_one_episode(self) -> float:
        return float(np.mean(self.ratios / self.batch_sizes))

    def _title(self) -> str:
        return "Signal to noise"

    def _table(self) -> Sequence[Sequence[str]]:
        columns = self.batch_sizes, self.ratios, self.standard_errors, self.cosines
        rows = [
            (f"{size}", f"{ratio:.3g} ± {error:.2g}", f"{cosine:.2f}")
            for size, ratio, error, cosine in zip(*columns, strict=True)
        ]
        return [("episodes", "signal / noise", "cosine"), *rows]

    def _notes(self) -> Sequence[str]:
        needed = self.batch_size_for(self.wanted_cosine)
        if needed is None:
            return ["The signal is lost in the noise. Measure with a larger n_trajectories."]
        return [f"A cosine of {self.wanted_cosine} needs about {needed:,} episodes in a batch."]

    def _draw(self, ax: Any, label: str | None) -> None:
        points = ax.errorbar(self.batch_sizes, self.ratios, self.standard_errors, fmt="o")
        entries = [(points, "measured" if label is None else label)]
        needed, colour = self.batch_size_for(self.wanted_cosine), points[0].get_color()
        if needed is not None:
            sizes = np.unique([*self.batch_sizes, needed])
            (line,) = ax.plot(sizes, sizes * self._ratio_of_one_episode, color=colour, linewidth=1)
            mark = ax.axvline(needed, color=colour, linewidth=1, linestyle=":")
            ax.set_yscale("log")
            if label is None:
                entries += [(line, "in proportion"), (mark, f"cosine {self.wanted_cosine}")]
        ax.set(title=self._title(), xscale="log", xlabel="episodes")
        ax.set(ylabel="signal / noise ± standard error")
        figures.use_plain_numbers(ax)
        figures.add_legend(ax, entries)


def measure_signal_to_noise(
    env: BatchEnv,
    policy: PolicyLike,
    loss_fn: sampling.LossFn | None = None,
    *,
    batch_sizes: Sequence[int] = (4, 16, 64),
    n_trajectories: int = 512,
    wanted_cosine: float = 0.9,
    max_steps: int | None = None,
    env_spec: EnvSpec | None = None,
    use_action_masks: bool = True,
    seed: Seed | None = None,
    progress: bool = False,
) -> SignalToNoiseReport:
    """Measures the noise of a loss's gradient at several batch sizes, on any environment.

    Args:
        env: Any batch. Its wrappers do not update their statistics.
        policy: Anything that the collector takes, with `trainable_variables`.
        loss_fn: Takes what the collector returns and gives a scalar; plain REINFORCE by default.
        batch_sizes: In episodes.
        n_trajectories: The episodes spent on each size, in at least 8 batches.
        wanted_cosine: Between one batch's gradient and the mean gradient.
        max_steps: As for the collector.
        env_spec: As for the collector.
        use_action_masks: Likewise.
        seed: Makes the measurement repeatable.
        progress: Show a progress bar.
    """
    collector = sampling.make_collector(env, policy, env_spec, max_steps, use_action_masks)
    sizes = sorted({sampling.batch_size("Each of batch_sizes", size, env) for size in batch_sizes})
    if not sizes:
        raise ValueError("batch_sizes is empty. Give one or more, such as (4, 16, 64).")
    checks.check_count("n_trajectories", n_trajectories)
    wanted_cosine = _check_cosine(wanted_cosine)
    chosen = reinforce_loss() if loss_fn is None else loss_fn
    root = env.batch_core.seeds.resolve(seed)
    counts = {size: max(n_trajectories // size, _MIN_BATCHES) for size in sizes}
    measured = [
        ratio_and_error(sampling.gradients(collector, chosen, size, counts[size], (*root, size)))
        for size in tqdm.tqdm(sizes, unit="size", disable=not progress)
    ]
    ratios, errors = np.transpose(measured)
    n_batches = np.array(list(counts.values()))
    return SignalToNoiseReport(np.array(sizes), n_batches, ratios, errors, wanted_cosine)


def ratio_and_error(gradients: np.ndarray) -> tuple[float, float]:
    """Returns the signal-to-noise ratio of `[B, P]` gradients, and its standard error."""
    count, mean = len(gradients), gradients.mean(axis=0)
    deviations = gradients - mean
    squares = np.einsum("ij,ij->i", deviations, deviations)
    if not squares.any():
        return math.inf if mean.any() else 0.0, 0.0

    def estimate(mean_square: Any, scatter: Any, n: int) -> Any:
        # Noise lengthens the sample's mean, by 1 / n of itself. And dividing by a measured
        # variance inflates the ratio, which the jackknife takes out below.
        return mean_square / (np.maximum(scatter, 1e-12 * squares.sum()) / (n - 1)) - 1 / n

    whole = estimate(mean @ mean, squares.sum(), count)
    left_out = estimate(
        mean @ mean - 2 * (deviations @ mean) / (count - 1) + squares / (count - 1) ** 2,
        squares.sum() - squares * count / (count - 1),
        count - 1,
    )
    corrected = count * whole - (count - 1) * left_out.mean()
    return float(corrected), math.sqrt((count - 1) * left_out.var())


def _check_cosine(cosine: float) -> float:
    if not 0 < cosine < 1:
        raise ValueError(f"The wanted cosine must be above 0 and below 1, got {cosine}.")
    return float(cosine)
