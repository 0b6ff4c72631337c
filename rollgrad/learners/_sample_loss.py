"""A loss of one minibatch: what it gets, and its trace."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
import tensorflow as tf

from rollgrad._scoring import scoring
from rollgrad._scoring.rows import Spans
from rollgrad._support import trees
from rollgrad._support.errors import one_line
from rollgrad._tensorflow import graphs
from rollgrad._tracing.features import Features
from rollgrad._tracing.view import Snapshot
from rollgrad.learners import descent

_MANY_TRACES = 4
WORLD_STATES = "world_states"


class Sample:
    """A minibatch, as its loss gets it. All but the features and `actions` have shape `[rows]`.

    What the update was given by name is there under that name too.

    Attributes:
        log_probs: At the present weights, if the descent has a policy.
        entropies: Likewise.
        stds: Likewise: `[rows, size]`, of the action's Normal parts, if it has any. A constant.
        values: At the present weights, if the descent has a critic; for a dict of critics, a dict.
        old_log_probs: At the time of acting.
        actions: The policy's raw samples.
    """

    log_probs: tf.Tensor
    entropies: tf.Tensor
    stds: tf.Tensor
    values: Any
    old_log_probs: tf.Tensor
    actions: Any

    def __init__(
        self, setup: "UpdateSetup", data: "Data", read: set[str], /, **fields: Any
    ) -> None:
        self._setup, self._data, self._read, self._fields = setup, data, read, fields

    @functools.cached_property
    def features(self) -> tf.Tensor:
        """What `get_dist` takes."""
        self._read.add("features")
        return self._setup.features.in_graph(self._data.inputs)

    @functools.cached_property
    def critic_features(self) -> tf.Tensor:
        """The same with all keys of a Dict, whatever the `inputs`, and any world's state."""
        self._read.add("features")
        return self._setup.for_critics(self._data)

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", {})
        vars(self).get("_read", set()).add(name)
        if name not in fields:
            raise AttributeError(f"The sample has no {name}. It has features, {', '.join(fields)}.")
        return fields[name]


class Data(NamedTuple):
    """All that an update has for each step. A minibatch takes its rows of each part.

    Attributes:
        inputs: The observations, or what `Features.inputs` makes of them.
        columns: For scoring; the actions come first.
        by_row: The sample's constants that have a row for each step.
    """

    inputs: Any
    columns: Any
    by_row: dict[str, Any]


class UpdateSetup(NamedTuple):
    """What stays the same during an update.

    Attributes:
        policy: As it is at the start, if the descent has one.
        critic: Likewise; or a dict of them.
        features: Turns observations into what the policy takes.
        critic_features: Turns them and any world's state into what a critic takes.
        fixed: The sample's flags, texts and `None`s, which a graph holds as constants.
    """

    policy: Snapshot | None
    critic: Snapshot | dict[str, Snapshot] | None
    features: Features
    critic_features: Features
    fixed: dict[str, Any]

    @property
    def networks(self) -> list[Snapshot]:
        """The policy, if there is one, and then the critics."""
        return trees.leaves((self.policy, self.critic))

    @property
    def has_memory(self) -> bool:
        return any(each.view.capabilities.is_recurrent for each in self.networks)

    def seen_by(self, network: Snapshot, data: Data) -> Any:
        """Returns the observations among the data, for a critic with any world's state."""
        has_state = network is not self.policy and WORLD_STATES in data.by_row
        return (data.inputs, data.by_row[WORLD_STATES]) if has_state else data.inputs

    def for_critics(self, data: Data) -> tf.Tensor:
        """Returns a critic's features, for data inside a graph."""
        states = [data.by_row[WORLD_STATES]] if WORLD_STATES in data.by_row else []
        return self.critic_features.in_graph([*data.inputs, *states])

    def key(self, data: Data, numbers: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns what is equal for two calls whose samples have the same fields and constants."""
        return tuple(data.by_row), tuple(numbers), tuple(self.fixed.items()), self.features.key


class LossValue(NamedTuple):
    """What a loss gave for one minibatch.

    Attributes:
        loss: A scalar.
        metrics: A vector.
        stop: Whether to stop; `None` if it cannot ask to.
    """

    loss: tf.Tensor
    metrics: tf.Tensor
    stop: tf.Tensor | None


def sum_of(values: Sequence[LossValue], added: tf.Tensor) -> LossValue:
    """Returns several losses as one, with what the networks' layers have `added`."""
    loss = values[0].loss
    for term in (*(each.loss for each in values[1:]), added):
        loss += tf.cast(term, loss.dtype)
    stops = [each.stop for each in values if each.stop is not None]
    metrics = tf.concat([each.metrics for each in values], 0)
    return LossValue(loss, metrics, tf.reduce_any(stops) if stops else None)


class SampleLoss:
    """Calls the user's loss on a `Sample`, checks what it returns, and keeps its graph.

    Attributes:
        is_pure: It reads no Python value that may change.
        names: Of the metrics that it gave when it was last called or traced.
        can_stop: Whether `"stop"` was among those.
        read: The fields of its sample that it has ever asked for.
        why_eager: Why it cannot be traced, once that is known.
    """

    def __init__(self, loss: Callable[[Sample], Any], is_pure: bool) -> None:
        self._loss, self.is_pure, self.can_stop = loss, is_pure, False
        self.read: set[str] = set()
        self.names: list[str] = []
        self.why_eager: str | None = None
        self._graphs = cachetools.LRUCache[Any, graphs.Graph](1)
        self._n_changes_in_a_row = 0

    def __call__(
        self, setup: UpdateSetup, scores: dict[str, Any], data: Data, numbers: Any
    ) -> LossValue:
        constants = {"actions": data.columns[0], **data.by_row, **numbers, **setup.fixed}
        result = self._loss(Sample(setup, data, self.read, **scores, **constants))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("The loss of a MinibatchUpdate must return (loss, dict of metrics).")
        loss, metrics = result[0], dict(result[1])
        descent.check_scalar(loss)
        stop, self.names = metrics.pop("stop", None), list(metrics)
        values = [_as_metric(*each) for each in metrics.items()]
        self.can_stop = stop is not None
        stop = _as_metric("stop", stop)[0] != 0 if self.can_stop else None
        return LossValue(loss, tf.stop_gradient(tf.concat([tf.zeros(0), *values], 0)), stop)

    def traced(self, setup: UpdateSetup, first: Data, numbers: Any) -> graphs.Graph | None:
        """Returns it as a graph, the same one for as long as it does the same.

        `first` is one row of the data.
        """
        if self.why_eager is not None:
            return None
        scores: dict[str, Any] = {}
        if setup.policy is not None:
            alone = Spans.loose(first.inputs)
            scores = named(scoring.SCORING.over(setup.policy, alone, first.inputs, first.columns))
        if setup.critic is not None:
            scores["values"] = trees.map_leaves(lambda _: np.zeros(1, np.float32), setup.critic)
        examples = scores, first._replace(inputs=setup.features.inputs(first.inputs))
        key: tuple[Any, ...] = setup.key(first, numbers), graphs.form_of(examples)
        if self.is_pure and key in self._graphs:
            return self._graphs[key]
        try:
            graph = graphs.Graph(
                functools.partial(self, setup), (*graphs.any_rows(examples), numbers)
            )
        except Exception as error:  # One that is not of the tracing comes again, eagerly.
            self.why_eager = one_line(str(error))
            return None
        if not self.is_pure:
            key += (graph.key, *self.names)
        self._n_changes_in_a_row = 0 if key in self._graphs else self._n_changes_in_a_row + 1
        if self._n_changes_in_a_row == _MANY_TRACES:
            warnings.warn(
                "The loss reads a Python value that changes between updates, so it is compiled "
                "again for each, which is slow. Hold the value in a tf.Variable, and assign to it.",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._graphs.setdefault(key, graph)


def names_of(losses: Sequence[SampleLoss]) -> list[str]:
    """Returns those of all the losses' metrics, in order."""
    names = [name for each in losses for name in each.names]
    if len(set(names)) < len(names):
        raise ValueError(f"The two losses' metrics need different names; got {names}.")
    return names


def named(scores: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    """Returns the fields of a sample, given those of `scoring.Scores` in order."""
    return {"log_probs": scores[0], "entropies": scores[1], "stds": scores[3]}


def _as_metric(name: str, value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor("" if value is None else value)
    if tensor.dtype == tf.string or tensor.shape.num_elements() != 1:
        raise TypeError(
            f"The loss's metric {name!r} is not a number, but {value!r}. Give its mean."
        )
    return tf.reshape(tf.cast(tensor, tf.float32), [1])
