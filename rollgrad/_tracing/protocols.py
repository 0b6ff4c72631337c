"""What a policy is to the rest of rollgrad, and what it declares that it can do."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Protocol, TypeAlias, runtime_checkable

from rollgrad._distributions import heads
from rollgrad._tracing import dense

# The attribute in which a policy keeps what it knows of the wrappers that it was trained behind.
AGENT = "_rollgrad_agent"


@runtime_checkable
class FeedForwardPolicy(Protocol):
    """A policy whose action depends on the present features alone."""

    def get_dist(self, features: Any) -> Any:
        """Returns a TensorFlow Probability distribution over one action for each row."""


@runtime_checkable
class RecurrentPolicy(Protocol):
    """A policy that carries a state from each step of an episode to the next."""

    def initial_state(self, batch_size: Any) -> Any:
        """Returns the state at an episode's start: a nest of `[batch_size, ...]` tensors."""

    def get_dist_and_state(self, features: Any, state: Any) -> tuple[Any, Any]:
        """Returns the distribution for one step, and the state after it."""


@runtime_checkable
class OpaquePolicy(Protocol):
    """A policy that can only be called. It is taped step by step, and cannot be scored again."""

    def __call__(self, features: Any, /) -> Any:
        """Returns `(action, log_prob, entropy)`, with one of each for every row."""


PolicyLike: TypeAlias = FeedForwardPolicy | RecurrentPolicy | OpaquePolicy
"""Anything that the collector takes. To be trained, it also needs `trainable_variables`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a policy can do. One declares it in an attribute named `capabilities`.

    Attributes:
        has_dist: It gives distributions. Otherwise it is an `OpaquePolicy`.
        is_recurrent: It is a `RecurrentPolicy`.
        is_pure: Its forward pass reads nothing but its features, its state and its own
            attributes. Its trace is then not compared with it at each collection.
        normalizes: It starts by normalising, and takes features in float64 where float32 would
            round them.
        choice_dtype: Of whole-numbered actions in a record; by default the distribution's.
        in_numpy: Returns a copy of its present weights that NumPy can run and sample, or `None`.
    """

    has_dist: bool = True
    is_recurrent: bool = False
    is_pure: bool = False
    normalizes: bool = False
    choice_dtype: str | None = None
    in_numpy: Callable[[], tuple[dense.DenseEngine, heads.Head] | None] | None = None


def capabilities_of(policy: PolicyLike) -> Capabilities:
    """Returns what a policy declares, or else what follows from the methods that it has."""
    declared = getattr(policy, "capabilities", None)
    if not isinstance(declared, Capabilities):
        is_recurrent = hasattr(policy, "get_dist_and_state")
        has_dist = is_recurrent or hasattr(policy, "get_dist")
        declared = Capabilities(has_dist=has_dist, is_recurrent=is_recurrent)
    if isinstance(policy, type) or not (declared.has_dist or callable(policy)):
        raise TypeError(
            "policy must be an object with get_dist(features), or a function from features to "
            f"(action, log_prob, entropy); got {policy!r}."
        )
    return declared


def for_spec(policy: PolicyLike, spec: Any) -> Any:
    """Returns what acts in a policy's place through a spec: itself, unless it has an agent."""
    agent = getattr(policy, "__dict__", {}).get(AGENT)
    return policy if agent is None else agent.for_spec(spec)


def inputs_of(policy: PolicyLike) -> tuple[Any, ...] | None:
    """Returns the keys that its attribute `inputs` names. Keras also keeps tensors under that."""
    named: Any = getattr(policy, "inputs", None)
    named = [named] if isinstance(named, str) else named
    are_keys = isinstance(named, Collection) and not hasattr(named, "shape") and len(named) > 0
    return tuple(named) if are_keys and all(isinstance(x, str | int) for x in named) else None


def is_deterministic(policy: PolicyLike) -> bool:
    return getattr(policy, "deterministic", False) is True
