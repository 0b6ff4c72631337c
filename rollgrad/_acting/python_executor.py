"""The executor that steps from Python, tick by tick. It runs in the parent and in workers alike."""

import collections
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rollgrad._acting import mask_sources
from rollgrad._acting.plan import Plan, Start
from rollgrad._acting.replay import Counts, Diary
from rollgrad._acting.samplers import OpenEpisode
from rollgrad._acting.stages import Layers, Stages
from rollgrad._acting.step_infos import StepInfoReader
from rollgrad._acting.unroll import Earlier, Slots, Stretch
from rollgrad._batches.backends import vector_infos
from rollgrad._batches.backends.protocol import WAITING, Infos, Stepper
from rollgrad._records.records import EpisodeBatch
from rollgrad._records.visits import Visited
from rollgrad._spaces import action_masks, spaces
from rollgrad._spaces.action_masks import KEY
from rollgrad._support import trees
from rollgrad._support.errors import AgentsWaitError
from rollgrad._support.trees import Tree


class PythonExecutor:
    """An `unroll.Executor` whose live slots step together, until one of their episodes ends.

    Args:
        layers: Makes the wrappers' stages.
        actor: Chooses the actions: an `Actor`, or a team of them.
        shard: The environments.
        plan: What to run.
        earlier: What the last segment left, if this one goes on from it.
    """

    def __init__(
        self, layers: Layers, actor: Any, shard: Any, plan: Plan, earlier: Earlier | None = None
    ) -> None:
        self._actor, self._plan = actor, plan
        diary, noise = earlier.alive if earlier and earlier.alive else (None, None)
        self._has_diary = plan.n_ticks is not None and not plan.ends_episodes
        if not self._has_diary:
            self._stages = Stages(shard, layers, plan.unnormalized_depth)
            self._stepper: Stepper = self._stages.top
        else:
            self._stepper = self._diary = diary or Diary(shard, layers, plan.unnormalized_depth)
            self._stages = self._diary.stages
        self.layout = layout = self._stepper.layout
        self.slots, self.lost = Slots.of(layout, plan, earlier), dict[str, int]()
        self.observations = spaces.zeros(layout.observation_space, layout.n_slots)
        self._masks: np.ndarray | None = None  # Of each slot's next action, once any have come.
        self._resets_give_masks: bool | None = None  # Until a reset has shown it.
        self._has_stepped = self._drops_reports = False
        self._keys: list[np.ndarray] = []
        self._log: dict[str, list[Tree]] = collections.defaultdict(list, observations=[])
        self._read_infos = StepInfoReader(plan.step_infos, layout.first_slot)
        actor.begin(layout.n_slots)
        if earlier is None or not self._has_diary:
            return
        standing = earlier.standing
        self.observations = trees.with_leaves(
            self.observations, map(np.array, standing["observations"])
        )
        self._masks = next(map(np.array, standing.get("masks", ())), None)
        self._resets_give_masks = bool(Counts(*standing["counts"]).resets_give_masks[0])
        self.lost = (
            diary.go_on(layers, self.slots)
            if diary
            else self._diary.replay(plan, self.slots, standing)
        )
        # No wrapper may hear of a step twice, or of half an episode.
        self._has_stepped, self._drops_reports = True, not diary or bool(self.lost)
        actor.carry_on(standing.get("memory", ()), noise, self._open_episodes())

    def start(self, slots: np.ndarray, starts: Iterable[Start]) -> None:
        seeds, start_episode = [], self._actor.start_episode
        for slot, (seed, generator) in zip(slots.tolist(), starts, strict=True):
            start_episode(slot, generator)
            seeds.append(seed)
        episodes, size = self.slots.episodes[slots], self.layout.world_size
        for rows, options in self._plan.grouping.resets(episodes, size):
            # An environment may keep its options and change them, so each gets its own.
            self._reset(slots[rows], seeds[rows], copy.deepcopy(options))

    def _reset(self, slots: np.ndarray, seeds: list[int], options: dict[str, Any] | None) -> None:
        observations, infos = self._stepper.reset(slots, seeds, options)
        if self.layout.agents is not None and any(WAITING in info for info in infos):
            raise AgentsWaitError
        if self._resets_give_masks is None:
            spaces.check_declared(self.layout.observation_space, observations)
            are_given = self._plan.use_action_masks and vector_infos.any_has(infos, KEY)
            self._resets_give_masks = are_given
        trees.put(self.observations, slots, observations)
        if self._resets_give_masks:
            self._store_masks(slots, infos, np.zeros(len(slots), bool))
        elif self._masks is not None:
            self._masks[slots] = True

    def advance(self, live: np.ndarray, ticks_left: int, keys: np.ndarray) -> list[Stretch]:
        if self._drops_reports:
            self._drops_reports = False
            self._stages.report()
        plan, log, ages = self._plan, self._log, self.slots.ages[live]
        observations = trees.take(self.observations, live)
        masks = None if self._masks is None else self._masks[live]
        # An episode from a stored state may be past the limit already. It takes one last step.
        until_limit = max(plan.max_steps - max(ages.tolist()), 1)
        self._actor.set_live(live, ages)
        act, step, n_ticks = self._actor.act, self._stepper.step, 0
        seen, paid, raw = log["observations"], log["rewards"], log["raw_rewards"]
        keeps_observations, keeps_infos = plan.keep_observations, plan.keep_infos
        may_start_masking, self._has_stepped = not self._has_stepped, True
        tap = self._stages.tap
        while True:
            if tap is not None:
                log["unnormalized_observations"].append(trees.take(tap.observations, live))
            outcome = step(live, act(observations, masks))
            if keeps_observations:
                seen.append(observations)
            observations, rewards, raw_rewards, terminated, truncated, infos = outcome
            paid.append(rewards)
            raw.append(raw_rewards)
            if keeps_infos:
                log["infos"].append(np.fromiter(map(trees.snapshot, infos), object, len(live)))
            if plan.step_infos:
                log["step_infos"].append(self._read_infos(live, infos))
            n_ticks += 1
            if n_ticks == until_limit:
                truncated = truncated | ((ages + n_ticks >= plan.max_steps) & ~terminated)
            if masks is not None:
                log["action_masks"].append(masks)
                masks = mask_sources.read(self.layout, live, infos, terminated | truncated)
            elif may_start_masking and self._steps_give_masks(infos):
                # An old-style reset has no info, so an episode's first action is free.
                masks = self._store_masks(live, infos, terminated | truncated)
                log["action_masks"].append(np.ones_like(masks))
            may_start_masking = False
            # Quicker than any reduction of NumPy's.
            if 1 in terminated.tobytes() or 1 in truncated.tobytes() or n_ticks == ticks_left:
                break
        self._keys += [keys] * n_ticks
        trees.put(self.observations, live, observations)
        if self._masks is not None:
            self._masks[live] = masks
        rows = (terminated | truncated).nonzero()[0]
        last_infos = [infos[row] for row in rows] if plan.last_info_keys else []
        return [Stretch(n_ticks, live[rows], terminated[rows], truncated[rows], last_infos)]

    def finish(self) -> tuple[np.ndarray, dict[str, list[Tree]]]:
        of_actor = {name: [column] for name, column in self._actor.finish().items()}
        return np.concatenate(self._keys), self._log | of_actor

    def divided(self, batch: EpisodeBatch) -> Any:
        return batch

    def memory(self) -> Sequence[np.ndarray]:
        return self._actor.memory()

    def reports(self) -> list[Any]:
        return self._stages.report()

    def visited(self) -> Visited:
        share = len(self._plan.episodes_of(self.layout)) / self._plan.n_episodes
        return self._actor.visited(share)

    def pause(self) -> Earlier:
        slots = self.slots
        if not self._has_diary:
            return Earlier(
                {"counts": (slots.episodes, slots.ages, slots.busy), "returns": (slots.returns,)}
            )
        diary = self._diary
        gives_masks = np.full(len(slots.busy), bool(self._resets_give_masks))
        parts = {
            "counts": (slots.episodes, slots.ages, slots.busy, diary.elapsed, gives_masks),
            "returns": slots.returns,
            "observations": self.observations,
            "masks": self._masks,
            "memory": tuple(self.memory()),
            **diary.pause(),
        }
        standing = {name: tuple(trees.leaves(part)) for name, part in parts.items()}
        return Earlier(standing, (diary, self._actor.pause()))

    def _open_episodes(self) -> Iterator[OpenEpisode]:
        slots = self.slots.busy.nonzero()[0]
        starts = self._plan.starts_of(self.slots.episodes[slots])
        for slot, (_, generator) in zip(slots.tolist(), starts, strict=True):
            yield slot, generator, int(self.slots.ages[slot])

    def _steps_give_masks(self, infos: Infos) -> bool:
        return (
            self._plan.use_action_masks
            and action_masks.can_be_masked(self.layout.action_space)
            and vector_infos.any_has(infos, KEY)
        )

    def _store_masks(self, slots: np.ndarray, infos: Infos, ended: np.ndarray) -> np.ndarray:
        masks = mask_sources.read(self.layout, slots, infos, ended)
        if self._masks is None:
            self._masks = trees.zeros_like_rows(masks, self.layout.n_slots)
        self._masks[slots] = masks
        return masks
