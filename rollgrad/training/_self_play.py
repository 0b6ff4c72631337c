"""The opponents of a policy in self-play: itself, and snapshots from all of its past."""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._support.state import State
from rollgrad.policies import FrozenPolicy, PolicyLike

_N_SNAPSHOTS = 16


class SelfPlay:
    """Keeps a uniform sample of the policy's past weights. Each iteration meets one of them.

    Attributes:
        pool: For the collector: the policy, and that snapshot.
    """

    def __init__(self, policy: PolicyLike) -> None:
        self._policy, self._opponent = policy, FrozenPolicy(policy)
        self.pool = [policy, self._opponent]
        self._kept: list[list[np.ndarray]] = []

    def begin(self, iteration: int, generator: np.random.Generator) -> None:
        """Offers the present weights to the sample, and picks the iteration's opponent."""
        weights = list(map(np.asarray, FrozenPolicy(self._policy).weights))
        # After a layer is frozen or thawed, the older snapshots no longer fit.
        shapes = list(map(np.shape, weights))
        self._kept = [each for each in self._kept if list(map(np.shape, each)) == shapes]
        is_full = len(self._kept) >= _N_SNAPSHOTS
        place = int(generator.integers(iteration)) if is_full else len(self._kept)
        if place < _N_SNAPSHOTS:
            self._kept[place : place + 1] = [weights]
        chosen = self._kept[generator.integers(len(self._kept))]
        self._opponent.weights = list(map(tf.constant, chosen))

    def get_state(self) -> State:
        return self._kept

    def set_state(self, state: Any) -> None:
        self._kept = [list(each) for each in state or ()]
