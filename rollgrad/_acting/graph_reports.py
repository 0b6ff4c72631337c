"""Makes the wrappers' reports of what a compiled loop has logged, and looks for NaNs in it."""

import math
from typing import Any

import numpy as np

from rollgrad._acting.graph_loop import Turns
from rollgrad._acting.world import World
from rollgrad._batches import finite_check
from rollgrad._support import trees
from rollgrad._support.trees import Tree


class GraphReports:
    """Does for `GraphStage`s what `Stages.report` does for the stages of the Python executor."""

    def __init__(self, world: World, n_slots: int) -> None:
        self._onlookers, self._n_slots = world.onlookers, n_slots
        self._samples: list[list[Tree]] = [[] for _ in world.onlookers]
        self._messages: list[dict[str, str]] = [{} for _ in world.onlookers]

    def add(
        self,
        at_resets: Tree,
        is_new: Any,
        at_steps: Tree,
        taken: np.ndarray,
        ages: np.ndarray,
        turns: Turns | None = None,
    ) -> None:
        """Takes one run of the loop, and raises if an onlooker that does so has met a NaN.

        Args:
            at_resets: What the onlookers saw of the first observations, `[lanes, ...]`.
            is_new: The lanes for which that counts.
            at_steps: What they saw of the steps, `[ticks, lanes, ...]`.
            taken: How many of those each lane took.
            ages: Of the episodes, before the run.
            turns: Where lanes went on to other episodes.
        """
        live = np.arange(taken.max())[:, None] < taken
        are_taken = np.zeros_like(live) if turns is None else turns.are_taken[: len(live)]
        for depth, stage in enumerate(self._onlookers):
            first, (later, rewards, totals) = at_resets[depth][0], at_steps[depth]
            at_turns = None if turns is None else turns.seen[depth][0]
            if stage.on_nonfinite != "ignore":
                found = [
                    *_first_faults("observation", _as_one_tick(first), is_new[None], -1),
                    *_first_faults("observation", at_turns, are_taken, 0.5),
                    *_first_faults("observation", later, live),
                    *_first_faults("reward", rewards, live),
                ]
                for tick, name, lane, value in sorted(found):
                    earlier = are_taken[: max(math.ceil(tick), 0), lane].nonzero()[0]
                    step = math.floor(tick) - (earlier[-1] if len(earlier) else -1 - ages[lane])
                    message = finite_check.describe(lane % self._n_slots, name, value, step)
                    if stage.on_nonfinite == "raise":
                        finite_check.refuse(message, in_wrapper=depth > 0)
                    self._messages[depth].setdefault(name, message)
            if stage.reports:
                later, totals = rows_of((later, totals), live.ravel().nonzero()[0])
                seen = [trees.take(first, is_new), later]
                if at_turns is not None:
                    seen.append(rows_of(at_turns, are_taken.ravel().nonzero()[0]))
                self._samples[depth].append((trees.concatenate(seen), totals))

    def result(self) -> list[Any]:
        reports = []
        for stage, samples, said in zip(
            self._onlookers, self._samples, self._messages, strict=True
        ):
            own = stage.report(*trees.concatenate(samples)) if stage.reports else None
            reports.append(own if stage.reports else list(said.values()) or None)
        return reports


def rows_of(logs: Tree, rows: np.ndarray) -> Tree:
    """Returns these rows of `[ticks, lanes, ...]` logs, counted as `tick * lanes + lane`."""
    return trees.map_leaves(
        lambda log: log.reshape(log.shape[0] * log.shape[1], *log.shape[2:]).take(rows, 0), logs
    )


def _as_one_tick(tree: Tree) -> Tree:
    return trees.map_leaves(lambda leaf: leaf[None], tree)


def _first_faults(
    name: str, logs: Tree, live: np.ndarray, shift: float = 0
) -> list[tuple[Any, ...]]:
    """Returns the tick, the name, the lane and the value of each leaf's first NaN or infinity."""
    found = []
    for path, log in trees.named_leaves(logs, name):
        log = log[: len(live)]
        if log.dtype.kind == "f" and not (is_finite := np.isfinite(log)).all():
            places = np.argwhere(~is_finite & live.reshape(*live.shape, *[1] * (log.ndim - 2)))
            found += [(at[0] + shift, path, at[1], log[tuple(at)]) for at in places[:1]]
    return found
