"""A worker's side of `scoring="workers"`: it keeps its records, and answers questions on them.

It loads TensorFlow only when it is first given a route.
"""

import dataclasses
import pickle
import zlib
from collections.abc import Collection, Hashable, MutableMapping
from typing import Any, NamedTuple

import cachetools
import numpy as np

from rollgrad._acting import jobs, open_episodes
from rollgrad._records import remote_records
from rollgrad._records.records import EpisodeBatch, Steps
from rollgrad._scoring import drift
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import loading
from rollgrad._workers.transport import Addend

_RECORDS, _ROUTES = "records", "routes"
_MOST_ROUTES = 8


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


class ScoredRecord(NamedTuple):
    """What a worker sends of a record that it has scored.

    Attributes:
        checksum: Of the record, to tell whether another worker has repeated it.
    """

    log_probs: np.ndarray
    entropies: np.ndarray
    drift: drift.Drift | None
    narrowness: drift.Narrowness | None
    checksum: int


class NeedsRoute(NamedTuple):
    """The answer of a worker that lacks the graphs to score its record.

    Attributes:
        form: It is equal for records that one route serves.
        example: A row of the record.
    """

    form: Hashable
    example: Steps
    is_long: bool


class Gone(NamedTuple):
    """The answer of a worker that has replaced the one which had the record."""


class KeptRecord:
    """A worker's part of one collection, with the tape on which it was scored.

    Attributes:
        checksum: Of its steps, once they are scored.
    """

    def __init__(self, batch: EpisodeBatch, terms: Terms) -> None:
        self._batch, self._terms = batch, terms
        self.checksum: int | None = None

    def score(
        self, routes: MutableMapping[Hashable, Any], given: bytes | None
    ) -> ScoredRecord | NeedsRoute:
        """Scores under a tape, which holds only the weights and a recurrent policy's states."""
        batch, terms = self._batch, self._terms
        steps, is_long = batch.packed.columns(), bool(batch.lengths.max() >= terms.long)
        leaves = dict(trees.named_leaves(steps | {"infos": None}))
        form = is_long, *((name, leaf.dtype.str, leaf.shape[1:]) for name, leaf in leaves.items())
        if (key := (terms.token, form)) not in routes and given is None:
            return NeedsRoute(form, batch.packed[:1], is_long)
        tf = loading.in_worker()
        from rollgrad._scoring.rows import Rows, Spans, columns_of

        route = routes[key] = routes.get(key) or pickle.loads(given or b"")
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
        return ScoredRecord(scores[0].numpy(), scores[1].numpy(), *findings, checksum)

    def gradient(self, *upstream: np.ndarray) -> Addend:
        """Takes that of the log-probabilities, and perhaps of the entropies, of its first rows."""
        tf = loading.in_worker()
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

    def __call__(self, shard: Any) -> tuple[Any, ScoredRecord | NeedsRoute | Gone | None]:
        kept, wanted = shard.kept.get(_RECORDS, {}), {self.name, *self.others}
        kept = shard.kept[_RECORDS] = {name: kept[name] for name in kept if name in wanted}
        if self.is_repeat:
            open_episodes.forget(shard)
        answer = self.job(shard)
        if (batch := getattr(answer, "batch", None)) is None:
            return answer, None
        kept[self.name] = KeptRecord(batch, self.terms)
        return answer._replace(batch=remote_records.stripped(batch)), score(self.name, None, shard)


def score(name: str, route: bytes | None, shard: Any) -> ScoredRecord | NeedsRoute | Gone:
    record = shard.kept.get(_RECORDS, {}).get(name)
    routes = shard.kept.setdefault(_ROUTES, cachetools.LRUCache(_MOST_ROUTES))
    return Gone() if record is None else record.score(routes, route)


def ask(name: str, checksum: int, method: Any, arguments: tuple[Any, ...], shard: Any) -> Any:
    """Calls a method of the record, if that is still the one which was scored."""
    record = shard.kept.get(_RECORDS, {}).get(name)
    return method(record, *arguments) if record and record.checksum == checksum else Gone()
