"""The training loop."""

import contextlib
import functools
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from rollgrad._core import extras, global_random, seeding
from rollgrad._core.errors import WeightsError
from rollgrad._core.files import PathLike
from rollgrad._core.seeding import Seed
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.evaluation import Evaluation, evaluate_policy, final_infos
from rollgrad.learners import Context, Learner, Sample, descent
from rollgrad.policies import PolicyLike, policy_files, protocols
from rollgrad.policies import variables as variable_utils
from rollgrad.training import (
    _columns,
    _evaluation_env,
    _learner_choice,
    _learner_state,
    _task,
    _watchdog,
    run_folder,
)
from rollgrad.training import options as options_module
from rollgrad.training._checkpoints import LiveState
from rollgrad.training._run import Run
from rollgrad.training._run_writer import RunWriter
from rollgrad.training.results import Progress, TrainingResult
from rollgrad.trajectory_collector import Collector, Trajectories
from rollgrad.trajectory_collector.trajectories import PackedTrajectories

# Added to (seed, iteration), which seeds the collection, for an iteration's other streams.
_MINIBATCHES, _EVALUATION, _VALUE_NETWORK, _SEGMENTS = range(4)


def train(
    env: BatchEnv,
    policy: PolicyLike,
    *,
    learner: Learner | None = None,
    loss_fn: Callable[[Trajectories], Any] | None = None,
    extra_loss: Callable[[Sample], Any] | None = None,
    seed: Seed = 0,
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

    After an error or Ctrl-C, the policy and the folder hold the latest whole iteration.

    Args:
        env: The batch.
        policy: Anything with `get_dist` and `trainable_variables`.
        learner: In place of an `algorithm` and its options: one of `learners`, or your own.
        loss_fn: Your own loss, in place of an `algorithm`: a function from what the collector
            returns to a scalar. It runs eagerly, under the collection's tape.
        extra_loss: For PPO: see `learners.PPO`.
        seed: Decides the episodes, the minibatches and the value network's first weights. The
            policy's first weights follow `keras.utils.set_random_seed`.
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
        **options: See `Options`. `clip` and `entropy_weight` may also be functions of the share
            of the run that is done.
    """
    if isinstance(optimizer, str):
        options, optimizer = {**options, "optimizer": optimizer}, None
    objects = {"loss_fn": loss_fn, "extra_loss": extra_loss}
    objects |= {"value_network": value_network, "optimizer": optimizer}
    resumes = out if resume else None
    trainer = Trainer(env, policy, seed, options, learner, objects, env_spec, eval_env, resumes)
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


class Trainer:
    """Checks its arguments when it is made, before any environment moves or any file changes."""

    def __init__(
        self,
        env: BatchEnv,
        policy: PolicyLike,
        seed: Seed,
        options: dict[str, Any],
        learner: Any = None,
        objects: Mapping[str, Any] | None = None,
        spec: EnvSpec | None = None,
        eval_env: BatchEnv | None = None,
        resumes: PathLike | None = None,
    ) -> None:
        """`objects` are those arguments of `train` that go to a learner and are no options."""
        objects = objects or dict.fromkeys(("loss_fn", "extra_loss", "value_network", "optimizer"))
        if learner is not None:
            _learner_choice.check_given(learner, policy, objects)
        if objects["optimizer"] is not None and {"learning_rate", "anneal"} & options.keys():
            raise ValueError("With an optimizer of your own, set the learning rate there.")
        own_loss = objects["loss_fn"] is not None
        names_discount = options.get("discount") is not None
        self._options = options = options_module.resolve(
            options, own_loss=own_loss, learner=learner
        )
        if options["tensorboard"]:
            extras.import_extra("tensorboard", "tensorboard")
        self._env, self._policy, self._seed = env, policy, seeding.as_tuple(seed)
        self._collector = self._make_collector(spec, learn=True)
        self._spec = self._collector.spec
        _check_trainable(policy)
        env.batch_core.check_has_raw_rewards()
        if eval_env is not None:
            if not options["eval_every"]:
                raise ValueError("eval_env is for evaluations: also pass eval_every.")
            _evaluation_env.check_fits(env, eval_env)
        elif options["eval_every"]:
            _evaluation_env.check_writes_no_file(env.batch_core)
        if options["eval_every"] and options["segment_steps"]:
            _evaluation_env.check_is_apart(env, eval_env)
        self._eval_env = eval_env
        (network_seed,) = seeding.reset_seeds((*self._seed, 0, _VALUE_NETWORK), [0])
        self._learner = (
            learner
            if learner is not None
            else _learner_choice.make(policy, self._spec, options, objects, network_seed, resumes)
        )
        if hasattr(self._learner, "build"):
            self._learner.build(self._spec, network_seed)
        if options["scoring"] == "workers":
            _learner_choice.check_needs_no_observations(self._learner, policy, self._spec)
        self._trained = variable_utils.trainable(policy)
        self._of_policy = list(getattr(policy, "variables", self._trained))
        variables = functools.partial(
            _learner_state.variables_by_owner, self._learner, self._of_policy
        )
        variables()  # It checks them.
        rate = _learner_state.rate_of(self._learner)
        if rate is not None and (learner is not None or objects["optimizer"] is not None):
            options["learning_rate"] = float(rate.numpy())
        _watchdog.warn_of_idle_layers((policy, self._value_network))
        self._watchdog = _watchdog.Watchdog(env, policy, self._spec, options)
        names = {"seed": self._seed, "learner": None if learner is None else type(learner).__name__}
        # A stored run goes on as it began, with two discounts too.
        is_new = resumes is None or not pathlib.Path(resumes, run_folder.CHECKPOINT).exists()
        _learner_choice.hand_on_discount(self._learner, env, is_named=names_discount, is_new=is_new)
        live = LiveState(variables, env, self._collector)
        self._run = Run(live, options | names, _task.describe(env, policy, self._spec))

    def check_can_be_saved(self) -> None:
        if isinstance(self._policy, keras.Model):
            policy_files.check_can_be_read_back(self._policy)
        elif self._options["snapshot_every"]:
            raise ValueError(
                "snapshot_every writes .keras files, so it needs a Keras policy. Subclass "
                "policies.Policy, or keep param_utils.get_flat_params(policy) in a callback."
            )

    def resume_from(self, folder: pathlib.Path) -> None:
        saved, rate = self._run.resume_from(folder, self._rehearse), self._options["learning_rate"]
        variable = _learner_state.rate_of(self._learner)
        # Otherwise the checkpoint's rate stays, which a callback may have changed.
        if saved and variable is not None and rate not in (None, saved.get("learning_rate")):
            variable.assign(rate)

    def run(
        self,
        claim: run_folder.Claim | None,
        callbacks: Sequence[Callable[[Progress], object]],
        show_progress: bool,
    ) -> TrainingResult:
        run, finish = self._run, getattr(self._learner, "finish", lambda: None)
        with contextlib.ExitStack() as stack:
            writer = eval_env = None
            if claim is not None:
                writer = RunWriter(
                    claim, self._policy, self._env, self._spec, self._options["max_steps"]
                )
                stack.callback(writer.close)
            if self._options["eval_every"]:
                eval_env = _evaluation_env.EvaluationEnv(self._env, self._eval_env)
                stack.callback(eval_env.close)
                if self._options["segment_steps"]:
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
        final_infos.note_flags(collected.batch, self._env.batch_core.flag_names)
        if eval_env and run.is_evaluation_due(collected.batch.n_steps):
            evaluation = self._evaluate(eval_env)
        metrics = run.record(collected, losses, evaluation)
        progress = Progress(run.iteration, metrics, collected, self._policy)
        votes_to_stop = [callback(progress) for callback in callbacks]
        run.commit(metrics)
        return any(votes_to_stop)

    def _collect_and_learn(self) -> tuple[PackedTrajectories, dict[str, float]]:
        run = self._run
        _check_none_added(self._policy, self._trained)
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

    def _make_collector(self, spec: EnvSpec | None, *, learn: bool) -> Collector:
        options = self._options
        return Collector(
            self._env,
            self._policy,
            spec,
            seed=(*self._seed, 0, _SEGMENTS),
            max_steps=options["max_steps"],
            info_keywords=options["info_keywords"],
            learn=learn,
            scoring=options["scoring"] or "parent",
        )

    def _collect(self, collector: Collector) -> Context:
        run, n_steps = self._run, self._options["segment_steps"]
        seed = (*self._seed, run.iteration)
        tape = tf.GradientTape() if getattr(self._learner, "needs_tape", False) else None
        with tape or contextlib.nullcontext():
            collected = (
                collector.packed_segments(n_steps)
                if n_steps
                else collector.packed_episodes(run.n_trajectories(), seed=seed)
            )
        generator = seeding.collection_generator((*seed, _MINIBATCHES))
        return Context(run.iteration, run.share_done(), generator, collected, tape)

    def _rehearse(self) -> None:
        with variable_utils.restoring(self._of_policy):
            context: Any = self._collect(self._make_collector(self._spec, learn=False))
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
                    self._options["eval_episodes"],
                    deterministic=self._options["eval_deterministic"],
                    seed=(*self._seed, self._run.iteration, _EVALUATION),
                    max_steps=self._options["max_steps"],
                    env_spec=self._spec,
                    info_keywords=self._options["info_keywords"],
                )
            except WeightsError as error:
                self._run.diverged(_first_sentence(error))


def _check_trainable(policy: PolicyLike) -> None:
    if not protocols.capabilities_of(policy).has_dist:
        raise TypeError("train needs a policy with get_dist(features); see policies.Policy.")
    if not getattr(policy, "trainable_variables", None):
        raise ValueError(f"{type(policy).__name__} has no trainable_variables to train.")
    if protocols.is_deterministic(policy):
        raise ValueError(
            "A deterministic policy has no policy gradient. Call policy.set_deterministic(False)."
        )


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
