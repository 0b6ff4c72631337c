"""Rewards that are differentiable through the samples, the wrappers and a `NativeEnv`.

The episodes have been run. This takes their steps again on the tape, each from its recorded state:
in an unstable system, a free replay would soon stray from them by rounding alone.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._acting import world as worlds
from rollgrad._acting.graph_executor import Compilations
from rollgrad._acting.world import LaneStates, World
from rollgrad._distributions.reparameterizing import action_of, pinned
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs, loops
from rollgrad._tensorflow.loops import masked
from rollgrad._tracing import steps
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.batch_env import BatchEnv


class Path(NamedTuple):
    """The steps that were taken, `[T, N, ...]` each, with anything in the padding.

    Attributes:
        states: The environment's, before each.
        noise: The environment's.
        actions: The policy's raw samples.
        unsquashed_actions: Their values before a tanh or a sigmoid, or `None`.
    """

    states: Any
    noise: Any
    actions: Any
    unsquashed_actions: Any


def check_pathwise(env: BatchEnv, policy: Snapshot, actor: str) -> None:
    """Raises unless a collection can give such rewards."""
    space, conversions = env.action_space, policy.view.conversions(policy.spec)
    cause = worlds.obstacle(env, conversions, use_action_masks=False, with_rewards=True)
    if not (isinstance(space, gym_spaces.Box) and space.dtype.kind == "f"):
        cause = f"the actions in {space} are discrete"
    if not cause and policy.trace is None:
        cause = "the policy has no get_dist that can be traced"
    if not cause and tf.executing_eagerly() and actor not in ("auto", "xla"):
        cause = f'only the "xla" actor records the states, and actor is {actor!r}'
    if cause:
        raise ValueError(
            f"pathwise=True cannot differentiate these episodes, since {cause}. Change that; or "
            "leave it out, and use the log_probs."
        )


@dataclasses.dataclass(frozen=True)
class Pathwise:
    """Makes one collection's rewards differentiable.

    Attributes:
        world: The environment and its wrappers, as they acted.
        policy: It must have a trace.
        deterministic: Whether the actions were its modes.
    """

    world: World
    policy: Snapshot
    deterministic: bool

    def of_record(self, env: BatchEnv, batch: EpisodeBatch, env_inputs: Tree) -> tf.Tensor:
        """Returns the rewards of an eager collection, given each step's state and noise."""
        packed = batch.packed
        path = Path(*batch.pad((*env_inputs, packed.actions, packed.unsquashed_actions)))
        fixed = self.policy.values(), self.world.values, batch.lengths.astype("int32")
        kept = Compilations.of(env, steps.drawing(self.policy, self.deterministic)).by_form
        key = "pathwise", len(batch), graphs.form_of(self.world.values)
        by_tick = path, batch.pad(packed.rewards)
        if key not in kept:
            kept[key] = graphs.Graph(self, (*fixed, *graphs.any_rows(by_tick)))
        return kept[key](*fixed, *by_tick)

    def __call__(
        self, weights: Sequence[Any], values: Tree, lengths: Any, path: Path, rewards: tf.Tensor
    ) -> tf.Tensor:
        """Returns the `[T, N]` rewards, with their derivatives by the weights."""
        policy, n_lanes = self.policy, lengths.shape[0]
        first = self.world.first_tensors(policy, weights, n_lanes)
        start = self.world.start(values, first, path.states[0])[0]

        def body(tick: tf.Tensor, lanes: LaneStates) -> tuple[LaneStates, tf.Tensor]:
            # An episode's first step stands in for its padding, where a derivative may be NaN.
            live = tick < lengths
            row = Path(*trees.map_leaves(lambda x: masked(live, tf.gather(x, tick), x[0]), path))
            lanes = worlds.where(live, lanes, start)
            actions, memory = policy.traced.call(policy.view, self._act, weights, lanes, row)
            lanes = lanes._replace(states=pinned(row.states, lanes.states), memory=memory)
            after, moved = self.world.step(values, lanes, actions, row.noise)
            # So that a reward without a slope has the gradient 0, and not `None`.
            tie = 0 * tf.reduce_sum(tf.cast(tf.reshape(actions, (n_lanes, -1)), tf.float32), 1)
            return worlds.where(live, after, start), masked(live, moved["rewards"] + tie)

        longest = tf.reduce_max(lengths)
        n_ticks = rewards.shape[0] or tf.shape(rewards)[0]
        again = loops.logged(
            body, start, lambda tick, _: tick < longest, rewards[0], n_ticks, differentiable=True
        )[1]
        return pinned(rewards, again)

    def _act(self, view: PolicyView, lanes: LaneStates, row: Path) -> tuple[Any, Any]:
        features = view.features_of(self.policy.spec).in_graph([lanes.observations])
        step = steps.drawing(self.policy, self.deterministic)
        dist, memory = step.dist_of(view, features, lanes.memory)
        actions = action_of(dist, row.actions, row.unsquashed_actions, self.deterministic)
        return actions, tuple(memory)
