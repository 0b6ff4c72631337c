"""The `xla` actor: feeds the compiled loop with first states and noise, and makes its record.

Each episode's numbers are drawn in NumPy, exactly as the other actors draw them. At fixed weights
it makes no difference when an episode runs, so lanes need not keep time with each other.
"""

import dataclasses
import weakref
from typing import Any, NamedTuple, cast

import numpy as np

from rollgrad._core import graphs, packing, seeding, spaces, trees, visits
from rollgrad._core.records import EpisodeBatch, Steps
from rollgrad._core.trees import Tree
from rollgrad._rollout import actors, noise
from rollgrad._rollout.dispatch import Check
from rollgrad._rollout.schedule import Plan
from rollgrad._rollout.streams import Standing
from rollgrad.batch_env import BatchEnv
from rollgrad.native_envs import calls as native
from rollgrad.native_envs.group import NativeGroup
from rollgrad.policies.view import Snapshot
from rollgrad.trajectory_collector import _buckets, _engines
from rollgrad.trajectory_collector._native_world import Lanes, World
from rollgrad.trajectory_collector._xla_loop import Inputs, Loop

# The most steps of one compiled call. It returns early when every lane has ended.
_CHUNK = 256


class Sources(NamedTuple):
    """The random numbers that an episode has yet to use."""

    head: Any
    of_actions: noise.EpisodeNoise
    of_env: np.random.Generator


def roll_out(
    env: BatchEnv,
    policy: Snapshot,
    plan: Plan,
    *,
    deterministic: bool,
    n_visits: int,
    learn: bool,
    check: Check,
) -> EpisodeBatch | None:
    """Returns `None` if a NaN or an infinity came up, since the loop cannot say where."""
    episodes = np.arange(plan.n_episodes)
    n_lanes = _buckets.round_up(len(episodes))
    rollout = Rollout(env, policy, plan, deterministic, n_lanes, _CHUNK, n_visits)
    rollout.start(episodes, episodes)
    while rollout.busy.any():
        rollout.advance(rollout.busy * _CHUNK)
    batch = rollout.record()
    if first_not_finite(batch):
        return None
    rollout.hand_in(learn, check)
    batch = dataclasses.replace(batch, slots=episodes % len(env))
    if plan.keep_observations:
        return batch
    return dataclasses.replace(batch, packed=dataclasses.replace(batch.packed, observations=None))


class Rollout:
    """The steps of one call.

    Attributes:
        episodes: The number of each lane's latest.
        busy: Whether it goes on.
        sources: Of each lane.
    """

    def __init__(
        self,
        env: BatchEnv,
        policy: Snapshot,
        plan: Plan,
        deterministic: bool,
        n_lanes: int,
        n_ticks: int,
        n_visits: int,
    ) -> None:
        self._n_visits = n_visits
        self._batch, self._policy, self._plan = env, policy, plan
        self._deterministic, self._n_ticks = deterministic, min(n_ticks, _CHUNK)
        self._group = cast(NativeGroup, env.batch_core.backend)
        self._env, self._step = self._group.env, _engines.traced_step(policy, deterministic)
        self._limit = min(plan.max_steps, self._env.max_episode_steps or plan.max_steps)
        self._world = World.of(env)
        states = native.first_states(self._env, [np.random.default_rng(0)])
        memory = tuple(np.repeat(each, n_lanes, axis=0) for each in _engines.first_state(policy))
        first = self._world.first_lanes(memory, n_lanes)._replace(
            states=np.repeat(states, n_lanes, axis=0),
            observations=spaces.zeros(env.observation_space, n_lanes),
        )
        self._fixed = policy.values(), self._world.values, first
        self._lanes = Lanes(*trees.copy(first))
        self.episodes, self._ages, self._first_steps = np.zeros((3, n_lanes), np.int64)
        self.busy, self._is_new = np.zeros((2, n_lanes), bool)
        self.sources: list[Any] = [None] * n_lanes
        self._rows: list[Tree] = []
        self._seen: list[Tree] = []
        self._endings: list[tuple[np.ndarray, ...]] = []

    def start(self, lanes: np.ndarray, episodes: np.ndarray) -> None:
        self._lanes.states[lanes] = self._draw(lanes, episodes)
        self.episodes[lanes] = episodes
        self._ages[lanes] = self._first_steps[lanes] = 0
        self.busy[lanes] = self._is_new[lanes] = True

    def standing(self) -> Standing:
        lanes = self._lanes
        counts = self.episodes, self._ages
        rest = tuple(trees.leaves(tuple(lanes._replace(memory=()))))
        return {"counts": counts, "memory": lanes.memory, "lanes": rest}

    def restore(self, standing: Standing, sources: list[Sources] | None) -> None:
        """Goes on from there. Without `sources`, it draws the used numbers again."""
        memory = standing.get("memory", ())
        actors.check_memory(memory, self._lanes.memory)
        rest = trees.with_leaves(tuple(self._lanes._replace(memory=())), standing["lanes"])
        self._lanes = Lanes(*trees.copy(rest))._replace(memory=memory)
        self.episodes, self._ages = trees.copy(standing["counts"])
        self._first_steps, self.busy[:] = self._ages.copy(), True
        if sources is not None and sources[0].head == self._step.head:
            self.sources = sources
            return
        self._draw(np.arange(len(self.busy)), self.episodes)
        for own, age in zip(self.sources, self._ages.tolist(), strict=True):
            for done in range(0, age, _CHUNK):
                own.of_actions.take(min(_CHUNK, age - done))
                own.of_env.random((min(_CHUNK, age - done), self._env.noise_size))

    def advance(self, most_steps: np.ndarray) -> np.ndarray:
        """Makes one compiled call, and returns how many steps each lane took."""
        budgets = np.minimum(most_steps, self._n_ticks)
        budgets = np.minimum(budgets, np.maximum(self._limit - self._ages, 1)).astype(np.int32)
        inputs = Inputs(*self._fixed, self._lanes, self._is_new, budgets, *self._noise(budgets))
        outputs = self._compiled(inputs)(inputs)
        lanes, taken, terminated, seen, logs = trees.map_leaves(np.asarray, outputs)
        self._lanes = Lanes(*lanes)._replace(states=lanes[0].copy())
        self._seen.append(trees.take(seen, self._is_new))
        self._is_new = np.zeros_like(self._is_new)
        times, of_rows = packing.step_indices(taken)
        rows, n_rows = times * len(taken) + of_rows, self._n_ticks * len(taken)
        logs = trees.map_leaves(lambda log: log.reshape(n_rows, *log.shape[2:]).take(rows, 0), logs)
        self._rows.append({**logs, "lanes": of_rows})
        self._ages += taken
        is_late = (taken > 0) & (self._ages >= self._limit)
        truncated = is_late & (~terminated | (self._ages == self._env.max_episode_steps))
        ended = (terminated | truncated).nonzero()[0]
        self._end(ended, terminated[ended], truncated[ended])
        self.busy[ended] = False
        return taken

    def record(self) -> EpisodeBatch:
        """Returns the columns by lane, and then in turn. The episodes that are busy are cut."""
        cut = (self.busy & (self._ages > self._first_steps)).nonzero()[0]
        self._end(cut, *np.zeros((2, len(cut)), bool))
        endings, rows = trees.concatenate(self._endings), self._rows[0]
        if len(self._rows) > 1:
            rows = trees.concatenate(self._rows)
            order = rows["lanes"].argsort(kind="stable")
            rows = trees.map_leaves(lambda leaf: leaf.take(order, axis=0), rows)
        self._rows = [rows]
        lanes, episodes, first_steps, ages, terminated, truncated, finals = trees.take(
            endings, endings[0].argsort(kind="stable")
        )
        (part,), parameters, draws = self._step.head.parts, rows["parameters"], rows["draws"]
        with np.errstate(invalid="ignore"):  # The caller looks for NaN.
            actions = part.as_action(part.values(np, parameters, draws)[-1])
        fields = self._step.head.finish(parameters, [draws], actions)
        rewards = {"rewards": rows["rewards"], "raw_rewards": rows["raw_rewards"].astype(float)}
        return EpisodeBatch(
            packed=Steps(rows["observations"], **rewards, **fields),
            lengths=ages - first_steps,
            terminated=terminated,
            truncated=truncated,
            final_observations=finals,
            worlds=episodes,
            slots=lanes,
            first_steps=first_steps,
            cut=~(terminated | truncated),
        )

    def hand_in(self, learn: bool, check: Check) -> None:
        """Gives the wrappers their reports, after `record`, unless the check refuses the steps."""
        (rows,) = self._rows
        if (of_env := self._group.dynamics.visits) is not None:
            of_env.note(*rows["env_inputs"])
        visited: Any = ()
        if self._n_visits:
            inputs = rows["observations"], rows["memory"]
            observations, memory = visits.spread_over(inputs, self._n_visits)
            features = self._policy.view.features(self._policy.spec, observations)
            visited = features.numpy(), *memory
        check([visited])
        seen = trees.concatenate([*self._seen, rows["seen"]])
        self._world.hand_in(self._batch, seen, rows["totals"], learn=learn)

    def _draw(self, lanes: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        """Gives the lanes these episodes' sources, and returns their first states."""
        seeds, of_actions = zip(*self._plan.starts_of(episodes), strict=True)
        of_env, head = seeding.reset_generators(seeds), self._step.head
        for lane, ours, theirs in zip(lanes.tolist(), of_actions, of_env, strict=True):
            self.sources[lane] = Sources(head, noise.EpisodeNoise(head, ours), theirs)
        return native.first_states(self._env, of_env)

    def _noise(self, budgets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes = self._step.head.noise_size, self._env.noise_size
        of_actions, of_env = (np.zeros((len(budgets), self._n_ticks, n), np.float32) for n in sizes)
        for lane, n_steps in enumerate(budgets.tolist()):
            if n_steps and not self._deterministic:
                of_actions[lane, :n_steps] = self.sources[lane].of_actions.take(n_steps)
            if n_steps and sizes[1]:
                of_env[lane, :n_steps] = self.sources[lane].of_env.random((n_steps, sizes[1]))
        return of_actions, of_env

    def _end(self, lanes: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> None:
        counts = (each[lanes] for each in (self.episodes, self._first_steps, self._ages))
        finals = self._lanes.observations[lanes]
        self._endings.append((lanes, *counts, terminated, truncated, finals))

    def _compiled(self, inputs: Inputs) -> graphs.Graph:
        # Dropped when the environment changes, or the policy's trace does, or the batch goes.
        by_step = self._group.dynamics.graphs.setdefault("rollouts", weakref.WeakKeyDictionary())
        by_batch = by_step.setdefault(self._step.graph, weakref.WeakKeyDictionary())
        by_form = by_batch.setdefault(self._batch, {})
        logs_inputs = bool(self._n_visits) or self._group.dynamics.visits is not None
        key = inputs.action_noise.shape, graphs.form_of(inputs.values), logs_inputs
        if key not in by_form:
            features = self._policy.view.features_of(self._policy.spec)
            loop = Loop(self._world, features, self._step, logs_inputs)
            by_form[key] = graphs.Graph(loop, (inputs,), jit_compile=True)
        return by_form[key]


def first_not_finite(batch: EpisodeBatch) -> tuple[str, int, int] | None:
    """Returns what first came out as NaN or infinite, in which column, and at which step."""
    steps, found = batch.packed, []
    parts = {"observation": steps.observations, "log-probability": steps.log_probs}
    parts |= {"reward": steps.raw_rewards, "final observation": batch.final_observations}
    for rank, (name, values) in enumerate(parts.items()):
        if not np.isfinite(values).all():
            row = int(np.argwhere(~np.isfinite(values))[0, 0])
            row = (batch.first_rows + batch.lengths - 1)[row] if rank == 3 else row
            found.append((row, rank, name))
    if not found:
        return None
    row, _, name = min(found)
    time, column = (int(each[row]) for each in batch.step_indices)
    return name, column, time
