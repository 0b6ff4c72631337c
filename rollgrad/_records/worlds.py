"""Masks that know which of their columns are agents of one world."""

from typing import Any, Self

import numpy as np

from rollgrad._records.constants import Constant


class WorldMasks(Constant):
    """`[T, N]` masks of multi-agent episodes.

    Their worlds follow indexing, copies, casts and elementwise arithmetic. Any other operation may
    move the columns, so its result has none.

    Attributes:
        worlds: `[N]`, as in `batch.worlds`; or `None`.
    """

    worlds: np.ndarray | None = None

    def numpy(self) -> np.ndarray:
        """Returns the array itself, since a plain one would lose the worlds."""
        return super().numpy() if self.worlds is None else self

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if self.worlds is not None and np.ndim(result) == 2 and result.size:
            taken = np.broadcast_to(self.worlds, self.shape)[index]
            result.worlds = taken[0].copy() if (taken == taken[0]).all() else None
        return result

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        result = super().__array_wrap__(array, context, return_scalar)
        is_elementwise = context is not None and context[0].signature is None
        if is_elementwise and np.ndim(result) == 2:
            known = (each for each in context[1] if carried_by(each) is not None)
            result.worlds = next((x.worlds for x in known if x.shape[1] == result.shape[1]), None)
        return result

    def copy(self, order: Any = "C") -> Self:
        return self._with_worlds(super().copy(order))

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_worlds(super().astype(*args, **kwargs))

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _carrying, (np.asarray(self), self.worlds)

    def _with_worlds(self, result: Any) -> Any:
        if isinstance(result, WorldMasks):
            result.worlds = self.worlds
        return result


def masks_with(masks: np.ndarray, worlds: np.ndarray) -> Constant:
    """Returns the masks, which carry the worlds if any two columns share one."""
    are_apart = (worlds[1:] > worlds[:-1]).all() or len(np.unique(worlds)) == len(worlds)
    return masks.view(Constant) if are_apart else _carrying(masks, worlds)


def _carrying(masks: np.ndarray, worlds: np.ndarray | None) -> WorldMasks:
    carrying = masks.view(WorldMasks)
    carrying.worlds = worlds
    return carrying


def carried_by(masks: Any, given: Any = None) -> Any:
    """Returns the `given` worlds, or else any that the masks carry."""
    return getattr(masks, "worlds", None) if given is None else given


def whole(n_episodes: int, world_size: int, *, fewest_worlds: int = 1) -> int:
    """Rounds up a number of episodes that would leave out some agents of a world."""
    if n_episodes % world_size == 0:
        return n_episodes
    return max(n_episodes // world_size + 1, fewest_worlds) * world_size
