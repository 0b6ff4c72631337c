"""What a run is, as it stood at its start. A resumed run is compared with it."""

import dataclasses
import json
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

from rollgrad._agents import agent as agents
from rollgrad._batches import description
from rollgrad._batches.backends import attributes
from rollgrad._runs import options, run_dials, run_folder
from rollgrad._runs.run_dials import Dials, Values
from rollgrad._support import seeding, value_texts
from rollgrad._tracing import variables
from rollgrad._tracing.protocols import inputs_of
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.learners import value_networks
from rollgrad.policies import JoinedCNN, PolicyLike, SmallCNN


@dataclasses.dataclass(frozen=True)
class Networks:
    """How the default networks of a run are built.

    Attributes:
        adapt_to_images: A CNN follows its space's scale and channels, and an image inside a Dict
            or Tuple gets one.
        critic_may_remember: The value network of a recurrent policy is recurrent too.
        value_activation: Of the value network's last hidden layer; with roles, a dict by role.
    """

    adapt_to_images: bool = True
    critic_may_remember: bool = True
    value_activation: Any = "tanh"

    def of_role(self, role: str) -> "Networks":
        by_role = self.value_activation
        own = by_role.get(role, "tanh") if isinstance(by_role, dict) else by_role
        return dataclasses.replace(self, value_activation=own)

    def give_to(self, learner: Any, spec: EnvSpec, seed: int) -> None:
        """Changes the networks of a learner that is yet to be built."""
        if not self.critic_may_remember and learner.value_network is None:
            learner.value_network = value_networks.make(
                spec, learner.policy, seed, joins_images=self.adapt_to_images, may_remember=False
            )
        for model in () if self.adapt_to_images else (learner.policy, learner.value_network):
            for layer in variables.layers_in(model):
                if isinstance(getattr(layer, "network", None), JoinedCNN):
                    layer.drop_network()
            for layer in variables.layers_in(model):
                if isinstance(layer, SmallCNN):
                    layer.stop_adapting()


@dataclasses.dataclass(frozen=True)
class RunTask:
    """What a run trains on, as texts.

    Attributes:
        n_slots: The size of the batch, if it is known.
        environments: Each kind of environment among the slots.
        around: The batch wrappers, the spec, the policy's inputs and wrappers, and any reference.
    """

    n_slots: int | None
    environments: list[description.Texts]
    around: description.Texts

    @classmethod
    def of(
        cls, env: BatchEnv, policy: PolicyLike, spec: EnvSpec, others: Mapping[str, str]
    ) -> Self:
        wrappers = env.batch_wrappers[::-1]
        around: description.Texts = {
            "batch wrappers": ", ".join(type(each).__name__ for each in wrappers) or "none",
            "env_spec": type(spec).__name__,
        }
        for name, wrapper in attributes.by_class_name(wrappers).items():
            around[f"{name}'s argument"] = wrapper.batch_arguments
        # The checkpoint has only the weights, so a policy must come with the same wrappers.
        held = agents.waiting(policy, spec)
        around["wrappers inside the policy"] = ", ".join(each.name for each in held) or "none"
        around["statistics inside the policy"] = value_texts.text_of([_numbers_of(x) for x in held])
        around["policy_inputs"] = ", ".join(sorted(map(str, inputs_of(policy) or ()))) or "all"
        return cls(len(env), env.batch_core.texts(), {**around, **others})

    @classmethod
    def of_team(cls, env: BatchEnv, by_role: Mapping[str, Self]) -> Self:
        """Joins those of the roles that are trained. The empty name stands for a single policy."""
        around = {
            f"{name} of {role}" if role else name: text
            for role, each in by_role.items()
            for name, text in each.around.items()
        }
        around["world_state"] = str(env.batch_layout.state_space is not None)
        if "" not in by_role:
            around["roles"] = value_texts.text_of(env.batch_core.seats)
        return cls(len(env), env.batch_core.texts(), around)

    def differences(self, now: Self) -> Iterator[tuple[str, str, str]]:
        """Yields the name and the two values of each part that differs."""
        for old, new in zip(self.environments, now.environments, strict=False):
            yield from description.differences(old, new)
        yield from description.differences(self.around, now.around)
        n_before, n_now = len(self.environments), len(now.environments)
        if self.n_slots == now.n_slots and n_before != n_now:
            yield "number of different environments", str(n_before), str(n_now)


def _numbers_of(part: Any) -> list[Any]:
    return [part.state or getattr(part.stage, "mean", None), part.signature]


@dataclasses.dataclass(frozen=True)
class RunDescription:
    """What a run is, in values that JSON can hold.

    Attributes:
        options: The trainer's, and the `seed`.
        learner: The name of its class; with roles, each role with that.
        dials: Those of the `policy` and of the `learner`, whose settings are among them.
        task: The environments, the wrappers and the spec.
        networks: What the learner and the policy were given unasked.
    """

    options: dict[str, Any]
    learner: str
    dials: dict[str, Values]
    task: RunTask
    networks: Networks

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        dials = {owner: dict(stored["dials"][owner]) for owner in stored["dials"]}
        task, networks = stored["task"], Networks(**stored["networks"])
        task = RunTask(task["n_slots"], list(map(dict, task["environments"])), dict(task["around"]))
        given = dict(stored["options"], seed=seeding.as_tuple(stored["options"]["seed"]))
        return cls(given, str(stored["learner"]), dials, task, networks)

    def check_resumes_as(
        self,
        now: Self,
        dials: Mapping[str, Dials],
        as_saved: Mapping[str, Values],
        folder: pathlib.Path,
        prefix: str,
    ) -> None:
        """Raises if this stored run would be resumed as something else.

        Args:
            now: The run that the caller asks for.
            dials: Those of its policies and learners.
            as_saved: Their values at the checkpoint.
            folder: Of the stored run.
            prefix: What errors put before the name of an option: `--` for a command.
        """
        for name, old, new in self._changed_settings(now, dials, as_saved):
            run_folder.refuse_to_resume(folder, prefix + name, old, new)
        for name, old, new in self.task.differences(now.task):
            raise ValueError(
                f"The run in {folder} cannot be resumed with another {name}: it has {old}, and "
                f"this call has {new}. Start a new run for another task."
            )

    def _changed_settings(
        self, now: Self, dials: Mapping[str, Dials], as_saved: Mapping[str, Values]
    ) -> Iterator[tuple[str, Any, Any]]:
        """Yields the name and the two values of each setting that differs, and may not."""
        if self.learner != now.learner:
            yield "learner", self.learner, now.learner
        if self.networks.value_activation != now.networks.value_activation:
            yield "value_activation", self.networks.value_activation, now.networks.value_activation
        # An option that came after the run has its default there.
        before = vars(options.Options()) | self.options
        free = {"algorithm", *(name for name, each in options.TABLE.items() if each.may_change)}
        for name, value in now.options.items():
            if name not in free and json.dumps(before.get(name)) != json.dumps(value):
                old, new = json.loads(json.dumps([before.get(name), value]))
                yield name, old, new
        for owner in (each for each in dials if each.rpartition("/")[2] == "learner"):
            at_start = self.dials[owner]
            turned = run_dials.turned(dials[owner].read(), at_start, as_saved[owner])
            for name in dials[owner].fixed_among(turned, at_start):
                yield name, at_start[name], turned[name]
