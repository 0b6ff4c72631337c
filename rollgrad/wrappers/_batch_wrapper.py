"""The base of the wrappers that go around a whole batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from rollgrad._batches import description
from rollgrad._batches.backends.protocol import StageFactory
from rollgrad._batches.batch import BatchEnv
from rollgrad._batches.watching import EndedEpisode
from rollgrad._spaces import spaces
from rollgrad._support import state as states
from rollgrad._support.recipes import Recipe
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._stage import Stage


class BatchWrapper(BatchEnv):
    """A batch that changes what another batch gives. Extend it for a wrapper of your own.

    The work is done by a `Stage`. In a collection, one runs beside each group of environments,
    perhaps in a worker, and reports back at the end. The wrapper stays in the calling process and
    holds what lasts. A wrapper that only watches needs no stage: it defines `episodes_ended`.

    A public attribute that this wrapper lacks is read from the wrapper inside it that has it, or
    else from the batch. If two wrappers inside have it, that is an error.

    Args:
        env: The batch.
        observation_space: Of what this wrapper gives, if it is not that of `env`.

    Attributes:
        env: The batch that is wrapped.
        runs_in_workers: Whether the stage may be sent to workers. If not, collections run in the
            calling process, and send each step to the workers.
        info_keywords: The entries of each episode's last `info` that `episodes_ended` gets. They
            are read outside all the batch's stages.
    """

    runs_in_workers = True
    info_keywords: Sequence[str] = ()
    takes_whole_worlds = False  # An outermost one then runs once, and not for each role.
    batch_recipe: Recipe  # How a run's folder makes it again.
    batch_arguments: dict[str, str]  # What a resumed run compares.

    _around: Callable[[BatchEnv], BatchEnv]
    _of_role: dict[str, BatchEnv]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        wrapper = super().__new__(cls)
        others = {name: value for name, value in kwargs.items() if not isinstance(value, BatchEnv)}
        wrapper.batch_recipe = Recipe.of(cls, args[1:], others)
        wrapper.batch_arguments = description.arguments_of(cls, args, kwargs)
        # In a partial, where no search for its state looks.
        wrapper._around = functools.partial(_around, cls, args[1:], others)
        wrapper._of_role = {}
        return wrapper

    def __init__(self, env: BatchEnv, observation_space: spaces.Space | None = None) -> None:
        if not isinstance(env, BatchEnv):
            raise TypeError(
                f"{type(self).__name__} wraps a BatchEnv, got {env!r}. Pass BatchEnv([env])."
            )
        super().__init__(env.batch_core)
        self.env = env
        space = env.observation_space if observation_space is None else observation_space
        spaces.check_supported(space, "observation_space")
        self.batch_layout = dataclasses.replace(env.batch_layout, observation_space=space)

    @property
    def batch_wrappers(self) -> tuple["BatchWrapper", ...]:
        return (self, *self.env.batch_wrappers)

    def of_role(self, role: str) -> BatchEnv:
        """Returns this wrapper made anew for one role, and the same one at each call.

        A wrapper that only watches is left out: it hears of the episodes of all roles.
        """
        inner = self.env.of_role(role)
        if len(self.roles) == 1 and not self.takes_whole_worlds:
            return self
        if not self.has_stage or self.takes_whole_worlds:
            return inner
        if role not in self._of_role:
            self._of_role[role] = self._around(inner)
        return self._of_role[role]

    @functools.cached_property
    def keeps_observations(self) -> bool:
        """Whether its stage passes observations unchanged. Set it in a subclass to say so.

        Otherwise a policy that is saved has to try the stage out.
        """
        return not self.has_stage

    @property
    def watches_episodes(self) -> bool:
        """Whether it defines `episodes_ended`."""
        return type(self).episodes_ended is not BatchWrapper.episodes_ended

    @property
    def has_stage(self) -> bool:
        """Whether it has a stage, as every wrapper has but one that only watches."""
        return (
            type(self).stage_factory is not BatchWrapper.stage_factory or not self.watches_episodes
        )

    def episodes_ended(self, episodes: Sequence[EndedEpisode]) -> None:
        """Takes the episodes that a collection or a step by hand has ended, in that order.

        It runs in the calling process, with any backend and actor. It does not hear of an
        evaluation's episodes, nor of those that a `reset` gives up.
        """

    def stage_factory(self) -> StageFactory:
        """Returns a function that makes a stage of its `inner`. Stepping by hand uses it too.

        It is called for each collection and pickled for workers, so give it copies of plain data,
        and not the wrapper itself.

        In segments a stage lives on from call to call, and takes over each attribute that the
        factory has come to set differently.
        """
        if self.watches_episodes:
            return Stage
        raise NotImplementedError(
            f"{type(self).__name__} must define stage_factory() or episodes_ended()."
        )

    def absorb(self, reports: Sequence[Any], *, learn: bool) -> None:
        """Takes in the report of this wrapper's stage in each group.

        Args:
            reports: In the order of the slots.
            learn: False for episodes that must leave no trace, such as an evaluation's.
        """

    def get_state(self) -> dict[str, np.ndarray]:
        """Returns copies of what a checkpoint must hold. The names stay; the shapes may change.

        By default, those are the variables, optimisers, numbers and arrays among its attributes.
        """
        return states.flatten(states.default_of(self))

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """Goes back to what `get_state` gave, or raises `ValueError` if that does not fit."""
        if state:
            states.restore_default(self, states.unflatten(state))

    def graph_stage(self) -> GraphStage | None:
        """Returns the stage in TensorFlow, as the wrapper is now; `None` if there is none."""
        return None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An inherited graph stage would leave out whatever the new stage does.
        owners = (vars(each).keys() & {"stage_factory", "graph_stage"} for each in cls.__mro__)
        if "graph_stage" not in next(filter(None, owners)):
            cls.graph_stage = BatchWrapper.graph_stage  # type: ignore[method-assign]


def _around(kind: Any, args: Sequence[Any], kwargs: dict[str, Any], env: BatchEnv) -> BatchEnv:
    return kind(env, *args, **kwargs)
