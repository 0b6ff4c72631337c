"""The executor of the `xla` actor: runs the compiled loop, and reads its logs.

At fixed weights it makes no difference when an episode runs, so lanes need not keep time with each
other.
"""

import collections
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._acting import traced_engines
from rollgrad._acting.audit import Redo
from rollgrad._acting.graph_feed import Feed
from rollgrad._acting.graph_loop import GraphLoop, Inputs, Outputs, Turns
from rollgrad._acting.graph_reports import GraphReports, rows_of
from rollgrad._acting.plan import Plan, Start
from rollgrad._acting.unroll import Earlier, Slots, Stretch
from rollgrad._acting.world import LaneStates, World
from rollgrad._batches import watching
from rollgrad._distributions import distributions
from rollgrad._records import packing, records, visits
from rollgrad._records.visits import Visited
from rollgrad._spaces import conversions, spaces
from rollgrad._support import trees
from rollgrad._support.errors import one_line
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import graphs
from rollgrad._tracing.steps import Step
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.batch_env import BatchEnv
from rollgrad.native_envs import calls as native
from rollgrad.native_envs.group import NativeGroup

# The most steps of one compiled call. It returns early when every lane has ended.
_MOST_TICKS = 256
# It takes fewer where its logs would be larger than about this.
_MOST_BYTES = 2**26
_MANY_CHANGES = 4


@dataclasses.dataclass
class Compilations:
    """The compiled loops of one policy's step on one batch.

    Attributes:
        by_form: By the shapes that they take.
        fault: Why XLA is of no use for them, once that has shown.
    """

    by_form: dict[Any, graphs.Graph] = dataclasses.field(default_factory=dict)
    fault: str | None = None

    @staticmethod
    def of(env: BatchEnv, step: Step) -> "Compilations":
        """They go with the batch, and when the environment or the policy's trace changes."""
        backend: Any = env.batch_core.backend
        by_step = backend.dynamics.graphs.setdefault("loops", weakref.WeakKeyDictionary())
        by_batch = by_step.setdefault(step, weakref.WeakKeyDictionary())
        return by_batch.setdefault(env, Compilations())


@dataclasses.dataclass
class CompiledActor:
    """What the graph executor acts with. Calling it makes an executor.

    Attributes:
        env: The batch.
        policy: It must have a trace.
        step: Of the policy.
        generator: Gives the seeds of a step that draws for itself.
        n_visits: How many rows to keep for the audit.
        samples: Some rows of each run's logs.
    """

    env: BatchEnv
    policy: Snapshot
    step: Step
    generator: np.random.Generator | None
    n_visits: int
    samples: list[Tree] = dataclasses.field(default_factory=list)

    def __call__(self, shard: Any, plan: Plan, earlier: Earlier | None) -> "GraphExecutor":
        return GraphExecutor(self, shard, plan, earlier)

    def sample(self) -> dict[str, Any]:
        """Returns the logs of the rows that were kept, with their features."""
        rows = visits.spread_over(trees.concatenate(self.samples), self.n_visits)
        features = self.policy.view.features(self.policy.spec, rows["observations"])
        return rows | {"features": features.numpy()}

    def holds(self, _: Visited) -> bool:
        """Says whether XLA gave what the trace gives on those rows. If not, it is left."""
        rows, policy, step = self.sample(), self.policy, self.step
        inputs = rows["features"], list(rows["memory"])
        if step.head is not None:
            parameters, after = step.graph(policy)(policy.values(), *inputs)
            found = rows["parameters"]
            expected: Any = [
                np.broadcast_to(x, y.shape) for x, y in zip(parameters, found, strict=True)
            ]
        else:
            drawn = rows["actions"], rows["unsquashed_actions"]
            again = policy.function(("again", step), self._again, *inputs, *drawn)
            (expected, after), found = again(*inputs, *drawn), (drawn[0], rows["log_probs"])
        if traced_engines.agree(policy, (expected, after), (found, rows["next_memory"])):
            return True
        Compilations.of(self.env, step).fault = traced_engines.DIFFERS
        return False

    def _again(self, view: PolicyView, features: Any, memory: Any, *drawn: Any) -> tuple[Any, Any]:
        """XLA draws other samples than TensorFlow, so those are scored and not drawn again."""
        (dist, after), (actions, unsquashed) = self.step.dist_of(view, features, memory), drawn
        log_probs = distributions.log_prob(dist, actions, unsquashed=unsquashed)
        chosen = distributions.choose(dist, True)[0] if self.step.deterministic else actions
        return (chosen, log_probs), after


class GraphExecutor:
    """An `unroll.Executor` with a lane for each slot of a segment, or for each whole episode."""

    def __init__(
        self, actor: CompiledActor, shard: NativeGroup, plan: Plan, earlier: Earlier | None
    ) -> None:
        self._actor, self._shard, self._plan, self._env = actor, shard, plan, shard.env
        # XLA compiles once for each shape, so sizes are rounded up.
        n_lanes = plan.n_slots if plan.n_ticks else round_up(plan.n_episodes)
        self.layout = dataclasses.replace(actor.env.batch_layout, n_slots=n_lanes)
        self.slots, self.lost = Slots.of(self.layout, plan, earlier), dict[str, int]()
        self._world = world = World.of(actor.env, plan.unnormalized_depth)
        memory = (np.repeat(x, n_lanes, 0) for x in traced_engines.first_state(actor.policy))
        first = world.first_lanes(tuple(memory), n_lanes)
        self._fixed = actor.policy.values(), world.values, first
        self._lanes = first._replace(
            states=np.repeat(shard.dynamics.any_states[:1], n_lanes, axis=0),
            observations=spaces.zeros(self.layout.observation_space, n_lanes),
        )
        if plan.unnormalized_depth is not None:
            inner = watching.behind_stages(actor.env, plan.unnormalized_depth)
            self._lanes = self._lanes._replace(
                unnormalized=spaces.zeros(inner.observation_space, n_lanes)
            )
        tick_bytes = 2 * sum(leaf.nbytes for leaf in trees.leaves(self._lanes))
        n_ticks = min(plan.n_ticks or _MOST_TICKS, _MOST_TICKS, max(_MOST_BYTES // tick_bytes, 1))
        self._feed = Feed(self._env, actor.step, plan, n_lanes, 1 << (n_ticks - 1).bit_length())
        self._is_new = np.zeros(n_lanes, bool)
        self._reports = GraphReports(world, plan.n_slots)
        self._keys: list[np.ndarray] = []
        self._log: dict[str, list[Tree]] = collections.defaultdict(list, observations=[])
        if earlier is not None:
            self._carry_on(earlier)

    @property
    def observations(self) -> Tree:
        return self._lanes.observations

    def start(self, slots: np.ndarray, starts: Iterable[Start]) -> None:
        states, starts, grouping = np.array(self._lanes.states), list(starts), self._plan.grouping
        for rows, options in grouping.resets(self.slots.episodes[slots], grouping.span):
            states[slots[rows]] = self._feed.start(slots[rows], starts[rows], options)
        self._is_new[slots] = True
        self._lanes = self._lanes._replace(states=states)

    def advance(self, live: np.ndarray, ticks_left: Any, keys: np.ndarray) -> list[Stretch]:
        budgets = np.zeros(len(self._is_new), np.int32)
        budgets[live] = np.full(len(budgets), np.minimum(ticks_left, self._feed.n_ticks))[live]
        outputs = self._run(budgets)
        turns = Turns(*outputs.logs.pop("turns")) if "turns" in outputs.logs else None
        self._log_steps(outputs, turns, np.repeat(keys, outputs.taken[live]))
        ages, done, n_turns = self.slots.ages, *np.zeros((2, len(budgets)), np.int64)
        stretches, infos = [], outputs.logs["infos"] if self._plan.last_info_keys else {}
        for lanes, ticks, terminated, finals in _in_turn(turns) if turns else ():
            lengths = np.zeros_like(done)
            lengths[lanes], n_turns[lanes] = ticks + 1 - done[lanes], n_turns[lanes] + 1
            lasts = trees.take(infos, (ticks, lanes))
            stretches.append(self._stretch(ages, lengths, lanes, terminated, lasts, finals))
            ages, done = np.where(lengths, 0, ages), done + lengths
        rest = outputs.taken - done
        has_ended = outputs.terminated | ((rest > 0) & (ages + rest >= self._feed.limit))
        ended = has_ended.nonzero()[0]
        lasts = trees.take(infos, (outputs.taken[ended] - 1, ended))
        stretches.append(self._stretch(ages, rest, ended, outputs.terminated[ended], lasts))
        going = live[~has_ended[live]]
        self._feed.go_on(going, n_turns[going], rest[going])
        n_terminated = sum(np.count_nonzero(each.terminated) for each in stretches)
        self._feed.note_pace(int(n_terminated), int(outputs.taken.sum()))
        return stretches

    def finish(self) -> tuple[np.ndarray, dict[str, list[Tree]]]:
        return np.concatenate(self._keys), self._log

    def divided(self, batch: records.EpisodeBatch) -> Any:
        return batch

    def memory(self) -> Sequence[np.ndarray]:
        return self._lanes.memory

    def reports(self) -> list[Any]:
        return self._reports.result()

    def visited(self) -> Visited:
        rows = self._actor.sample() if self._actor.n_visits else None
        return (rows["features"], *rows["memory"]) if rows else ()

    def pause(self) -> Earlier:
        if self._is_new.any():  # A standing holds their first observations.
            self._report(self._run(np.zeros(len(self._is_new), np.int32)), None)
        slots, lanes = self.slots, self._lanes
        standing = {
            "counts": (slots.episodes, slots.ages),
            "returns": (slots.returns,),
            "memory": lanes.memory,
            "paces": (np.full(len(slots.ages), self._feed.pace),),
            "lanes": tuple(trees.leaves(tuple(lanes._replace(memory=())))),
        }
        return Earlier(standing, self._feed.pause())

    def _carry_on(self, earlier: Earlier) -> None:
        memory, form = earlier.standing.get("memory", ()), self._lanes._replace(memory=())
        records.check_memory(memory, self._lanes.memory)
        leaves, needed = earlier.standing["lanes"], trees.leaves(tuple(form))
        if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in needed]:
            raise ValueError(
                "The state of the open episodes is damaged, or is of a batch with another task or "
                "other wrappers. Make a new Collector."
            )
        rest = trees.with_leaves(tuple(form), leaves)
        self._lanes = LaneStates(*rest)._replace(memory=memory)
        self._feed.pace = float(earlier.standing.get("paces", [[0]])[0][0])
        self._feed.carry_on(self.slots, earlier.alive)

    def _stretch(
        self, ages: Any, lengths: Any, ended: Any, terminated: Any, infos: Tree, finals: Tree = None
    ) -> Stretch:
        """Takes each lane's age before the stretch and its steps in it, and the last infos."""
        ages = (ages + lengths)[ended]
        truncated = (ages >= self._feed.limit) & (
            ~terminated | (ages == self._env.max_episode_steps)
        )
        infos = native.infos_by_row(infos, len(ended)) if infos else [{}] * len(ended)
        return Stretch(lengths, ended, terminated, truncated, infos, finals)

    def _run(self, budgets: np.ndarray) -> Outputs:
        actor, plan, n_ticks = self._actor, self._plan, self._feed.n_ticks
        fed = self._feed.for_run(self.slots, budgets, self._lanes.states)
        inputs = Inputs._make((*self._fixed, self._lanes, self._is_new, *fed))
        if actor.generator is not None:
            seeds = actor.generator.integers(2**31 - 1, size=(n_ticks, 2), dtype=np.int32)
            inputs = inputs._replace(action_noise=seeds)
        extra_logs: tuple[str, ...] = ("memory", "next_memory") if actor.n_visits else ()
        if plan.keep_env_inputs or self._shard.dynamics.visits is not None:
            extra_logs += ("env_inputs",)
        logged = (
            extra_logs,
            n_ticks,
            plan.step_infos,
            None if plan.keep_infos else plan.last_info_keys,
        )
        compilations = Compilations.of(actor.env, actor.step)
        modes = tuple((each.on_nonfinite, each.reports) for each in self._world.onlookers)
        key = (
            inputs.env_noise.shape,
            graphs.form_of(inputs.values),
            modes,
            logged,
            plan.unnormalized_depth,
        )
        if key not in compilations.by_form:
            if self._shard.dynamics.n_changes >= _MANY_CHANGES:
                actor.policy.view.warn_once(
                    "The environment's attributes keep changing, and XLA compiles again after each "
                    "change, which is slow and uses up memory. Hold such a value in a tf.Variable, "
                    'and assign to that; or pass actor="graph".'
                )
            loop = GraphLoop(self._world, actor.policy, actor.step, *logged)
            compilations.by_form[key] = graphs.Graph(
                lambda inputs: loop(_time_major(inputs)), (inputs,), jit_compile=True
            )
        graph = compilations.by_form[key]
        try:
            flat = graph.flat(graphs.present(inputs))
        except tf.errors.OpError as error:  # What XLA has compiled never raises.
            compilations.fault = one_line(error.message)
            raise Redo from None
        outputs = graph.nest(list(map(np.asarray, flat)))
        self._lanes = outputs.lanes
        return outputs

    def _report(self, outputs: Outputs, turns: Turns | None) -> None:
        seen = outputs.seen, self._is_new, outputs.logs["seen"]
        self._reports.add(*seen, outputs.taken, self.slots.ages, turns)
        self._is_new = np.zeros_like(self._is_new)

    def _log_steps(self, outputs: Outputs, turns: Turns | None, keys: np.ndarray) -> None:
        actor, logs = self._actor, dict(outputs.logs)
        times, lanes = packing.step_indices(outputs.taken)
        places = times * len(outputs.taken) + lanes
        del logs["seen"]
        env_inputs = logs.pop("env_inputs", None)
        if (of_env := self._shard.dynamics.visits) is not None:
            of_env.note(*rows_of(env_inputs, visits.spread_over(places, visits.MANY)))
        if actor.n_visits:
            actor.samples.append(rows_of(logs, visits.spread_over(places, actor.n_visits)))
            del logs["memory"], logs["next_memory"]
        columns = rows_of(logs, places)
        subject = "log-probability"
        if (head := actor.step.head) is not None:
            (part,), parameters, draws = head.parts, columns.pop("parameters"), columns.pop("draws")
            with np.errstate(invalid="ignore"):
                actions = part.as_action(part.values(np, parameters, draws)[-1])
            columns |= head.finish(parameters, [draws], actions)
            subject = part.family.subject
        # The policy's NaN goes on into the environment, and the other way round. The first counts.
        broken = (~np.isfinite(columns["log_probs"])).nonzero()[0][:1]
        observation = columns["observations"][broken]
        if not len(broken) or not np.isfinite(observation).all():
            self._report(outputs, turns)
        if len(broken):
            conversions.check_not_to_blame("An observation", observation)
            conversions.raise_not_finite(subject)
        if head is None or not head.stays_in(self._env.action_space):
            conversions.check_raw_actions(self._env.action_space, columns["actions"])
        columns["raw_rewards"] = columns["raw_rewards"].astype(np.float64)
        plan, infos = self._plan, columns.pop("infos")
        columns["step_infos"] = {key: infos[key].astype(np.float32) for key in plan.step_infos}
        if plan.keep_infos:
            columns["infos"] = np.fromiter(native.infos_by_row(infos, len(keys)), object, len(keys))
        if plan.keep_env_inputs:
            columns["extras"] = {"env_inputs": rows_of(env_inputs[::2], places)}
        if not plan.keep_observations:
            del columns["observations"]
        self._keys.append(keys)
        for name, column in columns.items():
            self._log[name].append(column)


def round_up(size: int) -> int:
    """Returns the least `m * 2**k >= size` with `m` in 4..7: at most 25% more, and few of them."""
    unit = 1 << max(0, size.bit_length() - 3)
    return -(-size // unit) * unit


def _in_turn(turns: Turns) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields the lanes' first turns, then their second ones, and so on.

    Each has the lanes, their ticks, and the `terminated` and `finals` of the episodes that ended.
    """
    lanes, ticks = turns.are_taken.T.nonzero()
    ranks = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
    for rank in range(ranks.max(initial=-1) + 1):
        at = ticks[ranks == rank], lanes[ranks == rank]
        yield at[1], at[0], turns.terminated[at], turns.finals[at]


def _time_major(inputs: Inputs) -> Inputs:
    """NumPy fills a lane at a time, and XLA turns that round faster than NumPy could."""
    if inputs.queue is not None:
        return inputs
    of_actions, of_env = (
        tf.transpose(each[:, 0], (1, 0, 2)) if each.shape.rank == 4 else each
        for each in (inputs.action_noise, inputs.env_noise)
    )
    return inputs._replace(action_noise=of_actions, env_noise=of_env)
