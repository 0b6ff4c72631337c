"""What a run is, as it stood at its start. A resumed run is compared with it."""

import dataclasses
import json
import pathlib
from typing import Any, NoReturn, Self

from rollgrad._runs import options, run_dials, run_task
from rollgrad._runs.run_dials import Dials, Values
from rollgrad._tracing import variables
from rollgrad.env_spec import EnvSpec
from rollgrad.learners import value_networks
from rollgrad.policies import JoinedCNN, SmallCNN


@dataclasses.dataclass(frozen=True)
class Networks:
    """How the default networks of a run are built.

    Attributes:
        adapt_to_images: A CNN follows its space's scale and channels, and an image inside a Dict
            or Tuple gets one.
        critic_may_remember: The value network of a recurrent policy is recurrent too.
    """

    adapt_to_images: bool = True
    critic_may_remember: bool = True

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
class RunDescription:
    """All of it can be written as JSON.

    Attributes:
        options: The trainer's, and the `seed`.
        learner: The name of its class.
        dials: Those of the `policy` and of the `learner`, whose settings are among them.
        task: The environments, the wrappers and the spec.
        networks: What the learner and the policy were given unasked.
    """

    options: dict[str, Any]
    learner: str
    dials: dict[str, Values]
    task: run_task.Task
    networks: Networks = dataclasses.field(default_factory=Networks)

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        dials = {owner: dict(stored["dials"][owner]) for owner in ("policy", "learner")}
        task, networks = run_task.as_read(stored["task"]), Networks(**stored["networks"])
        return cls(dict(stored["options"]), str(stored["learner"]), dials, task, networks)


@dataclasses.dataclass(frozen=True)
class ResumeCheck:
    """Refuses to resume a stored run as something else.

    Attributes:
        folder: Of the run.
        stored: Its description.
        prefix: What errors put before the name of an option: `--` for a command.
    """

    folder: pathlib.Path
    stored: RunDescription
    prefix: str = ""

    def check_options(self, now: RunDescription) -> None:
        if self.stored.learner != now.learner:
            self._refuse("learner", self.stored.learner, now.learner)
        # An option that came after the run has its default there.
        before = vars(options.Options()) | self.stored.options
        free = {"algorithm", *(name for name, each in options.TABLE.items() if each.may_change)}
        for name, value in now.options.items():
            if name not in free and json.dumps(before.get(name)) != json.dumps(value):
                self._refuse(name, before.get(name), json.loads(json.dumps(value)))

    def check_settings(self, dials: Dials, as_saved: Values) -> None:
        """Takes the learner's, and their values at the checkpoint."""
        at_start = self.stored.dials["learner"]
        turned = run_dials.turned(dials.read(), at_start, as_saved)
        for name in dials.fixed_among(turned, at_start):
            self._refuse(name, at_start[name], turned[name])

    def _refuse(self, name: str, before: Any, now: Any) -> NoReturn:
        raise ValueError(
            f"The run in {self.folder} has {self.prefix}{name}={before}, so it cannot be resumed "
            f"with {self.prefix}{name}={now}. Start a new run for other settings."
        )
