"""A run's bookkeeping: how far it is, when it ends, and what is saved if it breaks off."""

import contextlib
import dataclasses
import math
import pathlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import tqdm

from rollgrad._records import worlds
from rollgrad._runs import migrations, run_dials, run_folder, run_state
from rollgrad._runs.checkpoints import Checkpoint
from rollgrad._runs.cohorts import Cohorts
from rollgrad._runs.options import FEWEST_STARTS, Options
from rollgrad._runs.run_description import RunDescription
from rollgrad._runs.run_history import History, Row
from rollgrad._runs.run_state import LiveRun
from rollgrad._support.errors import NonFiniteError
from rollgrad._support.state import State
from rollgrad.evaluation.evaluate import Evaluation
from rollgrad.training import _columns
from rollgrad.training._run_writer import RunWriter
from rollgrad.trajectory_collector import PackedTrajectories


@dataclasses.dataclass(frozen=True)
class _Mark:
    """A run after a whole iteration: its state, and how much of the history it had by then."""

    state: State
    n_iterations: int = 0
    n_evaluations: int = 0
    best_return: float | None = None
    best_policy: bytes | None = None
    cohorts: Cohorts = dataclasses.field(default_factory=Cohorts)


class Run:
    """Counts iterations, and keeps the last two states to go back to."""

    def __init__(self, live: LiveRun, options: Options, description: RunDescription) -> None:
        self._live, self._options, self._description = live, options, description
        self._history = History()
        # Replaced in one assignment, so that Ctrl-C never finds half of it.
        self._marks: tuple[_Mark, ...] = (_Mark({}),)
        self._writer: RunWriter | None = None
        self._unfit_names: set[Any] = set()

    @property
    def metrics(self) -> list[Row]:
        return self._history.metrics[: self._mark.n_iterations]

    def resume_from(self, folder: pathlib.Path, rehearse: Callable[[], None], prefix: str) -> None:
        """Goes on from the checkpoint in the folder, if there is one.

        Args:
            folder: The run's.
            rehearse: Lets the learner make the variables that it makes only in its first update.
            prefix: What errors put before the name of an option.
        """
        path, live = folder / run_folder.CHECKPOINT, self._live
        if not path.exists():
            return
        saved = Checkpoint.read(path)
        as_saved = run_state.dials_in(saved.state)
        saved.description.check_resumes_as(self._description, live.dials, as_saved, folder, prefix)
        given = dict(self._description.dials)

        def rehearse_and_look() -> None:
            rehearse()
            for owner in (run_state.name_of(role, "learner") for role in live.parts):
                given[owner] = live.dials[owner].read() | given[owner]

        with _blaming(path):
            if "" in live.parts:
                saved = migrations.with_named_variables(saved, live.parts[""], rehearse_and_look)
            live.resume(saved.state, rehearse_and_look)
        for owner, at_start in saved.description.dials.items():
            turned = run_dials.turned(given[owner], at_start, as_saved[owner])
            live.dials[owner].write(turned)
            self._description.dials[owner] = at_start | turned
        scores = [row["eval_return"] for row in saved.metrics if row["eval_return"] is not None]
        self._history, counts = saved.history, (len(saved.metrics), len(saved.evaluations))
        best = max(scores, default=None), saved.best_policy
        self._marks = (_Mark(saved.state, *counts, *best, saved.cohorts),)

    @contextlib.contextmanager
    def running(
        self, writer: RunWriter | None, show_progress: bool, finish: Callable[[], None]
    ) -> Iterator[None]:
        """Holds the training loop. However that ends, the latest whole iteration is saved.

        Args:
            writer: Of the run's folder, if it has one.
            show_progress: Draw a progress bar.
            finish: Gives the policy its last touch after a good end. The checkpoint is from before.
        """
        self._writer = writer
        self._marks = (dataclasses.replace(self._mark, state=self._live.get_state()),)
        self._start = time.perf_counter() - self._last("wall_time", 0.0)
        with _termination_as_exit():
            try:
                if writer is not None:
                    writer.agree(self._checkpoint(), draw=False)
                    self._keep_snapshot()
                with self._make_bar(show_progress) as self._bar:
                    yield
                finish()
                if writer is not None:
                    writer.finish(self._checkpoint())
            except BaseException as error:
                self._rescue(error)
                raise

    @property
    def iteration(self) -> int:
        """The number of the next iteration, from 1."""
        return self._mark.n_iterations + 1

    @property
    def is_finished(self) -> bool:
        goal = self._options.stop_at_return
        if self._options.eval_every:
            score = self._last("eval_return", None)
        elif self._options.segment_steps:
            score = self._mark.cohorts.mean_return
        else:
            score = self._last("mean_return", None)
        return self.share_done() >= 1 or (None not in (goal, score) and score >= goal)

    def share_done(self, more_iterations: int = 0, more_steps: int = 0) -> float:
        iterations = self._mark.n_iterations + more_iterations
        steps = self._last("env_steps", 0) + more_steps
        return max(
            iterations / (self._options.iterations or math.inf),
            steps / (self._options.total_steps or math.inf),
        )

    def n_trajectories(self, *, counts_worlds: bool) -> int:
        """Returns how many episodes to collect: whole groups, and worlds with all their agents."""
        size = 1 if counts_worlds else self._live.env.batch_layout.world_size
        if self._options.n_trajectories:
            return worlds.whole(self._options.n_trajectories, size, fewest_worlds=FEWEST_STARTS)
        size *= self._options.group_size or 1
        length = self._last(_columns.STEPS_OF_WORLD if counts_worlds else "mean_length", math.inf)
        fitting = self._options.steps_per_iteration / length
        return max(FEWEST_STARTS, round(fitting / size)) * size

    def is_evaluation_due(self, n_steps: int) -> bool:
        every = self._options.eval_every
        return bool(every) and (self.iteration % every == 0 or self.share_done(1, n_steps) >= 1)

    def diverged(self, cause: str) -> NoReturn:
        """Gives up the iteration in progress."""
        raise NonFiniteError(
            f"Iteration {self.iteration} diverged, and its update was undone: {cause}. Go on with "
            "a lower learning rate, or look for a NaN in the loss."
        ) from None

    def go_back(self) -> bool:
        """Gives up the latest whole iteration too, if the one before it is still at hand."""
        can_go_back = len(self._marks) > 1
        self._marks = self._marks[:1]
        return can_go_back

    def record(
        self,
        collected: Mapping[str, PackedTrajectories],
        losses: Mapping[str, dict[str, float]],
        evaluations: Mapping[str, Evaluation],
        *,
        counts_worlds: bool,
    ) -> Row:
        """Logs an iteration, and returns a copy of its row of metrics. It takes dicts by role."""
        history, mark, lead = self._history, self._mark, next(iter(self._live.parts))
        n_steps = sum(each.batch.n_steps for each in collected.values())
        row: Row = {
            "iteration": self.iteration,
            "env_steps": self._last("env_steps", 0) + n_steps,
            "wall_time": round(time.perf_counter() - self._start, 4),
        }
        flag_names, evaluation = self._live.env.batch_core.flag_names, evaluations.get(lead)
        if lead:
            row |= _columns.of_episodes(getattr(collected.get(lead), "batch", None), evaluation)
        for role, each in collected.items():
            own = _columns.of_policy(each, losses[role], evaluations.get(role), flag_names)
            row |= {run_state.name_of(role, name): value for name, value in own.items()}
        if counts_worlds:
            row[_columns.STEPS_OF_WORLD] = _columns.steps_of_world(collected.values())
        history.metrics.append(row)
        best = mark.best_return, mark.best_policy
        if evaluation is not None:
            episodes = {
                "returns": evaluation.returns.tolist(),
                "lengths": evaluation.lengths.tolist(),
            }
            episodes |= {f"info/{name}": each.tolist() for name, each in evaluation.infos.items()}
            history.evaluations.append({"env_steps": row["env_steps"], **episodes})
            if mark.best_return is None or evaluation.mean > mark.best_return:
                best = evaluation.mean, None if self._writer is None else self._writer.save_best()
        if self._writer is not None:
            self._writer.log(history.metrics, history.evaluations)
        cohorts = mark.cohorts
        if (n_ticks := self._options.segment_steps) and lead in collected:
            batch = collected[lead].batch
            cohorts = cohorts.after(batch, self.iteration, n_ticks, len(self._live.env))
        self._pending_best, self._pending_cohorts = best, cohorts
        if row["n_episodes"]:
            self._bar.set_postfix_str(_latest_return([row]), refresh=False)
        self._bar.update(1 if self._options.iterations else n_steps)
        return dict(row)

    def commit(self, metrics: Mapping[Any, Any]) -> None:
        """Makes the recorded iteration, with whatever callbacks changed, the one to go back to."""
        history, state = self._history, self._live.get_state()
        if name := self._live.spoilt_variable(state, self._mark.state):
            self.diverged(f"{name} became NaN or infinite")
        added = _columns.of_callbacks(metrics, history.metrics[-1], self._unfit_names)
        history.metrics[-1] |= added
        if self._writer is not None:
            self._writer.end_row(history.metrics, has_grown=bool(added))
        counts = len(history.metrics), len(history.evaluations)
        self._marks = self._mark, _Mark(state, *counts, *self._pending_best, self._pending_cohorts)
        for owner, values in run_state.dials_in(state).items() if counts[0] == 1 else ():
            # A learner may make an optimiser only in its first update.
            self._description.dials[owner] = values | self._description.dials[owner]
        if self._writer is not None and self._writer.is_waiting:
            self._writer.replace_old_run()
            self._writer.agree(self._checkpoint(), draw=False)
        self._keep_snapshot()
        if self._writer is not None and len(history.metrics) % self._options.checkpoint_every == 0:
            self._writer.save(self._checkpoint())

    @property
    def _mark(self) -> _Mark:
        return self._marks[-1]

    def _keep_snapshot(self) -> None:
        every, done = self._options.snapshot_every, self._mark.n_iterations
        if self._writer is not None and every and done % every == 0:
            self._writer.save_snapshot(done)

    def _checkpoint(self) -> Checkpoint:
        mark, history = self._mark, self._history
        del history.metrics[mark.n_iterations :], history.evaluations[mark.n_evaluations :]
        return Checkpoint(mark.state, self._description, history, mark.best_policy, mark.cohorts)

    def _last(self, name: str, default: Any) -> Any:
        count = self._mark.n_iterations
        return self._history.metrics[count - 1][name] if count else default

    def _make_bar(self, show: bool) -> Any:
        by_iteration = bool(self._options.iterations)
        return tqdm.tqdm(
            total=self._options.iterations or self._options.total_steps,
            initial=self._last("iteration" if by_iteration else "env_steps", 0),
            unit="iteration" if by_iteration else "step",
            unit_scale=not by_iteration,
            postfix=_latest_return(self.metrics),
            mininterval=0.5,
            disable=not show,
        )

    def _rescue(self, error: BaseException) -> None:
        writer = self._writer
        saved = f"as it was after iteration {self.iteration - 1}"
        note = f"The run is saved {saved}."
        try:
            if writer is not None and self._mark.n_iterations and writer.is_in_place:
                writer.replace_old_run()  # It may have been interrupted.
            self._live.go_back_to(self._mark.state)
            if writer is None:
                return
            if writer.is_waiting:
                error.add_note("The run that this one was to replace is unchanged.")
                return
            if not writer.is_in_place:
                writer.start_anew()
                note = f"The run is saved there anew, {saved}, but for any monitor's files."
            writer.agree(self._checkpoint())
        except Exception as second:
            note = f"Saving failed ({second}). The last checkpoint is whole: resume from it."
        error.add_note(note)


def _latest_return(rows: Sequence[Row]) -> str:
    """No episode need end in a segment, so the bar keeps the latest mean that there was."""
    return next((f"return {x['mean_return']:.5g}" for x in reversed(rows) if x["n_episodes"]), "")


@contextlib.contextmanager
def _blaming(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except run_state.MALFORMED as error:
        cause = f"It lacks {error}." if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is from another set-up, or damaged. {cause} Resume with the same policy, "
            "learner, optimiser and wrappers."
        ) from error


@contextlib.contextmanager
def _termination_as_exit() -> Iterator[None]:
    """Lets a run save itself at a job scheduler's SIGTERM, unless the program handles that."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def leave(number: int, _: Any) -> NoReturn:
        signal.signal(number, signal.SIG_IGN)  # A second one would cut the saving short.
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
