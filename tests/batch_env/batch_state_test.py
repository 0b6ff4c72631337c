"""A batch is made again from its description and its state."""

import copy
import enum
import os
import signal
import types
import warnings

import gymnasium as gym
import hypothesis
import numpy as np
import pytest
from absl.testing import parameterized
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from rollgrad import batch_env, policies, trajectory_collector, wrappers
from rollgrad._batches import batch_state
from rollgrad._support import state
from tests import envs

make = batch_env.make_batch_env


class Level(enum.Enum):
    EASY, HARD = 1, 2


class Tunable(envs.Counter):
    def __init__(self, goal_size=2):
        super().__init__()
        self.name, self.goal, self.table = "a", np.zeros(goal_size), {"pay": 1}
        self.config, self.level, self.handle = types.SimpleNamespace(pay=1), Level.EASY, None

    def reset(self, **options):
        self.handle = self.handle or id(self)
        return super().reset(**options)

    def render(self):
        self.has_window = True

    def run(self, function):
        return function(self)


class Counting(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.n_steps = 0

    def step(self, action):
        self.n_steps += 1
        return self.env.step(action)


def through_a_file(tree):
    return state.unflatten(state.flatten(tree))


def resumed(old, new):
    batch_state.restore(new, through_a_file(batch_state.of(old)))
    return new


def tune(env):
    env.length, env.name, env.goal[0], env.table["pay"], env.config.pay = 5, "b", 2, 3, 4


class SettingsTest(parameterized.TestCase):
    def assert_is_tuned(self, env):
        found = env.length, env.name, list(env.goal), env.table, env.config.pay
        self.assertEqual(found, (5, "b", [2, 0], {"pay": 3}, 4))

    @parameterized.named_parameters(
        ("env_method", lambda env: env.env_method("run", tune, indices=1)),
        ("assignment", lambda env: tune(env[1])),
        ("joined", None),
    )
    def test_what_the_caller_changes_in_any_way_comes_back_in_its_slot(self, change):
        old = make(Tunable, 2)
        if change is None:
            parts = make(Tunable), make(Tunable)
            tune(parts[1][0])
            old = batch_env.BatchEnv.concatenate(parts)
        else:
            change(old)
        old.reset()
        twin = batch_env.BatchEnv(old.batch_core.remake())
        twin.batch_core.catch_up(old.batch_core.changes())
        for new in (twin, resumed(old, make(Tunable, 2))):
            self.assert_is_tuned(new[1])
            self.assertEqual((new[0].length, new.get_attr("handle")), (3, [None, None]))

    def test_a_change_through_what_get_attr_gave_is_a_setting(self):
        old = make(Tunable)
        old.get_attr("table")[0]["pay"] = 3
        self.assertEqual(resumed(old, make(Tunable)).table, {"pay": 3})

    def test_one_changed_number_of_a_long_array_is_a_setting(self):
        old = make(lambda: Tunable(goal_size=400_000))
        old.env_method("run", lambda env: env.goal.put(7, 5))
        self.assertEqual(resumed(old, make(Tunable)).goal.sum(), 5)

    @parameterized.parameters(np.ones, lambda size: [1.0] * size)
    def test_a_change_that_is_too_large_to_copy_must_be_made_in_the_new_batch(self, make_goal):
        old, new = make(Tunable), make(Tunable)
        old[0].goal = make_goal(600_000)
        with self.assertRaisesRegex(ValueError, "goal has been changed.*4 MiB.*set_attr"):
            make(Tunable).batch_core.catch_up(old.batch_core.changes())
        with self.assertRaisesRegex(ValueError, "goal was set to a value that no file can hold"):
            resumed(old, new)
        new[0].goal = make_goal(600_000)
        resumed(old, new).batch_core.catch_up(old.batch_core.changes())
        self.assertLen(new.goal, 600_000)

    def test_playing_in_an_environment_sets_nothing(self):
        old = make(Tunable)
        old[0].reset(seed=0)
        old.env_method("step", 0)
        old.render()
        self.assertNotIn("settings", batch_state.of(old))

    def test_the_latest_setting_counts_and_slots_repeat_in_a_larger_batch(self):
        old = make(Tunable, 2)
        old[1].length = 9
        old.set_attr("length", 4)
        old[0].length = 6
        self.assertEqual(resumed(old, make(Tunable, 3)).get_attr("length"), [6, 4, 6])

    @parameterized.parameters((lambda _: 0,), (Level.HARD,), ([object()],))
    def test_a_value_that_no_file_can_hold_is_asked_for(self, value):
        old, new = make(Tunable), make(Tunable)
        old.set_attr("level", value)
        with self.assertRaisesRegex(ValueError, r"no file can hold.*set_attr\('level'"):
            resumed(old, new)
        new.set_attr("level", value)
        self.assertIs(resumed(old, new).level, value)

    @hypothesis.settings(derandomize=True, deadline=None, max_examples=30)
    @hypothesis.given(
        st.recursive(
            st.none()
            | st.integers()
            | st.floats()
            | st.text()
            | st.floats(width=32).map(np.float32)
            | array_strategies.arrays(st.sampled_from(["f4", "i8", "?"]), (2, 1))
            | st.just(gym.spaces.Discrete(3)),
            lambda part: st.lists(part) | st.tuples(part) | st.dictionaries(st.integers(), part),
            max_leaves=4,
        )
    )
    def test_any_plain_value_comes_back_with_its_type(self, value):
        old = make(Tunable)
        old.set_attr("table", value)
        self.assertEqual(repr(resumed(old, make(Tunable)).table), repr(value))

    @parameterized.parameters(b"{", b"[]", b'{"n_slots": 1, "settings": [{}]}')
    def test_damaged_settings_are_refused(self, text):
        with self.assertRaises(ValueError):
            batch_state.restore(make(Tunable), {"settings": np.frombuffer(text, np.uint8)})


class WrappersTest(parameterized.TestCase):
    def played(self, env):
        env.set_attr("length", 1, 0)
        env.reset()
        for _ in range(2):
            env.step([0, 0])
        return env

    def test_any_wrapper_of_an_environment_comes_back_slot_by_slot(self):
        layers = [Counting, gym.wrappers.NormalizeObservation, Counting]
        old, new = (make(envs.Counter, 2, wrappers=layers) for _ in range(2))
        resumed(self.played(old), new)
        self.assertEqual([(x.n_steps, x.env.env.n_steps) for x in new], [(1, 1), (2, 2)])
        # The observations were 0, 1 and 0, 1, 2.
        means = [each.mean for each in new.get_attr("obs_rms")]
        np.testing.assert_allclose(means, [[0.5], [1]], atol=1e-3)

    @pytest.mark.slow
    def test_open_episodes_go_on_as_if_undisturbed_under_gymnasiums_normalisers(self):
        layers = [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, Counting]
        old, new = (make("CartPole-v1", 2, wrappers=layers) for _ in range(2))
        policy = policies.make_policy(old)
        first, second = (trajectory_collector.Collector(x, policy, seed=0) for x in (old, new))
        first.segments(5)
        second.set_state(first.get_state())
        resumed(old, new)
        with warnings.catch_warnings(action="error"):
            expected, found = (each.segments(5).batch.packed for each in (first, second))
        np.testing.assert_array_equal(found.observations, expected.observations)
        np.testing.assert_array_equal(found.rewards, expected.rewards)
        self.assertEqual(new.get_attr("n_steps"), [10, 10])

    def test_a_batch_wrapper_without_get_state_keeps_its_numbers(self):
        old, new = (wrappers.BatchWrapper(make(envs.Counter)) for _ in range(2))
        old.n_calls, old.visits = 3, np.arange(2)
        resumed(old, new)
        self.assertEqual((new.n_calls, list(new.visits)), (3, [0, 1]))

    def test_the_state_of_other_batch_wrappers_is_refused(self):
        plain, normalized = make(envs.Counter), wrappers.Normalize(make(envs.Counter))
        for old, new in ((plain, normalized), (normalized, plain)):
            with self.assertRaisesRegex(ValueError, "batch wrappers|another normaliser"):
                resumed(old, new)

    def test_a_deep_copy_leaves_the_original_environments_alone(self):
        env = make(envs.Counter)
        other = copy.deepcopy(env)
        other.reset()
        self.assertEqual((env.n_resets, other.n_resets), (0, 1))

    @pytest.mark.slow
    def test_a_replacement_worker_gets_the_settings_and_the_latest_state(self):
        workers = make(Tunable, wrappers=[Counting], backend="process", max_restarts=1)
        env = self.enter_context(batch_env.BatchEnv.concatenate([make(Tunable), workers]))
        self.played(env)
        env.env_method("run", lambda each: setattr(each, "name", "b"), indices=1)
        batch_state.of(env)
        env[1].length = 7
        (pid,) = env.batch_core.apply(1, lambda _: os.getpid())
        os.kill(pid, signal.SIGKILL)
        with self.assertWarnsRegex(RuntimeWarning, "A new one takes over"):
            env.reset()
        self.assertEqual((env[1].name, env[1].length, env[1].n_steps), ("b", 7, 2))
