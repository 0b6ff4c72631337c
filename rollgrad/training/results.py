"""What the trainer hands to callbacks, and to its caller."""

import dataclasses
from typing import Any

from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import PackedTrajectories, Trajectories


class _PaddedWhenRead:
    """A field for a collection, whose padding can take far more memory than its steps."""

    def __get__(self, owner: Any, kind: Any = None) -> Trajectories:
        if owner is None:
            raise AttributeError  # To a dataclass, this says that the field has no default.
        if isinstance(stored := vars(owner)["trajectories"], PackedTrajectories):
            vars(owner)["trajectories"] = stored = stored.padded()
        return stored

    def __set__(self, owner: Any, value: Trajectories | PackedTrajectories) -> None:
        vars(owner)["trajectories"] = value


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a callback gets after each iteration.

    Attributes:
        iteration: Its number, from 1.
        metrics: Its row of `metrics.csv`. A key that a callback adds becomes a column.
        trajectories: Its collection.
        policy: With the new weights.
    """

    iteration: int
    metrics: dict[str, Any]
    trajectories: _PaddedWhenRead = _PaddedWhenRead()
    policy: PolicyLike  # type: ignore[misc]


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """What `train` returns.

    Attributes:
        policy: The policy that was passed in, now trained.
        value_network: The learner's, if it has one; otherwise `None`.
        metrics: A row for each iteration, those before a resumption included.
    """

    policy: PolicyLike
    value_network: Any
    metrics: list[dict[str, Any]]
