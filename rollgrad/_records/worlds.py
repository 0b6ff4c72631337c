"""Masks that know which of their columns are agents of one world, or episodes of one group."""

from typing import Any, NamedTuple, Self

import numpy as np

from rollgrad._records.constants import Constant


class Labels(NamedTuple):
    """`[N]` numbers that are equal where columns belong together, or `None` where none do."""

    worlds: Any = None
    groups: Any = None

    @staticmethod
    def of(worlds: np.ndarray, groups: np.ndarray | None) -> "Labels":
        """Takes a record's columns, and leaves out the worlds unless two columns share one."""
        are_apart = (worlds[1:] > worlds[:-1]).all() or len(np.unique(worlds)) == len(worlds)
        return Labels(None if are_apart else worlds, groups)

    def filled_from(self, others: "Labels") -> "Labels":
        """Returns these, with the others' in place of any that is `None`."""
        return Labels(*(x if own is None else own for own, x in zip(self, others, strict=True)))

    @property
    def units(self) -> Any:
        """What is equal among columns that are not independent. A world lies within a group."""
        return self.worlds if self.groups is None else self.groups

    def __bool__(self) -> bool:
        return self.worlds is not None or self.groups is not None


class LabelledMasks(Constant):
    """`[T, N]` masks of multi-agent episodes, or of episodes in groups.

    Their labels follow indexing, copies, casts and elementwise arithmetic. Any other operation may
    move the columns, so its result has none.
    """

    labels = Labels()
    needs_ticks = False  # Their rows are not the ticks of their worlds.

    def __array_finalize__(self, source: Any) -> None:
        self.needs_ticks = getattr(source, "needs_ticks", False)

    @property
    def worlds(self) -> np.ndarray | None:
        return self.labels.worlds

    @property
    def groups(self) -> np.ndarray | None:
        return self.labels.groups

    def numpy(self) -> np.ndarray:
        """Returns the array itself, since a plain one would lose the labels."""
        return self if self.labels else super().numpy()

    def __getitem__(self, index: Any) -> Any:
        def indexed(numbers: np.ndarray | None) -> np.ndarray | None:
            if numbers is None:
                return None
            taken = np.broadcast_to(numbers, self.shape)[index]
            return taken[0].copy() if (taken == taken[0]).all() else None

        result = super().__getitem__(index)
        if np.ndim(result) == 2 and result.size:
            result.labels = Labels(*map(indexed, self.labels))
        return result

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        result = super().__array_wrap__(array, context, return_scalar)
        is_elementwise = context is not None and context[0].signature is None
        if is_elementwise and np.ndim(result) == 2:
            known = (x for x in context[1] if isinstance(x, LabelledMasks) and x.labels)
            fitting = (x.labels for x in known if x.shape[1] == result.shape[1])
            result.labels = next(fitting, Labels())
        return result

    def copy(self, order: Any = "C") -> Self:
        return self._with_labels(super().copy(order))

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_labels(super().astype(*args, **kwargs))

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _carrying, (np.asarray(self), self.labels, self.needs_ticks)

    def _with_labels(self, result: Any) -> Any:
        if isinstance(result, LabelledMasks):
            result.labels = self.labels
        return result


def masks_with(
    masks: np.ndarray,
    worlds: np.ndarray,
    groups: np.ndarray | None = None,
    *,
    needs_ticks: bool = False,
) -> Constant:
    """Returns the masks, which carry any groups, and the worlds if any two columns share one."""
    labels = Labels.of(worlds, groups)
    if not labels:
        return masks.view(Constant)
    return _carrying(masks, labels, needs_ticks and labels.worlds is not None)


def _carrying(masks: np.ndarray, labels: Labels, needs_ticks: bool) -> LabelledMasks:
    carrying = masks.view(LabelledMasks)
    carrying.labels, carrying.needs_ticks = labels, needs_ticks
    return carrying


def carried_by(masks: Any, worlds: Any = None, groups: Any = None) -> Labels:
    """Returns the given labels; for one that is not given, any that the masks carry."""
    carried = getattr(masks, "labels", None)
    return Labels(worlds, groups).filled_from(carried if isinstance(carried, Labels) else Labels())


def whole(n_episodes: int, world_size: int, *, fewest_worlds: int = 1) -> int:
    """Rounds up a number of episodes that would leave out some agents of a world."""
    if n_episodes % world_size == 0:
        return n_episodes
    return max(n_episodes // world_size + 1, fewest_worlds) * world_size
