"""A value network, traced and run in chunks as a policy is."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from rollgrad._records import packing, records
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import row_passes
from rollgrad._scoring.rows import Spans
from rollgrad._support import checks, trees
from rollgrad._support.trees import Tree
from rollgrad._tracing import variables
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.env_spec import EnvSpec
from rollgrad.learners import value_networks
from rollgrad.learners._critic_memory import CriticMemory
from rollgrad.learners._minibatches import Minibatch
from rollgrad.policies import Capabilities, PolicyLike
from rollgrad.rl_utils import recurrence

# One pass over a copy of the steps and the final observations is quicker than two.
_MOST_BYTES_JOINED = 2**22


def _value_step(view: PolicyView, state: Any, features: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
    values, state = view.step(features, None, state)
    return [values], state


VALUES = row_passes.Pass("values", _value_step)


class Estimates(NamedTuple):
    """Constants with a row for each packed step.

    Attributes:
        values: Of the observation on which each action was chosen.
        advantages: Generalised advantage estimates.
        targets: For the values: the sum of the two.
    """

    values: np.ndarray
    advantages: np.ndarray
    targets: np.ndarray

    @property
    def explained_variance(self) -> float:
        """The share of the targets' variance that the values explain; 0 if there is none."""
        variance = self.targets.var(dtype=float)
        return float(1 - self.advantages.var(dtype=float) / variance) if variance else 0.0


class Critic:
    """Estimates what follows each observation. It takes a record's `critic_features`.

    Args:
        policy: Whose values they are.
        spec: Turns observations into features.
        network: A Keras model from features to one number for each row. A recurrent one has
            `initial_state(batch_size)` and `get_values_and_state(features, state)` instead. The
            default is like the policy in width, and recurrent if that is.
        seed: Of the default network's first weights.

    Attributes:
        network: The one in use.
    """

    def __init__(
        self, policy: PolicyLike, spec: EnvSpec, network: Any = None, *, seed: int | None = None
    ) -> None:
        self._policy = policy
        self.network = value_networks.make(spec, policy, seed) if network is None else network
        self._as_policy = _AsPolicy(self.network)
        self.capabilities = self._as_policy.capabilities
        view = PolicyView(self._as_policy)
        _check_shape(
            view.step(
                value_networks.example_features(spec.for_critics()), None, view.initial_state(2)
            )[0]
        )
        self._memory = CriticMemory(tf.nest.flatten(view.initial_state(1)))

    @property
    def variables(self) -> list[Any]:
        """All that a checkpoint must hold of it."""
        return [*self.network.variables, *self._memory.variables]

    @property
    def trainable_variables(self) -> list[Any]:
        """Those of its network that it does not share with the policy."""
        shared = set(map(id, getattr(self._policy, "trainable_variables", ())))
        return [each for each in self.network.trainable_variables if id(each) not in shared]

    def estimate(
        self, batch: EpisodeBatch, discount: float, gae_lambda: float, *, bootstraps: Any = None
    ) -> Estimates:
        """Returns the values, and the advantages that follow from them.

        A recurrent critic also notes its state where fragments are cut: give it each segment.

        Args:
            batch: The record.
            discount: Of future rewards.
            gae_lambda: At 1, the targets are the returns.
            bootstraps: `[N]`, where the final observation's value counts; by default, in each
                column that has not terminated.
        """
        batch = records.record_of(batch)
        discount = checks.check_fraction("discount", discount)
        gae_lambda = checks.check_fraction("gae_lambda", gae_lambda)
        ends = batch.terminated if bootstraps is None else np.logical_not(bootstraps)
        values, final_values = self.values_and_final_values(batch)
        goes_on, following = recurrence.within_episodes(batch.lengths), np.roll(values, -1)
        following[~goes_on] = np.where(ends, 0, final_values)[batch.lengths > 0]
        rewards = np.asarray(batch.packed.rewards, np.float32)
        advantages = recurrence.advantages(
            rewards, values, following, discount, gae_lambda, goes_on
        )
        return Estimates(values, advantages, advantages + values)

    def values_and_final_values(self, batch: EpisodeBatch) -> tuple[np.ndarray, np.ndarray]:
        """Returns constants: one for each packed step, and one for each final observation."""
        batch = batch.for_critics()
        network, seen = (
            snapshot_of(self, batch),
            (batch.packed.observations, batch.final_observations),
        )
        with tf.init_scope():
            own, states = VALUES, [(), ()]
            if self.capabilities.is_recurrent:
                own, states = _STEP_ALONE, self._states_with_finals(network, batch)
            parts = list(zip(seen, states, strict=True))
            if sum(leaf.nbytes for leaf in trees.leaves(seen)) <= _MOST_BYTES_JOINED:
                parts = [trees.concatenate(parts)]
            found = [own.over(network, Spans.loose(rows), rows, state)[0] for rows, state in parts]
        values = np.concatenate(found)
        return values[: batch.n_steps], values[batch.n_steps :]

    def values(self, minibatch: Minibatch) -> tf.Tensor:
        """Returns one for each row, under any tape that is open."""
        batch = minibatch.batch.for_critics()
        spans = minibatch.spans(self.spans_of(batch), self.capabilities.is_recurrent)
        observations = trees.take(batch.packed.observations, minibatch.rows)
        return VALUES.over(snapshot_of(self, batch), spans, observations)[0]

    def spans_of(self, batch: EpisodeBatch) -> Spans:
        """Returns how the record's rows belong together, with the network's state before each."""
        return self._memory.spans_of(batch.for_critics())

    def _states_with_finals(self, network: Snapshot, batch: EpisodeBatch) -> list[Tree]:
        """Returns the states before the steps, and those before the final observations."""
        spans, ends = self.spans_of(batch), np.cumsum(batch.lengths)
        seen = batch.packed.observations
        # A state does not depend on its own row, so any observation can stand in the added ones.
        rows = np.insert(np.arange(batch.n_steps), ends, 0)
        longer = spans._replace(lengths=batch.lengths + 1)
        leaves = row_passes.STATES.over(network, longer, trees.take(seen, rows))
        is_final = np.zeros(len(rows), bool)
        is_final[packing.first_rows(longer.lengths) + batch.lengths] = True
        states = tuple(leaf.numpy() for leaf in leaves)
        finals = trees.take(states, is_final)
        self._memory.note(batch, finals)
        return [trees.take(states, ~is_final), finals]


def snapshot_of(critic: Critic, batch: EpisodeBatch) -> Snapshot:
    """Returns the critic's network as it is now, ready to be run on the record's rows."""
    view = PolicyView(critic._as_policy, "value network")  # noqa: SLF001
    batch = batch.for_critics()
    return Snapshot(view, batch.spec, None, batch)


class _AsPolicy:
    """Stands as a policy whose "distribution" is the values, so that it is traced like one."""

    def __init__(self, network: Any) -> None:
        self.network = network
        is_recurrent = hasattr(network, "get_values_and_state")
        layers = variables.layers_in(network)
        is_pure = isinstance(network, keras.Layer) and all(map(variables.is_stock, layers))
        self.capabilities = Capabilities(is_recurrent=is_recurrent, is_pure=is_pure)

    def initial_state(self, batch_size: Any) -> Any:
        return self.network.initial_state(batch_size)

    def get_dist(self, features: tf.Tensor) -> tf.Tensor:
        return _as_values(self.network(tf.cast(features, tf.float32), training=False))

    def get_dist_and_state(self, features: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        values, state = self.network.get_values_and_state(tf.cast(features, tf.float32), state)
        return _as_values(values), state


def _as_values(outputs: tf.Tensor) -> tf.Tensor:
    is_column = outputs.shape.rank == 2 and outputs.shape[1] == 1
    return tf.cast(tf.reshape(outputs, [-1]) if is_column else outputs, tf.float32)


def _check_shape(values: tf.Tensor) -> None:
    if values.shape != (2,):
        raise ValueError(
            f"For 2 observations, value_network gave shape {tuple(values.shape)}, not one value "
            "for each. End it with keras.layers.Dense(1)."
        )


def _from_given_state(view: PolicyView, _: Any, features: tf.Tensor, *leaves: Any) -> Any:
    state = tf.nest.pack_sequence_as(view.initial_state(1), list(leaves))
    return [view.step(features, None, state)[0]], ()


_STEP_ALONE = row_passes.Pass("values from states", _from_given_state, carries_state=False)
