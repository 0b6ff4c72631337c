"""The training loop."""

import contextlib
import dataclasses
import functools
import inspect
import numbers
import os
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from rollgrad._acting.grouping import Grouping
from rollgrad._agents import agent as agents
from rollgrad._agents import statistics, whole
from rollgrad._batches.backends import time_limits
from rollgrad._files.files import PathLike
from rollgrad._records import remote_records
from rollgrad._runs import learner_choice, migrations, policy_files, references, run_folder
from rollgrad._runs import options as options_module
from rollgrad._runs.checkpoints import Checkpoint
from rollgrad._runs.run_description import Networks, RunDescription, RunTask
from rollgrad._runs.run_state import LiveRun
from rollgrad._runs.warm_starts import WarmStart
from rollgrad._spaces import spaces
from rollgrad._support import checks, extras, global_random, seeding
from rollgrad._support.errors import WeightsError
from rollgrad._support.seeding import Seed
from rollgrad._tracing import protocols
from rollgrad._tracing import variables as variable_utils
from rollgrad._tracing.view import PolicyView
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec, fitting_spec
from rollgrad.evaluation import Evaluation, evaluate_policy, final_infos
from rollgrad.learners import Context, Learner, Sample, added_losses, descent, value_networks
from rollgrad.policies import PolicyLike
from rollgrad.training import _columns, _evaluation_env, _watchdog
from rollgrad.training._run import Run
from rollgrad.training._run_writer import RunWriter
from rollgrad.training.results import Progress, TrainingResult
from rollgrad.trajectory_collector import Collector, EpisodeBatch, PackedTrajectories, Trajectories
from rollgrad.wrappers import Normalize

# Added to (seed, iteration), which seeds the collection, for an iteration's other streams.
_MINIBATCHES, _EVALUATION, _VALUE_NETWORK, _SEGMENTS = range(4)


def train(
    env: BatchEnv,
    policy: PolicyLike,
    *,
    learner: Learner | type | str | None = None,
    loss_fn: Callable[[Trajectories], Any] | None = None,
    extra_loss: Callable[[Sample], Any] | None = None,
    seed: Seed | None = None,
    init_from: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callable[[Progress], object]] = (),
    env_spec: EnvSpec | None = None,
    value_network: Any = None,
    optimizer: Any = None,
    eval_env: BatchEnv | None = None,
    show_progress: bool = True,
    **options: Any,
) -> TrainingResult:
    """Trains a policy in place: collect, update, evaluate, record.

    After an error, Ctrl-C or SIGTERM, the policy and the folder hold the latest whole iteration.

    Args:
        env: The batch.
        policy: Anything with `get_dist` and `trainable_variables`.
        learner: In place of an `algorithm`: one of `learners`, or your own. Or its class, or
            `"module:Class"`, whose dataclass fields are then options.
        loss_fn: Your own loss, in place of an `algorithm`: a function from what the collector
            returns to a scalar. It runs eagerly, under the collection's tape.
        extra_loss: For PPO: see `learners.PPO`.
        seed: Decides the episodes, the minibatches and the value network's first weights. The
            policy's first weights follow `keras.utils.set_random_seed`. Without it, a resumed run
            keeps its own, and a new one draws a seed as an unseeded collection does.
        init_from: A run's folder, a snapshot or a policy's file, for a task with the same shapes.
            The policy takes its weights, the batch its statistics, and the learner a run's value
            network. The policy itself applies any of that one's wrappers which the batch lacks.
        out: A folder for the metrics, the checkpoint, the policy and the learning curve.
        resume: Go on from the checkpoint in `out`, or start if there is no run there yet.
        overwrite: Replace the run in `out`, once the first iteration is done. Other files there
            are kept.
        callbacks: Called after each iteration. One that returns true stops the run.
        env_spec: Converts observations, actions and rewards; `EnvSpec(env)` by default.
        value_network: For an algorithm that has one: see `learners.Critic`.
        optimizer: `"adam"`, `"sgd"` or `"rmsprop"`; or a Keras optimiser, in place of that,
            `learning_rate` and `anneal`.
        eval_env: The environments to evaluate in, under `env`'s batch wrappers. By default a second
            batch is made as `env` was.
        show_progress: Draw a progress bar.
        **options: The fields of `Options`, and those of the learner's class, such as
            `learners.PPO`. A `Schedule` also takes `final_NAME`, for a straight line.
    """
    options |= {"loss_fn": loss_fn, "extra_loss": extra_loss}
    options |= {"value_network": value_network, "optimizer": optimizer}
    options["init_from"] = None if init_from is None else os.fspath(init_from)
    if out is not None:
        run_folder.check(out, resume=resume, overwrite=overwrite)
    trainer = Trainer(
        env,
        policy,
        options,
        learner=learner,
        seed=seed,
        spec=env_spec,
        eval_env=eval_env,
        resumes=out if resume else None,
    )
    if not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, got {callbacks!r}.")
    if out is None:
        if resume or overwrite or options.get("snapshot_every"):
            raise ValueError("resume, overwrite and snapshot_every need out, the run's folder.")
        return trainer.run(None, callbacks, show_progress)
    trainer.check_can_be_saved()
    with run_folder.claim(out, resume=resume, overwrite=overwrite) as claim:
        trainer.resume_from(claim.folder)
        return trainer.run(claim, callbacks, show_progress)


# No field of a learner's class may be named as these are. `train` passes the others on to it.
_OWN_NAMES = {*options_module.TABLE, *inspect.signature(train).parameters} - {
    *("loss_fn", "extra_loss", "value_network", "optimizer", "options")
}


class Trainer:
    """One run of `train`. It checks its arguments before any environment or file changes.

    Attributes:
        options: The trainer's own, with every default filled in.
        value_activation: As that option was settled; `None` without a default value network.
    """

    def __init__(
        self,
        env: BatchEnv,
        policy: PolicyLike,
        given: Mapping[str, Any],
        *,
        learner: Any = None,
        seed: Seed | None = None,
        spec: EnvSpec | None = None,
        eval_env: BatchEnv | None = None,
        resumes: PathLike | None = None,
    ) -> None:
        """`given` has the options of the trainer and of its learner. `None` is the default."""
        chosen = None
        if isinstance(learner, type | str | None):
            chosen = learner_choice.find(given.get("algorithm"), learner)
            chosen.check_names(_OWN_NAMES)
            chosen.check(given)
        else:
            learner_choice.check_ready_made(learner, policy, given)
        stored = _stored_description(resumes)
        given = migrations.with_old_defaults(given, stored.options if stored else {})
        if given.get("init_from") is None and stored:
            given = {**given, "init_from": stored.options.get("init_from")}
        options = options_module.resolve(given)
        if options.tensorboard:
            extras.import_extra("tensorboard", "tensorboard")
        if seed is None and stored is not None:
            seed = stored.options["seed"]
        if not isinstance(env, BatchEnv):
            raise TypeError(f"env must be a BatchEnv, got {env!r}. Pass BatchEnv([env]).")
        self._env, self._policy, self._seed = env, policy, env.batch_core.seeds.resolve(seed)
        self._given_eval_env = eval_env
        if eval_env is not None:
            if not options.eval_every:
                raise ValueError("eval_env is for evaluations: also pass eval_every.")
            _evaluation_env.check_fits(env, eval_env)
        elif options.eval_every:
            _evaluation_env.check_writes_no_file(env.batch_core)
        resumed = resumes if stored else None
        self._warm_start = _prepare_policy(policy, env, spec, options, resumed)
        # This builds the policy for the learner, which then says what the collections need.
        self._spec = Collector(env, policy, spec).spec
        _check_trainable(policy)
        env.batch_core.check_has_raw_rewards()
        (network_seed,) = seeding.reset_seeds((*self._seed, 0, _VALUE_NETWORK), [0])
        self._learner = learner if chosen is None else chosen.make(policy, given)
        self.options = options = self._with_size(_with_groups(options, self._learner))
        if options.eval_every and options.segment_steps:
            _evaluation_env.check_is_apart(env, eval_env)
        self._reference = references.give_to(
            self._learner, env, self._spec, options.init_from, resumed
        )
        self._collector = self._make_collector(learn=True)
        _check_can_learn_from(self._learner, options, policy, self._spec)
        networks = self._build_learner(stored.networks if stored else None, network_seed)
        live = LiveRun(self._collector, self._learner)
        self._of_policy = list(live.policy_variables.values())
        _watchdog.warn_of_idle_layers((policy, self._value_network))
        self._watchdog = _watchdog.Watchdog(env, policy, self._spec, options)
        is_named = given.get("discount") is not None
        _hand_on_discount(self._learner, env, is_named=is_named, is_new=stored is None)
        description = RunDescription(
            options=vars(options) | {"seed": self._seed},
            learner=type(self._learner).__name__,
            dials={owner: each.read() for owner, each in live.dials.items()},
            task=RunTask.of(env, policy, self._spec, self._reference.texts),
            networks=networks,
        )
        self._run = Run(live, options, description)

    def _build_learner(self, stored: Networks | None, seed: int) -> Networks:
        """Returns how the default networks were built, which for a stored run is as they began."""
        learner, networks = self._learner, stored or Networks()
        is_left_open = self._value_network is None
        if hasattr(learner, "value_network"):
            networks.give_to(learner, self._spec, seed)
        if hasattr(learner, "build"):
            learner.build(self._spec, seed)
        network, named = self._value_network, self.options.value_activation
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

    def _with_size(self, options: options_module.Options) -> options_module.Options:
        env, learner = self._env, self._learner

        def can_cut() -> bool:
            if getattr(learner, "needs_whole_episodes", False):
                return False
            return not options.eval_every or self._eval_env.is_apart

        layout = env.batch_layout
        options = options_module.with_default_size(options, learner, layout, can_cut)
        Grouping.checked(layout, options.n_trajectories or 0, options.group_size, None)
        return options

    @functools.cached_property
    def _eval_env(self) -> _evaluation_env.EvaluationEnv:
        return _evaluation_env.EvaluationEnv(self._env, self._given_eval_env)

    def check_can_be_saved(self) -> None:
        if isinstance(self._policy, keras.Model):
            policy_files.check_can_be_read_back(self._policy)
        elif self.options.snapshot_every:
            raise ValueError(
                "snapshot_every writes .keras files, so it needs a Keras policy. Subclass "
                "policies.Policy, or keep param_utils.get_flat_params(policy) in a callback."
            )

    def resume_from(self, folder: pathlib.Path, *, as_flags: bool = False) -> None:
        """Goes on from any checkpoint there. With `as_flags`, errors name options as flags."""
        self._run.resume_from(folder, self._rehearse, "--" if as_flags else "")

    def run(
        self,
        claim: run_folder.Claim | None,
        callbacks: Sequence[Callable[[Progress], object]],
        show_progress: bool,
    ) -> TrainingResult:
        run, finish = self._run, getattr(self._learner, "finish", lambda: None)
        with contextlib.ExitStack() as stack:
            writer = eval_env = None
            stack.callback(self._env.batch_core.give_up_segments)
            if self._warm_start is not None:
                self._warm_start.give_weights(self._policy, self._value_network, self._env)
            self._agent = whole.for_training(self._policy, self._env, self._spec)
            stack.enter_context(self._agent.training(self._env, self._spec))
            self._has_noted_masks = not self.options.use_action_masks
            if self._has_noted_masks:
                self._agent.note_masks(agents.IGNORED)
            if claim is not None:
                writer = RunWriter(
                    claim,
                    self._policy,
                    self._env,
                    self._spec,
                    self.options.max_steps,
                    self._reference.file,
                )
                stack.callback(writer.close)
            if self.options.eval_every:
                eval_env = self._eval_env
                stack.callback(eval_env.close)
                if self.options.segment_steps:
                    _evaluation_env.check_is_apart(self._env, eval_env.up_to_date())
            with run.running(writer, show_progress, finish):
                while not run.is_finished and not self._iterate(eval_env, callbacks):
                    pass
        return TrainingResult(self._policy, self._value_network, run.metrics)

    def _iterate(
        self,
        eval_env: _evaluation_env.EvaluationEnv | None,
        callbacks: Sequence[Callable[[Progress], object]],
    ) -> bool:
        """Returns whether a callback asks to stop. The record is freed before the next is made."""
        run, evaluation = self._run, None
        collected, losses = self._collect_and_learn()
        if not self._has_noted_masks:
            self._note_masks(collected.batch)
        final_infos.note_flags(collected.batch, self._env.batch_core.flag_names)
        if eval_env and run.is_evaluation_due(collected.batch.n_steps):
            evaluation = self._evaluate(eval_env)
        metrics = run.record(collected, losses, evaluation)
        progress = Progress(run.iteration, metrics, collected, self._policy)
        votes_to_stop = [callback(progress) for callback in callbacks]
        run.commit(metrics)
        return any(votes_to_stop)

    def _note_masks(self, batch: EpisodeBatch) -> None:
        self._has_noted_masks = True
        are_given = remote_records.at_hand(batch.packed, "action_masks", 1) is not None
        if are_given and self._agent.masks != agents.IN_OBSERVATIONS:
            self._agent.note_masks(agents.GIVEN)

    def _collect_and_learn(self) -> tuple[PackedTrajectories, dict[str, float]]:
        run = self._run
        _check_none_added(self._policy, self._of_policy)
        try:
            context = self._collect(self._collector)
            collected: Any = context.collected
            self._watchdog.look_at(collected.batch)
            metrics = self._learner.update(collected.batch, context)
        except WeightsError as error:
            # The weights passed their check after the update, but fail in these episodes.
            if run.go_back():
                run.diverged(_first_sentence(error))
            raise
        losses = _columns.of_learner(metrics, collected.batch)
        judged = dict(losses)
        if descent.skips_overflows(getattr(self._learner, "optimizer", None)):
            judged.pop("gradient_norm", None)
        if fault := self._watchdog.fault_of_update(collected.batch, judged):
            run.diverged(fault)
        return collected, losses

    def _make_collector(self, *, learn: bool) -> Collector:
        options = self.options
        return Collector(
            self._env,
            self._policy,
            self._spec,
            seed=(*self._seed, 0, _SEGMENTS),
            max_steps=options.max_steps or time_limits.FOR_RUNS,
            info_keywords=options.info_keywords,
            step_infos=getattr(self._learner, "step_infos", ()),
            keep_unnormalized=self._reference.is_used,
            actor=options.actor,
            use_action_masks=options.use_action_masks,
            drift_tolerance=options.drift_tolerance,
            learn=learn,
            scoring=options.scoring or "parent",
        )

    def _collect(self, collector: Collector) -> Context:
        run, n_steps = self._run, self.options.segment_steps
        seed = (*self._seed, run.iteration)
        tape = tf.GradientTape() if getattr(self._learner, "needs_tape", False) else None
        with tape or contextlib.nullcontext():
            collected = (
                collector.packed_segments(n_steps)
                if n_steps
                else collector.packed_episodes(
                    run.n_trajectories(), seed=seed, group_size=self.options.group_size
                )
            )
        generator = seeding.collection_generator((*seed, _MINIBATCHES))
        return Context(run.iteration, run.share_done(), generator, collected, tape)

    def _rehearse(self) -> None:
        with variable_utils.restoring(self._of_policy):
            context: Any = self._collect(self._make_collector(learn=False))
            self._learner.update(context.collected.batch, context)

    @property
    def _value_network(self) -> Any:
        return getattr(self._learner, "value_network", None)

    def _evaluate(self, eval_env: _evaluation_env.EvaluationEnv) -> Evaluation:
        eval_env.check_before_use()
        # Training goes on as it would have without, even in environments that share a generator.
        with global_random.left_as_found():
            try:
                return evaluate_policy(
                    self._policy,
                    eval_env.up_to_date(),
                    self.options.eval_episodes,
                    deterministic=self.options.eval_deterministic,
                    seed=(*self._seed, self._run.iteration, _EVALUATION),
                    max_steps=self.options.max_steps,
                    env_spec=self._spec,
                    actor=self.options.actor,
                    use_action_masks=self.options.use_action_masks,
                    info_keywords=self.options.info_keywords,
                )
            except WeightsError as error:
                self._run.diverged(_first_sentence(error))


def _prepare_policy(
    policy: PolicyLike,
    env: BatchEnv,
    spec: EnvSpec | None,
    options: options_module.Options,
    resumed: PathLike | None,
) -> WarmStart | None:
    """Gives the batch the statistics that the policy needs. Returns what is to give it weights."""
    spec = fitting_spec(env, spec)
    if options.init_from is None:
        statistics.give_for_training(agents.of(policy), env, spec)
        return None
    source = WarmStart(options.init_from, resumed)
    source.give_surroundings(policy, env, spec)
    return None if resumed else source


def _with_groups(options: options_module.Options, learner: Any) -> options_module.Options:
    """Returns the options with any `group_size` that the learner declares."""
    if (declared := getattr(learner, learner_choice.GROUP_SIZE, None)) is None:
        return options
    if options.group_size not in (None, declared):
        raise ValueError(
            f"group_size is {options.group_size}, but this {type(learner).__name__} has "
            f"{declared}. Leave it out."
        )
    return dataclasses.replace(options, group_size=checks.check_count("group_size", declared))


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
    learner: Any, options: options_module.Options, policy: PolicyLike, spec: EnvSpec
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


def _stored_description(folder: PathLike | None) -> RunDescription | None:
    path = None if folder is None else pathlib.Path(folder, run_folder.CHECKPOINT)
    return Checkpoint.read(path).description if path and path.exists() else None


def _check_none_added(policy: PolicyLike, trained: Sequence[Any]) -> None:
    known = set(map(id, trained))
    if added := [v for v in getattr(policy, "trainable_variables", ()) if id(v) not in known]:
        names = ", ".join(variable_utils.names(added, policy))
        raise ValueError(
            f"The policy gained {names} during the run, which the optimiser and the checkpoint "
            "do not know. Change the policy between calls of train."
        )


def _first_sentence(error: Exception) -> str:
    """Returns the cause without its cure, and without what a worker put around it."""
    cause = re.sub(r"^\w+Error: ", "", str(error)).split(". ")[0]
    return cause[0].lower() + cause[1:]
