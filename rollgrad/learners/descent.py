"""From a loss to a step: regularisers, loss scaling, clipping and the optimiser."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
import keras
import tensorflow as tf

from rollgrad._records import remote_records
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import checks, trees
from rollgrad._tensorflow import graphs, optimizers
from rollgrad._tracing import variables
from rollgrad._tracing.view import PolicyView
from rollgrad.learners import _weight_rules, added_losses
from rollgrad.learners._critic import Critic
from rollgrad.policies import PolicyLike

_NAMED = ("adam", "sgd", "rmsprop")


class Descent:
    """An optimiser on a policy, critics or both. Each network's gradient is clipped by itself.

    It adds their regularisers and `add_loss` terms, and follows a Keras optimiser's loss scale.
    Each step trains the variables that are trainable then, so a layer may be frozen, thawed or
    built at any time. One that is thawed starts without momentum.

    Args:
        policy: Or `None`, to train only the critic.
        critic: If one is to be trained; or several, as a dict by name.
        optimizer: `"adam"`, `"sgd"` or `"rmsprop"`; or a Keras optimiser, which keeps its own rate.
        learning_rate: For one that is named.
        max_gradient_norm: A longer gradient is scaled down to this norm.

    Attributes:
        policy: As given.
        critic: As given.
    """

    def __init__(
        self,
        policy: PolicyLike | None,
        critic: Critic | dict[str, Critic] | None = None,
        *,
        optimizer: Any = "adam",
        learning_rate: float = 0.001,
        max_gradient_norm: float = math.inf,
    ) -> None:
        if isinstance(critic, dict):
            checks.check_names("The names of the critics", critic)
            if not critic or not all(isinstance(each, Critic) for each in critic.values()):
                raise TypeError(f"critic must be a Critic, or a dict of some; got {critic!r:.80}.")
        self.policy, self.critic = policy, dict(critic) if isinstance(critic, dict) else critic
        self._sets_rate = not hasattr(optimizer, "apply_gradients")
        if self._sets_rate:
            checks.check_choice("optimizer, if it is no Keras optimiser,", optimizer, _NAMED)
            rate = checks.check_positive("learning_rate", learning_rate)
            optimizer = type(keras.optimizers.get(optimizer))(rate)
        self._optimizer, self._groups = optimizer, self._trainable_now()
        self._max_norm = max_gradient_norm
        if max_gradient_norm != math.inf:
            self._max_norm = checks.check_positive("max_gradient_norm", max_gradient_norm)
        trained = [variable for group in self._groups for variable in group]
        if not optimizer.built:
            optimizer.build(trained)
        elif _ids(trained) - _ids(optimizers.built_for(optimizer)):
            self._build_for(trained)
        self._is_scaled = (
            hasattr(optimizer, "dynamic_scale") or float(optimizer.scale_loss(1.0)) != 1
        )
        # Those that need no warning: the networks' own, and any that have had one.
        self._known = self._own_ids()
        self._layers_add_losses = policy is not None  # Until a pass shows otherwise.
        self._compiled = cachetools.LRUCache[Any, graphs.Graph](1)

    @property
    def optimizer(self) -> Any:
        """The Keras optimiser, built."""
        self._follow_networks()
        return self._optimizer

    @property
    def variables(self) -> list[Any]:
        """All that a checkpoint must hold of it: the critics' variables and the optimiser's."""
        of_critics = (x for each in trees.leaves(self.critic) for x in each.variables)
        return [*of_critics, *self.optimizer.variables]

    @property
    def trained(self) -> list[Any]:
        """The variables that it changes."""
        self._follow_networks()
        return [variable for group in self._groups for variable in group]

    @property
    def key(self) -> tuple[Any, ...]:
        """A value that changes whenever a graph of `apply` would have to be traced again."""
        trained = self.trained
        held = tuple(map(id, (*trained, *self._optimizer.variables)))
        rules = _weight_rules.key_of(trained, "constraint")
        return held, optimizers.settings_of(self._optimizer), rules

    @property
    def learning_rate(self) -> float:
        """The optimiser's present rate; for a `MultiOptimizer`, that of its default one."""
        return optimizers.rate_of(self._optimizer)

    def set_learning_rate(self, rate: float) -> None:
        """Sets the rate of an optimiser that was named. One that was given keeps its own."""
        if self._sets_rate:
            self._optimizer.learning_rate.assign(rate)

    def step(self, tape: tf.GradientTape, loss: Any, batch: EpisodeBatch) -> dict[str, float]:
        """Takes one step down a loss of the batch. Returns its `loss` and `gradient_norm`."""
        check_scalar(loss)
        if self.policy is not None and self._layers_add_losses:
            policy = PolicyView.through(self.policy, batch.spec).at(batch.spec)
            some = remote_records.at_hand(batch.packed, "observations", 1)
            self._layers_add_losses = added_losses.are_added(policy, some)
            if self._layers_add_losses:
                with tape:
                    added = added_losses.mean_over(policy, batch.packed.observations)
                    loss += tf.cast(added, loss.dtype)
        loss, gradients = self.gradients(tape, loss)
        return {"loss": float(loss), "gradient_norm": float(self.apply_compiled(gradients))}

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
        """Returns the loss with the weights' regularisers, and a gradient for each of `trained`.

        That is dense; or `None` if the loss does not reach the variable, which then takes no step.
        """
        trained = self.trained
        others = [each for each in tape.watched_variables() if id(each) not in self._known]
        scale = tf.cast(self._optimizer.scale_loss(1.0), loss.dtype) if self._is_scaled else None
        found, of_others = tape.gradient(loss, (trained, others), scale)
        if all(gradient is None for gradient in found):
            raise ValueError(
                "The loss has no gradient with respect to the policy. Compute it with TensorFlow "
                "from trajectories.log_probs; NumPy and batch.log_probs are not on the tape."
            )
        gradients = _each(tf.convert_to_tensor, found)
        if scale is not None:
            gradients = _each(lambda gradient: gradient / tf.cast(scale, gradient.dtype), gradients)
        if any(getattr(each, "regularizer", None) for each in trained):
            with tf.GradientTape() as own_tape:
                penalty = sum(tf.cast(x, loss.dtype) for x in added_losses.of_weights(trained))
            added = _each(tf.convert_to_tensor, own_tape.gradient(penalty, trained))
            loss, gradients = loss + penalty, list(map(_sum, gradients, added))
        reached = [v for v, gradient in zip(others, of_others, strict=True) if gradient is not None]
        if reached and self.policy is not None:
            self._warn_of(reached)
        return loss, gradients

    def norm(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the length of the policy's gradient, or without a policy the first critic's."""
        return _norm(gradients[: len(self._groups[0])])

    def apply(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Takes one step, and returns the `norm` from before clipping."""
        trained, clipped, norms = self.trained, list[Any](), []
        for size in map(len, self._groups):
            group = list(gradients[len(clipped) : len(clipped) + size])
            norms.append(_norm(group))
            if group and self._max_norm < math.inf:
                group, _ = tf.clip_by_global_norm(group, self._max_norm, norms[-1])
            clipped += group
        if self._is_scaled:  # The optimiser divides by the scale.
            clipped = _each(self._optimizer.scale_loss, clipped)
        optimizers.apply(self._optimizer, clipped, trained)
        return norms[0]

    def apply_compiled(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Runs `apply` as a graph, since Keras's eager update is as slow as a collection."""

        def apply(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
            with optimizers.asking_python(self._optimizer):
                return self.apply(gradients)

        key = self.key, *(each is None for each in gradients)
        if key not in self._compiled:
            self._compiled[key] = graphs.Graph(apply, (list(gradients),))
        return self._compiled[key](list(gradients))

    def apart(self) -> list["Descent"]:
        """Returns one for the policy and one for the critics; none if the optimiser ties them.

        They share its state, but the second counts its own steps. They are for a graph to be
        traced at once, and follow no change of the networks.
        """
        optimizer = self.optimizer
        has_both = self.policy is not None and self.critic is not None
        if not (has_both and all(self._groups) and self._sets_rate):
            return []
        if not optimizers.steps_each_variable_alone(optimizer):
            return []
        first, second = copy.copy(self), copy.copy(self)
        vars(first).update(critic=None, _groups=self._groups[:1])
        twin = optimizers.twin_of(optimizer)
        vars(second).update(policy=None, _groups=self._groups[1:], _optimizer=twin)
        return [first, second]

    def finish(self) -> None:
        """Puts in any moving averages that the optimiser keeps, as Keras's fit does."""
        self._optimizer.finalize_variable_values(self.trained)

    @property
    def _networks(self) -> list[Any]:
        return [each for each in (self.policy, *trees.leaves(self.critic)) if each is not None]

    def _trainable_now(self) -> list[list[Any]]:
        groups, seen = [], set[int]()
        for network in self._networks:  # A variable that two critics share takes one step.
            own = getattr(network, "trainable_variables", ())
            groups.append([each for each in own if id(each) not in seen])
            seen |= _ids(own)
        if self.policy is not None and not any(groups):
            variables.trainable(self.policy)  # It says what is wrong.
        for variable in (each for group in groups for each in group):
            optimizers.let_tapes_watch(variable)
        return groups

    def _own_ids(self) -> set[int]:
        held = [getattr(each, "variables", ()) for each in self._networks]
        return {id(variables.as_tf(each)) for group in (*self._groups, *held) for each in group}

    def _follow_networks(self) -> None:
        groups = self._trainable_now()
        if list(map(_ids, groups)) != list(map(_ids, self._groups)):
            self._build_for([variable for group in groups for variable in group])
            self._groups = groups
            self._known |= self._own_ids()

    def _build_for(self, trained: list[Any]) -> None:
        """Rebuilds the optimiser, so that its state depends only on what is trainable now."""
        held = [getattr(each, "variables", ()) for each in self._networks]
        own = set().union(*map(_ids, (*held, *self._groups, trained)))
        of_others = [each for each in optimizers.built_for(self._optimizer) if id(each) not in own]
        with tf.init_scope():
            optimizers.build_again(self._optimizer, [*of_others, *trained])

    def _warn_of(self, untrained: list[Any]) -> None:
        self._known.update(map(id, untrained))
        warnings.warn(
            f"The loss has a gradient for {', '.join(variables.names(untrained))}, but only the "
            "trainable_variables of the policy and the value network are updated. To train more, "
            "make it an attribute of the policy before the first step. If it is meant to stay as "
            "it is, put tf.stop_gradient around its output.",
            stacklevel=2,
        )


def check_scalar(loss: Any) -> None:
    if not tf.is_tensor(loss) or loss.shape.rank != 0:
        found = f"shape {loss.shape}" if tf.is_tensor(loss) else type(loss).__name__
        raise ValueError(f"The loss must be a scalar tensor, got {found}.")


def skips_overflows(optimizer: Any) -> bool:
    """Says whether an infinite gradient only means that the loss's scale is still too high."""
    return hasattr(optimizer, "dynamic_scale") and float(optimizer.scale_loss(1.0)) >= 1


def _ids(held: Sequence[Any]) -> set[int]:
    return set(map(id, held))


def _norm(gradients: Sequence[Any]) -> tf.Tensor:
    """Returns the gradients' length; 0 if there are none, as for a frozen network."""
    is_reached = any(each is not None for each in gradients)
    return tf.linalg.global_norm(gradients) if is_reached else tf.zeros(())


def _each(function: Callable[[Any], tf.Tensor], gradients: Sequence[Any]) -> list[Any]:
    return [None if gradient is None else function(gradient) for gradient in gradients]


def _sum(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second
