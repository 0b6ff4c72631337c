"""The two sources of an action's chance: each episode's own noise, or the policy's own sampler."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rollgrad._acting.noise import NoiseByTurn, NoiseRing
from rollgrad._distributions import heads
from rollgrad._spaces import action_masks, conversions, spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree

# A slot, the generator of its episode's noise as it was at the start, and the episode's age.
OpenEpisode = tuple[int, np.random.Generator, int]


@dataclasses.dataclass
class HeadSampler:
    """Samples a head from each episode's own noise, whichever engine gives its parameters.

    Attributes:
        head: The distribution's families.
        deterministic: Use no noise, which gives the mode of most families.
        gives_modes: The engine's outputs end with each part's most likely action, which is taken.
        keeps_time: Every live slot acts at each call.
    """

    head: heads.Head
    deterministic: bool
    gives_modes: bool = False
    keeps_time: bool = True

    def begin(self, n_slots: int) -> None:
        self._noise: Any = (NoiseRing if self.keeps_time else NoiseByTurn)(self.head, n_slots)
        self._ticks: list[tuple[Any, ...]] = []

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None:
        if not self.deterministic:
            self._noise.start_episode(slot, generator, age)

    def carry_on(self, noise: NoiseRing | None, episodes: Iterable[OpenEpisode]) -> None:
        """Takes what `pause` gave if that fits, and otherwise draws the used noise again."""
        if noise is not None and noise.head == self.head and not self.deterministic:
            self._noise = noise
        else:
            for episode in episodes:
                self.start_episode(*episode)

    def pause(self) -> NoiseRing | None:
        return None if self.deterministic else self._noise

    def choose(
        self, engine: Any, features: Any, state: Any, masks: Any, slots: np.ndarray
    ) -> tuple[Tree, Any]:
        """Returns the raw actions, and the next state."""
        head, (parameters, state) = self.head, engine(features, state)
        if masks is not None:
            parameters = head.masked(parameters, masks)
        if self.gives_modes:
            parameters, modes = parameters[: -len(head.parts)], parameters[-len(head.parts) :]
            draws, actions = head.take(parameters, modes)
        else:
            draws, actions = head.sample(parameters, self._noise.next_row(slots))
        self._ticks.append((parameters, draws, actions))
        return actions, state

    def latest(self) -> dict[str, Tree]:
        """Returns what `finish` does, for the latest tick alone."""
        return self.head.finish(*self._ticks[-1])

    def finish(self) -> dict[str, Tree]:
        """Returns the record's actions and log-probabilities, for all the rows in turn."""
        parameters, draws, actions = zip(*self._ticks, strict=True)
        self._ticks.clear()
        n_rows = [len(tick[0]) for tick in draws]
        columns = self.head.finish(
            [_join(each, n_rows) for each in zip(*parameters, strict=True)],
            [np.concatenate(each) for each in zip(*draws, strict=True)],
            trees.concatenate(actions),
        )
        if not np.isfinite(columns["log_probs"]).all():
            conversions.raise_not_finite("log-probability")
        return columns


@dataclasses.dataclass
class PolicySampler:
    """Lets the engine draw: from a distribution that has no head, or inside a callable.

    Its noise belongs to the collection, and so depends on the batch's size.

    Attributes:
        space: Of the actions.
        generator: The engine takes its seeds from it.
        obeys_masks: False for a callable, whose choices are only held to them.
    """

    space: spaces.Space
    generator: np.random.Generator
    obeys_masks: bool

    def begin(self, n_slots: int) -> None:
        self._ticks: list[dict[str, Tree]] = []

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None:
        pass

    def carry_on(self, noise: Any, episodes: Iterable[OpenEpisode]) -> None:
        pass

    def pause(self) -> None:
        pass

    def choose(
        self, engine: Any, features: Any, state: Any, masks: Any, slots: np.ndarray
    ) -> tuple[Tree, Any]:
        drawn, state = engine(features, state, masks, self.generator)
        if not np.isfinite(drawn["log_probs"]).all():
            conversions.raise_not_finite("log-probability")
        for name in ("actions", "unsquashed_actions"):
            drawn[name] = trees.with_keys_of(spaces.as_tree(self.space), drawn[name])
        conversions.check_raw_actions(self.space, drawn["actions"])
        if masks is not None and not self.obeys_masks:
            action_masks.check_obeyed(self.space, masks, drawn["actions"])
        self._ticks.append(drawn)
        return drawn["actions"], state

    def latest(self) -> dict[str, Tree]:
        return self._ticks[-1]

    def finish(self) -> dict[str, Tree]:
        return trees.concatenate(self._ticks)


def _join(by_tick: Sequence[np.ndarray], n_rows: list[int]) -> np.ndarray:
    """Returns a parameter's rows; or its one row, if that is the same for all."""
    if all(each is by_tick[0] for each in by_tick):
        return by_tick[0]
    joined = np.concatenate(by_tick)
    return joined if len(joined) == sum(n_rows) else np.repeat(joined, n_rows, axis=0)
