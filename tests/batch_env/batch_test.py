import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import batch_env
from tests import envs

BatchEnv = batch_env.BatchEnv


class OldStyle:
    observation_space = spaces.Box(0.0, 1.0, (1,))
    action_space = spaces.Discrete(2)

    def seed(self, seed):
        self.last_seed = seed

    def reset(self):
        self.time = 0
        return np.array([0.5], np.float64)

    def step(self, action):
        self.time += 1
        info = {"TimeLimit.truncated": bool(action)}
        return np.array([7.25], np.float32), self.time, self.time == 2, info


class OneBuffer(envs.Counter):
    buffer = np.zeros(1, np.float32)  # All instances share it, too.

    def observe(self):
        self.buffer[:] = self.time
        return self.buffer

    def step(self, action):
        return *super().step(action)[:4], {"seen": self.buffer}


class ConstructionTest(parameterized.TestCase):
    def test_takes_environments_and_factories(self):
        first = envs.Counter(length=9)
        with BatchEnv([first, envs.Counter, lambda: envs.Counter(2)]) as env:
            self.assertLen(env, 3)
            self.assertIs(env[0], first)
            self.assertEqual([each.length for each in env], [9, 3, 2])
            self.assertEqual((env.length, env.action_space), (9, spaces.Discrete(2)))
        env.close()
        self.assertEqual(first.n_closes, 1)

    def test_one_object_twice_is_refused_even_behind_wrappers(self):
        env = envs.Counter()
        wrapped = [gym.wrappers.TimeLimit(env, 5), gym.wrappers.ClipReward(env, 0, 1)]
        for twice in ([env] * 2, wrapped, [lambda: env] * 2):
            with self.assertRaisesRegex(ValueError, "one environment for each slot"):
                BatchEnv(twice)

    @parameterized.parameters(
        (lambda: BatchEnv([]), "at least one"),
        (lambda: BatchEnv([envs.Counter, envs.AnySpaces]), "equal spaces"),
        (lambda: BatchEnv([envs.AnySpaces(spaces.Text(3))]), "not supported"),
        (lambda: BatchEnv([envs.AnySpaces(spaces.Dict(a=spaces.Text(3)))]), "FilterObservation"),
        (lambda: batch_env.make_batch_env("CartPol-v1"), "(?s)Unknown.*CartPole"),
        (lambda: batch_env.make_batch_env("CartPole-v1", 0), "n_envs"),
        (lambda: batch_env.make_batch_env("CartPole-v1", backend="gpu"), "'process'"),
        (lambda: batch_env.make_batch_env("CartPole-v1", seed=-1), "seed"),
        (lambda: batch_env.make_batch_env("CartPole-v1", timeout=1), "cannot honour timeout"),
    )
    def test_bad_input_names_the_cause(self, make, message):
        with self.assertRaisesRegex(ValueError, message):
            make()

    def test_factory_applies_arguments_then_the_limit_then_wrappers(self):
        env = batch_env.make_batch_env(
            envs.Counter,
            env_kwargs={"length": 9, "reward": 5.0},
            max_episode_steps=1,
            wrappers=[lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 1)],
        )
        env.reset()
        step = env.advance([0])
        self.assertEqual((step.rewards[0], step.truncated[0], step.terminated[0]), (6, True, False))

    @pytest.mark.slow
    def test_missing_extra_gives_the_install_command(self):
        source = (
            "import sys; sys.modules['envpool'] = None; from rollgrad import batch_env;"
            "batch_env.make_batch_env('CartPole-v1', backend='envpool')"
        )
        result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
        self.assertIn('pip install ".[envpool]"', result.stderr)


class SteppingTest(parameterized.TestCase):
    def test_ended_environment_is_not_stepped_again(self):
        env = BatchEnv([envs.Counter(1, 5.0), envs.Counter(3)])
        env.reset()
        observations, rewards, dones, _ = zip(*(env.step([0, 0]) for _ in range(4)), strict=True)
        self.assertEqual(np.squeeze(observations).tolist(), [[1, 1], [1, 2], [1, 3], [1, 3]])
        self.assertEqual(np.array(rewards).tolist(), [[5, 1], [0, 1], [0, 1], [0, 0]])
        self.assertEqual(np.array(dones).tolist(), [[1, 0], [1, 0], [1, 1], [1, 1]])
        self.assertEqual([len(each.actions) for each in env], [1, 3])

    def test_results_share_no_memory(self):
        env = BatchEnv([OneBuffer(), OneBuffer()])
        first = env.reset()
        second, _, _, infos = env.step([0, 0])
        env.reset([1])
        third = env.step([0, 0])[0]
        self.assertEqual(np.squeeze([first, second, third]).tolist(), [[0, 0], [1, 1], [2, 1]])
        env.reset()
        self.assertEqual(infos[1]["seen"], 1)

    def test_old_style_environment_gives_one_dtype(self):
        env = BatchEnv([OldStyle(), OldStyle()])
        first = env.reset(seed=[4, 5])
        env.advance([0, 0])
        step = env.advance([0, 1])
        self.assertEqual(env.get_attr("last_seed"), [4, 5])
        self.assertEqual((first.dtype, step.obs.dtype), (np.float32, np.float32))
        self.assertEqual((first[0, 0], step.obs[0, 0], step.rewards.dtype.kind), (0.5, 7.25, "f"))
        self.assertEqual([list(step.terminated), list(step.truncated)], [[1, 0], [0, 1]])

    def test_fraction_is_not_rounded_into_an_integer_space(self):
        env = OldStyle()
        env.observation_space = spaces.Box(0, 9, (1,), np.int32)
        with self.assertRaisesRegex(ValueError, r"Environment 0.*0\.5.*int32"):
            BatchEnv([env]).reset()

    def test_no_two_slots_or_seeds_share_a_stream(self):
        original = gym.make("CartPole-v1")
        original.reset(seed=0)
        env = BatchEnv([copy.deepcopy(original) for _ in range(8)])
        seeds = (None, None, 0, 1, (0, 0), (1, 0), (0, 1), 2**32)
        self.assertLen(np.unique([env.reset(seed=seed)[:, 0] for seed in seeds]), 8 * len(seeds))
        np.testing.assert_array_equal(env.reset([5, 2], seed=1), env.reset(seed=1)[[5, 2]])

    @parameterized.parameters(
        ("discrete", [0], "each of 2"),
        ("discrete", [[0], [0]], "shape"),
        ("discrete", [0, 2], "environment 1 the action 2"),
        ("discrete", [0, 0.5], "0.5"),
        ("box", [[0, 0], [0, 1.5]], "outside"),
        ("box", [[0, 0], [0, np.nan]], "outside"),
        ("box", [0, 0], "each of 2"),
        ("box", [[0, 0], [0]], "uneven"),
        ("tuple", [(0, [0.5]), (0,)], "2 parts"),
    )
    def test_bad_action_moves_no_environment(self, space, actions, message):
        env = BatchEnv([envs.Counter(action_space=envs.SPACES[space]) for _ in range(2)])
        env.reset()
        with self.assertRaisesRegex(ValueError, message):
            env.step(actions)
        self.assertEqual(env.get_attr("time"), [0, 0])

    @parameterized.parameters(*envs.SPACES)
    def test_list_of_single_actions_works_in_every_space(self, name):
        env = BatchEnv([envs.AnySpaces(action_space=envs.SPACES[name]) for _ in range(2)])
        env.reset()
        self.assertTrue(env.advance([env.action_space.sample() for _ in range(2)]).live.all())

    def test_float64_action_arrives_as_float32(self):
        env = BatchEnv([envs.Counter(action_space=envs.SPACES["box"])])
        env.reset()
        env.step(np.array([[0.1, 1.0]]))
        self.assertEqual(env[0].actions[0].dtype, np.float32)

    def test_step_before_every_slot_is_reset_is_refused(self):
        env = BatchEnv([envs.Counter, envs.Counter])
        env.reset(0)
        with self.assertRaisesRegex(ValueError, r"\[1\] have not been reset"):
            env.step([0, 0])

    def test_environment_error_says_which_one(self):
        env = BatchEnv([envs.Faulty(), envs.Faulty("reset")])
        with self.assertRaises(KeyError) as caught:
            env.reset()
        self.assertEqual(caught.exception.__notes__, ["Raised by environment 1 in reset."])

    @parameterized.product(field=("reward", "observation"), value=(np.nan, -np.inf))
    def test_non_finite_value_raises_or_warns(self, field, value):
        for mode, expect in [("raise", self.assertRaisesRegex), ("warn", self.assertWarnsRegex)]:
            env = BatchEnv([envs.GoesBad(), envs.GoesBad(field, value)], on_nonfinite=mode)
            env.reset()
            env.step([0, 0])
            kind = ValueError if mode == "raise" else RuntimeWarning
            with expect(kind, f"Environment 1 .*{field}.* step 2"):
                env.step([0, 0])

    def test_attribute_that_two_layers_define_is_not_guessed(self):
        wrapper = gym.Wrapper(envs.Counter())
        wrapper.length = 1
        with self.assertRaisesRegex(AttributeError, "Wrapper and Counter each define 'length'"):
            BatchEnv([wrapper]).set_attr("length", 2)

    @pytest.mark.extras
    def test_render_gives_a_frame_for_each_environment(self):
        with batch_env.make_batch_env(
            "CartPole-v1", 2, env_kwargs={"render_mode": "rgb_array"}
        ) as env:
            env.reset()
            self.assertEqual(np.shape(env.render()), (2, 400, 600, 3))
