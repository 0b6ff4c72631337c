"""The base of the wrappers that go around a whole batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rollgrad._backends.protocol import Stepper
from rollgrad._basics.spaces import Space
from rollgrad._environments.batch import BatchEnv, StageFactory


class BatchWrapper(BatchEnv):
    """A batch that changes what another batch gives.

    The work is done by a `Stage`. When the caller steps by hand, the stage runs in this process.
    In a collection, one runs beside each group of environments, and reports back at the end.

    Attributes:
        env: The batch that is wrapped.
    """

    def __init__(self, env: BatchEnv, observation_space: Space | None = None) -> None:
        if not isinstance(env, BatchEnv):
            raise TypeError(
                f"{type(self).__name__} wraps a BatchEnv, got {env!r}. Pass BatchEnv([env])."
            )
        self.env = env
        layout = env._layout
        if observation_space is not None:
            layout = dataclasses.replace(layout, observation_space=observation_space)
        self._attach(env._core, layout)

    def _collection_stage(self) -> StageFactory:
        """Returns a picklable maker of this wrapper's stage for the next collection."""
        raise NotImplementedError

    def _stepping_stage(self, inner: Stepper) -> Stepper:
        """Returns the stage for stepping by hand, which may update the wrapper as it goes."""
        return self._collection_stage()(inner)

    def _absorb_own(self, reports: Sequence[Any], learn: bool) -> None:
        """Takes in the report of this wrapper's stage in each group."""

    def _make_stepper(self) -> Stepper:
        return self._stepping_stage(self.env._make_stepper())

    def _stage_factories(self) -> list[StageFactory]:
        return [*self.env._stage_factories(), self._collection_stage()]

    def _absorb(self, reports: Sequence[Sequence[Any]], learn: bool) -> None:
        self.env._absorb(reports[:-1], learn)
        self._absorb_own(reports[-1], learn)
