"""A mean return for segments that does not favour short episodes, though those end first."""

import dataclasses
from typing import Any, Self

import numpy as np

from rollgrad._records.records import EpisodeBatch

_FEWEST_EPISODES = 8


@dataclasses.dataclass(frozen=True)
class Cohorts:
    """The latest episodes, by the iteration that began them. A cohort counts once all have ended.

    Attributes:
        rows: For each cohort, latest first: its iteration, how many have ended, and their returns'
            sum.
        mean_return: Of the latest ended cohorts that together have 8 episodes, and one for each
            slot. It is `None` until there are so many.
    """

    rows: tuple[tuple[int, int, float], ...] = ()
    mean_return: float | None = None

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        rows = tuple((int(began), int(n), float(total)) for began, n, total in stored["rows"])
        return cls(rows, None if stored["mean_return"] is None else float(stored["mean_return"]))

    def after(self, segment: EpisodeBatch, iteration: int, n_ticks: int, n_slots: int) -> Self:
        """Returns them with the episodes of that iteration's segment of `n_ticks` steps a slot."""
        starts = iteration + segment.first_steps // -n_ticks
        sums = {iteration: (0, 0.0)} if (starts == iteration).any() else {}
        sums |= {began: (n_ended, total) for began, n_ended, total in self.rows}
        # An older checkpoint has no rows for its open episodes, which then do not count.
        for began in set(starts.tolist()) & sums.keys():
            returns = segment.episode_returns[~segment.cut & (starts == began)]
            sums[began] = sums[began][0] + len(returns), sums[began][1] + float(returns.sum())
        oldest_open = int(np.min(starts[segment.cut], initial=iteration + 1))
        rows, n_counted, counted = [], 0, 0.0
        for began, (n_ended, total) in sums.items():
            rows.append((began, n_ended, total))
            if began < oldest_open:
                n_counted, counted = n_counted + n_ended, counted + total
                if n_counted >= max(_FEWEST_EPISODES, n_slots):
                    return type(self)(tuple(rows), counted / n_counted)
        return type(self)(tuple(rows))
