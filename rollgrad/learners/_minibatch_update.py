"""Steps down a loss on one minibatch after another, compiled."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cachetools
import numpy as np
import tensorflow as tf

from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import routes, scoring
from rollgrad._scoring.rows import Spans, columns_of
from rollgrad._support import trees
from rollgrad._tensorflow import graphs
from rollgrad._tracing.features import Features
from rollgrad._tracing.view import PolicyView
from rollgrad.learners import _critic, _passes, _update_graph, _weight_rules, added_losses
from rollgrad.learners._minibatches import Minibatch, n_full_slots
from rollgrad.learners._passes import Passes, PassInputs
from rollgrad.learners._sample_loss import (
    WORLD_STATES,
    Data,
    Sample,
    SampleLoss,
    UpdateSetup,
    named,
    names_of,
    sum_of,
)
from rollgrad.learners.descent import Descent

Loss = Callable[[Sample], tuple[tf.Tensor, Mapping[str, Any]]]

# One graph of all the updates takes a copy of the observations.
_MOST_BYTES_COPIED = 2**26
# Chunks are computed twice, so a minibatch, whose size the user has bounded, may take more room.
_CHUNKS_IN_A_MINIBATCH = 8
# With fewer steps in an update, XLA saves too little to be worth compiling.
_FEWEST_FOR_XLA = 16
# XLA compiles the step once for each size of minibatch. `minibatches` gives no more than these.
_MOST_SIZES = 2


class MinibatchUpdate:
    """Scores each minibatch, calls `loss` on it, and takes a step.

    Where a minibatch is small, and holds whole slots of a segment if a network has a memory, all
    the steps are one graph. XLA compiles that if segments give it a fixed shape. Otherwise scoring,
    loss and step are a graph each.

    Args:
        descent: Of the networks that are scored and trained.
        loss: From a `Sample` to a scalar and a dict of scalar metrics, in TensorFlow. If the metric
            `"stop"` is true, that step and all later ones are left out.
        critic_loss: Another such function, which is added to `loss`. If it reads only critics
            and `loss` only the policy, the two take their steps side by side.
        is_pure: Declares that a loss reads nothing but its sample and variables. Otherwise it is
            traced at each update, so that a changed Python value counts.
    """

    def __init__(
        self,
        descent: Descent,
        loss: Loss,
        critic_loss: Loss | None = None,
        *,
        is_pure: bool = False,
    ) -> None:
        self._descent, self._is_pure = descent, is_pure
        self._losses = [SampleLoss(x, is_pure) for x in (critic_loss, loss) if x is not None]
        # Two, since a run may go back and forth between XLA's graph and the plain one.
        self._graphs = cachetools.LRUCache[Any, _update_graph.UpdateGraph](2)
        self._key_not_for_xla: Any = None
        self._has_warned = False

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
        traced = [] if self._is_pure else self._traced(setup, first, numbers)
        if self._why_eager is None and _fit_one_graph(setup, first, minibatches):
            totals, names = self._in_one_graph(setup, data, numbers, minibatches, traced)
        else:
            traced = traced or self._traced(setup, first, numbers)
            totals, names = self._step_by_step(setup, data, numbers, minibatches, traced)
        loss, norm, n_updates, n_seen, *sums = np.array(totals, np.float64).tolist()
        pairs = zip(("loss", "gradient_norm", *names), (loss, norm, *sums), strict=True)
        return {**{name: total / n_seen for name, total in pairs}, "n_updates": int(n_updates)}

    @property
    def _why_eager(self) -> str | None:
        return next((each.why_eager for each in self._losses if each.why_eager is not None), None)

    def _traced(self, setup: UpdateSetup, first: Data, numbers: Any) -> list[graphs.Graph | None]:
        return [each.traced(setup, first, numbers) for each in self._losses]

    def _arguments(
        self, batch: EpisodeBatch, given: Mapping[str, Any]
    ) -> tuple[UpdateSetup, Data, dict[str, Any]]:
        by_row, numbers, fixed = {"old_log_probs": batch.packed.log_probs}, {}, {}
        if batch.spec.state_space is not None:
            by_row[WORLD_STATES] = np.asarray(batch.packed.world_states)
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
        values = trees.map_leaves(lambda each: _critic.snapshot_of(each, batch), critic)
        features = policy.view.features_of(batch.spec) if policy else Features(batch.spec)
        data = Data(batch.packed.observations, columns_of(batch.packed), by_row)
        return (
            UpdateSetup(policy, values, features, Features(batch.for_critics().spec), fixed),
            data,
            numbers,
        )

    def _step_by_step(
        self,
        setup: UpdateSetup,
        data: Data,
        numbers: Any,
        minibatches: Sequence[Minibatch],
        traced: Sequence[graphs.Graph | None],
    ) -> Any:
        """Takes a step on each minibatch in a Python loop, which suits any policy and record."""
        adding = [
            each
            for each in setup.networks
            if added_losses.are_added(each, setup.seen_by(each, data))
        ]
        spans, totals, names = Spans.of(minibatches[0].batch), [], list[str]()
        pairs = zip(traced, self._losses, strict=True)
        losses = [graph or functools.partial(loss, setup) for graph, loss in pairs]
        needs_features = None in traced or any("features" in each.read for each in self._losses)

        def forward(minibatch: Minibatch) -> Any:
            taken, scores = Data(*trees.take(tuple(data), minibatch.rows)), {}
            if setup.policy is not None:
                own = minibatch.spans(spans, setup.policy.view.capabilities.is_recurrent)
                scored = scoring.SCORING.over(setup.policy, own, taken.inputs, taken.columns)
                scores = named(scoring.guard_support(setup.policy, scored))
            if self._descent.critic is not None:
                scores["values"] = trees.map_leaves(
                    lambda x: x.values(minibatch), self._descent.critic
                )
            added = [added_losses.mean_over(each, setup.seen_by(each, taken)) for each in adding]
            needed = slice(None if needs_features else 1)
            taken = taken._replace(inputs=setup.features.inputs(trees.take(taken.inputs, needed)))
            rows, others = trees.map_leaves(tf.constant, (tuple(taken), numbers))
            values = [loss(scores, Data(*rows), others) for loss in losses]
            names[:] = names_of(self._losses)
            return sum_of(values, added_losses.total(added))

        for minibatch in minibatches:
            total, stop = _passes.step(
                self._descent, functools.partial(forward, minibatch), self._descent.apply_compiled
            )
            totals.append(total)
            if stop:
                break
        if self._why_eager is not None:
            self._warn_once(
                f"The loss cannot be traced, so it runs eagerly and slowly: {self._why_eager}"
            )
        return np.sum(totals, axis=0), names

    def _in_one_graph(
        self,
        setup: UpdateSetup,
        data: Data,
        numbers: Any,
        minibatches: Sequence[Minibatch],
        traced: Sequence[graphs.Graph | None],
    ) -> Any:
        batch = minibatches[0].batch
        inputs = PassInputs.of(setup, data, numbers, minibatches, self._descent.critic)
        # The graph holds what the traces read, so their ids last.
        networks = ((each.traced.digest, *map(id, each.traced.sources)) for each in setup.networks)
        penalties = _weight_rules.key_of(self._descent.trained, "regularizer")
        forms = setup.key(data, numbers), graphs.form_of(inputs.data), _ticks_of(setup, batch)
        key = *networks, *traced, forms, self._descent.key, penalties
        sizes = tuple(np.unique(inputs.sizes).tolist())
        if key != self._key_not_for_xla and _suits_xla(setup, batch, len(minibatches), sizes):
            try:
                graph = self._graph((key, batch.n_steps, len(minibatches)), setup, inputs, sizes)
                return graph(inputs), graph.names
            except _update_graph.NotForXla as error:
                self._key_not_for_xla = key
                self._warn_once(
                    f"The update runs more slowly, since XLA cannot compile it: {error}."
                )
        graph = self._graph(key, setup, inputs, None)
        return graph(inputs), graph.names

    def _graph(
        self, key: Any, setup: UpdateSetup, inputs: PassInputs, sizes: tuple[int, ...] | None
    ) -> _update_graph.UpdateGraph:
        if (key, sizes) not in self._graphs:
            passes = Passes(self._descent, self._losses, setup, sizes)
            self._graphs[key, sizes] = _update_graph.UpdateGraph(passes, inputs)
        return self._graphs[key, sizes]

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _record_of(minibatches: Sequence[Minibatch]) -> EpisodeBatch:
    records = {id(getattr(each, "batch", None)) for each in minibatches}
    if len(records) != 1 or not isinstance(minibatches[0], Minibatch):
        raise ValueError("An update takes one or more minibatches of one record: see minibatches.")
    return minibatches[0].batch


def _ticks_of(setup: UpdateSetup, batch: EpisodeBatch) -> int | None:
    """Returns the length of a scan; `None` if no network needs one."""
    return batch.n_ticks if setup.has_memory else None


def _hold_whole_slots(minibatches: Sequence[Minibatch]) -> bool:
    batch = minibatches[0].batch
    if batch.n_ticks is None or not n_full_slots(batch):
        return False
    every_row = np.arange(batch.n_steps)
    if any(each.columns is None or len(each) % batch.n_ticks for each in minibatches):
        return False
    rows = np.concatenate([every_row[each.rows] for each in minibatches]).reshape(-1, batch.n_ticks)
    return np.array_equal(rows, every_row.reshape(-1, batch.n_ticks)[rows[:, 0] // batch.n_ticks])


def _fit_one_graph(setup: UpdateSetup, first: Data, minibatches: Sequence[Minibatch]) -> bool:
    batch = minibatches[0].batch
    if any(each.trace is None for each in setup.networks):
        return False
    if setup.has_memory and not _hold_whole_slots(minibatches):
        return False
    row_bytes = sum(each.nbytes for each in setup.features.inputs(first.inputs))
    if row_bytes * batch.n_steps > _MOST_BYTES_COPIED:
        return False
    seen, most = batch.packed.observations, max(map(len, minibatches))
    most //= _CHUNKS_IN_A_MINIBATCH if most < batch.n_steps else 1
    return (
        setup.policy is None
        or most <= scoring.SCORING.rows_that_fit(setup.policy, seen, first.columns)
    ) and all(
        most <= _critic.VALUES.rows_that_fit(x, batch.for_critics().packed.observations)
        for x in trees.leaves(setup.critic)
    )


def _suits_xla(setup: UpdateSetup, batch: EpisodeBatch, count: int, sizes: Sequence[int]) -> bool:
    """Says whether to compile, by this batch alone, so that a resumed run rounds the same."""
    n_scanned = count * (_ticks_of(setup, batch) or 0)
    return (
        n_full_slots(batch) > 0
        and (count >= _FEWEST_FOR_XLA or n_scanned >= routes.FEWEST_COMPILED)
        and len(sizes) <= _MOST_SIZES
        and all(each.traced.suits_xla for each in setup.networks)
    )
