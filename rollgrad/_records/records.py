"""The record of a collection: named columns for each step and for each episode, stored packed.

A column is a tree of arrays, or `None`. Slicing, joining, padding and shipping go over all the
fields, so a new column needs only a field, or an entry in `extras`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rollgrad._records import packing
from rollgrad._records.constants import Constant
from rollgrad._records.worlds import masks_with
from rollgrad._support import trees
from rollgrad._support.trees import Tree

_UNSET: Any = None
_ZERO_FOR_WHOLE_EPISODES = {"first_steps": np.int64, "cut": bool, "earlier_returns": np.float64}
_NO_COLUMN = {"is_column": False}


class _Columns:
    """A frozen dataclass of read-only columns, which have equally many rows."""

    def __post_init__(self) -> None:
        for name, column in self.columns().items():
            object.__setattr__(self, name, read_only(column))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes through the constructor, and leaves the cached views behind."""
        return self._kind(), tuple(getattr(self, each.name) for each in _fields(type(self)))

    @classmethod
    def _kind(cls) -> type:
        return next(each for each in cls.__mro__ if _Columns in each.__bases__)

    @classmethod
    @functools.cache
    def column_names(cls) -> tuple[str, ...]:
        return tuple(each.name for each in _fields(cls) if each.metadata.get("is_column", True))

    def columns(self) -> dict[str, Tree]:
        """Returns the columns by name, and fetches any that are still in a worker."""
        return {name: getattr(self, name) for name in self.column_names()}


@dataclasses.dataclass(frozen=True)
class Steps(_Columns):
    """The steps of some episodes, one row each, episode after episode, without padding.

    Attributes:
        observations: What each action was chosen on, as the wrappers gave it; or `None` if they
            were not kept.
        actions: The policy's raw samples: not clipped, and choices counted from 0.
        rewards: float32, as the wrappers gave them.
        raw_rewards: float64, before any batch wrapper or reward conversion.
        log_probs: float32, of the actions under the policy that acted.
        action_masks: Which choices were allowed, or `None`.
        unsquashed_actions: For a squashed policy, its samples before the tanh, which float32
            cannot recover from a saturated action. Otherwise `None`.
        infos: On request, an array of each step's `info`. Otherwise `None`.
        extras: Any further columns, by name.
        step_infos: For each of the collector's `step_infos`, that entry of each step's `info`, as
            float32. A vector keeps its axes.
        unnormalized_observations: On request, those from before `Normalize`. Otherwise `None`.
        ticks: The moves that the step's world had made before it; `None` if that is the step's
            place in its episode.
        world_states: With `world_state=True`, the world's `state()`. Otherwise `None`.
    """

    observations: Tree
    actions: Tree
    rewards: np.ndarray
    raw_rewards: np.ndarray
    log_probs: np.ndarray
    action_masks: np.ndarray | None = None
    unsquashed_actions: np.ndarray | None = None
    infos: np.ndarray | None = None
    extras: dict[str, Tree] = dataclasses.field(default_factory=dict)
    step_infos: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    unnormalized_observations: Tree = None
    ticks: np.ndarray | None = None
    world_states: np.ndarray | None = None

    def __getitem__(self, rows: Any) -> Self:
        """Selects rows by a slice, or by an array of indices."""
        return self._kind()(**trees.take(self.columns(), rows))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EpisodeBatch(_Columns):
    """`N` columns: whole episodes or, from `Collector.segments`, fragments of episodes.

    `[T, N, ...]` views are padded with zeros when first read. All arrays are read-only, since a
    write would reach one view and miss the others. `dataclasses.replace` makes a changed record.

    Attributes:
        packed: The steps, without padding.
        lengths: `[N]`, the steps in each column.
        terminated: `[N]`, whether the episode reached a terminal state.
        truncated: `[N]`, whether it was cut off, by the environment or by `max_steps`.
        final_observations: `[N, ...]`, the observation after the last step.
        worlds: `[N]`. Episodes with the same number are agents of one multi-agent episode, and
            are not independent. Otherwise all numbers differ.
        slots: `[N]`, the place in the batch where each episode ran.
        spec: The `EnvSpec` that turns the observations into features.
        deterministic: Whether the actions were the policy's modes and not samples.
        n_rows: The `T` of the padded views, if more than the longest episode needs.
        n_ticks: For a whole segment, its length. Its steps then lie slot after slot, and are scored
            as `[n_ticks, slots]`. It is `None` for episodes, and for a selection of fragments.
        first_steps: `[N]`, the episode's age at the column's first step.
        cut: `[N]`, whether the episode goes on in the next call. It is then neither terminated
            nor truncated, and its final observation is the next fragment's first.
        earlier_returns: `[N]`, the raw rewards of the episode's earlier fragments, summed; and any
            that an agent got before its first turn.
        first_states: The leaves of a recurrent policy's state before each fragment, `[N, ...]`.
            Where `first_steps` is 0 they are zeros, and its `initial_state` counts.
        final_infos: For each of the `info_keywords`, `[N]` numbers from the episode's last `info`;
            NaN where it has none, or is cut.
        final_flags: For each of those, `[N]`: whether the entry was true or false, and no number.
        extras: Any further `[N, ...]` columns, by name.
        groups: `[N]`, from a collection with a `group_size`; otherwise `None`. Episodes with the
            same number had the same reset seed and options, and are not independent.
        unnormalized_spec: That of the record which `unnormalized` gives, if it can give one.
        agents: `[N]`, for a PettingZoo environment: the name of each column's agent. A column has
            no steps if its agent never got a turn.
        final_world_states: `[N, ...]`, the world's `state()` after the last step, if it is kept.
    """

    packed: Steps = dataclasses.field(metadata=_NO_COLUMN)
    lengths: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: Tree
    worlds: np.ndarray
    slots: np.ndarray
    spec: Any = dataclasses.field(default=None, metadata=_NO_COLUMN)
    deterministic: bool = dataclasses.field(default=False, metadata=_NO_COLUMN)
    n_rows: int | None = dataclasses.field(default=None, metadata=_NO_COLUMN)
    n_ticks: int | None = dataclasses.field(default=None, metadata=_NO_COLUMN)
    first_steps: np.ndarray = _UNSET
    cut: np.ndarray = _UNSET
    earlier_returns: np.ndarray = _UNSET
    first_states: tuple[np.ndarray, ...] = ()
    final_infos: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    final_flags: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    extras: dict[str, Tree] = dataclasses.field(default_factory=dict)
    groups: np.ndarray | None = None
    unnormalized_spec: Any = dataclasses.field(default=None, metadata=_NO_COLUMN)
    agents: np.ndarray | None = None
    final_world_states: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, dtype in _ZERO_FOR_WHOLE_EPISODES.items():
            if getattr(self, name) is _UNSET:
                object.__setattr__(self, name, np.zeros(len(self.lengths), dtype))
        super().__post_init__()

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        columns = "fragments" if self.has_fragments else "episodes"
        return f"EpisodeBatch({len(self)} {columns}, {self.n_steps} steps)"

    @property
    def has_fragments(self) -> bool:
        """Whether any column is less than a whole episode."""
        return bool(self.cut.any() or self.first_steps.any())

    @property
    def episode_returns(self) -> np.ndarray:
        """`[N]`, float64: the raw return of the episode so far, earlier fragments included."""
        own, has_steps = np.zeros(len(self)), self.lengths > 0
        firsts = self.first_rows[has_steps]
        own[has_steps] = np.add.reduceat(self.packed.raw_rewards, firsts, dtype=np.float64)
        return self.earlier_returns + own

    @property
    def n_steps(self) -> int:
        """The number of steps in all episodes."""
        return len(self.packed.rewards)

    @functools.cached_property
    def step_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The time and the episode of each packed row."""
        return read_only(packing.step_indices(self.lengths))

    @property
    def first_rows(self) -> np.ndarray:
        """`[N]`, the packed row at which each episode starts."""
        return packing.first_rows(self.lengths)

    @functools.cached_property
    def _live(self) -> np.ndarray:
        return np.arange(max(self.n_rows or 0, self.lengths.max())) < self.lengths[:, None]

    def pad(self, rows: Tree) -> Tree:
        """Turns packed rows into `[T, N, ...]`, with zeros after each episode's end.

        A tensor that a tape or a graph follows stays one, with its gradient. All else gives arrays.
        """

        def pad_array(leaf: np.ndarray) -> np.ndarray:
            padded = np.zeros((*self._live.shape[::-1], *leaf.shape[1:]), leaf.dtype)
            padded.swapaxes(0, 1)[self._live] = leaf
            return padded

        return self._relaid(rows, "pad", pad_array)

    def pack(self, padded: Tree) -> Tree:
        """Turns `[T, N, ...]` into packed rows: the inverse of `pad`, for tensors too."""
        return self._relaid(padded, "pack", lambda leaf: leaf.swapaxes(0, 1)[self._live])

    def _relaid(self, tree: Tree, name: str, of_array: Any) -> Tree:
        def of_leaf(leaf: Any) -> Any:
            if not type(leaf).__module__.startswith(("tensorflow.", "keras.")):
                return of_array(np.asarray(leaf))
            from rollgrad._records import tensor_rows  # Here, since workers load no TensorFlow.

            if tensor_rows.is_followed(leaf):
                return getattr(tensor_rows, name)(self, leaf)
            return of_array(np.asarray(leaf)).view(Constant)

        return trees.map_leaves(of_leaf, tree)

    @functools.cached_property
    def observations(self) -> Tree:
        """`[T, N, ...]`, in the observation space's structure and dtypes."""
        return read_only(self.pad(self.packed.observations))

    @functools.cached_property
    def actions(self) -> Tree:
        """`[T, N, ...]`, the policy's raw samples."""
        return read_only(self.pad(self.packed.actions))

    @functools.cached_property
    def rewards(self) -> Constant:
        """`[T, N]`, float32."""
        return read_only(self.pad(self.packed.rewards)).view(Constant)

    @functools.cached_property
    def raw_rewards(self) -> Constant:
        """`[T, N]`, float64, before any batch wrapper or reward conversion."""
        return read_only(self.pad(self.packed.raw_rewards)).view(Constant)

    @functools.cached_property
    def masks(self) -> Constant:
        """`[T, N]`, float32: 1 where the episode took the step. They carry worlds and groups."""
        live = read_only(self._live.T.astype(np.float32, order="C"))
        return self._labelled(live)

    def _labelled(self, masks: np.ndarray) -> Constant:
        ticks = self.packed.ticks
        are_uneven = ticks is not None and not np.array_equal(ticks, self.step_indices[0])
        return masks_with(masks, self.worlds, self.groups, needs_ticks=are_uneven)

    def writable_rewards_and_masks(self) -> tuple[Constant, Constant]:
        """Returns those two anew, as arrays that belong to the caller. The record keeps no copy."""
        masks = self._labelled(self._live.T.astype(np.float32, order="C"))
        return self.pad(self.packed.rewards).view(Constant), masks

    @functools.cached_property
    def log_probs(self) -> Constant:
        """`[T, N]`, float32: the log-probabilities at the time of acting."""
        return read_only(self.pad(self.packed.log_probs)).view(Constant)

    @functools.cached_property
    def ticks(self) -> np.ndarray:
        """`[T, N]`, the moves that each step's world had made before it."""
        times, columns = self.step_indices
        ticks = self.packed.ticks
        return read_only(self.pad(self.first_steps[columns] + times if ticks is None else ticks))

    @functools.cached_property
    def action_masks(self) -> np.ndarray | None:
        """`[T, N, choices]`, or `None` if the environment gave none."""
        return read_only(self.pad(self.packed.action_masks))

    @functools.cached_property
    def step_infos(self) -> dict[str, Constant]:
        """For each of the collector's `step_infos`, `[T, N, ...]` of float32."""
        padded = read_only(self.pad(self.packed.step_infos))
        return {key: values.view(Constant) for key, values in padded.items()}

    @functools.cached_property
    def infos(self) -> tuple[list[dict[str, Any]], ...] | None:
        """On request, `infos[episode][step]`. Otherwise `None`."""
        if (infos := self.packed.infos) is None:
            return None
        bounds = itertools.pairwise([*self.first_rows, self.n_steps])
        return tuple(infos[start:end].tolist() for start, end in bounds)

    def features(self, *, packed: bool = False) -> Any:
        """Returns the observations as the float32 tensor that `get_dist` takes.

        Args:
            packed: Give one row for each step taken, in place of `[T, N, ...]`.
        """
        rows = self.spec.convert_obs_gym_to_tf(record_of(self).packed.observations)
        return rows if packed else self.spec.to_tensor(self.pad(rows))

    def critic_features(self, *, packed: bool = False) -> Any:
        """Returns the same with all keys, whatever the `inputs`; and any world's state."""
        return record_of(self).for_critics().features(packed=packed)

    def final_critic_features(self) -> Any:
        """Returns those of the final observations, `[N, ...]`, for bootstrapping."""
        return self.for_critics().final_features()

    def for_critics(self) -> "EpisodeBatch":
        """Returns the record whose `features` are this one's `critic_features`."""
        return self._of_critics or self

    @functools.cached_property
    def _of_critics(self) -> "EpisodeBatch | None":
        if (spec := self.spec.for_critics()) is self.spec:
            return None
        steps, finals = self.packed, self.final_observations
        if self.spec.state_space is not None:
            steps = dataclasses.replace(
                steps, observations=(steps.observations, steps.world_states)
            )
            finals = finals, self.final_world_states
        return dataclasses.replace(self, packed=steps, final_observations=finals, spec=spec)

    def final_features(self) -> Any:
        """Returns the features of the final observations, `[N, ...]`, for bootstrapping."""
        return self.spec.convert_obs_gym_to_tf(self.final_observations)

    def next_features(self, *, packed: bool = False) -> Any:
        """Returns, as `features` does, the observation that followed each step."""
        rows = np.arange(1, self.n_steps + 1)
        columns = np.flatnonzero(self.lengths)
        rows[np.cumsum(self.lengths)[columns] - 1] = self.n_steps + columns
        seen = trees.concatenate([record_of(self).packed.observations, self.final_observations])
        features = self.spec.convert_obs_gym_to_tf(trees.take(seen, rows))
        return features if packed else self.spec.to_tensor(self.pad(features))

    def with_rewards(self, rewards: Any) -> "EpisodeBatch":
        """Returns a record in which only `rewards` differs, such as one of costs or with a bonus.

        Args:
            rewards: `[T, N]`, whose padding may hold anything; or one for each packed row. They
                are copied, and become constants.
        """
        rows, padded = np.array(rewards, np.float32), self._live.shape[::-1]
        if rows.shape not in (padded, (self.n_steps,)):
            raise ValueError(
                f"rewards has shape {rows.shape}, but this record needs {padded}, or "
                f"({self.n_steps},) for its packed rows. Give one number for each step."
            )
        rows = self.pack(rows) if rows.ndim == 2 else rows
        if not np.isfinite(rows).all():
            time, column = (each[np.isfinite(rows).argmin()] for each in self.step_indices)
            raise ValueError(f"rewards[{time}, {column}] is NaN or infinite. Correct it.")
        return dataclasses.replace(self, packed=dataclasses.replace(self.packed, rewards=rows))

    def unnormalized(self) -> "EpisodeBatch":
        """Returns the record as it was before `Normalize`, but without its final observations.

        A loaded policy, such as a reference, scores it with its own statistics.
        """
        if self.unnormalized_spec is None:
            raise ValueError(
                "This record has only normalised observations, whose statistics move. Collect with "
                "Collector(..., keep_unnormalized=True)."
            )
        seen = self.packed.unnormalized_observations
        steps = self.packed if seen is None else dataclasses.replace(self.packed, observations=seen)
        spec = self.unnormalized_spec
        return dataclasses.replace(self, packed=steps, spec=spec, final_observations=None)

    def __getitem__(self, indices: Any) -> "EpisodeBatch":
        """Selects episodes by an integer, a slice, a list of integers or a boolean mask."""
        chosen, rows = packing.select(self.lengths, indices)
        names = "spec", "unnormalized_spec", "deterministic", "n_rows"
        shared = {name: getattr(self, name) for name in names}
        return EpisodeBatch(self.packed[rows], **shared, **trees.take(self.columns(), chosen))

    @staticmethod
    def concatenate(batches: Sequence["EpisodeBatch"]) -> "EpisodeBatch":
        """Joins records of the same spaces. Worlds and groups of different records stay apart."""
        if not batches:
            raise ValueError("There are no batches to concatenate.")
        steps, episodes = [x.packed.columns() for x in batches], [x.columns() for x in batches]
        has_infos = all(each["infos"] is not None for each in steps)
        counts = {"worlds": 0, "groups": 0}
        states = max((batch.first_states for batch in batches), key=len)
        for of_steps, own in zip(steps, episodes, strict=True):
            if not has_infos:
                of_steps["infos"] = None
            if not own["first_states"]:  # Whole episodes beside a recurrent policy's fragments.
                own["first_states"] = trees.zeros_like_rows(states, len(own["lengths"]))
            for name in [name for name in counts if own[name] is not None]:
                own[name] = counts[name] + np.unique(own[name], return_inverse=True)[1]
                counts[name] = own[name].max() + 1
        if len(forms := {_form(*each) for each in zip(steps, episodes, strict=True)}) > 1:
            differing = sorted(frozenset.union(*forms) - frozenset.intersection(*forms))
            raise ValueError(f"Only records with the same fields can be joined; got {differing}.")
        return EpisodeBatch(
            Steps(**trees.concatenate(steps)),
            spec=batches[0].spec,
            unnormalized_spec=batches[0].unnormalized_spec,
            deterministic=any(batch.deterministic for batch in batches),
            **trees.concatenate(episodes),
        )


def read_only(tree: Tree) -> Tree:
    """Returns views of the arrays that refuse writes. The arrays themselves stay as they are."""
    if isinstance(tree, dict | tuple):
        return trees.map_leaves(read_only, tree)
    if isinstance(tree, np.ndarray) and tree.flags.writeable:
        tree = tree.view()
        tree.flags.writeable = False
    return tree


def record_of(collected: Any) -> EpisodeBatch:
    """Returns the record of what a collector gave, with all that scoring it needs."""
    batch = getattr(collected, "batch", collected)
    if not isinstance(batch, EpisodeBatch) or batch.spec is None:
        raise TypeError(f"batch must be the .batch of a collection, got {batch!r}.")
    if batch.packed.observations is None:
        raise ValueError("This record has no observations. Collect with keep_observations=True.")
    return batch


def check_memory(memory: Sequence[Any], needed: Sequence[Any]) -> None:
    """Raises unless the leaves of stored recurrent states have the shapes that a policy needs."""
    shapes = [[tuple(leaf.shape[1:]) for leaf in each] for each in (memory, needed)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"The open episodes have a recurrent state of the shapes {shapes[0]}, but the policy "
            f"now has one of {shapes[1]}. Make a new Collector."
        )


def _fields(kind: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind)


def _form(steps: Tree, episodes: Tree) -> frozenset[tuple[str, tuple[int, ...]]]:
    leaves = *trees.named_leaves(steps, "packed"), *trees.named_leaves(episodes)
    return frozenset((name, leaf.shape[1:]) for name, leaf in leaves)
