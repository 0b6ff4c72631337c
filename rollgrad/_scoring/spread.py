"""The parent's side of `scoring="workers"`: one collection, whose steps stay in the workers."""

import functools
import pickle
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from rollgrad._acting.jobs import Job
from rollgrad._records import remote_records
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import drift, routes, scoring, shelf
from rollgrad._scoring.placement import Placement
from rollgrad._scoring.rows import Rows, columns_of
from rollgrad._support.errors import WorkerDiedError
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs, tapes
from rollgrad._tracing.view import Snapshot
from rollgrad._workers.pool import WorkerPool
from rollgrad.batch_env import BatchEnv

MOST_KEPT = 64

# For each pool, by name and oldest first: the collections that a result or a tape still holds.
_wanted: weakref.WeakKeyDictionary[WorkerPool, weakref.WeakValueDictionary[str, "Spread"]] = (
    weakref.WeakKeyDictionary()
)


def check_backend(env: BatchEnv) -> None:
    if not isinstance(env.batch_core.backend, WorkerPool):
        raise ValueError(
            'scoring="workers" needs a batch that was made with backend="process" or "ray". Change '
            'the backend, or use scoring="parent".'
        )


class Spread:
    """A collection whose steps stay in the workers. `run` is its runner; `finish` scores it."""

    def __init__(self, env: BatchEnv, policy: Snapshot, tolerance: float | None) -> None:
        if policy.trace is None:
            raise ValueError(
                'scoring="workers" needs a policy with get_dist that can be traced. Change it as '
                'any warning above says, or use scoring="parent".'
            )
        pool: Any = env.batch_core.backend
        self._core, self._pool, self._name = env.batch_core, pool, uuid.uuid4().hex
        features = policy.view.features_of(policy.spec)
        self._routes: dict[Hashable, bytes]
        token, self._routes = policy.derive(
            ("routes of workers", features.key), lambda: (uuid.uuid4().hex, {})
        )
        with tf.init_scope():
            values = [np.asarray(each) for each in policy.values()]
        tolerance = drift.tolerance_of(policy, tolerance)
        self._terms = shelf.Terms(
            token, values, pickle.dumps(features), tolerance, routes.FEWEST_COMPILED
        )
        self._answers: dict[int, Any] = {}
        self._checksums: dict[int, int] = {}
        self._wanted = _wanted.setdefault(pool, weakref.WeakValueDictionary())

    def run(self, job: Job, again: Callable[[], Job]) -> list[Any]:
        self._again, self._wanted[self._name] = again, self
        for name in list(self._wanted)[:-MOST_KEPT]:
            self._wanted.pop(name, None)
        results = self._pool.run(shelf.Keep(job, self._name, self._terms, list(self._wanted)))
        self._answers |= {i: each for i, (_, each) in enumerate(results) if each is not None}
        return [result for result, _ in results]

    def finish(
        self, policy: Snapshot, stripped: EpisodeBatch
    ) -> tuple[EpisodeBatch, list[tf.Tensor], drift.Narrowness | None]:
        """Returns the record, its scores under any tape that is open, and what bars a gradient."""
        workers = self._pool.groups_of(stripped.slots)
        self._rows = Placement(workers, stripped.lengths)
        self._columns = Placement(workers, np.ones_like(workers))
        answers = {index: self._answers.pop(index) for index in self._rows.workers}
        with self._core.lock:
            scored = self._scored(answers, functools.partial(_pickled_route, policy))
        for index, each in scored.items():
            if each.drift is not None:
                columns = np.flatnonzero(workers == index)
                column = int(columns[min(each.drift.column, len(columns) - 1)])
                drift.refuse(policy, each.drift._replace(column=column))
        arrays = self._rows.join({index: each[:2] for index, each in scored.items()})
        scores = tapes.with_gradient(
            policy.values(), lambda _: list(map(tf.constant, arrays)), self._backward
        )
        scores = scoring.guard_support(policy, scores)
        narrowness = next(filter(None, (each.narrowness for each in scored.values())), None)
        return remote_records.completed(stripped, self), scores, narrowness

    def fetch(self, name: str, of_steps: bool) -> Tree:
        answers = self._ask(
            shelf.KeptRecord.fetch, dict.fromkeys(self._rows.workers, (name, of_steps))
        )
        return (self._rows if of_steps else self._columns).join(answers)

    def sample(self, name: str, n_rows: int) -> Tree:
        (rows,) = self._ask(
            shelf.KeptRecord.sample, {self._rows.workers[0]: (name, n_rows)}
        ).values()
        return rows

    def _backward(self, values: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        if not tf.executing_eagerly():
            raise NotImplementedError(
                'With scoring="workers" a gradient cannot be taken inside a graph. For '
                "tape.jacobian, use a persistent tape and experimental_use_pfor=False."
            )
        upstream = list(map(tf.convert_to_tensor, upstream))
        of_log_probs, of_entropies = (each.numpy() for each in upstream)
        used = (of_log_probs, of_entropies) if of_entropies.any() else (of_log_probs,)
        total = self._gradient(self._rows.split(used))
        gradients = tapes.with_gradient(
            [*values, *upstream],
            lambda _: list(map(tf.constant, graphs.present(total))),
            _refuse_second_derivative,
        )
        return graphs.like(total, gradients)

    def _gradient(self, upstream: Mapping[int, tuple[np.ndarray, ...]]) -> list[Any]:
        questions = self._questions(shelf.KeptRecord.gradient, upstream)
        with self._core.lock:
            self._check_kept()
            while (total := self._pool.add_up(questions)) is None:
                self._ask(shelf.KeptRecord.is_there, dict.fromkeys(upstream, ()))
        return list(total.arrays)

    def _questions(
        self, method: Any, arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, Callable[[Any], Any]]:
        return {
            index: functools.partial(shelf.ask, self._name, self._checksums[index], method, each)
            for index, each in arguments.items()
        }

    def _ask(self, method: Any, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Calls a method of these workers' records. A new worker first repeats its episodes."""
        questions, answers = self._questions(method, arguments), dict[int, Any]()
        with self._core.lock:
            self._check_kept()
            while pending := [index for index in arguments if index not in answers]:
                found = self._pool.visit({index: questions[index] for index in pending})
                gone = {i: found.pop(i) for i in pending if isinstance(found[i], shelf.Gone)}
                answers |= found
                self._scored(gone, self._refuse_repeat)
        return answers

    def _scored(
        self, answers: dict[int, Any], make_route: Callable[[int, shelf.NeedsRoute], bytes]
    ) -> dict[int, shelf.ScoredRecord]:
        """Gives each worker what it lacks, until all have scored their records."""

        def of_kind(kind: type) -> dict[int, Any]:
            return {index: each for index, each in answers.items() if isinstance(each, kind)}

        def route(index: int, need: shelf.NeedsRoute) -> bytes:
            if need.form not in self._routes:
                self._routes[need.form] = make_route(index, need)
            return self._routes[need.form]

        while len(of_kind(shelf.ScoredRecord)) < len(answers):
            if gone := list(of_kind(shelf.Gone)):
                keep = shelf.Keep(self._again(), self._name, self._terms, list(self._wanted), True)
                with self._core.collecting(self._core.holder):
                    results = self._pool.run(keep, only=gone)
                answers |= {index: each for index, (_, each) in zip(gone, results, strict=True)}
            calls = {
                index: functools.partial(shelf.score, self._name, route(index, need))
                for index, need in of_kind(shelf.NeedsRoute).items()
            }
            answers |= self._pool.visit(calls, may_import=True)
        for index, each in answers.items():
            if self._checksums.setdefault(index, each.checksum) != each.checksum:
                self._refuse_repeat(index)
        return answers

    def _refuse_repeat(self, index: int, *_: Any) -> NoReturn:
        raise WorkerDiedError(
            f"The {self._pool.name_of(index)} was lost with its episodes, and they did not repeat "
            "in the new one: its environments were changed, or do not follow their seeds alone. "
            "Collect again."
        )

    def _check_kept(self) -> None:
        if not self._pool.close.alive:
            cause = "the batch is closed"
        elif self._name not in self._wanted:
            cause = f"they keep only the latest {MOST_KEPT} collections"
        else:
            return
        raise ValueError(
            f"The workers have dropped this result's steps, since {cause}. Take its gradient or "
            'read its record before that, or collect with scoring="parent".'
        )


def _pickled_route(policy: Snapshot, _: int, need: shelf.NeedsRoute) -> bytes:
    features, steps = policy.view.features_of(policy.spec), need.example
    rows = Rows(features, steps.observations, columns_of(steps))
    return pickle.dumps(scoring.SCORING.route(policy, rows, need.is_long))


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        'With scoring="workers" there is no second derivative. Use scoring="parent", or '
        "score_trajectories(policy, result), which fetches the observations."
    )
