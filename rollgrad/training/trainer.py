"""The training loop."""

import contextlib
import dataclasses
import functools
import inspect
import os
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from rollgrad._acting.grouping import Grouping
from rollgrad._batches.backends import time_limits
from rollgrad._files.files import PathLike
from rollgrad._runs import learner_choice, migrations, policy_files, run_folder
from rollgrad._runs import options as options_module
from rollgrad._runs.checkpoints import Checkpoint
from rollgrad._runs.run_description import Networks, RunDescription, RunTask
from rollgrad._runs.run_state import LiveRun
from rollgrad._support import checks, extras, global_random, seeding
from rollgrad._support.errors import WeightsError, naming_role
from rollgrad._support.seeding import Seed
from rollgrad._tracing import variables as variable_utils
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.evaluation import evaluate_policy, final_infos
from rollgrad.learners import Context, Learner, Sample
from rollgrad.policies import PolicyLike
from rollgrad.training import _evaluation_env
from rollgrad.training._run import Run
from rollgrad.training._run_writer import RunWriter
from rollgrad.training._team import SINGLE, LearnerPlan, RunTeam, firsts_of
from rollgrad.training.results import Progress, TrainingResult
from rollgrad.trajectory_collector import Collector, PackedTrajectories, Trajectories

# Added to (seed, iteration), which seeds the collection, for an iteration's other streams.
_MINIBATCHES, _EVALUATION, _VALUE_NETWORK, _SEGMENTS, _OPPONENTS = range(5)


def train(
    env: BatchEnv,
    policy: PolicyLike | Mapping[str, Any],
    *,
    learner: Learner | type | str | Mapping[str, Any] | None = None,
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
        policy: Anything with `get_dist` and `trainable_variables`. For a multi-agent batch, it may
            be a dict with one, or with a pool, for each role. `n_trajectories` then counts worlds.
        learner: In place of an `algorithm`: one of `learners`, or your own. Or its class, or
            `"module:Class"`, whose dataclass fields are then options. Or a dict of those by role;
            a role that is left out stays fixed.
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
    """

    def __init__(
        self,
        env: BatchEnv,
        policy: Any,
        given: Mapping[str, Any],
        *,
        learner: Any = None,
        seed: Seed | None = None,
        spec: EnvSpec | None = None,
        eval_env: BatchEnv | None = None,
        resumes: PathLike | None = None,
    ) -> None:
        """`given` has the options of the trainer and of its learner. `None` is the default."""
        plan = LearnerPlan(policy, learner, given, _OWN_NAMES)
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
        resumed = pathlib.Path(resumes) if stored and resumes is not None else None
        self._team = RunTeam(env, policy, spec, plan, options, resumed)
        self._trainees = self._team.trainees
        self.options = options = self._with_size(options)
        if options.eval_every and options.segment_steps:
            _evaluation_env.check_is_apart(env, eval_env)
        self._collector = self._make_collector()
        networks = self._build(stored, names_discount=given.get("discount") is not None)
        live = LiveRun(self._collector, {name: x.live for name, x in self._trainees.items()})
        tasks = {
            name: RunTask.of(each.env, each.policy, each.spec, each.reference.texts)
            for name, each in self._trainees.items()
        }
        kinds = (
            f"{name}: " * bool(name) + type(x.learner).__name__
            for name, x in self._trainees.items()
        )
        description = RunDescription(
            options=vars(options) | {"seed": self._seed},
            learner=", ".join(kinds),
            dials={owner: each.read() for owner, each in live.dials.items()},
            task=RunTask.of_team(env, tasks),
            networks=networks,
        )
        self._run = Run(live, options, description)

    @property
    def value_activation(self) -> str | None:
        """As that option was settled; `None` without a default value network."""
        return next(iter(self._trainees.values())).value_activation

    def _build(self, stored: RunDescription | None, *, names_discount: bool) -> Networks:
        seeds = seeding.reset_seeds((*self._seed, 0, _VALUE_NETWORK), range(len(self._trainees)))
        built = {}
        for (name, each), seed in zip(self._trainees.items(), seeds, strict=True):
            earlier = stored.networks.of_role(name) if stored else None
            with naming_role(name):
                built[name] = each.build(self.options, earlier, seed, names_discount=names_discount)
        by_role = {name: each.value_activation for name, each in built.items()}
        return built.get(SINGLE) or Networks(value_activation=by_role)

    def _with_size(self, options: options_module.Options) -> options_module.Options:
        """The learners must agree on the groups. The first has its say on the rest."""
        learners = [each.learner for each in self._trainees.values()]
        counts_worlds = self._team.counts_worlds
        options = functools.reduce(_with_groups, learners, options)

        def can_cut() -> bool:
            if any(getattr(each, "needs_whole_episodes", False) for each in learners):
                return False
            return not options.eval_every or self._eval_env.is_apart

        layout = self._env.batch_layout
        options = options_module.with_default_size(
            options, learners[0], layout, can_cut, counts_worlds=counts_worlds
        )
        count = (options.n_trajectories or 0) * (layout.world_size if counts_worlds else 1)
        Grouping.checked(layout, count, options.group_size, None, counts_worlds=counts_worlds)
        return options

    @functools.cached_property
    def _eval_env(self) -> _evaluation_env.EvaluationEnv:
        return _evaluation_env.EvaluationEnv(self._env, self._given_eval_env)

    def check_can_be_saved(self) -> None:
        trained = [each.policy for each in self._trainees.values()]
        for policy in firsts_of(self._policy).values():
            if isinstance(policy, keras.Model):
                policy_files.check_can_be_read_back(policy)
        if self.options.snapshot_every and not all(isinstance(x, keras.Model) for x in trained):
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
        run = self._run
        with contextlib.ExitStack() as stack:
            writer = eval_env = None
            stack.callback(self._env.batch_core.give_up_segments)
            for trainee in self._trainees.values():
                stack.enter_context(trainee.training())
            if claim is not None:
                writer = RunWriter(claim, self._env, self._team.writers(self.options.max_steps))
                stack.callback(writer.close)
            if self.options.eval_every:
                eval_env = self._eval_env
                stack.callback(eval_env.close)
                if self.options.segment_steps:
                    _evaluation_env.check_is_apart(self._env, eval_env.up_to_date())
            with run.running(writer, show_progress, self._finish):
                while not run.is_finished and not self._iterate(eval_env, callbacks):
                    pass
        networks = {name: each.value_network for name, each in self._trainees.items()}
        return TrainingResult(self._policy, self._team.as_given(networks), run.metrics)

    def _finish(self) -> None:
        for each in self._trainees.values():
            getattr(each.learner, "finish", lambda: None)()

    def _iterate(
        self,
        eval_env: _evaluation_env.EvaluationEnv | None,
        callbacks: Sequence[Callable[[Progress], object]],
    ) -> bool:
        """Returns whether a callback asks to stop. The record is freed before the next is made."""
        run, team = self._run, self._team
        collected, losses = self._collect_and_learn()
        for each in collected.values():
            final_infos.note_flags(each.batch, self._env.batch_core.flag_names)
        n_steps, evaluations = sum(each.batch.n_steps for each in collected.values()), {}
        if eval_env and run.is_evaluation_due(n_steps):
            evaluations = team.of_evaluation(self._evaluate(eval_env))
        metrics = run.record(collected, losses, evaluations, counts_worlds=team.counts_worlds)
        progress = Progress(run.iteration, metrics, team.as_given(collected), self._policy)
        votes_to_stop = [callback(progress) for callback in callbacks]
        run.commit(metrics)
        return any(votes_to_stop)

    def _collect_and_learn(self) -> tuple[dict[str, PackedTrajectories], dict[str, Any]]:
        run, trainees = self._run, self._trainees
        for each in trainees.values():
            each.check_none_added()
        if opponents := [each.self_play for each in trainees.values() if each.self_play]:
            generator = seeding.collection_generator((*self._seed, run.iteration, _OPPONENTS))
            for own in opponents:
                own.begin(run.iteration, generator)
        try:
            contexts = self._collect(self._collector)
            collected: dict[str, Any] = {name: x.collected for name, x in contexts.items()}
            metrics = {x: trainees[x].learn(collected[x].batch, contexts[x]) for x in contexts}
        except WeightsError as error:
            # The weights passed their check after the update, but fail in these episodes.
            if run.go_back():
                run.diverged(_first_sentence(error))
            raise
        losses = {}
        for name in contexts:
            losses[name], fault = trainees[name].judge(collected[name].batch, metrics[name])
            if fault:
                run.diverged(f"for the role {name!r}, {fault}" if name else fault)
        return collected, losses

    def _make_collector(self, **changes: Any) -> Collector:
        options = self.options
        return Collector(
            self._env,
            seed=(*self._seed, 0, _SEGMENTS),
            max_steps=options.max_steps or time_limits.FOR_RUNS,
            info_keywords=options.info_keywords,
            keep_unnormalized=any(each.reference.is_used for each in self._trainees.values()),
            actor=options.actor,
            use_action_masks=options.use_action_masks,
            drift_tolerance=options.drift_tolerance,
            scoring=options.scoring or "parent",
            **self._team.for_collector() | changes,
        )

    def _collect(self, collector: Collector) -> dict[str, Context]:
        """Returns the context of each trainee that has had a turn."""
        run, n_steps = self._run, self.options.segment_steps
        seed = (*self._seed, run.iteration)
        n_tapes = sum(getattr(x.learner, "needs_tape", False) for x in self._trainees.values())
        tape = tf.GradientTape(persistent=n_tapes > 1) if n_tapes else None
        with tape or contextlib.nullcontext():
            if n_steps:
                results = collector.packed_segments(n_steps)
            else:
                count = run.n_trajectories(counts_worlds=self._team.counts_worlds)
                results = collector.packed_episodes(
                    count, seed=seed, group_size=self.options.group_size
                )
        generator = seeding.collection_generator((*seed, _MINIBATCHES))
        return {
            name: Context(run.iteration, run.share_done(), generator, collected, tape)
            for name, collected in self._team.of_collection(results).items()
        }

    def _rehearse(self) -> None:
        with variable_utils.restoring(
            [x for each in self._trainees.values() for x in each.variables]
        ):
            contexts: Any = self._collect(self._make_collector(learn=False))
            for name, context in contexts.items():
                self._trainees[name].learner.update(context.collected.batch, context)

    def _evaluate(self, eval_env: _evaluation_env.EvaluationEnv) -> Any:
        eval_env.check_before_use()
        # Training goes on as it would have without, even in environments that share a generator.
        with global_random.left_as_found():
            try:
                return evaluate_policy(
                    env=eval_env.up_to_date(),
                    n_episodes=self.options.eval_episodes,
                    deterministic=self.options.eval_deterministic,
                    seed=(*self._seed, self._run.iteration, _EVALUATION),
                    max_steps=self.options.max_steps,
                    actor=self.options.actor,
                    use_action_masks=self.options.use_action_masks,
                    info_keywords=self.options.info_keywords,
                    **self._team.for_evaluation(),
                )
            except WeightsError as error:
                self._run.diverged(_first_sentence(error))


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


def _stored_description(folder: PathLike | None) -> RunDescription | None:
    path = None if folder is None else pathlib.Path(folder, run_folder.CHECKPOINT)
    return Checkpoint.read(path).description if path and path.exists() else None


def _first_sentence(error: Exception) -> str:
    """Returns the cause without its cure, and without what a worker put around it."""
    cause = re.sub(r"^\w+Error: ", "", str(error)).split(". ")[0]
    return cause[0].lower() + cause[1:]
