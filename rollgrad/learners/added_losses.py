"""What a network's layers add to the loss when they are called: `add_loss`, and the like."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import row_passes
from rollgrad._scoring.rows import Spans
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import substitution
from rollgrad._tracing import variables
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.policies import PolicyLike

# Before 3.14 an activity regulariser is a sum over the rows, so it would grow with the batch.
_KERAS_SUMS_ACTIVITY = tuple(map(int, keras.version().split(".")[:2])) < (3, 14)


@contextlib.contextmanager
def collecting(*networks: Any) -> Iterator[list[tf.Tensor]]:
    """Yields a list that gets what the layers of these networks add to the loss."""
    layers = {id(each): each for network in networks for each in variables.layers_in(network)}
    with contextlib.ExitStack() as stack:
        for layer in layers.values() if _KERAS_SUMS_ACTIVITY else ():
            if (own := layer.activity_regularizer) is not None:
                stack.callback(setattr, layer, "activity_regularizer", own)
                layer.activity_regularizer = functools.partial(_mean_over_rows, own)
        yield stack.enter_context(substitution.collecting_losses())


def _mean_over_rows(regularizer: Any, output: tf.Tensor) -> tf.Tensor:
    loss = regularizer(output)
    return loss / tf.cast(tf.shape(output)[0], loss.dtype) if output.shape.rank else loss


def are_added(network: Snapshot, observations: Tree) -> bool:
    """Says whether the network's layers call `add_loss` on the first of the observations."""
    view = network.view
    features = view.features(network.spec, trees.take(observations, slice(1)))
    with tf.init_scope(), substitution.collecting_losses() as added:
        view.step(features, None, view.initial_state(1))
    return bool(added)


def mean_over(network: Snapshot, observations: Tree) -> tf.Tensor:
    """Returns their sum on packed rows, under any tape that is open."""
    return tf.reduce_mean(_ADDED.over(network, Spans.loose(observations), observations)[0])


def of_weights(own: Sequence[Any]) -> list[tf.Tensor]:
    return [each.regularizer(each) for each in own if getattr(each, "regularizer", None)]


def penalties(policy: PolicyLike, batch: EpisodeBatch) -> tf.Tensor:
    """Returns what a policy's regularisers and `add_loss` come to, under any tape that is open.

    `Descent` adds them by itself.
    """
    network, observations = (
        PolicyView.through(policy, batch.spec).learning_from(batch),
        batch.packed.observations,
    )
    added = [mean_over(network, observations)] if are_added(network, observations) else []
    return total([*added, *of_weights(variables.trainable(policy))])


def total(added: list[Any]) -> tf.Tensor:
    return sum((tf.cast(tf.reduce_sum(each), tf.float32) for each in added), tf.zeros(()))


def _step(view: PolicyView, state: Any, features: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
    with collecting(view.policy) as added:
        view.step(features, None, view.first_state(features))
    return [tf.fill(tf.shape(features)[:1], total(added))], state


# What layers add is a mean over a chunk's rows.
_ADDED = row_passes.Pass("added losses", _step, carries_state=False, may_pad=False)
