"""One policy of a run, with its learner: a single policy, or that of one role."""

import contextlib
import dataclasses
import numbers
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

from rollgrad._agents import agent as agents
from rollgrad._agents import statistics, whole
from rollgrad._files.files import PathLike
from rollgrad._records import remote_records
from rollgrad._runs import references
from rollgrad._runs.options import Options
from rollgrad._runs.run_description import Networks
from rollgrad._runs.run_state import LivePart
from rollgrad._runs.warm_starts import WarmStart
from rollgrad._spaces import spaces
from rollgrad._tracing import protocols
from rollgrad._tracing import variables as variable_utils
from rollgrad._tracing.view import PolicyView
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec, fitting_spec
from rollgrad.learners import Context, added_losses, descent, value_networks
from rollgrad.policies import PolicyLike
from rollgrad.training import _columns, _watchdog
from rollgrad.training._self_play import SelfPlay
from rollgrad.trajectory_collector import EpisodeBatch
from rollgrad.wrappers import Normalize


class Trainee:
    """Checks a policy against its batch, and makes its learner. `build` must follow.

    Args:
        env: The batch, or a role's view of it.
        policy: To be trained.
        spec: As the caller gave it.
        make_learner: Takes the policy, once that is built.
        init_from: What the policy starts from, if anything.
        resumed: Its folder in a run that is being resumed.

    Attributes:
        env: As given.
        policy: As given.
        spec: The one in use.
        learner: As made.
        reference: What the run keeps of the learner's.
        self_play: Its opponents, if it has that.
        value_activation: As that option was settled; `None` without a default value network.
    """

    def __init__(
        self,
        env: BatchEnv,
        policy: PolicyLike,
        spec: EnvSpec | None,
        make_learner: Callable[[PolicyLike], Any],
        init_from: str | None,
        resumed: pathlib.Path | None,
    ) -> None:
        self.env, self.policy, spec = env, policy, fitting_spec(env, spec)
        self._warm_start = _prepare_policy(policy, env, spec, init_from, resumed)
        self.spec = agents.spec_seen_by(policy, env, spec)
        PolicyView.through(policy, self.spec).prepare(self.spec)
        _check_trainable(policy)
        env.batch_core.check_has_raw_rewards()
        self.learner = make_learner(policy)
        self.reference = references.give_to(self.learner, env, self.spec, init_from, resumed)
        self.self_play: SelfPlay | None = None

    @property
    def value_network(self) -> Any:
        return getattr(self.learner, "value_network", None)

    def build(
        self, options: Options, stored: Networks | None, seed: int, *, names_discount: bool
    ) -> Networks:
        """Returns how the default networks were built, which for a stored run is as they began."""
        self._options = options
        _check_can_learn_from(self.learner, options, self.policy, self.spec)
        networks = self._build_learner(stored, seed)
        own_wrappers = self.env.batch_wrappers if self.env.batch_layout.role else ()
        self.live = LivePart(self.policy, self.learner, own_wrappers, self.self_play)
        self.variables = list(self.live.policy_variables.values())
        _watchdog.warn_of_idle_layers((self.policy, self.value_network))
        self._watchdog = _watchdog.Watchdog(self.env, self.policy, self.spec, options)
        _hand_on_discount(self.learner, self.env, is_named=names_discount, is_new=stored is None)
        return networks

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Lasts for the run. The policy gets any first weights, and follows the wrappers."""
        if self._warm_start is not None:
            self._warm_start.give_weights(self.policy, self.value_network, self.env)
        self._agent = whole.for_training(self.policy, self.env, self.spec)
        with self._agent.training(self.env, self.spec):
            self._has_noted_masks = not self._options.use_action_masks
            if self._has_noted_masks:
                self._agent.note_masks(agents.IGNORED)
            yield

    def check_none_added(self) -> None:
        known, policy = set(map(id, self.variables)), self.policy
        if added := [v for v in getattr(policy, "trainable_variables", ()) if id(v) not in known]:
            names = ", ".join(variable_utils.names(added, policy))
            raise ValueError(
                f"The policy gained {names} during the run, which the optimiser and the checkpoint "
                "do not know. Change the policy between calls of train."
            )

    def learn(self, batch: EpisodeBatch, context: Context) -> Any:
        """Takes the update, and returns what the learner gave."""
        self._watchdog.look_at(batch)
        return self.learner.update(batch, context)

    def judge(self, batch: EpisodeBatch, metrics: Any) -> tuple[dict[str, float], str | None]:
        """Returns the learner's metrics as numbers, and why its update is of no use, if so."""
        losses = _columns.of_learner(metrics, batch)
        judged = dict(losses)
        if descent.skips_overflows(getattr(self.learner, "optimizer", None)):
            judged.pop("gradient_norm", None)
        if not self._has_noted_masks:
            self._has_noted_masks = True
            are_given = remote_records.at_hand(batch.packed, "action_masks", 1) is not None
            if are_given and self._agent.masks != agents.IN_OBSERVATIONS:
                self._agent.note_masks(agents.GIVEN)
        return losses, self._watchdog.fault_of_update(batch, judged)

    def _build_learner(self, stored: Networks | None, seed: int) -> Networks:
        """Returns how the default networks were built, which for a stored run is as they began."""
        learner, networks = self.learner, stored or Networks()
        is_left_open = self.value_network is None
        if hasattr(learner, "value_network"):
            networks.give_to(learner, self.spec, seed)
        if hasattr(learner, "build"):
            learner.build(self.spec, seed)
        network, named = self.value_network, self._options.value_activation
        is_default = is_left_open and network is not None
        if is_default:
            earlier = stored or self._warm_start
            kept = earlier.value_activation if earlier else None
            wanted = getattr(learner, "wants_value_activation", "tanh")
            value_networks.set_activation(network, named or kept or wanted)
        # A lone CNN has no such layer, and counts as unchanged.
        activation = value_networks.activation_of(network) or "tanh"
        self.value_activation = activation if is_default else None
        if named not in (None, self.value_activation):
            raise ValueError(
                "value_activation is for the dense layers of a default value network that is yet "
                "to be made, and this run has none. Leave it out."
            )
        return dataclasses.replace(networks, value_activation=activation)


def _prepare_policy(
    policy: PolicyLike, env: BatchEnv, spec: EnvSpec, init_from: Any, resumed: PathLike | None
) -> WarmStart | None:
    """Gives the batch the statistics that the policy needs. Returns what is to give it weights."""
    if init_from is None:
        statistics.give_for_training(agents.of(policy), env, spec)
        return None
    source = WarmStart(init_from, resumed)
    source.give_surroundings(policy, env, spec)
    return None if resumed else source


def _check_trainable(policy: PolicyLike) -> None:
    if not protocols.capabilities_of(policy).has_dist:
        raise TypeError("train needs a policy with get_dist(features); see policies.Policy.")
    if not getattr(policy, "trainable_variables", None):
        raise ValueError(f"{type(policy).__name__} has no trainable_variables to train.")
    if protocols.is_deterministic(policy):
        raise ValueError(
            "A deterministic policy has no policy gradient. Call policy.set_deterministic(False)."
        )


def _check_can_learn_from(
    learner: Any, options: Options, policy: PolicyLike, spec: EnvSpec
) -> None:
    """Raises if the learner needs what the collections would lack."""
    if options.segment_steps and getattr(learner, "needs_whole_episodes", False):
        raise ValueError(
            "segment_steps cuts episodes, whose returns then need a value network. Use "
            'algorithm="a2c", "ppo" or "trpo", or baseline="value".'
        )
    if options.scoring != "workers":
        return
    # Fetching the observations in each iteration would be slower than scoring in the parent.
    example = spaces.example(spec.observation_space, 1)
    if getattr(learner, "needs_observations", not getattr(learner, "needs_tape", False)):
        cause = f"{type(learner).__name__} needs them in the parent, to score them or for values"
    elif added_losses.are_added(PolicyView.through(policy, spec).at(spec), example):
        cause = "the policy's layers add losses, which need them in the parent"
    else:
        return
    raise ValueError(
        f'scoring="workers" keeps the observations in the workers, but {cause}. Use '
        'scoring="parent"; or REINFORCE without a value network, a loss_fn, or a learner with '
        "needs_tape."
    )


def _hand_on_discount(learner: Any, env: BatchEnv, *, is_named: bool, is_new: bool) -> None:
    """Has each `Normalize` scale rewards for the returns that the learner learns from.

    Args:
        learner: Its attribute `discount` counts, if it has one.
        env: The batch.
        is_named: Whether the caller of `train` gave a discount.
        is_new: Whether the run is about to begin. A stored one goes on with any two discounts.
    """
    discount = getattr(learner, "discount", None)
    if not isinstance(discount, numbers.Real) or getattr(learner, "loss_fn", None) is not None:
        return
    is_chosen = is_named or discount != getattr(type(learner), "discount", None)
    for wrapper in env.batch_wrappers:
        if isinstance(wrapper, Normalize):
            wrapper.follow_discount(float(discount), must_agree=is_chosen and is_new)
