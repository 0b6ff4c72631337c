"""Steps down a loss on one minibatch after another, compiled."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._core import graphs, trees
from rollgrad._core.records import EpisodeBatch
from rollgrad.learners import _critic, added_losses, descent
from rollgrad.learners._minibatches import Minibatch
from rollgrad.learners.descent import Descent
from rollgrad.policies.features import Features
from rollgrad.policies.view import PolicyView, Snapshot
from rollgrad.trajectory_collector import scoring
from rollgrad.trajectory_collector.lanes import Spans

# One graph of all the updates takes a copy of the observations.
_MOST_BYTES_COPIED = 2**26
# Chunks are computed twice, so a minibatch, whose size the user has bounded, may take more room.
_CHUNKS_IN_A_MINIBATCH = 8
# With fewer steps in an update, XLA saves too little to be worth compiling.
_FEWEST_FOR_XLA = 16
_MANY_TRACES = 4


class Sample:
    """A minibatch, as its loss gets it. All but `features` and `actions` have shape `[rows]`.

    What the update was given by name is there under that name too.

    Attributes:
        log_probs: At the present weights, if the descent has a policy.
        entropies: Likewise.
        stds: Likewise: `[rows, size]`, of the action's Normal parts, if it has any. A constant.
        values: At the present weights, if the descent has a critic.
        old_log_probs: At the time of acting.
        actions: The policy's raw samples.
    """

    log_probs: tf.Tensor
    entropies: tf.Tensor
    stds: tf.Tensor
    values: tf.Tensor
    old_log_probs: tf.Tensor
    actions: Any

    def __init__(self, featurize: Callable[[], tf.Tensor], /, **fields: Any) -> None:
        vars(self).update(fields, _featurize=featurize)

    @functools.cached_property
    def features(self) -> tf.Tensor:
        """What `get_dist` takes."""
        return self._featurize()

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(each for each in vars(self) if not each.startswith("_"))
        raise AttributeError(f"The sample has no {name}. It has features, {known}.")


class _Data(NamedTuple):
    """Attributes:
    inputs: The observations, or what `Features.inputs` makes of them.
    columns: For scoring; the actions come first.
    by_row: The sample's constants that have a row for each step.
    """

    inputs: Any
    columns: Any
    by_row: dict[str, Any]


class _Call(NamedTuple):
    """What stays the same during an update."""

    policy: Snapshot | None
    critic: Snapshot | None
    features: Features
    fixed: dict[str, Any]

    @property
    def networks(self) -> list[Snapshot]:
        return [each for each in (self.policy, self.critic) if each is not None]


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
        self._descent, self._loss, self._is_pure = descent, loss, is_pure
        self._graphs: dict[str, tuple[Any, Any]] = {}
        self._names: list[str] = []
        self._reads_features, self._can_trace, self._can_use_xla = False, True, True
        self._n_changes_in_a_row = 0

    def __call__(self, minibatches: Sequence[Minibatch], **given: Any) -> dict[str, float]:
        """Returns the means of `loss`, `gradient_norm` and the metrics, and `n_updates`.

        Args:
            minibatches: Of one record.
            **given: For the samples. An array has a row for each of the record's packed steps, and
                a sample gets its own rows. A number comes as a float32 tensor; `None`, a flag or a
                text as it is.
        """
        batch = _record_of(minibatches)
        call, data, numbers = self._arguments(batch, given)
        first = _Data(*trees.take(tuple(data), slice(1)))
        traced = None if self._is_pure else self._traced_loss(call, first, numbers)
        if self._can_trace and _fit_one_graph(call, first, minibatches):
            totals = self._in_one_graph(call, data, numbers, minibatches, traced)
        else:
            traced = traced or self._traced_loss(call, first, numbers)
            totals = self._step_by_step(call, data, numbers, minibatches, traced)
        *sums, n_updates, n_seen = np.array(totals, np.float64)
        means = {name: float(total / n_seen) for name, total in zip(self._names, sums, strict=True)}
        return {**means, "n_updates": int(n_updates)}

    def _arguments(
        self, batch: EpisodeBatch, given: Mapping[str, Any]
    ) -> tuple[_Call, _Data, dict[str, Any]]:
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
        policy = None if own is None else PolicyView(own).learning_from(batch)
        values = None if critic is None else critic.at(batch)
        features = policy.view.features_of(batch.spec) if policy else Features(batch.spec)
        data = _Data(batch.packed.observations, scoring.columns_of(batch.packed), by_row)
        return _Call(policy, values, features, fixed), data, numbers

    def _traced_loss(self, call: _Call, first: _Data, numbers: Any) -> graphs.Graph | None:
        """Returns `_of_scores` as a graph, the same one for as long as it does the same."""
        scores: dict[str, Any] = {}
        if call.policy is not None:
            alone = Spans(np.ones(1, np.intp))
            scores = _named(scoring.SCORING.over(call.policy, alone, first.inputs, first.columns))
        scores |= {} if call.critic is None else {"values": np.zeros(1, np.float32)}
        examples = scores, first._replace(inputs=call.features.inputs(first.inputs))
        arguments = *graphs.any_rows(examples), numbers
        form = list(first.by_row), list(numbers), call.fixed, graphs.form_of(examples)
        before = self._graphs.get("loss", (None, None))
        if not self._can_trace or (self._is_pure and before[0] == (form, None)):
            return before[1]
        try:
            graph = graphs.Graph(functools.partial(self._of_scores, call), arguments)
        except Exception as error:  # One that is not of the tracing comes again, eagerly.
            self._can_trace, self._graphs["loss"] = False, (None, None)
            self._why_eager = " ".join(str(error).split())[:300]
            return None
        key = (
            form,
            None if self._is_pure else (graph.digest, *map(id, graph.concrete.captured_inputs)),
        )
        self._n_changes_in_a_row = 0 if key == before[0] else self._n_changes_in_a_row + 1
        if self._n_changes_in_a_row == _MANY_TRACES:
            _warn(
                "The loss reads a Python value that changes between updates, so it is compiled "
                "again for each, which is slow. Hold the value in a tf.Variable, and assign to it."
            )
        return self._kept("loss", key, lambda: graph)

    def _of_scores(
        self, call: _Call, scores: dict[str, Any], data: _Data, numbers: Any
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """Returns the loss, its metrics as a vector, and whether to stop, if it can ask to."""

        def featurize() -> tf.Tensor:
            self._reads_features = True
            return call.features.in_graph(data.inputs)

        constants = {"actions": data.columns[0], **data.by_row, **numbers, **call.fixed}
        result = self._loss(Sample(featurize, **scores, **constants))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("The loss of a MinibatchUpdate must return (loss, dict of metrics).")
        loss, metrics = result[0], dict(result[1])
        descent.check_scalar(loss)
        stop = metrics.pop("stop", None)
        self._names = ["loss", "gradient_norm", *metrics]
        values = [tf.reshape(tf.cast(each, tf.float32), [1]) for each in metrics.values()]
        return loss, tf.stop_gradient(tf.concat([tf.zeros(0), *values], 0)), stop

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
        call: _Call,
        data: _Data,
        numbers: Any,
        minibatches: Sequence[Minibatch],
        traced: graphs.Graph | None,
    ) -> Any:
        """Takes any policy and record."""
        adding = [each for each in call.networks if added_losses.are_added(each, data.inputs)]
        spans, totals = scoring.spans_of(minibatches[0].batch), []
        of_scores = traced or functools.partial(self._of_scores, call)

        def forward(minibatch: Minibatch) -> tuple[Any, ...]:
            taken, scores = _Data(*trees.take(tuple(data), minibatch.rows)), {}
            if call.policy is not None:
                own = minibatch.spans(spans, call.policy.view.capabilities.is_recurrent)
                scores = _named(scoring.SCORING.over(call.policy, own, taken.inputs, taken.columns))
            if call.critic is not None and self._descent.critic is not None:
                scores["values"] = self._descent.critic.values_at(call.critic, minibatch)
            added = [added_losses.mean_over(each, taken.inputs) for each in adding]
            needed = slice(None if self._reads_features or traced is None else 1)
            taken = taken._replace(inputs=call.features.inputs(trees.take(taken.inputs, needed)))
            tensors = trees.map_leaves(tf.constant, (tuple(taken), numbers))
            return *of_scores(scores, _Data(*tensors[0]), tensors[1]), added_losses.total(added)

        for minibatch in minibatches:
            total, stop = self._step(
                functools.partial(forward, minibatch), self._descent.apply_compiled
            )
            totals.append(total)
            if stop:
                break
        if cause := vars(self).pop("_why_eager", None):
            _warn(f"The loss cannot be traced, so it runs eagerly and slowly: {cause}")
        return np.sum(totals, axis=0)

    def _in_one_graph(
        self,
        call: _Call,
        data: _Data,
        numbers: Any,
        minibatches: Sequence[Minibatch],
        traced: graphs.Graph | None,
    ) -> Any:
        batch = minibatches[0].batch
        every_row = np.arange(batch.n_steps, dtype=np.int32)
        rows = [every_row[each.rows] for each in minibatches]
        data = data._replace(inputs=call.features.inputs(data.inputs))
        # The graph holds what the traces read, so their ids last.
        networks = [(each.traced.digest, *map(id, each.traced.sources)) for each in call.networks]
        key = networks, traced, list(data.by_row), list(numbers), call.fixed, graphs.form_of(data)
        descend = functools.partial(self._descend, call)
        if self._can_use_xla and _suits_xla(call, batch, rows):
            arguments: tuple[Any, ...] = data, numbers, np.array(rows), None
            try:
                return self._kept(
                    "xla",
                    (key, batch.n_steps, arguments[2].shape),
                    lambda: graphs.Graph(descend, arguments, jit_compile=True),
                )(*arguments)
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
                self._can_use_xla, cause = False, " ".join(error.message.split())[:300]
                _warn(f"The update runs more slowly, since XLA cannot compile it: {cause}")
        places = np.concatenate(rows), np.cumsum([0, *map(len, rows)], dtype=np.int32)
        examples = graphs.any_rows(data), numbers, *graphs.any_rows(places)
        graph = self._kept("plain", key, lambda: graphs.Graph(descend, examples))
        return graph(data, numbers, *places)

    def _descend(self, call: _Call, data: _Data, numbers: Any, rows: Any, bounds: Any) -> tf.Tensor:
        """Takes `[minibatches, size]` rows; or all of them in turn, with their bounds."""
        count = rows.shape[0] if bounds is None else tf.size(bounds) - 1

        def forward(index: tf.Tensor) -> tuple[Any, ...]:
            chosen = rows[index] if bounds is None else rows[bounds[index] : bounds[index + 1]]
            taken = _Data(*trees.map_leaves(lambda each: tf.gather(each, chosen), tuple(data)))
            features, scores = call.features.in_graph(taken.inputs), {}
            with added_losses.collecting(*(each.view.policy for each in call.networks)) as added:
                if call.policy is not None:
                    scored = scoring.score_step(call.policy.view, (), features, *taken.columns)
                    scores = _named(scored[0])
                if call.critic is not None:
                    scores["values"] = call.critic.view.step(features, None, ())[0]
            return *self._of_scores(call, scores, taken, numbers), added_losses.total(added)

        def step(index: tf.Tensor, log: tf.TensorArray, _: Any) -> tuple[Any, ...]:
            total, stop = self._step(functools.partial(forward, index), self._descent.apply)
            return index + 1, log.write(index, total), stop

        log = tf.while_loop(
            lambda index, _, stop: (index < count) & ~stop,
            step,
            (0, tf.TensorArray(tf.float32, count), tf.constant(False)),
            parallel_iterations=1,
        )[1]
        return tf.reduce_sum(log.stack(), axis=0)

    def _kept(self, name: str, key: Any, make: Callable[[], graphs.Graph]) -> graphs.Graph:
        if name not in self._graphs or self._graphs[name][0] != key:
            self._graphs[name] = key, make()
        return self._graphs[name][1]


def _record_of(minibatches: Sequence[Minibatch]) -> EpisodeBatch:
    records = {id(getattr(each, "batch", None)) for each in minibatches}
    if len(records) != 1 or not isinstance(minibatches[0], Minibatch):
        raise ValueError("An update takes one or more minibatches of one record: see minibatches.")
    return minibatches[0].batch


def _named(scores: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    return {"log_probs": scores[0], "entropies": scores[1], "stds": scores[3]}


def _fit_one_graph(call: _Call, first: _Data, minibatches: Sequence[Minibatch]) -> bool:
    batch = minibatches[0].batch
    if any(each.view.capabilities.is_recurrent or each.trace is None for each in call.networks):
        return False
    if (
        sum(each.nbytes for each in call.features.inputs(first.inputs)) * batch.n_steps
        > _MOST_BYTES_COPIED
    ):
        return False
    seen, most = batch.packed.observations, max(map(len, minibatches))
    most //= _CHUNKS_IN_A_MINIBATCH if most < batch.n_steps else 1
    return (
        call.policy is None
        or most <= scoring.SCORING.rows_that_fit(call.policy, seen, first.columns)
    ) and (call.critic is None or most <= _critic.VALUES.rows_that_fit(call.critic, seen))


def _suits_xla(call: _Call, batch: EpisodeBatch, rows: list[np.ndarray]) -> bool:
    """It depends on this batch alone, so that a resumed run rounds as an undisturbed one does."""
    steps_by_slot = np.bincount(batch.slots, batch.lengths)
    has_fixed_shape = batch.has_fragments and not np.ptp(steps_by_slot)
    return (
        has_fixed_shape
        and len(rows) >= _FEWEST_FOR_XLA
        and len(set(map(len, rows))) == 1
        and all(each.traced.suits_xla for each in call.networks)
    )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
