"""A network behind those of its agent's parts that a batch lacks. It is a policy like any other."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._agents import formulas, matching
from rollgrad._agents.chain import Chain, ChainedEngine
from rollgrad._agents.parts import AgentPart
from rollgrad._distributions import distributions
from rollgrad._spaces import conversions, spaces
from rollgrad._tensorflow import structure
from rollgrad._tensorflow.structure import tfb, tfd
from rollgrad._tracing import protocols
from rollgrad._tracing.view import PolicyView

# The policies whose own methods are running, and so take the features of their network.
_running = contextvars.ContextVar[tuple[int, ...]]("running", default=())


def is_running(policy: Any) -> bool:
    return id(policy) in _running.get()


@contextlib.contextmanager
def as_network(policy: Any) -> Iterator[PolicyView]:
    """Inside, a loaded policy's methods leave its agent out."""
    token = _running.set((*_running.get(), id(policy)))
    try:
        yield PolicyView(policy)
    finally:
        _running.reset(token)


class Fitted:
    """A policy made of a network and some parts. Any attribute that it lacks is the network's.

    Args:
        network: The policy that was trained.
        observed: The parts that observations have yet to pass, innermost first.
        acted: Likewise for actions.

    Attributes:
        policy: The network.
        parts: Those of both sides.
        inputs: The keys of a Dict that the network's own are made from; `None` for all.
    """

    def __init__(
        self, network: Any, observed: Sequence[AgentPart], acted: Sequence[AgentPart]
    ) -> None:
        self.policy, self.parts, self._chain = network, (*observed, *acted), None
        self.inputs = inputs = protocols.inputs_of(network)
        if observed:
            stages: Any = [each.stage for each in observed]
            needed = matching.needed_at(observed, 0, inputs)
            self.inputs = inputs if isinstance(needed, spaces.Narrowed) else None
            outer = spaces.narrowed(observed[-1].outer, inputs)
            self._chain = Chain(needed, stages, outer, observed[0].inner)
        self._n_leaves = len(self._chain.first_state) if self._chain else 0
        self._scalings = [x.stage for x in reversed(acted) if isinstance(x.stage, formulas.Affine)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "policy":
            raise AttributeError(name)
        return getattr(self.policy, name)

    @property
    def capabilities(self) -> protocols.Capabilities:
        own, chain = protocols.capabilities_of(self.policy), self._chain
        takes_arrays = chain is None or all(each.takes_arrays for each in chain.stages)
        return dataclasses.replace(
            own,
            is_recurrent=own.is_recurrent or bool(self._n_leaves),
            normalizes=own.normalizes or chain is not None,
            in_numpy=self._in_numpy
            if own.in_numpy and takes_arrays and not self._scalings
            else None,
        )

    def __call__(self, features: Any) -> Any:
        """Calls a network that has no `get_dist`."""
        if self._n_leaves or self._scalings:
            raise TypeError(f"Behind {self.parts[0].name}, a policy needs get_dist(features).")
        with as_network(self.policy):
            return self.policy(self._through_chain(features, ())[0])

    def as_features(self, features: Any) -> tf.Tensor:
        return tf.convert_to_tensor(features)

    def initial_state(self, batch_size: Any) -> Any:
        with as_network(self.policy) as network:
            own = network.initial_state(batch_size)
        if not (self._chain and self._n_leaves):
            return own
        first = self._chain.first_state
        return tuple(tf.zeros((batch_size, *x.shape[1:]), x.dtype) for x in first), own

    def get_dist(self, features: Any) -> Any:
        if self._n_leaves:
            raise ValueError(
                "This policy stacks frames, and so needs its state: start from state = "
                "policy.initial_state(n), and call policy.act(observations, state=state)."
            )
        features = self._through_chain(features, ())[0]
        with as_network(self.policy) as network:
            is_recurrent = network.capabilities.is_recurrent
            dist = (
                self.policy.get_dist(features)
                if is_recurrent
                else network.step(features, None, ())[0]
            )
        return self._scaled(dist)

    def get_dist_and_state(self, features: Any, state: Any) -> tuple[Any, Any]:
        leaves, own = state if self._n_leaves else ((), state)
        features, leaves = self._through_chain(features, leaves)
        with as_network(self.policy) as network:
            dist, own = network.step(features, None, own)
        return self._scaled(dist), (tuple(leaves), own) if self._n_leaves else own

    def _through_chain(self, features: tf.Tensor, leaves: Any) -> tuple[tf.Tensor, Any]:
        """Returns the network's features, with the same leading axes, and the next state."""
        if self._chain is None:
            return features, leaves
        shape = conversions.Featurizer(self._chain.inner).shape
        n_axes = features.shape.rank - len(shape)
        rows = features if n_axes == 1 else tf.reshape(features, (-1, *shape))
        rows, leaves = self._chain(rows, leaves, tf.constant)
        if n_axes > 1:
            rows = tf.reshape(rows, tf.concat([tf.shape(features)[:n_axes], rows.shape[1:]], 0))
        return rows, leaves

    def _scaled(self, dist: Any) -> Any:
        """Returns the distribution on the environment's scale. Clipping can come after that."""
        for each in self._scalings:
            dist = distributions.scorable(dist)
            is_flat = structure.sample_shape(dist)[-each.gain.ndim :] != each.gain.shape
            gain, offset = (
                tf.constant(np.squeeze(x.ravel()) if is_flat else x, dist.dtype)
                for x in (each.gain, each.offset)
            )
            dist = tfd.TransformedDistribution(
                dist, tfb.Chain([tfb.Shift(offset), tfb.Scale(gain)])
            )
        return dist

    def _in_numpy(self) -> Any:
        found = protocols.capabilities_of(self.policy).in_numpy()  # type: ignore[misc]
        if found is None or self._chain is None:
            return found
        return ChainedEngine(self._chain, found[0]), found[1]
