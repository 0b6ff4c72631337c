"""What the trainer hands to callbacks, and to its caller."""

import dataclasses
from typing import Any

from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import PackedTrajectories


class _PaddedWhenRead:
    """A field for a collection, whose padding can take far more memory than its steps."""

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        if owner is None:
            raise AttributeError  # To a dataclass, this says that the field has no default.
        vars(owner)["trajectories"] = padded = _padded(vars(owner)["trajectories"])
        return padded

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)["trajectories"] = value


def _padded(collected: Any) -> Any:
    if isinstance(collected, dict):
        return {role: _padded(each) for role, each in collected.items()}
    return collected.padded() if isinstance(collected, PackedTrajectories) else collected


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a callback gets after each iteration.

    Attributes:
        iteration: Its number, from 1.
        metrics: Its row of `metrics.csv`. A key that a callback adds becomes a column.
        trajectories: Its collection; with roles, a dict for those that are trained.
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
        value_network: The learner's, if it has one; otherwise `None`. With roles, a dict.
        metrics: A row for each iteration, those before a resumption included.
    """

    policy: PolicyLike
    value_network: Any
    metrics: list[dict[str, Any]]
