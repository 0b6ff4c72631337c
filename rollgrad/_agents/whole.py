"""Gives a policy its agent: a loaded one acts through it, and a trained one remembers it."""

import contextlib
import contextvars
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollgrad._agents import agent as agents
from rollgrad._agents import by_hand, reading
from rollgrad._agents import parts as kinds
from rollgrad._agents.agent import Agent, Surroundings
from rollgrad._batches.batch import BatchEnv
from rollgrad._tracing.protocols import AGENT
from rollgrad.env_spec import EnvSpec

KEY = "agent"
_MAX_SPACE_BYTES = 2**28
AgentState = tuple[Surroundings, bool, tuple[int, ...]] | None
# The policy that is being saved, and the surroundings that its file gets.
_saving = contextvars.ContextVar[tuple[Any, Surroundings | None]]("saving", default=(None, None))


@dataclasses.dataclass(frozen=True, eq=False)
class Forward:
    """Stands in for a method of a loaded policy, whatever its class, and goes through its agent."""

    policy: Any
    name: str

    def __call__(self, given: Any = None, *others: Any, **named: Any) -> Any:
        policy, agent = self.policy, agents.outside(self.policy)
        given = named.pop("features", named.pop("batch_size", given))
        if agent is None:
            return getattr(type(policy), self.name)(policy, given, *others, **named)
        if self.name == "initial_state":
            return agent.at(agent.first_levels()).initial_state(given)
        acting, features, _ = by_hand.for_features(policy, given)
        return getattr(acting, self.name)(features, *others, **named)


def attach(policy: Any, surroundings: Surroundings) -> Agent:
    """Makes a policy that has been built act on raw observations, and give raw actions."""
    vars(policy)[AGENT] = agent = Agent(policy, surroundings, is_whole=True)
    for name in ("get_dist", "get_dist_and_state", "initial_state") if surroundings.parts else ():
        if hasattr(type(policy), name):
            vars(policy)[name] = Forward(policy, name)
    if not hasattr(policy, "act"):  # A Keras model that is no `Policy`.
        vars(policy)["act"] = functools.partial(by_hand.act, policy)
        vars(policy).setdefault("initial_state", Forward(policy, "initial_state"))
    return agent


def remember(policy: Any, surroundings: Surroundings) -> Agent:
    """Lets a policy know its surroundings, without a change to its own methods."""
    # A wrapper of the user's own may have been meant for training alone.
    kept = (x for x in surroundings.parts if x.normalizes or (x.stage and not x.is_users))
    agent = Agent(policy, dataclasses.replace(surroundings, parts=tuple(kept)), is_whole=False)
    getattr(policy, "__dict__", {})[AGENT] = agent
    return agent


def for_training(policy: Any, env: BatchEnv, spec: EnvSpec) -> Agent:
    """Returns the agent that is to follow a run on this batch."""
    agent = agents.of(policy)
    if agent is not None and agent.is_whole:
        return agent
    return remember(policy, agents.surroundings_on(policy, env, spec, probe=False))


def put_behind(policy: Any, env: BatchEnv) -> bool:
    """Has a loaded policy take by hand what this batch gives, with the state that this has.

    Returns:
        Whether the policy has an agent.
    """
    if (agent := agents.of(policy)) is None:
        return False
    spec = EnvSpec(env)
    # Whoever steps by hand also converts by hand.
    ours = (x for x in agent.surroundings.parts if x.kind != kinds.SPEC or x.stage)
    bare = Agent(policy, dataclasses.replace(agent.surroundings, parts=tuple(ours)), is_whole=True)
    agent.start = tuple(
        x.n_applied for x in bare.matches(reading.read(env, spec, probe=False), spec)
    )
    agent.follow(env, spec)
    return True


def n_outer_normalizers(policy: Any) -> int:
    """Returns how many of its outermost parts are a `Normalize` that it can apply by itself."""
    side = agent.surroundings.sides[0] if (agent := agents.of(policy)) else []
    flags = [bool(x.normalizes and x.stage and x.kind == kinds.BATCH) for x in reversed(side)]
    return [*flags, False].index(False)


def state_of(policy: Any) -> AgentState:
    """Returns what a copy of the policy needs of its agent."""
    agent = agents.of(policy)
    return None if agent is None else (agent.surroundings, agent.is_whole, agent.start)


def restore(policy: Any, state: AgentState) -> None:
    """Gives a policy the agent that `state_of` described."""
    if state is not None:
        surroundings, is_whole, start = state
        (attach if is_whole else remember)(policy, surroundings).start = start


@contextlib.contextmanager
def saving(policy: Any, surroundings: Surroundings | None) -> Iterator[None]:
    """Puts these surroundings in the policy's config for a while, without changing the policy."""
    token = _saving.set((policy, surroundings))
    try:
        yield
    finally:
        _saving.reset(token)


def config_of(policy: Any) -> dict[str, str]:
    """Returns the entry for its build config; as text, since Keras would read a dict as its own."""
    saved, surroundings = _saving.get()
    if saved is not policy:
        agent = agents.of(policy)
        surroundings = agent.surroundings if agent and agent.is_whole else None
    try:
        return {} if surroundings is None else {KEY: json.dumps(surroundings.to_config())}
    except ValueError:  # No file holds the keys of its Dict, but a run must keep its network.
        return {}


def surroundings_in(config: Mapping[str, Any]) -> Surroundings | None:
    """The inverse of `config_of`. It adds up the sizes of the spaces before it makes any."""
    n_bytes = 0

    def count(entry: dict[str, Any]) -> dict[str, Any]:
        nonlocal n_bytes
        if "shape" in entry:
            n_bytes += (
                math.prod(abs(int(x)) for x in entry["shape"]) * np.dtype(entry["dtype"]).itemsize
            )
        if n_bytes > _MAX_SPACE_BYTES:
            raise ValueError(f"the spaces of its wrappers claim over {_MAX_SPACE_BYTES:,} bytes.")
        return entry

    if KEY not in config:
        return None
    return Surroundings.from_config(json.loads(config[KEY], object_hook=count))
