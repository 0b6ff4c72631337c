"""A worker's side of `scoring="workers"`: it keeps its records, and answers questions on them.

It loads TensorFlow only when it is first given a route.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import pickle
import sys
import zlib
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rollgrad._acting import jobs, open_episodes
from rollgrad._core import remote_records, trees
from rollgrad._core.records import EpisodeBatch, Steps
from rollgrad._core.trees import Tree
from rollgrad._scoring import drift
from rollgrad.batch_env.backends.workers.transport import Addend

_RECORDS, _ROUTES = "records", "routes"
_MOST_ROUTES = 8
_KERAS_ENTRY = "keras.src.optimizers"


class Terms(NamedTuple):
    """How a collection is scored.

    Attributes:
        token: Stands for the policy's trace and its kind of features.
        values: Of the trace's sources.
        features: A pickled `Features`.
        tolerance: Of the drift check.
        long: A record with an episode of this length gets a route of its own.
    """

    token: str
    values: list[np.ndarray]
    features: bytes
    tolerance: float
    long: int


class Scored(NamedTuple):
    """Attributes:
    checksum: Of the record, to tell whether another worker has repeated it.
    """

    log_probs: np.ndarray
    entropies: np.ndarray
    drift: drift.Drift | None
    narrowness: drift.Narrowness | None
    checksum: int


class NeedsRoute(NamedTuple):
    """Attributes:
    form: It is equal for records that one route serves.
    example: A row of the record.
    """

    form: Hashable
    example: Steps
    is_long: bool


class Gone(NamedTuple):
    """The answer of a worker that has replaced the one which had the record."""


class Record:
    """Attributes:
    checksum: Of its steps, once they are scored.
    """

    def __init__(self, batch: EpisodeBatch, terms: Terms) -> None:
        self._batch, self._terms = batch, terms
        self.checksum: int | None = None

    def score(self, routes: dict[Hashable, Any], given: bytes | None) -> Scored | NeedsRoute:
        """Scores under a tape, which holds only the weights and a recurrent policy's states."""
        batch, terms = self._batch, self._terms
        steps, is_long = batch.packed.columns(), bool(batch.lengths.max() >= terms.long)
        leaves = dict(trees.named_leaves(steps | {"infos": None}))
        form = is_long, *((name, leaf.dtype.str, leaf.shape[1:]) for name, leaf in leaves.items())
        if (key := (terms.token, form)) not in routes and given is None:
            return NeedsRoute(form, batch.packed[:1], is_long)
        tf = _load_tensorflow()
        from rollgrad._scoring.lanes import Spans
        from rollgrad._scoring.rows import Rows, columns_of

        route = routes[key] = routes.pop(key, None) or pickle.loads(given or b"")
        if len(routes) > _MOST_ROUTES:
            del routes[next(iter(routes))]
        rows = Rows(pickle.loads(terms.features), steps["observations"], columns_of(batch.packed))
        self._values = list(map(tf.constant, terms.values))
        self._real = [each for each in self._values if each.dtype.is_floating]
        with tf.GradientTape(persistent=True) as self._tape:
            self._tape.watch(self._real)
            scores = route(self._values, rows, Spans.of(batch))
        self._scores, checksum = scores[:2], 0
        for leaf in leaves.values():
            checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
        self.checksum = checksum
        findings = drift.find(batch, scores, terms.tolerance), drift.find_narrowness(scores)
        return Scored(scores[0].numpy(), scores[1].numpy(), *findings, checksum)

    def gradient(self, *upstream: np.ndarray) -> Addend:
        """Takes that of the log-probabilities, and perhaps of the entropies, of its first rows."""
        tf = _load_tensorflow()
        whole = [tf.constant(np.pad(x, (0, self._batch.n_steps - len(x)))) for x in upstream]
        found = self._tape.gradient(self._scores[: len(whole)], self._real, whole)
        by_value = dict(zip(map(id, self._real), found, strict=True))
        gradients = (by_value.get(id(each)) for each in self._values)
        return Addend([None if each is None else each.numpy() for each in gradients])

    def is_there(self) -> bool:
        return True

    def fetch(self, name: str, of_steps: bool) -> Tree:
        return getattr(self._batch.packed if of_steps else self._batch, name)

    def sample(self, name: str, n_rows: int) -> Tree:
        n_steps = self._batch.n_steps
        rows = np.linspace(0, n_steps - 1, min(n_rows, n_steps)).astype(int)
        return trees.take(self.fetch(name, True), rows)


@dataclasses.dataclass(frozen=True)
class Keep:
    """Runs a job, and keeps its record. The answer goes back without the record's larger fields.

    Attributes:
        others: The names of the records that are still wanted.
        is_repeat: Whether it makes a lost record again, whatever the environments were doing.
    """

    job: jobs.Job
    name: str
    terms: Terms
    others: Collection[str]
    is_repeat: bool = False

    def __call__(self, group: Any) -> tuple[Any, Scored | NeedsRoute | Gone | None]:
        kept, wanted = group.kept.get(_RECORDS, {}), {self.name, *self.others}
        kept = group.kept[_RECORDS] = {name: kept[name] for name in kept if name in wanted}
        if self.is_repeat:
            open_episodes.forget(group)
        answer = self.job(group)
        if (batch := getattr(answer, "batch", None)) is None:
            return answer, None
        kept[self.name] = Record(batch, self.terms)
        return answer._replace(batch=remote_records.stripped(batch)), score(self.name, None, group)


def score(name: str, route: bytes | None, group: Any) -> Scored | NeedsRoute | Gone:
    record = group.kept.get(_RECORDS, {}).get(name)
    return Gone() if record is None else record.score(group.kept.setdefault(_ROUTES, {}), route)


def ask(name: str, checksum: int, method: Any, arguments: tuple[Any, ...], group: Any) -> Any:
    """Calls a method of the record, if that is still the one which was scored."""
    record = group.kept.get(_RECORDS, {}).get(name)
    return method(record, *arguments) if record and record.checksum == checksum else Gone()


@functools.cache
def _load_tensorflow() -> Any:
    def load() -> Any:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        with _without_keras():
            import tensorflow as tf

        # A worker has one core, and leaves any GPU to the parent.
        with contextlib.suppress(RuntimeError):  # An environment has started TensorFlow its way.
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(1)
            tf.config.set_visible_devices([], "GPU")
        return tf

    # In a thread, since a call that was cancelled in mid-import would leave half a TensorFlow.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(load).result()


@contextlib.contextmanager
def _without_keras() -> Iterator[None]:
    """TensorFlow loads Keras if it can. That takes a third of its time, and a graph needs none."""
    modules: dict[str, Any] = sys.modules
    with contextlib.ExitStack() as stack:
        if "keras" not in modules:
            modules[_KERAS_ENTRY] = None  # Python's way to make an import fail.
            stack.callback(modules.pop, _KERAS_ENTRY)
        yield
