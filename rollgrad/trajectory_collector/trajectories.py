"""What the collectors return."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf

from rollgrad._records import tensor_rows
from rollgrad._records.constants import Constant
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import drift
from rollgrad._tensorflow import tapes


class _Arrays(NamedTuple):
    rewards: Constant
    log_probs: tf.Tensor
    masks: Constant
    entropies: tf.Tensor


class Trajectories(_Arrays):
    """Unpacks to `(rewards, log_probs, masks, entropies)`: float32 `[T, N]`, zero in the padding.

    Attributes:
        rewards: A NumPy array that also has `.numpy()`. It is a copy, which you may change. With
            `pathwise=True` it is a tensor, on the tape that was open.
        log_probs: A tensor, on the tape that was open.
        masks: Like `rewards`; 1 where episode `i` took step `t`, its last step included.
        entropies: A tensor, on the tape that was open.
        batch: The whole record.
        actor: Which actor ran; `None` from `score_trajectories`.
        engine: What ran the policy for it: `"numpy"`, `"onnxruntime"` or `"tensorflow"`.
    """

    batch: EpisodeBatch
    actor: str | None
    engine: str | None

    def _replace(self, /, **changes: Any) -> Self:
        result = super()._replace(**changes)
        vars(result).update(vars(self))
        return result

    __replace__ = _replace


class PackedTrajectories(NamedTuple):
    """A collection with a row for each step taken, whose memory no padding adds to.

    Attributes:
        batch: The whole record; `batch.packed.rewards` go with these rows.
        log_probs: `[n_steps]`, on the tape that was open.
        entropies: Likewise.
        actor: As in `Trajectories`.
        engine: Likewise.
    """

    batch: EpisodeBatch
    log_probs: tf.Tensor
    entropies: tf.Tensor
    actor: str | None
    engine: str | None

    def padded(self) -> Trajectories:
        """Returns the same as `[T, N]` arrays, under any tape that is open."""
        scores = (tensor_rows.pad(self.batch, each) for each in (self.log_probs, self.entropies))
        return assemble(self.batch, *scores, actor=self.actor, engine=self.engine)


def assemble(
    batch: Any,
    log_probs: tf.Tensor,
    entropies: tf.Tensor,
    *,
    actor: str | None = None,
    engine: str | None = None,
) -> Trajectories:
    is_record = isinstance(batch, EpisodeBatch)
    rewards, masks = (
        batch.writable_rewards_and_masks() if is_record else (batch.rewards, batch.masks)
    )
    result = Trajectories(rewards, log_probs, masks, entropies)
    result.batch, result.actor, result.engine = batch, actor, engine
    return result


def guarded(log_probs: tf.Tensor, narrowness: drift.Narrowness | None) -> tf.Tensor:
    """Returns the log-probabilities, which object if they are differentiated and should not be."""
    if narrowness is None:
        return log_probs
    return _when_differentiated(log_probs, lambda: drift.refuse_gradient(narrowness))


def warning_of_modes(log_probs: tf.Tensor) -> tf.Tensor:
    message = (
        "These episodes come from a deterministic policy, so the gradient of their log_probs "
        "is no policy gradient. Collect outside evaluation_mode()."
    )
    return _when_differentiated(log_probs, lambda: warnings.warn(message, stacklevel=2))


def _when_differentiated(values: tf.Tensor, react: Callable[[], None]) -> tf.Tensor:
    def backward(_: Any, upstream: Any) -> list[tf.Tensor]:
        react()
        return list(upstream)

    return tapes.with_gradient([values], lambda x: [tf.raw_ops.Identity(input=x[0])], backward)[0]
