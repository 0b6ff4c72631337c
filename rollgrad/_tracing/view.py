"""One interface to every kind of policy, and the policy as it is for the length of one call."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._distributions import distributions
from rollgrad._records import remote_records, visits
from rollgrad._records.records import EpisodeBatch
from rollgrad._spaces import spaces
from rollgrad._spaces.conversions import Conversions
from rollgrad._support import forks
from rollgrad._tensorflow import agreement, graphs, tapes
from rollgrad._tensorflow.keras_layers import check_keras_backend
from rollgrad._tensorflow.recomputing import Recomputing
from rollgrad._tracing import kept_traces, protocols, tracing, variables
from rollgrad._tracing.features import Features
from rollgrad._tracing.protocols import PolicyLike
from rollgrad.env_spec import EnvSpec


class PolicyView:
    """Calls a policy as its capabilities say.

    Args:
        policy: The policy.
        name: What warnings call it.

    Attributes:
        policy: The policy.
        name: As given.
        capabilities: As they were when the view was made.
        inputs: Likewise, the keys of a Dict that it sees; `None` for the whole observation.
    """

    def __init__(self, policy: PolicyLike, name: str = "policy") -> None:
        self.capabilities, self.name = protocols.capabilities_of(policy), name
        self.policy: Any = policy
        self.inputs = protocols.inputs_of(policy)
        if isinstance(policy, keras.Layer):
            check_keras_backend()

    @staticmethod
    def through(policy: PolicyLike, spec: EnvSpec) -> "PolicyView":
        """Returns a policy's view, with those of its own wrappers that the spec's batch lacks."""
        return PolicyView(protocols.for_spec(policy, spec))

    def features_of(self, spec: EnvSpec) -> Features:
        return Features(spec.seeing(self.inputs), precise=self.capabilities.normalizes)

    def conversions(self, spec: EnvSpec) -> Conversions:
        return spec.seeing(self.inputs).numpy_conversions(precise=self.capabilities.normalizes)

    def features(self, spec: EnvSpec, observations: Any) -> tf.Tensor:
        """Returns the features of a batch of observations, as a constant for `step`."""
        return tf.constant(self.conversions(spec).featurize(observations))

    def initial_state(self, n_rows: Any) -> Any:
        if not self.capabilities.is_recurrent:
            return ()
        return tf.nest.map_structure(tf.convert_to_tensor, self.policy.initial_state(n_rows))

    def first_state(self, rows: tf.Tensor) -> Any:
        """Returns the same for as many episodes as there are `rows`, which a graph may not know."""
        return tf.nest.map_structure(
            lambda leaf: tf.repeat(leaf, tf.shape(rows)[0], axis=0), self.initial_state(1)
        )

    def step(self, features: tf.Tensor, masks: tf.Tensor | None, state: Any) -> tuple[Any, Any]:
        """Returns the distribution for one step, and the state after it, in the same form."""
        if not self.capabilities.is_recurrent:
            dist = _call(self.policy.get_dist, features)
            return distributions.with_action_masks(dist, masks), state
        dist, after = _call(self.policy.get_dist_and_state, features, state)
        return distributions.with_action_masks(dist, masks), _in_form_of(state, after)

    @property
    def kept(self) -> kept_traces.KeptTrace:
        return kept_traces.of(self.policy)

    @graphs.unconverted
    def prepare(self, spec: EnvSpec) -> None:
        """Builds the policy and checks that it fits the spec, once for each kind of spec."""
        kept = self.kept
        if not self.capabilities.has_dist or kept.checked_spec is spec:
            return
        kind = (
            type(spec),
            spec.seeing(self.inputs).total_obs_dim,
            spec.observation_space,
            spec.action_space,
        )
        if kept.checked_kind != kind:
            forks.TENSORFLOW.check()
            with tapes.eagerly():
                self._check(spec)
            kept.forget_attributes()
        kept.checked_spec, kept.checked_kind = spec, kind
        if not spec.numpy_conversions().follow_from_spaces:
            kept.own_spec = spec

    def at(
        self, spec: EnvSpec, weights: Sequence[Any] | None = None, *, compare: bool = True
    ) -> "Snapshot":
        """Returns the policy as it is now, or with `weights` for its trainable variables.

        Its trace is compared with it on the latest rows; or else the caller calls `hold_trace`.
        """
        self.prepare(spec)
        return Snapshot(self, spec, weights, compare=compare)

    def scoring(self, batch: EpisodeBatch, weights: Sequence[Any] | None = None) -> "Snapshot":
        """Returns the policy as it is now, with its trace compared on the record's rows."""
        self.kept.checked_for = lambda: None
        return self.learning_from(batch, weights)

    def learning_from(
        self, batch: EpisodeBatch, weights: Sequence[Any] | None = None
    ) -> "Snapshot":
        """Returns the policy as it is now. Its trace is compared once for each record."""
        self.prepare(batch.spec)
        return Snapshot(self, batch.spec, weights, batch)

    def note_check_for(self, batch: EpisodeBatch) -> None:
        self.kept.checked_for = weakref.ref(batch)

    @graphs.unconverted
    def current_trace(
        self, spec: EnvSpec, batch: EpisodeBatch | None, *, compare: bool
    ) -> tracing.Trace | None:
        """Returns the trace, made again if need be; `None` if there can be none."""
        kept = self.kept
        with kept.lock, tapes.eagerly():
            is_new = kept.follow_attributes(self, spec)
            if batch is not None:
                compare = kept.checked_for() is not batch
            if compare and not is_new and not self.capabilities.is_pure and kept.trace is not None:
                arguments = kept.trace.probe_arguments
                if batch is not None:
                    seen = remote_records.at_hand(batch.packed, "observations", visits.FEW)
                    features = self.features(spec, visits.spread_over(seen, visits.FEW))
                    arguments = kept.trace.arguments_of(features)
                kept.hold_to_policy(self, arguments, gradient=True)
            if batch is not None:
                self.note_check_for(batch)
            return kept.trace

    def hold_trace(
        self, trace: tracing.Trace, arguments: tracing.Arguments | None, *, gradient: bool
    ) -> bool:
        """Says whether a trace computes the policy on these rows, or else on its latest ones.

        If it does not, a new snapshot gets another.
        """
        kept = self.kept
        with kept.lock, tapes.eagerly():
            if kept.trace is not None:
                kept.hold_to_policy(self, arguments or trace.probe_arguments, gradient=gradient)
            return kept.trace is not None and kept.trace.is_same_as(trace)

    def look_again(self, trace: tracing.Trace) -> bool:
        """Traces the policy again, and says whether it has changed since this trace."""
        kept = self.kept
        with kept.lock, tapes.eagerly():
            if kept.trace is trace:
                kept.look_again(self)
            return kept.trace is not trace

    def warn_once(self, message: str) -> None:
        self.kept.warn_once(message)

    def _check(self, spec: EnvSpec) -> None:
        features = self.features(
            spec, spaces.example(spec.observation_space, kept_traces.N_MADE_UP_ROWS)
        )
        if hasattr(self.policy, "as_features"):
            features = self.policy.as_features(features)
        with tf.GradientTape() as tape:
            dist, _ = self.step(features, None, self.initial_state(kept_traces.N_MADE_UP_ROWS))
            try:
                distributions.check_fits(dist, spec.action_space, kept_traces.N_MADE_UP_ROWS)
            except ValueError as error:
                if before := self.kept.checked_spec or getattr(self.policy, "env_interface", None):
                    raise ValueError(f"{error} This one is for {before.action_space}.") from None
                raise
        _check_tracked(self.policy, tape.watched_variables())


class Snapshot:
    """A policy for the length of one call: checked once against its trace, at given weights.

    Attributes:
        view: Of the policy.
        spec: That it acts through.
        given_weights: Those that stand in for its trainable variables, if any.
    """

    def __init__(
        self,
        view: PolicyView,
        spec: EnvSpec,
        weights: Sequence[Any] | None,
        batch: EpisodeBatch | None = None,
        *,
        compare: bool = True,
    ) -> None:
        self.view, self.spec, self._compare = view, spec, compare
        self._batch = None if batch is None else weakref.ref(batch)
        self._pairs = [] if weights is None else _pair_up(view.policy, weights)
        self.given_weights = [value for _, value in self._pairs]

    @functools.cached_property
    def trace(self) -> tracing.Trace | None:
        """`None` for a policy that must run eagerly."""
        if not self.view.capabilities.has_dist:
            return None
        batch = self._batch() if self._batch else None
        return self.view.current_trace(self.spec, batch, compare=self._compare)

    @property
    def traced(self) -> tracing.Trace:
        """For callers that have seen that there is a trace."""
        assert self.trace is not None
        return self.trace

    @property
    def rounding(self) -> float:
        """What share of a value its least precise dtype may lose."""
        if self.trace is not None:
            return self.trace.rounding
        layers = variables.layers_in(self.view.policy)
        return agreement.rounding_of(tf.as_dtype(layer.compute_dtype) for layer in layers)

    def values(self) -> list[tf.Tensor]:
        """Returns the first inputs of the trace's graphs, read under any tape that is open."""
        replacements = {id(variable): value for variable, value in self._pairs}
        if self._pairs:
            with keras.StatelessScope():
                replacements |= {id(variables.as_tf(each)): value for each, value in self._pairs}
        return self.traced.values(replacements)

    @property
    def first_state(self) -> Recomputing:
        """From the values, and a flag for each episode, to the leaves of their first states."""

        def make() -> Recomputing:
            examples = (tf.TensorSpec((None,), tf.bool),)
            graph = self.traced.graph(self.view, PolicyView.first_state, examples)
            return Recomputing(graph, len(self.traced.sources))

        return self.derive("first state", make)

    def derive(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Returns what `make` gives, once for this trace and key. It may not hold the policy.

        A trace with the same digest may get it too.
        """
        cache = self.traced.cache
        if key not in cache:
            cache[key] = make()
        return cache[key]

    def function(
        self, name: Hashable, function: Callable[..., Any], *examples: Any
    ) -> Callable[..., Any]:
        """Returns `function(view, *arguments)`, traced if it can be, for any number of rows."""
        if self.trace is None:
            return self.eagerly(function)
        graph = self.derive(
            (name, graphs.form_of(examples)),
            lambda: self.traced.graph(self.view, function, graphs.any_rows(examples)),
        )
        return functools.partial(graph, self.values())

    def eagerly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function(view, *arguments)`, untraced."""

        def call(*arguments: Any) -> Any:
            with self.in_place():
                return function(self.view, *arguments)

        return call

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Lets eager code read the given weights."""
        if not all(isinstance(variable, keras.Variable) for variable, _ in self._pairs):
            raise ValueError(
                "weights= cannot stand in for a bare tf.Variable in a policy that runs eagerly. "
                "Use a policy that can be traced and the default actor, or Keras weights."
            )
        pairs = []
        if self._pairs:  # A caller's own scope still decides the variables that are not trained.
            others = getattr(self.view.policy, "non_trainable_variables", ())
            pairs = [(each, each.value) for each in others if isinstance(each, keras.Variable)]
        with keras.StatelessScope(pairs + self._pairs) if self._pairs else contextlib.nullcontext():
            yield


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except tf.errors.OperatorNotAllowedInGraphError:
        # It branches on a tensor. AutoGraph is too slow and noisy to use unasked.
        return tf.autograph.to_graph(_forward)(method, arguments)


def _forward(method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return method(*arguments)


def _pair_up(policy: Any, weights: Any) -> list[tuple[Any, tf.Tensor]]:
    own = variables.trainable(policy)
    if not isinstance(weights, Sequence) or len(weights) != len(own):
        found = len(weights) if isinstance(weights, Sequence) else f"a {type(weights).__name__}"
        raise ValueError(
            f"weights must be a list with a tensor for each of the policy's {len(own)} "
            f"trainable_variables, in their order; got {found}."
        )
    pairs = []
    for index, (variable, value) in enumerate(zip(own, weights, strict=True)):
        if value is None or tuple(np.shape(value)) != tuple(variable.shape):
            name = variables.names(own, policy)[index]
            raise ValueError(
                f"weights[{index}] is {None if value is None else f'of shape {np.shape(value)}'}, "
                f"but {name} has shape {tuple(variable.shape)}. Follow the "
                "order of policy.trainable_variables."
            )
        pairs.append((variable, tf.cast(tf.convert_to_tensor(value), variable.dtype)))
    return pairs


def _in_form_of(state: Any, after: Any) -> Any:
    """A Keras cell gives a list for a tuple, and under mixed precision another dtype."""
    before, leaves = tf.nest.flatten(state), tf.nest.flatten(after)
    shapes = [[tuple(leaf.shape[1:]) for leaf in each] for each in (before, leaves)]
    if len(before) != len(leaves) or not all(
        old.shape[1:].is_compatible_with(new.shape[1:])
        for old, new in zip(before, leaves, strict=True)
    ):
        raise ValueError(
            f"get_dist_and_state took a state with rows of the shapes {shapes[0]}, but gave "
            f"{shapes[1]}. It must keep the shapes of initial_state."
        )
    cast = [tf.cast(new, old.dtype) for old, new in zip(before, leaves, strict=True)]
    return tf.nest.pack_sequence_as(state, cast)


def _check_tracked(policy: Any, used: Any) -> None:
    if not hasattr(policy, "variables"):
        return
    with keras.StatelessScope():
        tracked = {id(variables.as_tf(variable)) for variable in policy.variables}
    missing = [variable.name for variable in used if id(variable) not in tracked]
    if not missing:
        return
    problem = f"The policy uses the variables {missing}, but its trainable_variables omit them."
    if isinstance(policy, keras.Layer):
        raise TypeError(f"{problem} Keras 3 does not track a bare tf.Variable: use add_weight.")
    cure = "A tf.Module does not track Keras 3 layers: subclass policies.Policy instead."
    warnings.warn(f"{problem} {cure}", UserWarning, stacklevel=2)
