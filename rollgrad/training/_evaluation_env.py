"""The batch that a run evaluates on, so that evaluation leaves the training environments alone."""

import warnings
from collections.abc import Sequence
from typing import Any

from rollgrad._batches import batch_state, open_files, watching
from rollgrad._batches.backends.protocol import StageFactory
from rollgrad._batches.core import Core
from rollgrad._support import global_random
from rollgrad.batch_env import BatchEnv
from rollgrad.wrappers import BatchWrapper, GraphStage


class _Borrowed(BatchWrapper):
    """Does to another batch what a wrapper of the training batch does, with its statistics."""

    def __init__(self, env: BatchEnv, original: BatchWrapper) -> None:
        super().__init__(env, original.observation_space)
        self._original, self.runs_in_workers = original, original.runs_in_workers

    def stage_factory(self) -> StageFactory:
        return self._original.stage_factory()

    def of_role(self, role: str) -> BatchEnv:
        original: Any = self._original.of_role(role)
        return _Borrowed(self.env.of_role(role), original)

    def graph_stage(self) -> GraphStage | None:
        return self._original.graph_stage()

    def absorb(self, reports: Sequence[Any], *, learn: bool) -> None:
        self._original.absorb(reports, learn=False)


def check_fits(env: BatchEnv, given: Any) -> None:
    if not isinstance(given, BatchEnv):
        raise TypeError(f"eval_env must be a BatchEnv, got {given!r}. Pass BatchEnv([env]).")
    ours, theirs = env.batch_core.layout, given.batch_core.layout
    for name in ("observation_space", "action_space"):
        if getattr(ours, name) != getattr(theirs, name):
            raise ValueError(
                f"eval_env's environments have the {name} {getattr(theirs, name)}, but env's have "
                f"{getattr(ours, name)}. Make both in the same way."
            )
    if given.batch_core.seats != env.batch_core.seats and len(env.roles) > 1:
        raise ValueError(f"eval_env has the roles {given.roles}, but env has {env.roles}.")
    kinds = {type(wrapper) for wrapper in env.batch_wrappers}
    for wrapper in given.batch_wrappers:
        if type(wrapper) not in kinds:
            raise ValueError(
                f"eval_env has a {type(wrapper).__name__} that env lacks, but evaluations run "
                "through env's own batch wrappers. Leave it out."
            )


def check_is_apart(env: BatchEnv, other: BatchEnv | None) -> None:
    """Raises if evaluations would run in `env`. `other` is their batch, if it is made yet."""
    core = env.batch_core
    if not core.description.can_repeat if other is None else other.batch_core is core:
        raise ValueError(
            "With segment_steps, an evaluation in the training environments would end their open "
            "episodes. Pass eval_env=, a second batch."
        )


def check_writes_no_file(core: Core) -> None:
    """Raises if an environment is writing a file, which a second copy might empty."""
    if not core.description.can_repeat:
        return
    for slot, name in enumerate(core.apply(None, open_files.first_being_written)):
        if name is not None:
            raise ValueError(
                f"Environment {slot} has {name} open for writing, and the second copy that "
                "evaluations need would write over it. Pass train(..., eval_env=), a batch that "
                "writes elsewhere; or train without eval_every."
            )


class EvaluationEnv:
    """The caller's `eval_env`, or else a second batch made as the first was."""

    def __init__(self, env: BatchEnv, given: BatchEnv | None) -> None:
        self._training = env.batch_core
        with global_random.left_as_found():
            self._own = self._training.remake() if given is None else None
        if given is None and self._own is None:
            warnings.warn(
                "This batch cannot be made again, so evaluations run in the training environments "
                "and may change what those remember. Pass eval_env=, a second batch; or "
                "eval_env=env if they remember nothing between episodes.",
                stacklevel=2,
            )
        self._is_unused = self._own is not None
        self._core = self._own or (env if given is None else given).batch_core
        self._core.flag_names = self._training.flag_names
        self._batch = BatchEnv(self._core)
        for wrapper in watching.with_stages(env):
            self._batch = _Borrowed(self._batch, wrapper)

    @property
    def is_apart(self) -> bool:
        """Whether its environments are others than those that are trained on."""
        return self._core is not self._training

    def check_before_use(self) -> None:
        """Looks again for an open file, since an environment may open one at its first reset."""
        if self._is_unused:
            check_writes_no_file(self._training)
            self._is_unused = False

    def up_to_date(self) -> BatchEnv:
        """Returns the batch as the training environments now are.

        The caller's own is another task, and so takes only their running statistics.
        """
        if self._own is not None:
            try:
                self._own.catch_up(self._training.changes())
            except ValueError as error:
                raise ValueError(
                    f"A second batch cannot be brought to the state of this one. {error} Pass "
                    "train(..., eval_env=), a batch to evaluate on."
                ) from None
        elif self.is_apart:
            batch_state.write_statistics(self._core, batch_state.read_statistics(self._training))
        return self._batch

    def close(self) -> None:
        if self._own is not None:
            self._own.close()
