"""PPO takes segments unasked, wherever it can."""

import contextlib
import io
import pathlib
import warnings
from typing import ClassVar

import pytest
from absl.testing import parameterized

from rollgrad import batch_env, learners, policies, training
from tests import envs
from tests.training import runs
from tests.training.trainer_test import train


class Small(learners.PPO):
    steps_per_iteration: ClassVar[int] = 10


class WholeOnly(Small):
    needs_whole_episodes: ClassVar[bool] = True


def counters(n_slots=4):
    return batch_env.make_batch_env(envs.Counter, n_slots, env_kwargs={"length": 7})


def ticks_of(env, **options):
    """Returns the first collection's `n_ticks`: `None` for whole episodes."""
    seen = []
    options = {"learner": Small, "epochs": 1, **options}
    train(env, iterations=1, callbacks=[lambda x: seen.append(x.trajectories.batch)], **options)
    return seen[0].n_ticks


@pytest.mark.slow
class DefaultSizesTest(parameterized.TestCase):
    @parameterized.parameters((16, 128), (3, 683))
    def test_the_slots_share_2048_steps(self, n_slots, expected):
        self.assertEqual(ticks_of(counters(n_slots), learner=None, algorithm="ppo"), expected)

    @parameterized.parameters(
        {"n_trajectories": 2},
        {"steps_per_iteration": 10},
        {"learner": WholeOnly},
        {"learner": learners.TRPO},
    )
    def test_these_keep_whole_episodes(self, **options):
        self.assertIsNone(ticks_of(counters(), **options))

    def test_an_evaluation_keeps_them_only_if_it_runs_in_the_same_batch(self):
        self.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
        options, one = {"eval_every": 1, "eval_episodes": 2}, envs.Counter()
        self.assertEqual(ticks_of(counters(), **options), 3)
        self.assertEqual(ticks_of(batch_env.BatchEnv([one]), eval_env=counters(), **options), 10)
        self.assertIsNone(ticks_of(batch_env.BatchEnv([one]), **options))
        self.assertIsNone(ticks_of(batch_env.make_batch_env(lambda: one), **options))
        self.assertIsNone(ticks_of(env := counters(), eval_env=env, **options))

    @parameterized.parameters({}, {"steps_per_iteration": 10})
    def test_a_stored_run_resumes_as_it_began(self, **at_first):
        first, whole = (pathlib.Path(self.create_tempdir(), x) for x in ("first", "whole"))
        options = {"learner": Small, "epochs": 1, "anneal": False, "seed": 0}
        train(counters(), out=whole, iterations=3, **options, **at_first)
        train(counters(), out=first, iterations=1, **options, **at_first)
        train(counters(), out=first, iterations=3, resume=True, **options)
        runs.assert_same_run(first, whole)

    def test_the_bar_keeps_the_latest_mean_return_on_resuming_too(self):
        out, printed = self.create_tempdir().full_path, io.StringIO()
        options = {"learner": Small, "epochs": 1, "out": out}
        train(counters(), iterations=3, **options)
        with contextlib.redirect_stderr(printed):
            env = counters()
            result = training.train(
                env, policies.make_policy(env), iterations=4, resume=True, **options
            )
        self.assertEqual([x["mean_return"] for x in result.metrics], [None, None, 7, None])
        self.assertEndsWith(printed.getvalue().strip(), "return 7]")
