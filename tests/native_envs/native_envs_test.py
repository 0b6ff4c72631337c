"""Environments written in TensorFlow, and the `xla` actor that compiles them."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces
from scipy import stats

from rollgrad import batch_env, gradient_checks, native_envs, param_utils, policies, wrappers
from rollgrad._acting import graph_executor
from rollgrad._support import global_random
from rollgrad.native_envs import _classic_control as classic_control
from rollgrad.trajectory_collector import Collector
from tests.batch_env.backends.contract import assert_same_episodes, collect
from tests.trajectory_collector import fragments
from tests.trajectory_collector.gradient_parity_test import gradient_of
from tests.wrappers import helpers

# Wide enough to reach each wall, speed limit, wrap-around and terminal state.
STATE_RANGES = {
    "Acrobot-v1": ([-3.1, -3.1, -6, -12], [3.1, 3.1, 6, 12]),
    "CartPole-v1": ([-2.5, -2, -0.25, -2], [2.5, 2, 0.25, 2]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-np.pi, -8], [np.pi, 8]),
}

_VALLEY = {"min_position": -1.1, "max_position": 0.55, "max_speed": 0.04, "goal_position": 0.3}
OTHER_VALUES = {
    "Acrobot-v1": {"LINK_LENGTH_1": 1.2, "LINK_MASS_1": 0.7, "LINK_MASS_2": 1.4, "LINK_MOI": 2.0}
    | {"LINK_COM_POS_1": 0.4, "LINK_COM_POS_2": 0.3, "MAX_VEL_1": 1.0, "MAX_VEL_2": 2.0, "dt": 0.1}
    | {"AVAIL_TORQUE": [-2.0, 1.0, 3.0], "book_or_nips": "nips"},
    "CartPole-v1": {"gravity": 3.0, "masscart": 2.0, "masspole": 0.3, "total_mass": 5.0}
    | {"length": 0.8, "polemass_length": 0.4, "force_mag": 7.0, "tau": 0.05, "x_threshold": 1.0}
    | {"theta_threshold_radians": 0.1, "kinematics_integrator": "semi-implicit"},
    "MountainCar-v0": _VALLEY | {"goal_velocity": 0.01, "force": 0.002, "gravity": 0.001},
    "MountainCarContinuous-v0": _VALLEY | {"min_action": -0.2, "max_action": 0.5, "power": 0.003},
    "Pendulum-v1": {"max_speed": 3.0, "max_torque": 0.5, "dt": 0.1, "g": 5.0, "m": 2.0, "l": 0.7},
}


class RandomWalk(native_envs.NativeEnv):
    """Walks over 0..4 until it falls off an end. It has no time limit."""

    observation_space = spaces.Discrete(7, start=-1)
    action_space = spaces.Discrete(2, start=1)
    noise_size = 1

    def __init__(self, chance_to_move=0.02, pay=1.0):
        self.chance_to_move, self.pay = chance_to_move, pay

    def reset(self, generator):
        return [generator.integers(5)]

    def observe(self, states):
        return states[:, 0]

    def step(self, states, actions, noise):
        direction = tf.cast(2 * actions - 3, tf.float32)[:, None]
        states += tf.where(noise < self.chance_to_move, direction, 0.0)
        return states, self.pay * direction[:, 0], tf.abs(states[:, 0] - 2) > 2


def make(env, n_envs=3, **options):
    return batch_env.make_batch_env(env, n_envs, backend="tensorflow", **options)


class NativeEnvsTest(parameterized.TestCase):
    @parameterized.parameters(*itertools.product(STATE_RANGES, (False, True)))
    def test_each_step_equals_gymnasiums(self, env_id, changes_attributes):
        ours, theirs = classic_control.BY_ID[env_id](), gym.make(env_id).unwrapped
        for name, value in OTHER_VALUES[env_id].items() if changes_attributes else ():
            self.assertEqual(np.shape(getattr(ours, name)), np.shape(getattr(theirs, name)))
            setattr(ours, name, value)
            setattr(theirs, name, value)
        self.assertEqual(ours.observation_space, theirs.observation_space)
        self.assertEqual(ours.action_space, theirs.action_space)
        self.assertEqual(ours.max_episode_steps, gym.spec(env_id).max_episode_steps)
        np.testing.assert_allclose(
            make(env_id, 1).reset(seed=[5])[0], theirs.reset(seed=5)[0], 1e-6
        )

        low, high = STATE_RANGES[env_id]
        states = np.random.default_rng(0).uniform(low, high, (500, len(low))).astype(np.float32)
        theirs.action_space.seed(0)
        actions = np.array([theirs.action_space.sample() for _ in states])
        expected = []
        for state, action in zip(states, actions, strict=True):
            theirs.reset()
            theirs.state = state.astype(float)
            expected.append(theirs.step(action)[:3])
        after, *rest = ours.step(tf.constant(states), tf.constant(actions), tf.zeros((500, 0)))
        for found, wanted in zip(
            [ours.observe(after), *rest], zip(*expected, strict=True), strict=True
        ):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
        self.assertEqual(np.any(rest[1]), env_id != "Pendulum-v1")

    @parameterized.parameters(*STATE_RANGES)
    def test_first_states_from_tensors_have_gymnasiums_distribution(self, env_id):
        ours, theirs = classic_control.BY_ID[env_id](), gym.make(env_id).unwrapped
        noise = tf.random.stateless_uniform((2000, ours.reset_noise_size), [0, 1])
        found, expected = ours.reset_from_noise(noise).numpy(), []
        for seed in range(2000):
            theirs.reset(seed=seed)
            expected.append(theirs.state)
        self.assertGreater(stats.ks_2samp(found, np.float32(expected)).pvalue.min(), 1e-3)
        np.testing.assert_allclose(found.std(axis=0), np.std(expected, axis=0), rtol=0.05)
        correlations = np.atleast_2d(np.corrcoef(found[:, found.std(axis=0) > 0].T))
        np.testing.assert_allclose(correlations, np.eye(len(correlations)), atol=0.08)

    def test_a_way_to_reset_is_not_inherited_beside_a_new_one(self):
        class Upright(native_envs.Pendulum):
            def reset_from_noise(self, noise):
                return 0 * noise

        np.testing.assert_array_equal(make(Upright, 2).reset(seed=0), [[1, 0, 0]] * 2)

    @pytest.mark.slow
    def test_xla_clips_actions_and_gives_the_gradient_of_taping_on_gymnasium(self):
        global_random.seed(0)
        env = make("Pendulum-v1")
        policy = policies.make_policy(env, init_std=3.0)
        fast, found = gradient_of(env, policy, max_steps=15)
        taped, expected = gradient_of(
            batch_env.make_batch_env("Pendulum-v1", 4), policy, max_steps=15, actor="taped"
        )
        self.assertEqual(fast.actor, "xla")
        assert_same_episodes(fast.batch, taped.batch, atol=1e-4)
        found, expected = map(param_utils.get_flat_params, (found, expected))
        self.assertLess(np.linalg.norm(found - expected), 1e-4 * np.linalg.norm(expected))

    @pytest.mark.slow
    def test_random_endless_environment_gives_the_same_episodes_compiled_or_not(self):
        env = make(RandomWalk, 9)
        policy = policies.make_policy(env, layer_arguments={"kernel_initializer": "zeros"})
        compiled, stepped = (
            collect(env, policy, 9, max_steps=10**9, seed=1, actor=actor).batch
            for actor in ("xla", "numpy")
        )
        self.assertGreater(compiled.lengths.max(), 256)
        assert_same_episodes(compiled, stepped)

    @pytest.mark.slow
    def test_wrappers_are_compiled_too_and_learn_the_same(self):
        def around(backend):
            env = batch_env.make_batch_env("CartPole-v1", 3, backend=backend)
            inner = wrappers.Normalize(wrappers.ScaleReward(env, 0.5), clip_observations=2.0)
            return wrappers.FrameStack(inner, 2)

        compiled, stepped = around("tensorflow"), around("serial")
        policy = policies.make_policy(compiled, recurrent="lstm", recurrent_size=3)
        ours, theirs = (Collector(env, policy, seed=0, max_steps=12) for env in (compiled, stepped))
        found = []
        for n_steps in (12, 9, 16):  # The first ends with an episode.
            found.append(ours.segments(n_steps))
            resumed, ours = ours.get_state(), Collector(compiled, policy, seed=0, max_steps=12)
            ours.set_state(resumed)
        self.assertEqual({each.actor for each in found}, {"xla"})
        expected = [theirs.segments(n_steps).batch for n_steps in (12, 9, 16)]
        fragments.assert_same_segments([each.batch for each in found], expected, atol=1e-4)
        assert_same_episodes(ours.act(5), theirs.act(5), atol=1e-4)
        fragments.assert_close(compiled.env.get_state(), stepped.env.get_state(), atol=1e-5)

    @pytest.mark.slow
    def test_a_subclass_with_a_stage_of_its_own_is_not_compiled_as_its_parent(self):
        class Halved(wrappers.ScaleReward):
            def stage_factory(self):
                return helpers.Halving

        env = Halved(make("CartPole-v1"), 2.0)
        self.assertEqual(collect(env, policies.make_policy(env), 1, max_steps=2).actor, "numpy")

    @pytest.mark.slow
    def test_compiled_segments_carry_the_environments_noise_on(self):
        env = make(RandomWalk, 2, env_kwargs={"chance_to_move": 0.1})
        policy = policies.make_policy(env, layer_arguments={"kernel_initializer": "zeros"})
        collector, batches = Collector(env, policy, seed=1), []
        for is_resumed in (False, True, False):
            if is_resumed:
                collector.set_state(collector.get_state())
            batches.append(collector.segments(300).batch)
        whole = Collector(env, policy, seed=1, actor="numpy").act
        self.assertGreater(fragments.assert_join_into(batches, whole, 2), 4)

    @parameterized.parameters(
        ("Pendulum-v1", "max_torque", 0.5, [2.0], 2, 0.1832),
        ("MountainCar-v0", "max_speed", 0.0001, 2, 1, 0.0001),
        ("CartPole-v1", "total_mass", 5.0, 1, 1, 0.0177),
    )
    def test_set_attr_does_what_it_does_on_gymnasium(
        self, env_id, name, value, action, place, speed
    ):
        env = make(env_id, 1)
        env.set_attr(name, value)
        env.reset(seed=[0])
        self.assertAlmostEqual(env.step(np.array([action]))[0][0, place], speed, 4)

    def test_an_attribute_that_the_task_cannot_honour_is_refused_by_name(self):
        with self.assertRaisesRegex(AttributeError, "torque_noise_max"):
            make("Acrobot-v1", 1).set_attr("torque_noise_max", 0.5)

    @pytest.mark.slow
    def test_set_attr_reaches_compiled_dynamics(self):
        env = make(RandomWalk)
        policy = policies.make_policy(env)
        for pay in (1.0, 5.0):
            env.set_attr("pay", pay)
            self.assertEqual(np.abs(collect(env, policy, 3, max_steps=2).rewards).max(), pay)

    @pytest.mark.slow
    def test_nan_is_named_on_the_compiled_path_too(self):
        env = make(RandomWalk, env_kwargs={"pay": np.nan})
        policy = policies.make_policy(env)
        with self.assertRaisesRegex(ValueError, "Environment 0 .*reward.* step 1"):
            collect(env, policy, 3, max_steps=2)
        with self.assertRaisesRegex(ValueError, "Environment 0 .*reward.* step 1"):
            Collector(env, policy).segments(256)
        env.set_attr("pay", 1.0)
        policy.output_layer.bias.assign([0, np.nan])
        with self.assertRaisesRegex(ValueError, "logits came out as NaN"):
            collect(env, policy, 3, max_steps=2)

    @pytest.mark.slow
    def test_compilations_are_bounded(self):
        traces = []

        class Counted(RandomWalk):
            def step(self, *arguments):
                traces.extend([1] * (not tf.executing_eagerly()))
                return super().step(*arguments)

        env = make(Counted, env_kwargs={"chance_to_move": 0.5})
        policy = policies.make_policy(env)
        collect(env, policy, 16)
        first = len(traces)
        for seed in range(30):
            collect(env, policy, 15 + seed % 2, max_steps=1 + seed, seed=seed)
        self.assertLen(traces, first)
        sizes = {size: graph_executor.round_up(size) for size in range(1, 2**14)}
        self.assertLessEqual(len(set(sizes.values())), 4 * 14)
        self.assertTrue(all(size <= bucket <= 1.25 * size for size, bucket in sizes.items()))

    def test_unknown_id_lists_the_known_ones(self):
        with self.assertRaisesRegex(ValueError, "Acrobot-v1.*NativeEnv"):
            make("Taxi-v3")


class NativeTable(native_envs.NativeEnv):
    """A `TabularMDP` that starts in state 0, with its tables as tensors."""

    noise_size = 1

    def __init__(self, mdp):
        self.mdp, self.max_episode_steps = mdp, mdp.horizon
        self.observation_space, self.action_space = mdp.observation_space, mdp.action_space

    def reset_from_noise(self, noise):
        return tf.zeros((noise.shape[0], 1))

    def observe(self, states):
        return states[:, 0]

    def step(self, states, actions, noise):
        pairs = tf.stack([tf.cast(states[:, 0], tf.int64), actions], axis=1)
        edges = tf.gather_nd(np.float32(self.mdp.transitions.cumsum(axis=2)[..., :-1]), pairs)
        after = tf.math.count_nonzero(edges <= noise, axis=1)[:, None]
        rewards = tf.gather_nd(np.float32(self.mdp.rewards), tf.concat([pairs, after], axis=1))
        return after, rewards, tf.gather_nd(self.mdp.is_terminal, after)


class ExactGradientTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_xla_actor_agrees_with_the_exact_gradient(self):
        task = gradient_checks.delayed_reward_mdp()
        loss_fn = gradient_checks.reinforce_loss(0.9, baseline="leave_one_out", time_discount=0.9)
        report = gradient_checks.check_estimator(
            loss_fn, task=task, env=make(NativeTable(task)), actor="xla", discount=0.9, seed=0
        )
        self.assertEqual(report.verdict, "consistent")
