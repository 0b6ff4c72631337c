"""Episodes as data, apart from the policy that played them."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollgrad._records import packing
from rollgrad._records.records import EpisodeBatch
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad.datasets import _record

BY_STEP = ("observations", "actions", "rewards")
# How the policy acted. Each may be `None`.
OF_POLICY = ("log_probs", "raw_actions", "unsquashed_actions", "action_masks")
BY_EPISODE = ("lengths", "terminated", "truncated", "final_observations")


class Episode(NamedTuple):
    """One episode of `L` steps.

    Attributes:
        observations: `[L + 1, ...]`, from the reset's to the final one.
        actions: `[L, ...]`.
        rewards: `[L]`.
        terminated: Whether it reached a terminal state.
        truncated: Whether it was cut off.
    """

    observations: Tree
    actions: Tree
    rewards: np.ndarray
    terminated: bool
    truncated: bool


class Transitions(NamedTuple):
    """One row for each step. The flags can be true only at an episode's last step."""

    observations: Tree
    actions: Tree
    rewards: np.ndarray
    next_observations: Tree
    terminated: np.ndarray
    truncated: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """`N` whole episodes with `S` steps in all, stored one after another.

    An integer index gives an `Episode`, and so does iterating. A slice, a list or a mask gives a
    smaller dataset. Observations and actions have their space's structure and dtypes.

    Attributes:
        observation_space: Of one environment.
        action_space: Of one environment.
        observations: `[S, ...]`, what each action was chosen on.
        actions: `[S, ...]`, as the environment got them: clipped, and counted from its `start`.
        rewards: `[S]`, float64.
        lengths: `[N]`, int64.
        terminated: `[N]`, bool.
        truncated: `[N]`, bool.
        final_observations: `[N, ...]`, after each episode's last step.
        metadata: Your own notes, as JSON values.
        log_probs: `[S]`, float32, of the actions under the policy that sampled them. It and the
            next three are `None` if the episodes came from elsewhere, or from modes.
        raw_actions: That policy's own samples, before any clipping, which are what it scored.
        unsquashed_actions: If it was squashed, its samples before the tanh.
        action_masks: `[S, choices]`, which choices were allowed, if not always all.
    """

    observation_space: Any
    action_space: Any
    observations: Tree
    actions: Tree
    rewards: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: Tree
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    log_probs: np.ndarray | None = None
    raw_actions: Tree = None
    unsquashed_actions: Tree = None
    action_masks: np.ndarray | None = None

    def __post_init__(self) -> None:
        spaces.check_supported(self.observation_space, "The observation space")
        spaces.check_supported(self.action_space, "The action space")
        n_steps, n_episodes = np.size(self.rewards), np.size(self.lengths)
        _check_array("rewards", self.rewards, (n_steps,), np.float64)
        _check_array("lengths", self.lengths, (n_episodes,), np.int64)
        are_possible = n_episodes and ((self.lengths >= 1) & (self.lengths <= n_steps)).all()
        if not are_possible or self.lengths.sum() != n_steps:
            raise ValueError(
                f"lengths must be one or more counts above 0 that add up to the {n_steps} rewards, "
                f"got {self.lengths}."
            )
        for name in ("terminated", "truncated"):
            _check_array(name, getattr(self, name), (n_episodes,), np.bool_)
        _check_nest("observations", self.observations, self.observation_space, n_steps)
        _check_nest("actions", self.actions, self.action_space, n_steps)
        finals = self.final_observations
        _check_nest("final_observations", finals, self.observation_space, n_episodes)
        if self.log_probs is not None:
            _check_array("log_probs", self.log_probs, (n_steps,), np.float32)
        if self.action_masks is not None:
            n_choices = spaces.flat_size(self.action_space)
            _check_array("action_masks", self.action_masks, (n_steps, n_choices), np.bool_)
        for name in ("raw_actions", "unsquashed_actions"):
            _check_samples(name, getattr(self, name), self.action_space, n_steps)

    @staticmethod
    def concatenate(datasets: Sequence["Dataset"]) -> "Dataset":
        """Joins datasets of equal spaces, and keeps the first one's metadata.

        It has `log_probs` and the like only if all of them do.
        """
        if not datasets:
            raise ValueError("There are no datasets to concatenate.")
        first = datasets[0]
        for other in datasets:
            for name in ("observation_space", "action_space"):
                if getattr(other, name) != getattr(first, name):
                    raise ValueError(
                        f"Only datasets with one {name} can be joined; got "
                        f"{getattr(first, name)} and {getattr(other, name)}."
                    )
        parts = [_fields(each, *BY_STEP, *BY_EPISODE) for each in datasets]
        of_policy = [_fields(each, *OF_POLICY) for each in datasets]
        forms = {tuple((k, x.shape[1:]) for k, x in trees.named_leaves(each)) for each in of_policy}
        acting = trees.concatenate(of_policy) if len(forms) == 1 else dict.fromkeys(OF_POLICY)
        return dataclasses.replace(first, **trees.concatenate(parts), **acting)

    @property
    def n_steps(self) -> int:
        """The number of steps in all episodes."""
        return len(self.rewards)

    @property
    def returns(self) -> np.ndarray:
        """`[N]`, the sum of each episode's rewards."""
        return np.add.reduceat(self.rewards, self._first_rows)

    def transitions(self) -> Transitions:
        """Returns all the steps. After an episode's last comes its own final observation."""
        last_rows = self._first_rows + self.lengths - 1
        following = trees.map_leaves(lambda leaf: np.roll(leaf, -1, axis=0), self.observations)
        trees.put(following, last_rows, self.final_observations)
        flags = np.zeros((2, self.n_steps), bool)
        flags[:, last_rows] = self.terminated, self.truncated
        return Transitions(self.observations, self.actions, self.rewards, following, *flags)

    def as_record(self, env_spec: Any) -> EpisodeBatch:
        """Returns the episodes as a collector's record, which is what `score_trajectories` scores.

        Args:
            env_spec: An `EnvSpec` of its spaces.
        """
        return _record.record_of(self, env_spec)

    def statistics(self) -> dict[str, float]:
        """Returns the counts, and the mean, spread and range of the returns and the lengths."""
        summary: dict[str, float] = {
            "n_episodes": len(self),
            "n_steps": self.n_steps,
            "n_terminated": int(self.terminated.sum()),
            "n_truncated": int(self.truncated.sum()),
        }
        for name, values in (("return", self.returns), ("length", self.lengths)):
            for measure in ("mean", "std", "min", "max"):
                summary[f"{measure}_{name}"] = getattr(values, measure)().item()
        return summary

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._episode, range(len(self)))

    def __getitem__(self, indices: Any) -> Any:
        if isinstance(indices, numbers.Integral):
            if not -len(self) <= int(indices) < len(self):
                raise IndexError(f"There is no episode {indices} among {len(self)}.")
            return self._episode(int(indices) % len(self))
        chosen, rows = packing.select(self.lengths, indices)
        steps = trees.take(_fields(self, *BY_STEP, *OF_POLICY), rows)
        return dataclasses.replace(self, **steps, **trees.take(_fields(self, *BY_EPISODE), chosen))

    def __repr__(self) -> str:
        return f"Dataset({len(self)} episodes, {self.n_steps} steps)"

    @functools.cached_property
    def _first_rows(self) -> np.ndarray:
        return packing.first_rows(self.lengths)

    def _episode(self, index: int) -> Episode:
        rows = slice(self._first_rows[index], self._first_rows[index] + self.lengths[index])
        observations, actions, rewards = trees.take(_fields(self, *BY_STEP), rows).values()
        final = trees.take(self.final_observations, slice(index, index + 1))
        flags = bool(self.terminated[index]), bool(self.truncated[index])
        return Episode(trees.concatenate([observations, final]), actions, rewards, *flags)


def _fields(dataset: Dataset, *names: str) -> dict[str, Tree]:
    return {name: getattr(dataset, name) for name in names}


def _check_nest(name: str, values: Tree, space: spaces.Space, n_rows: int) -> None:
    leaves = dict(trees.named_leaves(spaces.as_tree(space), name))
    found = dict(trees.named_leaves(values, name))
    if set(found) != set(leaves):
        raise ValueError(f"The space needs the arrays {list(leaves)}, got {list(found)}.")
    for path, leaf in leaves.items():
        _check_array(path, found[path], (n_rows, *leaf.shape), leaf.dtype)


def _check_samples(name: str, values: Tree, space: spaces.Space, n_rows: int) -> None:
    leaves = dict(trees.named_leaves(spaces.as_tree(space), name))
    found = dict(trees.named_leaves(values, name))
    if found.keys() - leaves.keys() or (
        name == "raw_actions" and found and len(found) < len(leaves)
    ):
        raise ValueError(f"The space needs the arrays {list(leaves)}, got {list(found)}.")
    for path, value in found.items():
        size = n_rows * int(np.prod(leaves[path].shape))
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if not is_numbers or value.shape[:1] != (n_rows,) or value.size != size:
            raise ValueError(f"{path} must hold {n_rows} actions of {leaves[path]} as numbers.")


def _check_array(name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> None:
    is_array = isinstance(value, np.ndarray)
    if not is_array or value.shape != shape or value.dtype != dtype:
        found = f"{value.dtype} of shape {value.shape}" if is_array else type(value).__name__
        raise ValueError(
            f"{name} must be an array of {np.dtype(dtype)} of shape {shape}, got {found}."
        )
