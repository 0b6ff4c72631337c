"""One policy of a collector: how it sees the batch, how it acts, and how its record is scored."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._acting import choice
from rollgrad._acting.audit import Audit
from rollgrad._acting.grouping import Grouping
from rollgrad._agents import agent as agents
from rollgrad._agents import statistics
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import drift, scoring
from rollgrad._scoring.rows import Spans
from rollgrad._scoring.spread import Spread
from rollgrad._spaces import action_masks
from rollgrad._support import checks
from rollgrad._tracing import protocols
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec, fitting_spec
from rollgrad.policies import FrozenPolicy
from rollgrad.trajectory_collector import _unnormalized, trajectories
from rollgrad.trajectory_collector.trajectories import PackedTrajectories


class Manner(NamedTuple):
    """Those of a collector's arguments that hold for each of its policies."""

    actor: str
    deterministic: bool | None
    drift_tolerance: float | None
    keep_unnormalized: bool
    learn: bool
    use_action_masks: bool


class Acted(NamedTuple):
    """A record, with the policy and the actor that made it, and the workers that keep it."""

    batch: EpisodeBatch
    player: "Player"
    policy: Snapshot
    chosen: choice.Chosen
    spread: Spread | None = None
    pathwise_rewards: Callable[[], tf.Tensor] | None = None

    def scored(self) -> PackedTrajectories:
        batch, player, policy, chosen, spread, _ = self
        scores: Any
        if chosen.taping:
            scores, narrowness = chosen.taping.packed_scores(), None
        else:
            batch, scores, narrowness = (spread.finish if spread else player.score)(policy, batch)
            policy.view.note_check_for(batch)
        log_probs = (
            trajectories.warning_of_modes(scores[0])
            if batch.deterministic
            else trajectories.guarded(scores[0], narrowness)
        )
        return PackedTrajectories(batch, log_probs, scores[1], chosen.actor, chosen.engine)


class Player:
    """A policy that has been checked against a batch, or against one role's view of it.

    Attributes:
        env: That batch or view.
        policy: The policy; for a `FrozenPolicy`, the one that it holds.
        spec: The one in use.
        step_infos: Checked.
        unnormalized_depth: As in a `Plan`.
    """

    def __init__(
        self, env: BatchEnv, policy: Any, spec: EnvSpec | None, step_infos: Any, manner: Manner
    ) -> None:
        self._frozen = policy if isinstance(policy, FrozenPolicy) else None
        self.env, self.policy = env, policy.policy if self._frozen else policy
        self.spec = agents.spec_seen_by(self.policy, env, fitting_spec(env, spec))
        self.step_infos, self._manner = checks.check_names("step_infos", step_infos), manner
        depth = _unnormalized.depth_in(env)
        self.unnormalized_depth = depth if manner.keep_unnormalized else None
        self._unnormalized_spec = self.spec if depth is None else None
        if manner.keep_unnormalized:
            self._unnormalized_spec = _unnormalized.spec_at(depth, env, self.spec)
        self.view().prepare(self.spec)

    @property
    def learns(self) -> bool:
        """Whether its wrappers take in its episodes."""
        return self._manner.learn

    def view(self) -> PolicyView:
        """Returns a new one, since the policy's capabilities may have changed."""
        return PolicyView.through(self.policy, self.spec)

    def weights_in_place_of(self, given: Sequence[Any] | None) -> Sequence[Any] | None:
        return self._frozen.weights if given is None and self._frozen else given

    def audit(self, weights: Sequence[Any] | None, *, is_scored: bool) -> Audit:
        view, weights = self.view(), self.weights_in_place_of(weights)
        return Audit(
            self.env, lambda: view.at(self.spec, weights, compare=False), is_scored=is_scored
        )

    def with_own_statistics(self) -> contextlib.AbstractContextManager[None]:
        return statistics.lent(self.policy, self.env, self.spec, learn=self._manner.learn)

    def reads_masks(self, policy: Snapshot) -> bool:
        # A callable is only held to masks, so those that no policy could obey are left unread.
        can_obey = policy.view.capabilities.has_dist or action_masks.can_be_masked(
            self.env.action_space
        )
        return self._manner.use_action_masks and can_obey

    def takes_modes(self, policy: Snapshot) -> bool:
        if self._manner.deterministic is None or not policy.view.capabilities.has_dist:
            return protocols.is_deterministic(self.policy)
        return self._manner.deterministic

    def choosing(
        self, audit: Audit, generator: Callable[[], np.random.Generator], **others: Any
    ) -> choice.Choice:
        policy = audit.policy
        facts = policy.view.conversions(self.spec), self.takes_modes(policy)
        return choice.Choice(self.env, audit, *facts, self.reads_masks(policy), generator, **others)

    def completed(
        self, batch: EpisodeBatch, policy: Snapshot, chosen: choice.Chosen, grouping: Grouping
    ) -> EpisodeBatch:
        """Returns an executor's record with all that only the parent knows."""
        steps = chosen.taping.take_rows(batch.packed) if chosen.taping else batch.packed
        rewards = policy.view.conversions(self.spec).convert_rewards(steps.rewards)
        return dataclasses.replace(
            batch,
            packed=dataclasses.replace(steps, rewards=rewards, extras={}),
            spec=self.spec,
            unnormalized_spec=self._unnormalized_spec,
            deterministic=self.takes_modes(policy),
            groups=grouping.groups_of(batch.worlds),
        )

    def score(
        self, policy: Snapshot, batch: EpisodeBatch
    ) -> tuple[EpisodeBatch, scoring.Scores, drift.Narrowness | None]:
        scores = scoring.score(policy, batch.packed, Spans.of(batch))
        tolerance = drift.tolerance_of(policy, self._manner.drift_tolerance)
        if found := drift.find(batch, scores, tolerance):
            drift.refuse(policy, found)
        return batch, scores, drift.find_narrowness(scores)
