"""A run that is made again from its description and its state goes on as the undisturbed one."""

import contextlib
import dataclasses
import functools
import logging
import pathlib
import shutil
import signal
import time

import gymnasium as gym
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import batch_env, learners, policies, training, wrappers
from rollgrad._files import array_files
from rollgrad._runs.checkpoints import FORMAT_VERSION, Checkpoint
from rollgrad._support import global_random
from tests import envs, tiny
from tests.cli.run_commands_test import command
from tests.learners.present_networks_test import Summed
from tests.training import runs
from tests.training.nothing_lost_test import files_in
from tests.training.own_state import Descending
from tests.training.trainer_test import train

DATA = pathlib.Path(__file__).parents[1] / "data"


class Counting:
    """Declares none of its state, and moves the policy without any tracing."""

    def __init__(self, policy, step=0.01):
        self.policy, self.step = policy, step
        self.v, self.n, self.seen = tf.Variable(0.0), 0, np.zeros(2)

    def update(self, batch, context):
        self.v.assign_add(1.0)
        self.n += 1
        self.seen += batch.packed.rewards.sum(), np.random.random()  # noqa: NPY002
        for weight in self.policy.trainable_variables:
            noise = context.generator.normal(size=weight.shape) * np.tanh(self.seen.sum())
            weight.assign_add(np.float32(self.step * self.n * noise))
        return {"v": self.v, "n": self.n, "observed": batch.packed.observations.sum()}


class Timed(Counting):
    """Also has attributes that are neither settings nor worth keeping."""

    def __init__(self, policy, step=0.01):
        super().__init__(policy, step)
        self.log, self.began = logging.getLogger(__name__), time.time()


class Listing:
    """Says for itself what its state is."""

    def __init__(self, policy):
        self.sums = [0.0]

    def get_state(self):
        return {"sums": np.array(self.sums)}

    def set_state(self, state):
        self.sums = state["sums"].tolist()

    def update(self, batch, context):
        self.sums.append(float(batch.packed.rewards.sum() + batch.packed.observations.sum()))
        return {"total": sum(self.sums)}


@dataclasses.dataclass
class Budget:
    epochs: int = 1


class Configured(Listing):
    def __init__(self, policy, config):
        super().__init__(policy)
        self.config = config


class Decaying(gym.RewardWrapper):
    """Counts its episodes, and pays less in each."""

    def __init__(self, env):
        super().__init__(env)
        self.n_ended = 0

    def step(self, action):
        outcome = super().step(action)
        self.n_ended += outcome[2]
        return outcome

    def reward(self, reward):
        return reward / (1 + self.n_ended)


class Mean(tf.Module):
    """It is no Keras model, so a run spends no time on saving it."""

    def __init__(self):
        self.w = tf.Variable([0.0])

    def get_dist(self, features):
        return tiny.tfd.Normal(self.w + 0 * features, 1.0)


def small_critic():
    return keras.layers.Dense(1, kernel_initializer="zeros")


LEARNERS = {
    "counting": Counting,
    "listing": Listing,
    "descending": Descending,
    "a2c": lambda policy: learners.A2C(policy, value_network=small_critic(), anneal=False),
    "recurrent_ppo": lambda policy: learners.PPO(policy, epochs=1, anneal=False),
}
OF_ONE = {
    "observations": gym.wrappers.NormalizeObservation,
    "rewards": gym.wrappers.NormalizeReward,
    "decay": Decaying,
}
OF_BATCH = {
    "normalize": wrappers.Normalize,
    "stack": lambda env: wrappers.FrameStack(env, 2),
    "scale": lambda env: wrappers.ScaleReward(env, 0.5),
}
POLICIES = {
    "linear": policies.make_policy,
    "hidden": functools.partial(policies.make_policy, hidden_sizes=(2,)),
    "gru": functools.partial(policies.make_policy, recurrent="gru", recurrent_size=2),
}
N_ITERATIONS = 4


@dataclasses.dataclass(frozen=True)
class Case:
    learner: str
    policy: str = "linear"
    of_one: tuple = ()
    of_batch: tuple = ()
    segment_steps: int | None = None
    sets: tuple = ()  # Of (iteration, pay, slot).
    stops: tuple = (2,)

    def run(self, out, stop_at=None):
        def callback(progress):
            if progress.iteration == stop_at:
                raise KeyboardInterrupt
            for iteration, pay, slot in self.sets:
                if iteration == progress.iteration:
                    env.set_attr("pay", pay, slot)

        global_random.seed(0)
        env = batch_env.make_batch_env(envs.Cue, 2, wrappers=[OF_ONE[x] for x in self.of_one])
        for name in self.of_batch:
            env = OF_BATCH[name](env)
        policy = POLICIES[self.policy](env)
        size = {"segment_steps": self.segment_steps, "n_trajectories": None}
        with contextlib.suppress(KeyboardInterrupt), env:
            training.train(
                env,
                policy,
                learner=LEARNERS[self.learner](policy),
                iterations=N_ITERATIONS,
                out=out,
                resume=True,
                callbacks=[callback],
                show_progress=False,
                **size if self.segment_steps else {"n_trajectories": 3},
            )


def some_of(names):
    return st.lists(st.sampled_from(sorted(names)), unique=True, max_size=2).map(tuple)


CASES = st.builds(
    Case,
    learner=st.sampled_from(["counting", "listing", "descending"]),
    policy=st.sampled_from(sorted(POLICIES)),
    of_one=some_of(OF_ONE),
    of_batch=some_of(OF_BATCH),
    segment_steps=st.sampled_from([None, 3, 8]),
    sets=st.lists(
        st.tuples(st.integers(1, 3), st.sampled_from([0.5, 5.0]), st.sampled_from([None, 0, 1])),
        max_size=2,
    ).map(tuple),
    stops=st.lists(st.integers(1, N_ITERATIONS), min_size=1, max_size=2).map(tuple),
)


class FolderTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.create_tempdir())
        self.out = self.root / "run"

    def go_on(self, iterations, make_learner, make_policy=Mean, **options):
        """Resumes with new objects, as another process would."""
        policy = make_policy()
        options = {"out": self.out, "resume": True, "n_trajectories": 2} | options
        learner = make_learner(policy)
        return train(tiny.pay(2), policy, learner=learner, iterations=iterations, **options)


@pytest.mark.slow
class AnyRunTest(FolderTestCase):
    @hypothesis.settings(
        max_examples=4, phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate]
    )
    @hypothesis.example(
        Case("a2c", "hidden", ("rewards",), ("normalize",), 3, ((1, 5.0, None),), (2, 3))
    )
    @hypothesis.example(Case("recurrent_ppo", "gru", ("decay",), ("stack",), 3))
    @hypothesis.example(Case("counting", of_one=("observations",), sets=((1, 5.0, 0),), stops=(3,)))
    @hypothesis.example(Case("listing", of_batch=("normalize", "stack"), segment_steps=8))
    @hypothesis.given(CASES)
    def test_it_ends_as_the_undisturbed_one_wherever_it_was_stopped(self, case):
        root = pathlib.Path(self.create_tempdir())
        case.run(root / "whole")
        for stop_at in (*sorted(case.stops), None):
            case.run(root / "broken", stop_at)
        self.assertLen(runs.metrics_of(root / "broken"), N_ITERATIONS)
        runs.assert_same_run(root / "broken", root / "whole")


@pytest.mark.slow
class StateTest(FolderTestCase):
    def test_a_learners_variables_and_numbers_come_back_undeclared(self):
        self.go_on(2, Timed)
        rows = self.go_on(4, Timed).metrics
        self.assertEqual([(row["v"], row["n"]) for row in rows], [(1, 1), (2, 2), (3, 3), (4, 4)])

    def test_the_same_objects_may_go_on_too(self):
        learner = Descending(policy := Mean())
        learner.n = 0

        def change(_):
            learner.n += 1
            learner.factor /= 2

        for iterations in (1, 2):
            self.go_on(iterations, lambda _: learner, lambda: policy, callbacks=[change])
        self.assertEqual((learner.n, learner.factor), (2, 0.25))

    def test_what_a_callback_has_set_in_the_environments_comes_back(self):
        def run(iterations):
            env = batch_env.make_batch_env(envs.Counter)
            pay_more = lambda at: env.set_attr("reward", 5.0) if at.iteration == 1 else None  # noqa: E731
            options = {"out": self.out, "resume": True, "callbacks": [pay_more]}
            return train(env, learner=Listing, iterations=iterations, **options).metrics

        run(2)
        self.assertEqual([row["mean_return"] for row in run(4)], [3, 15, 15, 15])

    def test_so_does_what_it_has_frozen_and_thawed(self):
        def run(iterations, out):
            policy = Summed()

            def switch(progress):
                if progress.iteration in (1, 3):
                    policy.dense.trainable = progress.iteration == 3

            self.go_on(iterations, Descending, lambda: policy, callbacks=[switch], out=out)

        run(4, self.root / "whole")
        for iterations in (2, 3, 4):
            run(iterations, self.out)
        runs.assert_same_run(self.out, self.root / "whole")

    def test_a_layer_may_be_frozen_on_resuming(self):
        before = self.go_on(1, Descending, Summed).policy
        after = self.go_on(2, Descending, lambda: Summed(trainable=False)).policy
        np.testing.assert_equal(after.dense.get_weights(), before.dense.get_weights())
        self.assertNotEqual(float(after.w[0]), float(before.w[0]))

    def test_sigterm_saves_the_last_whole_iteration(self):
        def terminate(progress):
            if progress.iteration == 3:
                self.assertNotEqual(signal.getsignal(signal.SIGTERM), signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

        self.addCleanup(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_DFL)
        )
        with self.assertRaises(SystemExit) as caught:
            self.go_on(20, Listing, callbacks=[terminate])
        self.assertEqual((caught.exception.code, signal.getsignal(signal.SIGTERM)), (143, 0))
        self.assertLen(Checkpoint.read(self.out / "checkpoint.npz").metrics, 2)


@pytest.mark.slow
class DescriptionTest(FolderTestCase):
    @parameterized.parameters(
        (lambda p, n: learners.PPO(p, epochs=n, value_network=small_critic()), "epochs=1"),
        (lambda p, n: Counting(p, step=n), "step=1"),
        (lambda p, n: Descending(p, scale=n), "factor=1"),
        (lambda p, n: Configured(p, Budget(n)), "config.epochs=1"),
        (lambda p, n: Configured(p, {"sizes": (n, n)}), r"config.sizes=\[1, 1\]"),
        (lambda p, n: Configured(p, Counting(p, n)), "config.step=1"),
        (lambda p, n: [Listing, Counting][n - 1](p), "learner=Listing"),
    )
    def test_another_setting_is_refused_by_name_and_no_file_changes(self, make, cause):
        self.go_on(1, lambda policy: make(policy, 1))
        before = files_in(self.out)
        with self.assertRaisesRegex(ValueError, f"has {cause}, so it cannot be resumed"):
            self.go_on(2, lambda policy: make(policy, 2))
        self.assertEqual(files_in(self.out), before)

    def test_any_optimisers_rate_may_change_and_otherwise_stays_as_the_run_left_it(self):
        def run(iterations, rate):
            def halve(progress):
                if progress.iteration == 2:
                    made[0].descent.set_learning_rate(rate / 2)

            made = []
            make = lambda policy: made.append(Descending(policy, rate)) or made[0]  # noqa: E731
            return self.go_on(iterations, make, callbacks=[halve]).metrics

        run(1, 0.5)
        run(2, 0.25)
        self.assertEqual([row["rate"] for row in run(3, 0.25)], [0.5, 0.25, 0.125])


@pytest.mark.slow
class StoredTest(FolderTestCase):
    def resume_by_flags(self):
        return command("train", f"--out={self.out}", "--resume", "--iterations=3", "--noprogress")

    def test_a_version_3_run_of_an_own_learner_goes_on_as_its_release_would_have(self):
        shutil.copytree(DATA / "run-v3-learner", self.out)
        env = batch_env.make_batch_env("CartPole-v1", 1, max_episode_steps=4)
        options = {"out": self.out, "resume": True, "iterations": 4, "n_trajectories": 2}
        last = train(env, learner=Descending, **options).metrics[-1]
        # The loss is what commit 8678c9b gave.
        np.testing.assert_allclose([last["baseline"], last["loss"]], [15 / 16, 0.083027], rtol=1e-4)

    def test_a_version_5_run_resumes_its_open_episodes(self):
        shutil.copytree(DATA / "run-v5", self.out)
        status, printed = self.resume_by_flags()
        self.assertEqual((status, "given up" in printed), (0, False), printed)
        # Two segments of 3 steps came before, and max_steps is 8.
        last = Checkpoint.read(self.out / "checkpoint.npz").metrics[-1]
        self.assertEqual((last["n_episodes"], last["mean_length"]), (2, 8))

    def test_a_checkpoint_without_any_one_array_is_named_as_damaged(self):
        path = shutil.copytree(DATA / "run-v5", self.out) / "checkpoint.npz"
        whole = array_files.read(path, "checkpoint", FORMAT_VERSION)
        self.assertContainsSubset({"env", "segments"}, {name.split("/")[0] for name in whole})
        for lost in whole:
            rest = {name: array for name, array in whole.items() if name != lost}
            array_files.write(path, "checkpoint", FORMAT_VERSION, rest)
            with self.assertRaisesRegex(ValueError, "checkpoint.npz is damaged: it lacks"):
                Checkpoint.read(path)

    @parameterized.parameters("segments/observations/0", "segments/raw_observations/0")
    def test_so_is_an_older_one_without_a_part_of_its_open_episodes(self, lost):
        path = shutil.copytree(DATA / "run-v3", self.out) / "checkpoint.npz"
        arrays = array_files.read(path, "checkpoint", 3)
        del arrays[lost]
        array_files.write(path, "checkpoint", 3, arrays)
        status, printed = self.resume_by_flags()
        self.assertEqual(status, 2)
        self.assertRegex(printed, "checkpoint.npz.*damaged")
