"""One thing between a policy and its environment: a wrapper of either kind, or a spec."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rollgrad._agents import formulas
from rollgrad._batches.batch import BatchEnv
from rollgrad._spaces import json_values, spaces
from rollgrad._support import checks, global_random, recipes, state, trees
from rollgrad._support.recipes import Recipe
from rollgrad._support.trees import Arrays
from rollgrad.wrappers import BatchWrapper, FrameStack, GraphStage, Normalize

GYMNASIUM, BATCH, SPEC = "gymnasium", "batch", "spec"


@dataclasses.dataclass(frozen=True, eq=False)
class AgentPart:
    """What a wrapper or a spec does to observations, or else to actions.

    Attributes:
        name: Of its class.
        kind: `GYMNASIUM`, `BATCH` or `SPEC`.
        inner: The space on the environment's side; `None` for one that rollgrad cannot take.
        outer: That on the policy's side.
        of_actions: Whether those are spaces of actions.
        stage: Does the same as the part did when it was read; `None` if nothing can.
        signature: Its settings as text. Two parts of one name do the same only if it is equal.
        n_samples: For a normaliser, how much it had seen.
        place: Among the wrappers of its kind in the batch that it was read from, innermost first.
        recipe: How a batch wrapper was made.
        state: What its `get_state` gave.
        is_declared: The user has said that it belongs to the environment.
    """

    name: str
    kind: str
    inner: Any
    outer: Any
    of_actions: bool = False
    stage: GraphStage | None = None
    signature: str = ""
    n_samples: float | None = None
    place: int = 0
    recipe: Recipe | None = None
    state: Arrays = dataclasses.field(default_factory=dict)
    is_declared: bool = False

    @property
    def normalizes(self) -> bool:
        return self.n_samples is not None

    @property
    def is_users(self) -> bool:
        return self.recipe is not None and not self.recipe.module.startswith("rollgrad.")

    @property
    def changes_form(self) -> bool:
        """Whether its absence shows in the shapes, or in the kind of numbers."""
        return self.inner is None or form_of(self.inner) != form_of(self.outer)

    def to_config(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _STORED}
        if isinstance(self.stage, formulas.Formula):
            own = dataclasses.fields(self.stage)[2:]
            fields["formula"] = (
                type(self.stage).__name__,
                [getattr(self.stage, x.name) for x in own],
            )
        elif self.recipe is not None:
            fields |= {"recipe": str(self.recipe), "state": self.state}
            fields["is_held"] = self.stage is not None and self.recipe.is_whole
        return {name: json_values.dump(value) for name, value in fields.items()}

    @staticmethod
    def from_config(config: dict[str, Any]) -> "AgentPart":
        """The inverse of `to_config`. A batch wrapper whose class is not imported gets no stage."""
        fields = {name: json_values.load(value) for name, value in config.items()}
        stored: Any = {name: None if fields[name] is ... else fields[name] for name in _STORED}
        part = AgentPart(**stored)
        checks.check_choice("A part's kind", part.kind, (GYMNASIUM, BATCH, SPEC))
        if "recipe" in fields:
            part = dataclasses.replace(
                part, recipe=Recipe.parse(fields["recipe"]), state=dict(fields["state"])
            )
        if None in (part.inner, part.outer) or fields.get("formula") is ...:
            return part
        if "formula" in fields:
            name, values = fields["formula"]
            checks.check_choice("A part's formula", name, tuple(formulas.BY_NAME))
            stage = formulas.BY_NAME[name](part.inner, part.outer, *values)
            return dataclasses.replace(part, stage=stage)
        wrapper = part.made_again() if fields.get("is_held") else None
        return dataclasses.replace(part, stage=None if wrapper is None else wrapper.graph_stage())

    def made_again(self) -> BatchWrapper | None:
        """Returns the batch wrapper around a stand-in; `None` if it cannot be made so."""
        assert self.recipe is not None
        module, args, kwargs = self.recipe.module, self.recipe.args, self.recipe.kwargs
        kind: Any = recipes.imported_subclass(module, self.recipe.name, BatchWrapper)
        if kind is FrameStack:  # Before it takes the memory for as many frames as a file claims.
            (n_frames,) = *args, *kwargs.values()
            if n_frames != spaces.flat_size(self.outer) // max(spaces.flat_size(self.inner), 1):
                raise ValueError(f"its {n_frames} frames do not fit the space that they make")
        wrapper = None
        with global_random.left_as_found(), contextlib.suppress(Exception):
            wrapper = kind(BatchEnv([StandIn(self.inner)]), *args, **kwargs)
        if wrapper is not None:
            state.restore(wrapper, self.state)
        return wrapper


_STORED = ("name", "kind", "inner", "outer", "of_actions", "signature", "n_samples", "is_declared")


class StandIn(gym.Env[Any, Any]):
    """An environment that shows given observations in turn, and notes its actions."""

    def __init__(
        self, observation_space: Any, action_space: Any = None, shown: Sequence[Any] = ()
    ) -> None:
        self.observation_space = observation_space
        self.action_space = gym.spaces.Discrete(1) if action_space is None else action_space
        self.shown, self.n_shown = shown, 0
        self.actions: list[Any] = []

    @property
    def latest(self) -> Any:
        return self.shown[self.n_shown % len(self.shown)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.n_shown += 1
        # A wrapper may read any entry of the real environment's infos.
        return trees.snapshot(self.latest), collections.defaultdict(lambda: 1)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.actions.append(action)
        observation, info = self.reset()
        return observation, 0.0, False, False, info


def of_batch_wrapper(wrapper: BatchWrapper, place: int = 0) -> AgentPart:
    """Returns a part for what the wrapper does to observations now."""
    outer = wrapper.observation_space
    leaves = trees.leaves(spaces.as_tree(outer))
    return AgentPart(
        type(wrapper).__name__,
        BATCH,
        wrapper.env.observation_space,
        outer,
        stage=wrapper.graph_stage(),
        signature="outputs of " + ", ".join(f"{x.dtype}{list(x.shape)}" for x in leaves),
        n_samples=wrapper.n_observations_seen if isinstance(wrapper, Normalize) else None,
        place=place,
        recipe=wrapper.batch_recipe,
        state=state.of(wrapper),
    )


def form_of(space: Any) -> list[tuple[Any, ...]] | None:
    """Returns what two spaces must share for a policy to take the one for the other."""

    def of_leaf(leaf: Any) -> tuple[Any, ...]:
        if isinstance(leaf, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            return leaf.shape, spaces.choice_sizes(leaf)
        return leaf.shape, "reals" if np.issubdtype(leaf.dtype, np.floating) else "whole numbers"

    if space is None:
        return None
    return [(name, *of_leaf(leaf)) for name, leaf in trees.named_leaves(spaces.as_tree(space))]
