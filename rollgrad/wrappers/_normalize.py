"""Normalisation of observations and rewards by running statistics."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._batches.backends.protocol import StageFactory
from rollgrad._batches.batch import BatchEnv
from rollgrad._files import array_files
from rollgrad._files.files import PathLike
from rollgrad._spaces import spaces
from rollgrad._support import checks, trees, value_texts
from rollgrad._support.trees import Arrays, Tree
from rollgrad.wrappers import stored_statistics
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._moments import Moments
from rollgrad.wrappers._normalizing import LinkToWrapper, Normalizing, NormalizingStage
from rollgrad.wrappers._statistics import Rules, Statistics


class Normalize(BatchWrapper):
    """Brings observations to mean 0 and variance 1, and discounted returns to variance 1.

    During a collection the statistics are frozen, and its steps are merged in after it. Stepping
    by hand updates them at each step. Evaluation never does. Choices and bits pass unchanged. Raw
    rewards stay in a record's `raw_rewards`.

    Statistics that are loaded bring the `pixels`, `discount` and `clip_rewards` that they began
    with, unless those are given.

    Args:
        env: The batch.
        observations: Whether to normalise the Box parts of observations.
        pixels: For images of `uint8`, or with the bounds 0..1, -1..1 or 0..255. By default a bright
            image passes unchanged, and in a dark one, such as a grid of small codes, each pixel's
            range is stretched over the whole scale. `False` leaves all alone, and `True` normalises
            them like vectors.
        rewards: Whether to divide rewards by the standard deviation of the discounted sum of an
            episode's rewards so far.
        discount: Of that sum. By default it is that of `train`'s algorithm, or else 0.99.
        clip_observations: The largest size of a normalised observation, or `None`.
        clip_rewards: The largest size of a normalised reward, or `None`. By default there is no
            limit, since rewards beyond one become equal.

    Attributes:
        raw_observations: When stepping by hand, each slot's latest observation, unnormalised.
        raw_rewards: Likewise the rewards of the latest step; 0 for a slot that did not take it.
    """

    def __init__(
        self,
        env: BatchEnv,
        *,
        observations: bool = True,
        pixels: bool | None = None,
        rewards: bool = True,
        discount: float | None = None,
        clip_observations: float | None = 10.0,
        clip_rewards: float | Literal["default"] | None = "default",
    ) -> None:
        super().__init__(env)
        if pixels and not observations:
            raise ValueError("Pixels are observations: to normalise them, leave those on too.")
        self._given: dict[str, Any] = {"stretches_dark_images": False} if pixels is False else {}
        if discount is not None:
            self._given["discount"] = float(checks.check_fraction("discount", discount))
        if clip_rewards != "default":
            self._given["reward_limit"] = _check_limit("clip_rewards", clip_rewards)
        tree, rules = spaces.as_tree(env.observation_space), Rules(**self._given)
        self._statistics = Statistics(
            leaves=tree,
            observations=None,
            ranges=None,
            returns=Moments.empty(()) if rewards else None,
            observation_limit=_check_limit("clip_observations", clip_observations),
            covers_observations=observations,
            covers_pixels=bool(pixels),
            rules=rules,
        ).emptied(rules)
        limit = self._statistics.observation_limit
        normalized = trees.map_leaves(
            lambda leaf, moments: gym_spaces.Box(-limit, limit, leaf.shape) if moments else leaf,
            tree,
            self._statistics.observations,
        )
        super().__init__(env, spaces.from_tree(normalized))
        self._frozen = False
        self._shown: Any = None
        self.raw_observations = spaces.zeros(env.observation_space, len(env))
        self.raw_rewards = np.zeros(len(env))

    @property
    def keeps_observations(self) -> bool:
        """Whether observations pass unchanged for now."""
        return not trees.leaves(self._statistics.rescalings)

    @property
    def stretches_images(self) -> bool:
        """Whether it has found a dark image, which it stretches."""
        return bool(trees.leaves(self._statistics.stretching))

    @property
    def n_observations_seen(self) -> int | None:
        """`None` if it keeps no statistics of them. Images alone count as 1, however many."""
        statistics = self._statistics
        counts = [each.count for each in trees.leaves(statistics.observations)]
        counts += [int(each.high.any()) for each in trees.leaves(statistics.ranges)]
        return max(counts, default=None)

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
        for each in self._of_role.values():
            each.freeze(frozen)

    def of_role(self, role: str) -> BatchEnv:
        """Returns that role's own normaliser, which starts frozen if this one is."""
        is_new, own = role not in self._of_role, super().of_role(role)
        if is_new:
            own.freeze(self._frozen)
        return own

    def follow_discount(self, discount: float, *, must_agree: bool = False) -> None:
        """Sums rewards with a learner's discount, unless it has been given one or is frozen.

        Sums with another discount are forgotten.

        Args:
            discount: The learner's.
            must_agree: Raise if this wrapper has been given another.
        """
        statistics, own = self._statistics, self._given.get("discount", discount)
        if statistics.returns is None:
            self.batch_arguments.pop("discount", None)
            return
        if must_agree and own != discount:
            raise ValueError(
                f"Normalize has discount={own:g}, but the learner has discount={discount:g}, so "
                "rewards would be scaled for other returns than those it learns from. Leave "
                "Normalize's out, and it takes the learner's."
            )
        if own != statistics.rules.discount and not self._frozen:
            rules = dataclasses.replace(statistics.rules, discount=float(own))
            self._statistics = dataclasses.replace(
                statistics, rules=rules, returns=Moments.empty(())
            )
        self.batch_arguments["discount"] = value_texts.text_of(own)  # However it came to it.

    def normalize_observations(self, observations: Any) -> Tree:
        """Returns raw observations, with any leading axes, as this wrapper would now give them."""
        batch = spaces.as_batch(self.env.observation_space, observations, "observations")
        formulas = Normalizing(self._statistics)
        return formulas.observe(formulas.values, (), batch)[0]

    def unnormalize_observations(self, observations: Any) -> Tree:
        """The inverse of `normalize_observations`, for values that were not clipped."""
        batch = spaces.as_batch(self.observation_space, observations, "observations")
        return self._statistics.unnormalize(batch)

    def save_statistics(self, path: PathLike) -> None:
        """Writes the statistics to a `.npz` file."""
        if self._of_role and not self.n_observations_seen:
            raise ValueError("Each role has its own statistics. Save them from env.of_role(role).")
        array_files.write(path, "statistics", stored_statistics.VERSION, self.get_state())

    def load_statistics(self, path: PathLike) -> None:
        """Takes the statistics from a file that `save_statistics` wrote."""
        state = array_files.read(path, "statistics", stored_statistics.VERSION)
        try:
            self.set_state(state)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def take_statistics(self, state: Arrays, *, of_observations: bool = True) -> None:
        """Takes another normaliser's `get_state()`, but keeps its own way with rewards."""
        self.set_state(stored_statistics.taken_over(self.get_state(), state, of_observations))

    def pass_observations(self) -> None:
        """Leaves observations as they are from now on. That is stored with the statistics."""
        before = self._statistics
        emptied = before.emptied(dataclasses.replace(before.rules, passes_observations=True))
        self._statistics = dataclasses.replace(emptied, returns=before.returns)

    @contextlib.contextmanager
    def showing(self, stage: GraphStage) -> Iterator[None]:
        """Inside, collections get the observations of another normaliser's `graph_stage()`."""
        self._shown = stage
        try:
            yield
        finally:
            self._shown = None

    def stage_factory(self) -> StageFactory:
        formulas, link = self._formulas(is_frozen=False), LinkToWrapper(self._see_by_hand)
        return functools.partial(NormalizingStage, formulas=formulas, link=link)

    def absorb(self, reports: Sequence[Any], *, learn: bool) -> None:
        if learn and not self._frozen and any(reports):
            self._statistics = self._statistics.merge(reports)

    def get_state(self) -> Arrays:
        return stored_statistics.to_arrays(self._statistics)

    def set_state(self, state: Arrays) -> None:
        self._statistics = stored_statistics.from_arrays(state, self._statistics, self._given)

    def graph_stage(self) -> GraphStage:
        return self._formulas(is_frozen=self._frozen)

    def _formulas(self, *, is_frozen: bool) -> Normalizing:
        formulas = Normalizing(self._statistics, is_frozen)
        if self._shown is not None:
            formulas.show_as(self._shown)
        return formulas

    def _see_by_hand(
        self, slots: np.ndarray, observations: Tree, rewards: Any, sums: np.ndarray
    ) -> Normalizing:
        self.raw_observations = trees.copy(self.raw_observations)
        trees.put(self.raw_observations, slots, observations)
        if rewards is not None:
            self.raw_rewards = np.zeros(len(self))
            self.raw_rewards[slots] = rewards
        Normalize.absorb(self, [self._statistics.summarize(observations, sums)], learn=True)
        return Normalizing(self._statistics)


def _check_limit(name: str, limit: Any) -> float:
    return math.inf if limit is None else float(checks.check_positive(name, limit))
