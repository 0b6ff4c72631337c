"""Holds a collection's fast forms to the eager policy and environment, on the rows it visited."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rollgrad._records import visits
from rollgrad._records.visits import Visited
from rollgrad._support import trees
from rollgrad._tracing.view import Snapshot
from rollgrad.batch_env import BatchEnv
from rollgrad.native_envs.group import NativeGroup

Result = TypeVar("Result")


class Redo(Exception):
    """Ends a try at a collection, since a fast form was wrong or failed, and has been replaced."""


class Audit:
    """Watches one policy through the tries at a collection, which `until_sound` makes.

    Args:
        env: The batch.
        snapshot: Returns the policy as it is now, without comparing its trace with it.
        is_scored: Whether the steps will be scored, so that the gradient must agree too.

    Attributes:
        is_scored: As given.
        policy: As it acts in the present try.
        check_engine: Set by whoever picks an engine. It takes rows, and says whether the engine
            computes them as the trace does; if not, it has made sure that another is picked.
    """

    def __init__(self, env: BatchEnv, snapshot: Callable[[], Snapshot], *, is_scored: bool) -> None:
        self._snapshot, self.is_scored = snapshot, is_scored
        backend = env.batch_core.backend
        self._dynamics = None
        if isinstance(backend, NativeGroup):
            backend.alarm.raise_if_set()
            self._dynamics = backend.dynamics
        self._can_repeat = env.batch_layout.takes_seeds
        self._n_traces_replaced = 0
        self.policy = snapshot()
        self.check_engine: Callable[[Visited], bool] | None = None

    @property
    def n_visits(self) -> int:
        """How many of its rows the actor is to keep for `check`."""
        if self.policy.view.capabilities.is_pure or self.policy.trace is None:
            return 0
        return visits.FEW if self.is_scored else visits.MANY

    def look_first(self) -> None:
        """Where a second try is likely, or would lose episodes, it pays to look beforehand too."""
        view = self.policy.view
        if (view.kept.has_changed_unseen or not self._can_repeat) and self._may_be_stale:
            view.hold_trace(self.policy.traced, None, gradient=self.is_scored)
            self.policy = self._snapshot()

    def trying(self) -> contextlib.AbstractContextManager[None]:
        """Lasts for one try, which must call `check` before anything takes effect."""
        self.check_engine = None
        return self._dynamics.traced() if self._dynamics else contextlib.nullcontext()

    def renew(self) -> None:
        """Takes the policy as it is now, for another try."""
        self.policy = self._snapshot()

    def check(self, samples: Sequence[Visited]) -> None:
        """Takes the rows that each actor kept. It leaves `collect` if a fast form was wrong."""
        is_sound = self._dynamics is None or self._dynamics.hold_to_env()
        if samples := [each for each in samples if each]:
            rows = visits.spread_over(trees.concatenate(samples), self.n_visits)
            is_sound &= self._trace_holds(rows) and (
                self.check_engine is None or self.check_engine(rows)
            )
        if not is_sound:
            raise Redo

    @property
    def _may_be_stale(self) -> bool:
        """It traces no policy that has had no trace, such as one that is only ever taped."""
        return self.policy.view.kept.trace is not None and bool(self.n_visits)

    def _trace_holds(self, rows: Any) -> bool:
        view, trace = self.policy.view, self.policy.traced
        if view.hold_trace(trace, trace.arguments_of(*rows), gradient=self.is_scored):
            return True
        self._n_traces_replaced += 1
        if self._n_traces_replaced > 1 and view.kept.trace is not None:
            view.kept.give_up(view, "it reads a Python value that changes while it acts")
        return False

    def mend_stale_traces(self) -> bool:
        """After an error, which a trace of older code may have caused. Says whether one was old."""
        if self._n_traces_replaced:
            return False
        is_stale = self._dynamics is not None and self._dynamics.look_again()
        if self._may_be_stale:
            is_stale |= self.policy.view.look_again(self.policy.traced)
        self._n_traces_replaced += is_stale
        return is_stale


def until_sound(audits: Sequence[Audit], collect: Callable[[], Result]) -> Result:
    """Runs a collection, and runs it again for as long as a fast form turns out to be wrong."""
    for audit in audits:
        audit.look_first()
    while True:
        try:
            with contextlib.ExitStack() as stack:
                for audit in audits:
                    stack.enter_context(audit.trying())
                return collect()
        except Redo:
            pass
        except Exception:
            if not sum(audit.mend_stale_traces() for audit in audits):
                raise
        for audit in audits:
            audit.renew()
