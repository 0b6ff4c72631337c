"""Whole episodes as one loop, whose random numbers all come from a seed tensor."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rollgrad._core import graphs, trees
from rollgrad._core.trees import Tree
from rollgrad.native_envs import calls as native
from rollgrad.policies import distributions
from rollgrad.policies.view import PolicyView, Snapshot
from rollgrad.trajectory_collector import _layer_norms
from rollgrad.trajectory_collector._native_world import Lanes, World, where


class Episodes(NamedTuple):
    """Attributes:
    logs: By name, `[n_ticks, N, ...]`, with anything after an episode's end.
    lengths: `[N]`.
    terminated: `[N]`.
    final_observations: `[N, ...]`.
    seen: What the reporting stages saw at the resets.
    """

    logs: dict[str, Tree]
    lengths: tf.Tensor
    terminated: tf.Tensor
    final_observations: tf.Tensor
    seen: Tree


@dataclasses.dataclass(frozen=True)
class Rollout:
    world: World
    policy: Snapshot
    n_episodes: int
    n_ticks: int
    deterministic: bool

    def __call__(self, weights: Sequence[tf.Tensor], values: Tree, seed: tf.Tensor) -> Episodes:
        """Takes the values of the policy and of the stages. Stops when all episodes have ended."""
        world, env, view, size = self.world, self.world.env, self.policy.view, self.n_episodes
        of_reset, of_steps, of_actions = tf.unstack(tf.cast(tf.random.split(seed, 3), tf.int32))
        states = native.reset_from_noise(
            env, tf.random.stateless_uniform((size, env.reset_noise_size), of_reset)
        )
        env_noise = tf.random.stateless_uniform((self.n_ticks, size, env.noise_size), of_steps)
        first = self.policy.traced.call(view, PolicyView.first_state, weights, tf.zeros(size))
        memory = tuple(tf.ensure_shape(x, (size, *x.shape[1:])) for x in tf.nest.flatten(first))
        fresh = trees.map_leaves(tf.convert_to_tensor, tuple(world.first_lanes(memory, size)))
        lanes, seen = world.start(values, Lanes(*fresh), states)

        def advance(lanes: Lanes, seed: tf.Tensor, noise: tf.Tensor) -> tuple[Lanes, Tree]:
            state = tf.nest.pack_sequence_as(first, lanes.memory)
            row, state = self.policy.traced.call(
                view, self._act, weights, lanes.observations, state, seed
            )
            after, moved = world.step(values, lanes, row["actions"], noise)
            row |= {"observations": lanes.observations, "memory": lanes.memory, **moved}
            return after._replace(memory=tuple(tf.nest.flatten(state))), row

        step = graphs.Graph(advance, (lanes, of_actions, env_noise[0]))

        def body(time: Any, lanes: Lanes, lengths: Any, ended: Any, logs: list[Any]) -> Any:
            after, row = step(lanes, of_actions + time, tf.gather(env_noise, time))
            logs = [log.write(time, x) for log, x in zip(logs, graphs.present(row), strict=True)]
            counts = lengths + tf.cast(~ended, tf.int32), ended | row["terminated"]
            return time + 1, where(~ended, after, lanes), *counts, logs

        example = step.nest(step.outputs)[1]
        logs = [
            tf.TensorArray(x.dtype, self.n_ticks, element_shape=(size, *x.shape[1:]))
            for x in graphs.present(example)
        ]
        _, lanes, lengths, ended, logs = tf.while_loop(
            lambda time, _, __, ended, ___: (time < self.n_ticks) & ~tf.reduce_all(ended),
            body,
            (0, lanes, tf.zeros(size, tf.int32), tf.zeros(size, tf.bool), logs),
        )
        stacked = graphs.like(example, [log.stack() for log in logs])
        return Episodes(stacked, lengths, ended, lanes.observations, seen)

    def _act(
        self, view: PolicyView, observations: tf.Tensor, state: Any, seed: tf.Tensor
    ) -> tuple[dict[str, Tree], Any]:
        features = view.features_of(self.policy.spec).in_graph([observations])
        with _layer_norms.in_form(_layer_norms.for_xla, view.policy):
            dist, state = view.step(features, None, state)
        actions, unsquashed = distributions.choose_part(dist, seed, self.deterministic)
        log_probs = distributions.log_prob(dist, actions, unsquashed=unsquashed)
        return {
            "actions": actions,
            "unsquashed_actions": unsquashed,
            "log_probs": log_probs,
            "entropies": distributions.entropy(dist, log_probs),
        }, state
