"""What `Normalize` does to a step, and the stage that notes what it saw."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollgrad._batches.backends.protocol import Stepper
from rollgrad._spaces import spaces
from rollgrad._support import arithmetic, trees
from rollgrad._support.trees import Tree
from rollgrad.wrappers._array_stage import ArrayStage
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._statistics import Statistics, merged

# A stage folds its samples into summaries after this many steps or numbers, to bound its memory.
_STEPS_PER_FOLD = 256
_NUMBERS_PER_FOLD = 2**22


class Normalizing(GraphStage):
    """Applies fixed statistics, to arrays or to tensors."""

    reports = takes_arrays = True

    def __init__(self, statistics: Statistics, is_frozen: bool = False) -> None:
        self._statistics, self.is_frozen = statistics, is_frozen
        self._dtypes, rules = statistics.dtypes, statistics.rules
        returns = statistics.reward_scale, -rules.reward_limit, rules.reward_limit, rules.discount
        self.values = {
            "observations": trees.with_text_keys(statistics.rescalings),
            "returns": statistics.returns and tuple(map(np.array, returns)),
        }

    def show_as(self, other: "Normalizing") -> None:
        """Treats observations as another does. Rewards and reports stay its own."""
        self.values["observations"], self._dtypes = other.values["observations"], other._dtypes  # noqa: SLF001

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        if not isinstance(observations, dict | tuple):  # The usual case, with few calls.
            return _normalize(observations, values["observations"], self._dtypes), state
        rescalings = trees.with_keys_of(observations, values["observations"])
        return trees.map_leaves(_normalize, observations, rescalings, self._dtypes), state

    def reward(self, values: Tree, totals: Any, rewards: Any) -> tuple[Any, Any]:
        if values["returns"] is None:
            return rewards, totals
        scale, low, high, discount = values["returns"]
        return arithmetic.clip(rewards * scale, low, high), discount * totals + rewards

    def report(self, observations: Tree, totals: np.ndarray) -> Tree:
        return self._statistics.summarize(observations, totals)


def _normalize(raw: Any, rescaling: Any, dtype: Any) -> Any:
    values = raw if rescaling is None else arithmetic.rescale(raw, *rescaling)
    return values if dtype is None else arithmetic.cast(values, dtype)


class LinkToWrapper:
    """Lets a stage that is stepped by hand tell its wrapper. It never goes along to a worker."""

    def __init__(self, tell: Callable[..., Normalizing] | None = None) -> None:
        self.tell = tell

    def __reduce__(self) -> Any:
        return LinkToWrapper, ()


class NormalizingStage(ArrayStage):
    """Reports summaries of what it saw. By hand, each step counts before it is normalised."""

    def __init__(self, inner: Stepper, formulas: Normalizing, link: LinkToWrapper) -> None:
        super().__init__(inner, formulas)
        self._tell = link.tell if inner.layout.by_hand else None
        self._samples: list[tuple[Tree, np.ndarray]] = []
        self._seen: Tree = None
        size = inner.layout.n_slots * spaces.flat_size(inner.layout.observation_space)
        self._steps_per_fold = min(_STEPS_PER_FOLD, 1 + _NUMBERS_PER_FOLD // max(size, 1))

    def report(self) -> Tree:
        self._fold()
        seen, self._seen = self._seen, None
        return seen

    def _see(self, slots: np.ndarray, observations: Tree, rewards: Any, totals: np.ndarray) -> None:
        if self._tell is not None:
            self._formulas = self._tell(slots, observations, rewards, totals)
            return
        self._samples.append((observations, totals))
        if len(self._samples) == self._steps_per_fold:
            self._fold()

    def _fold(self) -> None:
        if self._samples:
            seen = self._formulas.report(*trees.concatenate(self._samples))
            self._seen = seen if self._seen is None else merged(self._seen, seen)
            self._samples.clear()
