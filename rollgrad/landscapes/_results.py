"""Measured landscapes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._reports import figures
from rollgrad._reports.reports import Report
from rollgrad._support import statistics


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Landscape(Report):
    """Returns at several points. Episode `k` has the same random numbers at each.

    Attributes:
        returns: `[..., N]`, for each point and episode.
        worlds: `[N]`, as in `batch.worlds`.
        label: What was measured.
        names: Of the policies.
    """

    returns: np.ndarray
    worlds: np.ndarray
    label: str
    names: tuple[str, ...] = dataclasses.field(
        default=("policy A", "policy B", "policy C"), kw_only=True
    )

    @property
    def means(self) -> np.ndarray:
        """The mean return at each point."""
        return self.returns.mean(axis=-1)

    @property
    def standard_errors(self) -> np.ndarray:
        """Of `means`. Differences between near points are known better than these suggest."""
        return self._errors_of(self.returns)

    def _errors_of(self, values: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(statistics.standard_error, -1, values, self.worlds)

    def _notes(self) -> Sequence[str]:
        return [f"Means ± standard errors over {len(self.worlds)} episodes."]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Line(Landscape):
    """The return along a line: `returns` is `[K, N]`.

    Attributes:
        positions: `[K]`, 0 at the first policy and 1 at the second.
    """

    positions: np.ndarray

    def _title(self) -> str:
        return f"The {self.label} from {self.names[0]} to {self.names[1]}"

    def _table(self) -> Sequence[Sequence[str]]:
        cells = map(_with_error, self.means, self.standard_errors)
        rows = [(f"{x:.3g}", cell) for x, cell in zip(self.positions, cells, strict=True)]
        return [("position", self.label), *rows]

    def _draw(self, ax: Any, label: str | None) -> None:
        drawn = ax.errorbar(self.positions, self.means, self.standard_errors, fmt=".-", capsize=2)
        xlabel = f"position on the line from {self.names[0]} (0) to {self.names[1]} (1)"
        figures.set_texts(ax, xlabel=xlabel, ylabel=f"{self.label} ± standard error")
        ax.grid(alpha=0.3)
        figures.add_legend(ax, [] if label is None else [(drawn, label)])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plane(Landscape):
    """The return over a plane: `returns[i, j]` is at `(coordinates[j], coordinates[i])`.

    Attributes:
        coordinates: `[K]`, along each axis. The policy is at `(0, 0)`.
        landmarks: The coordinates of the policies that span the plane.
    """

    coordinates: np.ndarray
    landmarks: tuple[tuple[float, float], ...]

    def _title(self) -> str:
        return f"The {self.label} over a plane"

    def _table(self) -> Sequence[Sequence[str]]:
        labels = [f"{x:.3g}" for x in self.coordinates]
        rows = zip(labels, self.means, self.standard_errors, strict=True)
        return [("y \\ x", *labels), *((y, *map(_with_error, *row)) for y, *row in rows)]

    def _notes(self) -> Sequence[str]:
        x, y = self._axis_names()
        return [f"x is the {x}, and y the {y}.", *super()._notes()]

    def _axis_names(self) -> list[str]:
        first, *others = self.names[: len(self.landmarks)]
        if others:
            return [f"position from {first} (0) to {other} (1)" for other in others]
        return [f"step from {first} along random direction {number}" for number in (1, 2)]

    def _draw(self, ax: Any, label: str | None) -> None:
        errors, spacing = self.standard_errors, self.coordinates[1] - self.coordinates[0]
        mesh = ax.pcolormesh(self.coordinates, self.coordinates, self.means, shading="nearest")
        meaning = self.label
        if errors.any():
            x, y = (grid.ravel() for grid in np.meshgrid(self.coordinates, self.coordinates))
            bars = 0.4 * spacing * errors.ravel() / errors.max()
            ax.errorbar(x, y, bars, fmt="none", ecolor="white", elinewidth=1)
            meaning += f"\nbars: standard errors, the longest ±{errors.max():.2g}"
        ax.figure.colorbar(mesh, ax=ax, label=figures.drawable(meaning))
        style = {"color": "red", "markeredgecolor": "white", "markersize": 10}
        entries = [
            (ax.plot(*place, marker, **style)[0], name)
            for place, marker, name in zip(self.landmarks, "os^", self.names, strict=False)
        ]
        xlabel, ylabel = self._axis_names()
        figures.set_texts(ax, title=label or "", xlabel=xlabel, ylabel=ylabel)
        figures.add_legend(ax, entries)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Directions(Landscape):
    """The return a step each way along random directions (Ahmed et al., 2019).

    `returns` is `[D, 2, N]`: forwards, then backwards.

    Attributes:
        centre_returns: `[N]`, at the policy itself.
        radius: The length of the step.
    """

    centre_returns: np.ndarray
    radius: float

    @property
    def changes(self) -> np.ndarray:
        """`[D, 2]`, the change in the mean return. Both are negative at a local maximum."""
        return self._changes.mean(axis=-1)

    @property
    def slopes(self) -> np.ndarray:
        """`[D]`, `(forwards - backwards) / (2 * radius)`: the gradient along each direction."""
        return self._slopes.mean(axis=-1)

    @property
    def slope_errors(self) -> np.ndarray:
        """`[D]`, the standard errors of `slopes`."""
        return self._errors_of(self._slopes)

    @property
    def curvatures(self) -> np.ndarray:
        """`[D]`, `(forwards + backwards - 2 * centre) / radius**2`."""
        return self._curvatures.mean(axis=-1)

    @property
    def curvature_errors(self) -> np.ndarray:
        """`[D]`, the standard errors of `curvatures`."""
        return self._errors_of(self._curvatures)

    @property
    def _changes(self) -> np.ndarray:
        return self.returns - self.centre_returns

    @property
    def _slopes(self) -> np.ndarray:
        return (self.returns[:, 0] - self.returns[:, 1]) / (2 * self.radius)

    @property
    def _curvatures(self) -> np.ndarray:
        return self._changes.sum(axis=1) / self.radius**2

    def _title(self) -> str:
        return (
            f"The {self.label} {self.radius:g} away, in {len(self.returns)} directions from "
            f"{self.names[0]}"
        )

    def _table(self) -> Sequence[Sequence[str]]:
        rows: list[Sequence[str]] = [("", "least", "median", "greatest")]
        for name, values, errors in (
            ("size of the slope", np.abs(self.slopes), self.slope_errors),
            ("curvature", self.curvatures, self.curvature_errors),
        ):
            chosen = np.argsort(values)[[0, len(values) // 2, -1]]
            rows.append((name, *map(_with_error, values[chosen], errors[chosen])))
        return rows

    def _notes(self) -> Sequence[str]:
        centre = _with_error(self.centre_returns.mean(), self._errors_of(self.centre_returns))
        n_better = (self.changes > 2 * self._errors_of(self._changes)).any(axis=1).sum()
        return [
            f"At the policy it is {centre}. It rises by over two standard errors along {n_better} "
            "of the directions.",
            *super()._notes(),
        ]

    def _draw(self, ax: Any, label: str | None) -> None:
        errors = self._errors_of(self._changes)
        drawn = ax.errorbar(*self.changes.T, errors[:, 1], errors[:, 0], fmt=".", elinewidth=0.5)
        ax.axhline(0, color="0.6", linewidth=1)
        ax.axvline(0, color="0.6", linewidth=1)
        ax.axline((0, 0), slope=-1, color="0.6", linewidth=1, linestyle=":")
        change = f"change in {self.label}, {self.radius:g}"
        ax.set(xlabel=f"{change} forwards", ylabel=f"{change} backwards\nbars: standard errors")
        figures.add_legend(ax, [(drawn, self.names[0] if label is None else label)])


def _with_error(mean: Any, error: Any) -> str:
    return f"{mean:.4g} ± {error:.2g}"
