"""A batch's checks and wrappers, put around one shard of its environments."""

import dataclasses
import functools
import hashlib
import io
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollgrad._acting import mask_sources
from rollgrad._batches import action_spaces, finite_check, watching
from rollgrad._batches.backends import protocol
from rollgrad._batches.backends.protocol import Infos, Outcome, StageFactory, Stepper
from rollgrad._spaces import spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad.batch_env import BatchEnv


@dataclasses.dataclass(frozen=True)
class Layers:
    """How to make the stages, innermost first. The check for NaNs comes before the wrappers."""

    factories: Sequence[tuple[StageFactory, Space]]
    mask_source: str | None
    action_space: Space

    @staticmethod
    def of(env: BatchEnv, use_action_masks: bool) -> "Layers":
        core = env.batch_core
        check = functools.partial(finite_check.FiniteCheck, mode=core.on_nonfinite)
        own = [(each.stage_factory(), each.observation_space) for each in watching.with_stages(env)]
        mask_source = mask_sources.source_of(core) if use_action_masks else None
        return Layers([(check, core.layout.observation_space), *own], mask_source, env.action_space)


class LatestObservations:
    """Keeps each slot's latest observation, as a shard or a stage gave it."""

    def __init__(self, inner: Any) -> None:
        self._inner, self.layout = inner, inner.layout
        self.observations = spaces.zeros(self.layout.observation_space, self.layout.n_slots)

    def reset(self, slots: np.ndarray, *arguments: Any) -> tuple[Tree, Infos]:
        observations, infos = self._inner.reset(slots, *arguments)
        trees.put(self.observations, slots, observations)
        return observations, infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self._inner.step(slots, actions)
        trees.put(self.observations, slots, outcome.observations)
        return outcome

    def apply(self, *arguments: Any) -> Any:
        return self._inner.apply(*arguments)


class Stages:
    """The stages around one shard.

    Args:
        shard: The environments.
        layers: Makes the stages.
        tap_depth: If given, `LatestObservations` are kept after so many wrappers' stages.
        last: They will outlast one call, and so must be able to `renew`.

    Attributes:
        stages: Innermost first.
        tap: Those, or `None`.
    """

    def __init__(
        self, shard: Any, layers: Layers, tap_depth: int | None, *, last: bool = False
    ) -> None:
        source, shard = layers.mask_source, action_spaces.Watch(shard, layers.action_space)
        inner: Stepper = shard if source is None else mask_sources.IntoInfos(shard, source)
        self.stages: list[Any] = []
        self._as_made: list[dict[str, bytes | None]] = []
        self.tap: LatestObservations | None = None
        for depth, (make_stage, space) in enumerate(layers.factories, -1):
            if depth == tap_depth:
                inner = self.tap = LatestObservations(inner)
            stage = protocol.showing(make_stage(inner), space)
            self.stages.append(stage)
            self._as_made.append(
                _digests(stage, inner) if last and not hasattr(make_stage, "renew") else {}
            )
            inner = stage

    @property
    def top(self) -> Stepper:
        return self.stages[-1]

    @property
    def totals(self) -> tuple[Any, ...]:
        """Each slot's running sum of rewards, for each stage that keeps one."""
        return tuple(each.totals for each in self.stages if getattr(each, "keeps_totals", False))

    def renew(self, layers: Layers) -> None:
        """Gives each stage the attributes that its factory now sets differently."""
        for depth, (make_stage, _) in enumerate(layers.factories):
            if hasattr(make_stage, "renew"):  # Its stage holds stages of its own.
                make_stage.renew(self.stages[depth])
            if hasattr(make_stage, "renew") or not depth:
                continue
            inner = self.stages[depth - 1]
            fresh = make_stage(inner)
            before, self._as_made[depth] = self._as_made[depth], _digests(fresh, inner)
            for name, digest in self._as_made[depth].items():
                if digest != before.get(name):
                    setattr(self.stages[depth], name, getattr(fresh, name))

    def report(self) -> list[Any]:
        return [stage.report() for stage in self.stages]

    def get_state(self) -> Tree:
        return tuple(stage.get_state() for stage in self._with_state())

    def set_state(self, leaves: Sequence[Any]) -> None:
        """Takes the leaves of what `get_state` gave."""
        form = self.get_state()
        if len(leaves) != (n_needed := len(trees.leaves(form))):
            raise ValueError(
                f"The state of the open episodes has {len(leaves)} arrays of the wrappers' stages, "
                f"which need {n_needed}. It is damaged, or is of a batch with other wrappers."
            )
        states = trees.copy(trees.with_leaves(form, leaves))
        for stage, state in zip(self._with_state(), states, strict=True):
            stage.set_state(state)

    def _with_state(self) -> list[Any]:
        return [stage for stage in self.stages if hasattr(stage, "get_state")]


def hand_in(
    env: BatchEnv,
    reports: Sequence[Sequence[Any]],
    ended: Sequence[watching.EndedEpisode],
    *,
    learn: bool,
) -> None:
    """Tells the wrappers what their stages reported in each shard, and which episodes ended."""
    absorb(env, reports, learn=learn)
    if learn:
        watching.tell(env.batch_wrappers, ended)


def absorb(env: BatchEnv, reports: Sequence[Sequence[Any]], *, learn: bool) -> None:
    """Tells them only the former."""
    complaints, *by_wrapper = zip(*reports, strict=True)
    finite_check.warn_of(complaints)
    for wrapper, its_reports in zip(watching.with_stages(env), by_wrapper, strict=True):
        wrapper.absorb(its_reports, learn=learn)


def _digests(stage: Any, inner: Stepper) -> dict[str, bytes | None]:
    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            return 0 if value is stage or value is inner or isinstance(value, BatchEnv) else None

    def digest(value: Any) -> bytes | None:
        file = io.BytesIO()
        try:
            Pickler(file).dump(value)
        except Exception:  # Such as an open file, which then lives on.
            return None
        return hashlib.sha256(file.getbuffer()).digest()

    return {name: digest(value) for name, value in vars(stage).items() if name != "layout"}
