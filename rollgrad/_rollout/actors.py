"""What the rollout loop asks of an actor, and the actor for the built-in heads."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rollgrad._basics.trees import Tree
from rollgrad._rollout import heads

# An episode draws its noise in blocks of this many steps. Changing it changes seeded episodes.
NOISE_BLOCK = 64


class Actor(Protocol):
    """Chooses the actions of one rollout."""

    def begin(self, n_slots: int) -> None:
        """Is called once, where the rollout runs."""

    def start_episode(self, slot: int, generator: np.random.Generator) -> None: ...

    def act(
        self, slots: np.ndarray, ages: np.ndarray, observations: Tree, masks: np.ndarray | None
    ) -> tuple[Tree, dict[str, Tree]]:
        """Returns the environments' actions, and rows for the loop to keep."""

    def finish(self, kept: dict[str, Tree]) -> dict[str, Tree]:
        """Turns all the kept rows into the record's `actions` and `log_probs`."""


class Network(Protocol):
    """Maps features to a head's outputs, keeping any state by slot."""

    def begin(self, n_slots: int) -> None: ...

    def __call__(self, slots: np.ndarray, ages: np.ndarray, features: np.ndarray) -> np.ndarray: ...


@dataclasses.dataclass
class HeadActor:
    """Samples a built-in head with each episode's own noise, whatever computes its outputs."""

    featurize: Callable[[Tree], np.ndarray]
    network: Network
    head: heads.Head
    convert_action: Callable[[Tree], Tree]
    deterministic: bool

    def begin(self, n_slots: int) -> None:
        self.network.begin(n_slots)
        self._generators: list[Any] = [None] * n_slots
        self._noise = np.zeros((n_slots, NOISE_BLOCK, self.head.size), np.float32)

    def start_episode(self, slot: int, generator: np.random.Generator) -> None:
        self._generators[slot] = generator

    def act(
        self, slots: np.ndarray, ages: np.ndarray, observations: Tree, masks: np.ndarray | None
    ) -> tuple[Tree, dict[str, Tree]]:
        outputs = self.network(slots, ages, self.featurize(observations))
        if masks is not None:
            outputs = np.where(masks, outputs, -np.inf)
        samples = self.head.sample(outputs, self._next_noise(slots, ages))
        return self.convert_action(_to_actions(self.head, samples)), {
            "outputs": outputs,
            "samples": samples,
        }

    def finish(self, kept: dict[str, Tree]) -> dict[str, Tree]:
        return finish_samples(self.head, kept["outputs"], kept["samples"])

    def _next_noise(self, slots: np.ndarray, ages: np.ndarray) -> np.ndarray:
        positions = ages % NOISE_BLOCK
        if not self.deterministic and np.count_nonzero(positions) < len(positions):
            for slot in slots[positions == 0].tolist():
                self._noise[slot] = self.head.draw_noise(self._generators[slot], NOISE_BLOCK)
        return self._noise[slots, positions]


def finish_samples(head: heads.Head, outputs: np.ndarray, samples: Tree) -> dict[str, Tree]:
    """Returns the record's fields that follow from a head's outputs and samples."""
    actions = _to_actions(head, samples)
    return {
        "actions": actions,
        "log_probs": head.log_prob(outputs, samples).astype(np.float32),
        "unsquashed_actions": None if actions is samples else samples,
    }


def _to_actions(head: heads.Head, samples: Tree) -> Tree:
    return head.squash(samples) if type(head) is heads.SquashedHead else samples
