"""The loss whose derivatives of every order are right."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._support import checks
from rollgrad.objectives._reinforce import reduce_steps
from rollgrad.rl_utils import labels, time_major


class _Actions(NamedTuple):
    """Some agents' steps: `[T, N]` each, with zeros as padding, but for the `[N]` worlds."""

    log_probs: tf.Tensor
    live: tf.Tensor
    ticks: Any
    worlds: Any


class DiCE:
    """The infinitely differentiable Monte Carlo estimator (Foerster et al., 2018).

    An episode's loss is `-sum_t discount**t * box(log_probs[: t + 1]) * rewards[t]`, where
    `box(x) = exp(sum(x) - stop_gradient(sum(x)))`. Its value is minus the discounted return, and
    each of its derivatives is unbiased for that of minus the expected one. `REINFORCE` gives the
    same gradient, but a wrong Hessian, and so a wrong meta-gradient.

    In a multi-agent world, a reward's box has the earlier actions of all the world's agents.

    Args:
        discount: Of the return.
        reduction: `"mean"` or `"sum"` over episodes, or `"none"` for `[N]`.
    """

    def __init__(self, *, discount: float = 1.0, reduction: str = "mean") -> None:
        checks.check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.discount = checks.check_fraction("discount", discount)
        self.reduction = reduction

    def __call__(
        self,
        log_probs: Any,
        rewards: Any,
        masks: Any = None,
        *,
        baselines: Any = None,
        worlds: Any = None,
        ticks: Any = None,
    ) -> tf.Tensor:
        """Returns the loss.

        Args:
            log_probs: `[T, N]`, of whole episodes.
            rewards: `[T, N]`: those of each step, and not returns.
            masks: `[T, N]`, nonzero where the episode took the step.
            baselines: `[T, N]` estimates of the discounted reward-to-go, such as
                `leave_one_out_baseline` gives. They lower the variance at every order (Mao et al.,
                2019), and add no bias if each is independent of that step's action and later ones.
            worlds: `[N]`, `batch.worlds`; by default what the collector's `masks` carry.
            ticks: `[T, N]`, `batch.ticks`. They are needed where a world's agents take turns or
                join late.
        """
        worlds = labels.carried_by(masks, worlds).worlds
        if ticks is None and getattr(masks, "needs_ticks", False):
            raise ValueError(
                "These agents do not act at the same times, so DiCE cannot tell which actions came "
                "before a reward. Pass ticks=result.batch.ticks."
            )
        log_probs, rewards, live = time_major.read(masks, log_probs=log_probs, rewards=rewards)
        if worlds is not None and ticks is not None:
            own = _Actions(log_probs, live, time_major.read(live, ticks=ticks)[0], worlds)
            earlier, until_next, _ = _sums_in_worlds(own, [own])
            return self._loss(earlier, until_next, rewards, baselines, live)
        changes = log_probs - tf.stop_gradient(log_probs)
        changes = changes if worlds is None else labels.sums_within("worlds", worlds, changes)
        earlier = tf.cumsum(changes, exclusive=True)
        return self._loss(earlier, tf.cumsum(changes), rewards, baselines, live)

    def over_world(self, results: Mapping[str, Any], role: str, *, baselines: Any = None) -> Any:
        """Returns one role's loss, which is differentiable by the weights of every role.

        It also counts what an agent was paid before its first turn, as the environment gave it.

        Args:
            results: What a collector gave for a dict of policies: whole episodes.
            role: Whose rewards count.
            baselines: As for the call, for that role.
        """
        if role not in results:
            raise ValueError(f"There is no role {role!r} among {list(results)}.")
        by_role = {}
        for name, each in results.items():
            log_probs, live = time_major.read(each.masks, log_probs=each.log_probs)
            by_role[name] = _Actions(log_probs, live, each.batch.ticks, each.batch.worlds)
        own = results[role]
        rewards, live = time_major.read(own.masks, rewards=own.rewards)
        earlier, until_next, at_first = _sums_in_worlds(by_role[role], list(by_role.values()))
        before = tf.exp(at_first) * np.float32(own.batch.earlier_returns)
        loss = self._loss(earlier, until_next, rewards, baselines, live)
        return loss - reduce_steps(before[None], live, self.reduction)

    def _loss(self, earlier: Any, until_next: Any, rewards: Any, baselines: Any, live: Any) -> Any:
        """Takes the sums of the changes before each step, and before the agent's next one."""
        boxes = tf.exp(until_next)
        gains = boxes * rewards
        if baselines is not None:
            baselines = time_major.read(live, rewards=rewards, baselines=baselines)[1]
            gains += (tf.exp(earlier) - boxes) * tf.stop_gradient(baselines)
        times = tf.cast(tf.range(tf.shape(gains)[0]), gains.dtype)
        gains *= tf.pow(tf.constant(self.discount, gains.dtype), times)[:, None]
        return reduce_steps(-gains, live, self.reduction)


def _sums_in_worlds(own: _Actions, everyone: Sequence[_Actions]) -> list[tf.Tensor]:
    """Returns the sums of the world's changes of log-probability before some of its ticks.

    Those are: each own step's; the agent's next step's; and, `[N]`, its first step's. Where there
    is no such step, the sum goes to the world's end.
    """
    ticks = [tf.cast(each.ticks, tf.int32) for each in everyone]
    end = tf.reduce_max([tf.reduce_max(each) for each in ticks]) + 1
    sizes = [tf.size(each.worlds) for each in everyone]
    names, index = tf.unique(tf.concat([tf.cast(x.worlds, tf.int64) for x in everyone], 0))
    rows = dict(zip(map(id, everyone), tf.split(index * (end + 1), sizes), strict=True))
    changes = tf.add_n(
        [
            tf.math.unsorted_segment_sum(
                each.log_probs - tf.stop_gradient(each.log_probs),
                rows[id(each)] + its_ticks,
                tf.size(names) * (end + 1),
            )
            for each, its_ticks in zip(everyone, ticks, strict=True)
        ]
    )
    before = tf.reshape(tf.cumsum(tf.reshape(changes, (-1, end + 1)), 1, exclusive=True), [-1])
    at = tf.where(own.live, tf.cast(own.ticks, tf.int32), end)
    following = tf.concat([at[1:], tf.fill(tf.shape(at[:1]), end)], 0)
    return [tf.gather(before, rows[id(own)] + each) for each in (at, following, at[0])]
