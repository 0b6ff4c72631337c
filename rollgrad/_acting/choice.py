"""Picks the fastest actor and engine that fit a collection, and says why not a faster one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._acting import traced_engines, world
from rollgrad._acting.actor import Actor
from rollgrad._acting.audit import Audit
from rollgrad._acting.eager_engines import CallableEngine, EagerEngine, TapingActor
from rollgrad._acting.graph_executor import Compilations, CompiledActor
from rollgrad._acting.jobs import MakeExecutor
from rollgrad._acting.python_executor import PythonExecutor
from rollgrad._acting.samplers import HeadSampler, PolicySampler
from rollgrad._acting.stages import Layers
from rollgrad._spaces.conversions import CheckedConverter, Conversions
from rollgrad._support import forks
from rollgrad._tracing import steps
from rollgrad._workers.pool import WorkerPool
from rollgrad.batch_env import BatchEnv
from rollgrad.native_envs.group import NativeGroup

# After "auto", the fastest comes first.
ACTORS = ("auto", "xla", "numpy", "graph", "taped")


class Chosen(NamedTuple):
    """How a collection acts.

    Attributes:
        actor: One of `ACTORS`.
        engine: `"numpy"`, `"onnxruntime"` or `"tensorflow"`.
        make_executor: For `unroll`.
        stays_because: Why that cannot be sent to workers, if it cannot.
        taping: The actor, if it keeps its scores on the tape.
        layers: Those of a Python executor.
        in_python: Its actor.
    """

    actor: str
    engine: str
    make_executor: MakeExecutor
    stays_because: str | None
    taping: TapingActor | None = None
    layers: Any = None
    in_python: Any = None


@dataclasses.dataclass
class Choice:
    """All that decides how one try at a collection acts.

    Attributes:
        env: The batch.
        audit: It has the policy, and is told how to check the engine.
        conversions: Of the spec.
        deterministic: Take the most likely actions.
        use_action_masks: Obey the environments' masks.
        shared_generator: Returns the generator of noise that belongs to no episode.
        began_in_python: A segment's open episodes were started by the Python executor.
        keeps_time: Every live slot acts at each tick.
    """

    env: BatchEnv
    audit: Audit
    conversions: Conversions
    deterministic: bool
    use_action_masks: bool
    shared_generator: Callable[[], np.random.Generator]
    began_in_python: bool = False
    keeps_time: bool = True

    def __post_init__(self) -> None:
        self._policy, self._able = self.audit.policy, self.audit.policy.view.capabilities

    def make(self, wanted: str) -> Chosen:
        """Takes one of `ACTORS`."""
        name = self._fastest() if wanted == "auto" else wanted
        if obstacle := self._obstacle_to(name):
            fitting = [each for each in ACTORS[1:] if not self._obstacle_to(each)]
            raise ValueError(
                f"The {name!r} actor cannot run here, since {obstacle}. Use 'auto' or one of "
                f"{fitting}."
            )
        if name != "numpy" or self.conversions.need_tensorflow:
            forks.TENSORFLOW.check()
        if name == "taped":
            return self._in_python(name)
        with tf.init_scope():  # It hides the reading of weights from the caller's tape.
            return self._compiled() if name == "xla" else self._in_python(name)

    def _fastest(self) -> str:
        if isinstance(self.env.batch_core.backend, NativeGroup):
            cause = self._obstacle_to("xla")
            if not cause and self.began_in_python:
                cause = "its open episodes began on another actor, and would be lost"
            if not cause:
                return "xla"
            # A policy that cannot be traced has had its warning.
            if self._policy.trace is not None or not self._able.has_dist:
                self._policy.view.warn_once(
                    f"The collection is not compiled by XLA, and so is slower, since {cause}. To "
                    "silence this, name another actor with actor=."
                )
        return next(name for name in ACTORS[2:] if not self._obstacle_to(name))

    def _obstacle_to(self, name: str) -> str | None:
        if name == "numpy" and self._in_numpy is None:
            return (
                "it needs a built-in policy of dense layers, whose forward pass is not overridden"
            )
        if name in ("xla", "graph") and not self._able.has_dist:
            return "the policy has no get_dist"
        if name != "xla":
            return None
        if obstacle := world.obstacle(self.env, self.conversions, self.use_action_masks):
            return obstacle
        if self._policy.trace is None:
            return "the policy cannot be traced"
        fault = Compilations.of(self.env, self._step_in_graph()).fault
        return fault and f"XLA cannot run it: {fault}"

    @functools.cached_property
    def _in_numpy(self) -> Any:
        """A copy of the weights, which is made only if it is asked for."""
        if self._able.in_numpy is None:
            return None
        with tf.init_scope(), self._policy.in_place():
            return self._able.in_numpy()

    def _step_in_graph(self) -> steps.Step:
        step = steps.of(self._policy, self.deterministic)
        return steps.drawing(self._policy, self.deterministic) if step.gives_modes else step

    def _compiled(self) -> Chosen:
        step = self._step_in_graph()
        generator = None if step.head else self.shared_generator()
        actor = CompiledActor(self.env, self._policy, step, generator, self.audit.n_visits)
        self.audit.check_engine = actor.holds
        return Chosen("xla", "tensorflow", actor, "it is compiled with its environment")

    def _in_python(self, name: str) -> Chosen:
        policy, space = self._policy, self._policy.spec.action_space
        engine: Any
        head, gives_modes, engine_name = None, False, "tensorflow"
        if name == "numpy":
            (engine, head), engine_name = self._in_numpy, name
        elif not self._able.has_dist:
            engine = CallableEngine(policy)
        else:
            is_eager = name == "taped" or policy.trace is None
            step = steps.of(policy, self.deterministic, eager=is_eager)
            head, gives_modes = step.head, step.gives_modes
            if step.unknown_family and name != "taped":
                policy.view.warn_once(
                    f"The policy's distribution, a {step.unknown_family}, is sampled by "
                    "TensorFlow, which is slower, stays out of the workers, and gives other "
                    "episodes for another batch size. Its gradient is not affected."
                )
            with_name = (EagerEngine(policy, step), engine_name) if is_eager else self._traced(step)
            engine, engine_name = with_name
        convert = self.conversions.convert_action
        if head is None:
            sampler: Any = PolicySampler(space, self.shared_generator(), self._able.has_dist)
        else:
            sampler = HeadSampler(head, self.deterministic, gives_modes, self.keeps_time)
            convert = convert if head.stays_in(space) else CheckedConverter(space, convert)
        parts = self.conversions.featurize, engine, sampler, convert
        taping = TapingActor(*parts) if name == "taped" else None
        actor = taping or Actor(*parts, self.audit.n_visits if name == "graph" else 0)
        layers = Layers.of(self.env, self.use_action_masks)
        make_executor = functools.partial(PythonExecutor, layers, actor)
        stays_because = self._stays_because(engine_name)
        return Chosen(name, engine_name, make_executor, stays_because, taping, layers, actor)

    def _traced(self, step: steps.Step) -> tuple[Any, str]:
        """Returns the engine for a traced step, and its name."""
        policy = self._policy
        engine = None if step.head is None else traced_engines.on_onnx(policy, step)
        if isinstance(engine, str):
            policy.view.warn_once(
                "The policy acts on TensorFlow, which is slower and stays out of the workers, "
                f"because ONNX Runtime cannot run it: {engine}. Its gradient is not affected."
            )
        elif engine is not None:
            holds = functools.partial(traced_engines.onnx_holds, policy, step, engine)
            self.audit.check_engine = holds
            return engine, "onnxruntime"
        return traced_engines.GraphEngine(policy, step), "tensorflow"

    def _stays_because(self, engine: str) -> str | None:
        if engine == "tensorflow":
            return "it acts on TensorFlow: it is taped, or a warning has said why"
        if self.conversions.need_tensorflow:
            if isinstance(self.env.batch_core.backend, WorkerPool):
                self._policy.view.warn_once(
                    "The policy acts in this process, at the cost of a message to each worker at "
                    "each step, since the EnvSpec has conversions of its own. A Gymnasium wrapper "
                    "that does the same would run in the workers."
                )
            return "the EnvSpec has conversions of its own"
        staying = [type(x).__name__ for x in self.env.batch_wrappers if not x.runs_in_workers]
        return f"{staying[0]} does not run there" if staying else None
