"""Normalisation of observations and rewards by running statistics."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._core import array_files, checks, spaces, trees
from rollgrad._core.array_files import Arrays
from rollgrad._core.files import PathLike
from rollgrad._core.trees import Tree
from rollgrad.batch_env import BatchEnv
from rollgrad.batch_env.backends.protocol import StageFactory, Stepper
from rollgrad.wrappers import _normalizing
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._moments import Moments
from rollgrad.wrappers._statistics import FORMAT_VERSION, Statistics


class Normalize(BatchWrapper):
    """Brings observations to mean 0 and variance 1, and discounted returns to variance 1.

    During a collection the statistics are frozen, and its steps are merged in after it. Stepping
    by hand updates them at each step. Evaluation never does. Choices, bits and pixels pass
    unchanged; pixels are images of `uint8`, or with the bounds 0..1, -1..1 or 0..255.
    Raw rewards stay in a record's `raw_rewards`.

    Args:
        env: The batch.
        observations: Whether to normalise the Box parts of observations.
        pixels: Normalise pixels too, as suits an image that holds small codes and not brightness.
        rewards: Whether to divide rewards by the standard deviation of the discounted sum of an
            episode's rewards so far.
        discount: Of that sum.
        clip_observations: The largest size of a normalised observation, or `None`.
        clip_rewards: The largest size of a normalised reward, or `None`.

    Attributes:
        raw_observations: When stepping by hand, each slot's latest observation, unnormalised.
        raw_rewards: Likewise the rewards of the latest step; 0 for a slot that did not take it.
    """

    def __init__(
        self,
        env: BatchEnv,
        *,
        observations: bool = True,
        pixels: bool = False,
        rewards: bool = True,
        discount: float = 0.99,
        clip_observations: float | None = 10.0,
        clip_rewards: float | None = 10.0,
    ) -> None:
        super().__init__(env)
        if pixels and not observations:
            raise ValueError("Pixels are observations: to normalise them, leave those on too.")
        tree = spaces.as_tree(env.observation_space)
        self._statistics = Statistics(
            leaves=tree,
            observations=None,
            returns=Moments.empty(()) if rewards else None,
            discount=checks.check_fraction("discount", discount),
            observation_limit=_check_limit("clip_observations", clip_observations),
            reward_limit=_check_limit("clip_rewards", clip_rewards),
            covers_observations=observations,
            covers_pixels=pixels,
        ).emptied()
        limit = self._statistics.observation_limit
        normalized = trees.map_leaves(
            lambda leaf, moments: gym_spaces.Box(-limit, limit, leaf.shape) if moments else leaf,
            tree,
            self._statistics.observations,
        )
        super().__init__(env, spaces.from_tree(normalized))
        self.keeps_observations = not trees.leaves(self._statistics.observations)
        self._frozen = False
        self.raw_observations = spaces.zeros(env.observation_space, len(env))
        self.raw_rewards = np.zeros(len(env))

    @property
    def observation_statistics(self) -> Tree:
        """`Moments`, in the observation's structure, with `None` for a part that is unchanged."""
        return self._statistics.observations

    @property
    def reward_statistics(self) -> Moments | None:
        """The `Moments` of the discounted sums: one sample for each step taken."""
        return self._statistics.returns

    @property
    def frozen(self) -> bool:
        """Whether the statistics have stopped following the environments."""
        return self._frozen

    def freeze(self, frozen: bool = True) -> None:
        """Stops updating the statistics; `freeze(False)` goes on again."""
        self._frozen = frozen

    def normalize_observations(self, observations: Any) -> Tree:
        """Returns raw observations, with any leading axes, as this wrapper would now give them."""
        space = self.env.observation_space
        return self._statistics.normalize(spaces.as_batch(space, observations, "observations"))

    def unnormalize_observations(self, observations: Any) -> Tree:
        """The inverse of `normalize_observations`, for values that were not clipped."""
        scale = self._statistics.scale
        return trees.map_leaves(
            lambda values, moments: values / scale(moments) + moments.mean if moments else values,
            spaces.as_batch(self.observation_space, observations, "observations"),
            self._statistics.observations,
        )

    def save_statistics(self, path: PathLike) -> None:
        """Writes the statistics to a `.npz` file."""
        array_files.write(path, "statistics", FORMAT_VERSION, self.get_state())

    def load_statistics(self, path: PathLike) -> None:
        """Takes the statistics from a file that `save_statistics` wrote."""
        state = array_files.read(path, "statistics", FORMAT_VERSION)
        try:
            self.set_state(state)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def feature_normalization(self) -> tuple[np.ndarray, ...] | None:
        """Returns the mean, scale and limit of each flat feature; `None` if all are unchanged."""
        return None if self.keeps_observations else self._statistics.by_feature()

    def stage_factory(self) -> StageFactory:
        return functools.partial(_normalizing.CollectionStage, statistics=self._statistics)

    def stepping_stage(self, inner: Stepper) -> Stepper:
        return _normalizing.SteppingStage(inner, self._statistics, self._see_by_hand)

    def absorb(self, reports: Sequence[Any], *, learn: bool) -> None:
        if learn and not self._frozen:
            for report in reports:
                self._statistics = self._statistics.merge(report)

    def get_state(self) -> Arrays:
        return self._statistics.to_arrays()

    def set_state(self, state: Arrays) -> None:
        self._statistics = self._statistics.from_arrays(state)

    def graph_stage(self) -> GraphStage:
        return _normalizing.InGraph(self._statistics, self._frozen)

    def _see_by_hand(
        self, slots: np.ndarray, observations: Tree, rewards: Any, moments: Tree
    ) -> Statistics:
        self.raw_observations = trees.copy(self.raw_observations)
        trees.put(self.raw_observations, slots, observations)
        if rewards is not None:
            self.raw_rewards = np.zeros(len(self))
            self.raw_rewards[slots] = rewards
        self.absorb([moments], learn=True)
        return self._statistics


def _check_limit(name: str, limit: float | None) -> float:
    return math.inf if limit is None else checks.check_positive(name, limit)
