"""Makes the runs that a study's folder lacks."""

import contextlib
import dataclasses
import inspect
import io
import itertools
import numbers
import pathlib
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tqdm

from rollgrad._files.files import PathLike
from rollgrad._runs import run_folder, study_folder
from rollgrad._runs.study_folder import RunOutcome, StudyPlan
from rollgrad._support import checks
from rollgrad.studies import _arms, run_search
from rollgrad.studies._comparison import Comparison, compare
from rollgrad.studies._job import Answer, JobCall, JobPickler
from rollgrad.studies._pools import LocalPool, Pool, RayPool

_OUR_ARGUMENTS = {"out", "seed", "resume"}


@dataclasses.dataclass(frozen=True)
class Study:
    """What `run` returns. It has all that the folder holds, from earlier calls too.

    Attributes:
        out: The study's folder.
        runs: The folders of each arm's runs.
        failures: The cause, by the folder of each run that failed.
    """

    out: pathlib.Path
    runs: dict[str, list[pathlib.Path]]
    failures: dict[pathlib.Path, str]

    def compare(self, **options: Any) -> Comparison:
        """Compares the arms; see `compare`. Those that differ only in `env` are one's tasks."""
        return compare(self.out, **options)


def run(
    function: Callable[..., Any],
    out: PathLike,
    *,
    seeds: int | Iterable[int] = 10,
    vary: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    address: str | None = None,
    check: Callable[..., Any] | None = None,
    progress: bool = True,
    allow_changes: bool = False,
) -> Study:
    """Calls `function(out=, seed=, **settings)` for each seed and arm that is not yet finished.

    Each call has a process of its own with one thread for TensorFlow, and starts after
    `keras.utils.set_random_seed(seed)`. What it prints goes to `log.txt` in its folder. One that
    fails stops no other, and is tried again next time.

    Args:
        function: Makes a run in the folder `out`, or returns its score, or both. If it has a
            parameter `resume`, that is true, and the folder has what an earlier try left there.
            Otherwise the folder is emptied first.
        out: The study's folder. The runs go to `out/<arm>/seed-<n>`.
        seeds: How many, from 0; or the seeds themselves.
        vary: For each setting, a list of values, or a dict of them by label. Each combination is
            an arm.
        settings: More arguments, the same for all runs.
        jobs: How many run at once; by default one for each core.
        address: Of a Ray cluster to run on, in place of this machine.
        check: Called with each arm's settings before any run. An error in it refuses the study.
        progress: Draw a progress bar.
        allow_changes: Go on although the function's code, or what a setting holds, has changed
            since a run was finished. The old runs and the new then count as alike.
    """
    folder, settings = pathlib.Path(out).expanduser().absolute(), dict(settings or {})
    seeds = _listed(seeds)
    arms = _arms.combine({} if vary is None else vary, len(seeds))
    resumes = _check_arguments(function, settings, arms[0].values)
    n_jobs = None if jobs is None else checks.check_count("jobs", jobs)
    plan, arms = _arms.plan_for(folder, function, settings, arms, seeds)
    of_arms = {arm.name: settings | arm.values for arm in arms}
    more = {"resume": True} if resumes else {}
    pickled = {name: _pickled(function, each | more) for name, each in of_arms.items()}
    parts = _arms.digests_of(function, settings, arms)
    digests = {name: each.now() for name, each in parts.items()}
    with_files = [name for name, each in parts.items() if each.reads_files]
    if not allow_changes:
        _arms.check_unchanged(folder, plan, digests)

    def is_unedited(_: JobCall) -> bool:
        """Each run imports the user's modules anew, so an edit would reach those yet to start."""
        return allow_changes or all(parts[name].now() == digests[name] for name in with_files)

    # Seed by seed, so that a study that is cut short has as many runs in each arm.
    calls = [
        JobCall(pickled[name], seed, study_folder.folder_of_run(folder, name, seed))
        for seed in seeds
        for name in of_arms
    ]
    with contextlib.ExitStack() as stack:
        pool: Pool = LocalPool() if address is None else RayPool(address)
        stack.callback(pool.close)
        n_jobs = n_jobs or pool.default_jobs()
        if check is not None and any(map(_is_missing, calls)):
            _check_arms(pool, n_jobs, {n: _pickled(check, each) for n, each in of_arms.items()})
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(run_folder.locked(folder, f"A study is running in {folder}."))
        plan, _ = _arms.plan_for(folder, function, settings, arms, seeds)
        if not allow_changes:
            _arms.check_unchanged(folder, plan, digests)
        missing, stored = list(filter(_is_missing, calls)), StudyPlan.read(folder)
        if missing or allow_changes or stored is None or stored.seeds != plan.seeds:
            plan.digests.update(digests)
            plan.write(folder)
        counts = {"total": len(calls), "initial": len(calls) - len(missing)}
        # Runs end in bursts, so the time left comes from the mean rate of all.
        with tqdm.tqdm(**counts, unit="run", smoothing=0, disable=not progress) as bar:
            n_made = _make_runs(
                pool, n_jobs, itertools.takewhile(is_unedited, missing), resumes, bar
            )
        if n_made < len(missing):
            raise ValueError(
                f"Your code was edited while the study ran, so {len(missing) - n_made} runs were "
                f"not started. Undo the edit and run it again, or go on with {_arms.GO_ON}."
            )
    runs = plan.runs(folder)
    outcomes = {path: run_search.outcome_of(path) for paths in runs.values() for path in paths}
    return Study(folder, runs, {path: x.error for path, x in outcomes.items() if x.error})


def _listed(seeds: Any) -> list[int]:
    if isinstance(seeds, numbers.Number | str):
        return list(range(checks.check_count("seeds", seeds)))
    listed = [checks.check_count("Each seed", seed, minimum=0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a count, or seeds that all differ; got {listed}.")
    return listed


def _check_arguments(function: Any, shared: Mapping[str, Any], varied: Mapping[str, Any]) -> bool:
    """Raises unless the function takes these settings. Returns whether it takes `resume` too."""
    for name in (*shared, *varied):
        if name in _OUR_ARGUMENTS or (name in shared and name in varied):
            raise ValueError(f"{name} is set twice: the study itself, or settings, gives it too.")
    signature = inspect.signature(function)
    resumes = "resume" in signature.parameters
    try:
        signature.bind(
            out=None, seed=0, **shared, **varied, **({"resume": True} if resumes else {})
        )
    except TypeError as error:
        names = ", ".join(["out", "seed", *shared, *varied])
        raise TypeError(f"The study's function must take {names}: {error}.") from None
    return resumes


def _pickled(function: Callable[..., Any], settings: Mapping[str, Any]) -> bytes:
    try:
        JobPickler(file := io.BytesIO()).dump((function, settings))
        return file.getvalue()
    except Exception as error:
        raise ValueError(
            f"The function and its settings go to other processes, but cannot be pickled: {error}. "
            "Make environments, policies and files inside the function."
        ) from error


def _is_missing(call: JobCall) -> bool:
    assert call.folder is not None
    outcome = RunOutcome.read(call.folder)
    if outcome is None and any(call.folder.glob("[!.]*")):
        raise FileExistsError(
            f"{call.folder} holds files, but no {study_folder.OUTCOME} of this study. Move it away."
        )
    return outcome is None or outcome.status != study_folder.FINISHED


def _answers(pool: Pool, n_jobs: int, calls: Iterable[JobCall]) -> Iterator[tuple[JobCall, Answer]]:
    """Yields each call with its answer, and takes the next only when a job is free."""
    n_busy = 0
    for call in calls:
        pool.start(call)
        if (n_busy := n_busy + 1) == n_jobs:
            yield pool.next_answer()
            n_busy -= 1
    for _ in range(n_busy):
        yield pool.next_answer()


def _check_arms(pool: Pool, n_jobs: int, pickled: Mapping[str, bytes]) -> None:
    names = {JobCall(each, 0): name for name, each in pickled.items()}
    for call, answer in _answers(pool, n_jobs, names):
        if answer.outcome.error:
            raise ValueError(
                f"No run was started. In the arm {names[call]}: {answer.outcome.error}"
            )


def _make_runs(pool: Pool, n_jobs: int, calls: Iterable[JobCall], resumes: bool, bar: Any) -> int:
    """Returns how many there were."""

    def prepared(call: JobCall) -> JobCall:
        assert call.folder is not None
        RunOutcome().write(call.folder)
        for path in () if resumes else set(call.folder.iterdir()):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != study_folder.OUTCOME:
                path.unlink()
        return call

    warned: set[str] = set()
    n_made = n_failed = 0
    for call, answer in _answers(pool, n_jobs, map(prepared, calls)):
        assert call.folder is not None
        answer.outcome.write(call.folder)
        new = [text for text in answer.warnings if text not in warned]
        warned.update(new)
        with bar.external_write_mode(sys.stderr):
            for text in new:
                warnings.warn(f"{call.folder.parent.name}/{call.folder.name}: {text}", stacklevel=3)
            if answer.outcome.error:
                print(f"{call.folder} failed: {answer.outcome.error}", file=sys.stderr)
                bar.set_postfix_str(f"{(n_failed := n_failed + 1)} failed", refresh=False)
        bar.update()
        n_made += 1
    return n_made
