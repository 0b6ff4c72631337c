"""Steps down a loss on one minibatch after another, compiled."""

import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cachetools
import numpy as np
import tensorflow as tf

from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import scoring
from rollgrad._scoring.rows import Spans, columns_of
from rollgrad._support import trees
from rollgrad._support.errors import one_line
from rollgrad._tensorflow import graphs, optimizers
from rollgrad._tracing.features import Features
from rollgrad._tracing.view import PolicyView
from rollgrad.learners import _critic, _weight_rules, added_losses
from rollgrad.learners._minibatches import Minibatch
from rollgrad.learners._sample_loss import Data, Sample, SampleLoss, UpdateSetup, named
from rollgrad.learners.descent import Descent

# One graph of all the updates takes a copy of the observations.
_MOST_BYTES_COPIED = 2**26
# Chunks are computed twice, so a minibatch, whose size the user has bounded, may take more room.
_CHUNKS_IN_A_MINIBATCH = 8
# With fewer steps in an update, XLA saves too little to be worth compiling.
_FEWEST_FOR_XLA = 16
# The operations that draw from TensorFlow's own generator, whose seed XLA ignores.
_RANDOM = re.compile(
    r"Random(Uniform|StandardNormal|Shuffle|Gamma$|Poisson)|Multinomial|(Parameterized)?TruncatedN"
)
# The latest updates that XLA has compiled, for the next learner that takes the same steps.
_COMPILED = cachetools.LRUCache[Any, Any](8)


class MinibatchUpdate:
    """Scores each minibatch, calls `loss` on it, and takes a step.

    Where the networks have no memory and a minibatch is small, all the steps are one graph, which
    XLA compiles if segments give it a fixed shape. Otherwise scoring, loss and step are one each.

    Args:
        descent: Of the networks that are scored and trained.
        loss: From a `Sample` to a scalar and a dict of scalar metrics, in TensorFlow. If the metric
            `"stop"` is true, that step and all later ones are left out.
        is_pure: Declares that `loss` reads nothing but its sample and variables. Otherwise it is
            traced at each update, so that a changed Python value counts.
    """

    def __init__(
        self,
        descent: Descent,
        loss: Callable[[Sample], tuple[tf.Tensor, Mapping[str, Any]]],
        *,
        is_pure: bool = False,
    ) -> None:
        self._descent, self._loss = descent, SampleLoss(loss, is_pure)
        # Two, since a run may go back and forth between XLA's graph and the plain one.
        self._graphs = cachetools.LRUCache[Any, tuple[graphs.Graph, list[str]]](2)
        self._can_use_xla, self._has_warned = True, False

    @property
    def optimizer(self) -> Any:
        """The Keras optimiser of its `Descent`."""
        return self._descent.optimizer

    @property
    def variables(self) -> list[Any]:
        """All that a checkpoint must hold of it: the variables of its `Descent`."""
        return self._descent.variables

    def __call__(self, minibatches: Sequence[Minibatch], **given: Any) -> dict[str, float]:
        """Returns the means of `loss`, `gradient_norm` and the metrics, and `n_updates`.

        Args:
            minibatches: Of one record.
            **given: For the samples. An array has a row for each of the record's packed steps, and
                a sample gets its own rows. A number comes as a float32 tensor; `None`, a flag or a
                text as it is.
        """
        batch = _record_of(minibatches)
        setup, data, numbers = self._arguments(batch, given)
        first = Data(*trees.take(tuple(data), slice(1)))
        traced = None if self._loss.is_pure else self._loss.traced(setup, first, numbers)
        if self._loss.why_eager is None and _fit_one_graph(setup, first, minibatches):
            totals, names = self._in_one_graph(setup, data, numbers, minibatches, traced)
        else:
            traced = traced or self._loss.traced(setup, first, numbers)
            totals = self._step_by_step(setup, data, numbers, minibatches, traced)
            names = self._loss.names
        *sums, n_updates, n_seen = np.array(totals, np.float64).tolist()
        pairs = zip(("loss", "gradient_norm", *names), sums, strict=True)
        means = {name: total / n_seen for name, total in pairs}
        return {**means, "n_updates": int(n_updates)}

    def _arguments(
        self, batch: EpisodeBatch, given: Mapping[str, Any]
    ) -> tuple[UpdateSetup, Data, dict[str, Any]]:
        by_row, numbers, fixed = {"old_log_probs": batch.packed.log_probs}, {}, {}
        for name, value in given.items():
            if isinstance(value, bool | str | None):
                fixed[name] = value
            elif not np.ndim(value):
                numbers[name] = np.array(value, np.float32)
            elif len(value) == batch.n_steps:
                value = np.asarray(value)
                by_row[name] = value.astype(np.float32) if value.dtype == np.float64 else value
            else:
                raise ValueError(
                    f"{name} has shape {np.shape(value)}, but needs a row for each of the "
                    f"{batch.n_steps} steps. batch.pack turns [T, N] into that."
                )
        own, critic = self._descent.policy, self._descent.critic
        policy = None if own is None else PolicyView.through(own, batch.spec).learning_from(batch)
        values = None if critic is None else _critic.snapshot_of(critic, batch)
        features = policy.view.features_of(batch.spec) if policy else Features(batch.spec)
        data = Data(batch.packed.observations, columns_of(batch.packed), by_row)
        return UpdateSetup(policy, values, features, fixed), data, numbers

    def _step(self, forward: Callable[[], Any], apply: Any) -> tuple[tf.Tensor, Any]:
        """Returns what the step adds to the totals, and whether it was the last."""
        with tf.GradientTape() as tape:
            loss, metrics, stop, added = forward()
            loss += tf.cast(added, loss.dtype)
        loss, gradients = self._descent.gradients(tape, loss)
        if stop is None:
            norm, stop = apply(gradients), False
        else:
            norm = tf.cond(stop, lambda: self._descent.norm(gradients), lambda: apply(gradients))
        first = tf.stack([tf.cast(each, tf.float32) for each in (loss, norm)])
        return tf.concat([first, metrics, [1 - tf.cast(stop, tf.float32), 1.0]], 0), stop

    def _step_by_step(
        self,
        setup: UpdateSetup,
        data: Data,
        numbers: Any,
        minibatches: Sequence[Minibatch],
        traced: graphs.Graph | None,
    ) -> Any:
        """Takes a step on each minibatch in a Python loop, which suits any policy and record."""
        adding = [each for each in setup.networks if added_losses.are_added(each, data.inputs)]
        spans, totals = Spans.of(minibatches[0].batch), []
        of_scores = traced or functools.partial(self._loss, setup)

        def forward(minibatch: Minibatch) -> tuple[Any, ...]:
            taken, scores = Data(*trees.take(tuple(data), minibatch.rows)), {}
            if setup.policy is not None:
                own = minibatch.spans(spans, setup.policy.view.capabilities.is_recurrent)
                scored = scoring.SCORING.over(setup.policy, own, taken.inputs, taken.columns)
                scores = named(scoring.guard_support(setup.policy, scored))
            if self._descent.critic is not None:
                scores["values"] = self._descent.critic.values(minibatch)
            added = [added_losses.mean_over(each, taken.inputs) for each in adding]
            needed = slice(None if self._loss.reads_features or traced is None else 1)
            taken = taken._replace(inputs=setup.features.inputs(trees.take(taken.inputs, needed)))
            tensors = trees.map_leaves(tf.constant, (tuple(taken), numbers))
            return *of_scores(scores, Data(*tensors[0]), tensors[1]), added_losses.total(added)

        for minibatch in minibatches:
            total, stop = self._step(
                functools.partial(forward, minibatch), self._descent.apply_compiled
            )
            totals.append(total)
            if stop:
                break
        if traced is None:
            self._warn_once(
                f"The loss cannot be traced, so it runs eagerly and slowly: {self._loss.why_eager}"
            )
        return np.sum(totals, axis=0)

    def _in_one_graph(
        self,
        setup: UpdateSetup,
        data: Data,
        numbers: Any,
        minibatches: Sequence[Minibatch],
        traced: graphs.Graph | None,
    ) -> Any:
        batch = minibatches[0].batch
        every_row = np.arange(batch.n_steps, dtype=np.int32)
        rows = [every_row[each.rows] for each in minibatches]
        data = data._replace(inputs=setup.features.inputs(data.inputs))
        # The graph holds what the traces read, so their ids last.
        networks = ((each.traced.digest, *map(id, each.traced.sources)) for each in setup.networks)
        penalties = _weight_rules.key_of(self._descent.trained, "regularizer")
        forms = setup.key(data, numbers), graphs.form_of(data)
        key = *networks, traced, forms, self._descent.key, penalties
        if self._can_use_xla and _suits_xla(setup, batch, rows):
            arguments: tuple[Any, ...] = data, numbers, np.array(rows), None
            try:
                if optimizers.has_python_rate(self.optimizer):
                    cause = "its learning rate is Python code, and no Keras schedule"
                else:
                    shapes = batch.n_steps, arguments[2].shape
                    graph, names = self._graph((key, shapes), setup, arguments, jit_compile=True)
                    if not any(map(_RANDOM.match, graph.operations)):
                        return graph(*arguments), names
                    cause = "it makes random draws, whose seed XLA would ignore"
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
                self._can_use_xla, cause = False, one_line(error.message)
            self._warn_once(f"The update runs more slowly, since XLA cannot compile it: {cause}.")
        places = np.concatenate(rows), np.cumsum([0, *map(len, rows)], dtype=np.int32)
        examples = graphs.any_rows(data), numbers, *graphs.any_rows(places)
        graph, names = self._graph(key, setup, examples, jit_compile=False)
        return graph(data, numbers, *places), names

    def _descend(
        self, setup: UpdateSetup, data: Data, numbers: Any, rows: Any, bounds: Any
    ) -> tf.Tensor:
        """Steps on each minibatch: a row of `rows`, or the part of it between two `bounds`."""
        count = rows.shape[0] if bounds is None else tf.size(bounds) - 1

        def forward(index: tf.Tensor) -> tuple[Any, ...]:
            chosen = rows[index] if bounds is None else rows[bounds[index] : bounds[index + 1]]
            taken = Data(*trees.map_leaves(lambda each: tf.gather(each, chosen), tuple(data)))
            features, scores = setup.features.in_graph(taken.inputs), {}
            with added_losses.collecting(*(each.view.policy for each in setup.networks)) as added:
                if setup.policy is not None:
                    scored = scoring.score_step(setup.policy.view, (), features, *taken.columns)
                    scores = named(scoring.guard_support(setup.policy, scored[0]))
                if setup.critic is not None:
                    scores["values"] = setup.critic.view.step(features, None, ())[0]
            return *self._loss(setup, scores, taken, numbers), added_losses.total(added)

        def apply(gradients: Sequence[Any]) -> tf.Tensor:
            with optimizers.asking_python(self.optimizer):
                return self._descent.apply(gradients)

        def step(index: tf.Tensor, log: tf.TensorArray, _: Any) -> tuple[Any, ...]:
            total, stop = self._step(functools.partial(forward, index), apply)
            return index + 1, log.write(index, total), stop

        log = tf.while_loop(
            lambda index, _, stop: (index < count) & ~stop,
            step,
            (0, tf.TensorArray(tf.float32, count), tf.constant(False)),
            parallel_iterations=1,
        )[1]
        return tf.reduce_sum(log.stack(), axis=0)

    def _graph(
        self, key: Any, setup: UpdateSetup, examples: tuple[Any, ...], *, jit_compile: bool
    ) -> tuple[graphs.Graph, list[str]]:
        """Returns the graph of all the steps, and the names of its metrics."""
        if key not in self._graphs:
            descend = functools.partial(self._descend, setup)
            graph = graphs.Graph(descend, examples, jit_compile=jit_compile)
            if jit_compile:
                graph.share_compilation(_COMPILED)
            self._graphs[key] = graph, self._loss.names
        return self._graphs[key]

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _record_of(minibatches: Sequence[Minibatch]) -> EpisodeBatch:
    records = {id(getattr(each, "batch", None)) for each in minibatches}
    if len(records) != 1 or not isinstance(minibatches[0], Minibatch):
        raise ValueError("An update takes one or more minibatches of one record: see minibatches.")
    return minibatches[0].batch


def _fit_one_graph(setup: UpdateSetup, first: Data, minibatches: Sequence[Minibatch]) -> bool:
    batch = minibatches[0].batch
    if any(each.view.capabilities.is_recurrent or each.trace is None for each in setup.networks):
        return False
    row_bytes = sum(each.nbytes for each in setup.features.inputs(first.inputs))
    if row_bytes * batch.n_steps > _MOST_BYTES_COPIED:
        return False
    seen, most = batch.packed.observations, max(map(len, minibatches))
    most //= _CHUNKS_IN_A_MINIBATCH if most < batch.n_steps else 1
    return (
        setup.policy is None
        or most <= scoring.SCORING.rows_that_fit(setup.policy, seen, first.columns)
    ) and (setup.critic is None or most <= _critic.VALUES.rows_that_fit(setup.critic, seen))


def _suits_xla(setup: UpdateSetup, batch: EpisodeBatch, rows: list[np.ndarray]) -> bool:
    """Says whether to compile, by this batch alone, so that a resumed run rounds the same."""
    steps_by_slot = np.bincount(batch.slots, batch.lengths)
    has_fixed_shape = batch.has_fragments and not np.ptp(steps_by_slot)
    return (
        has_fixed_shape
        and len(rows) >= _FEWEST_FOR_XLA
        and len(set(map(len, rows))) == 1
        and all(each.traced.suits_xla for each in setup.networks)
    )
