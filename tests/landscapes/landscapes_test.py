import contextlib
import io
import pathlib

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import (
    batch_env,
    gradient_checks,
    landscapes,
    policies,
    trajectory_collector,
    wrappers,
)
from rollgrad._runs import policy_files
from tests import custom_policies, envs

EXACT = {"deterministic": True, "n_episodes": 2, "progress": False, "seed": 0}
NOISY = {"n_episodes": 400, "progress": False, "seed": 0}


class Bowl(gym.Env):
    """One step that pays minus the action's squared length."""

    observation_space = gym.spaces.Box(0.0, 1.0, (1,))
    action_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        if action[0] > 50:
            raise KeyboardInterrupt
        return np.ones(1, np.float32), -float(action @ action), True, False, {}


def at(x, y, std=1.0):
    policy = policies.NormalPolicyFixedStd(2, std, {"use_bias": False})
    policy(np.ones((1, 1)))
    policy.output_layer.set_weights([np.array([[x, y]])])
    return policy


class LandscapesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.env = batch_env.make_batch_env(Bowl, 50)

    def test_line_by_hand_with_raw_rewards(self):
        env = wrappers.ScaleReward(self.env, 7.0)
        line = landscapes.line(env, at(-1, 1), at(3, 1), n_points=4, span=(-0.5, 1), **EXACT)
        np.testing.assert_allclose(line.means, [-10, -2, -2, -10])
        drawn = line.plot().axes[0].containers[0]
        np.testing.assert_allclose(drawn[0].get_xdata(), [-0.5, 0, 0.5, 1])
        self.assertTrue(drawn.has_yerr)

    def test_plane_through_three_policies_by_hand(self):
        others = [at(2, 0), at(1, 3)]
        plane = landscapes.plane(self.env, at(1, 0), others, n_points=2, span=(0, 1), **EXACT)
        np.testing.assert_allclose(plane.means, [[-1, -4], [-10, -13]])
        self.assertRegex(str(plane), r"1 +-10 ± 0 +-13 ± 0")

    def test_flat_vectors_stand_for_policies_and_the_axes_bear_their_names(self):
        policy, names = at(9, 9), ("start", "east", "north")
        options = {"weights": [1, 0], "names": names, "n_points": 2, "span": (0, 1), **EXACT}
        plane = landscapes.plane(self.env, policy, [np.array([2, 0]), at(1, 3)], **options)
        np.testing.assert_allclose(plane.means, [[-1, -4], [-10, -13]])
        np.testing.assert_array_equal(policy.output_layer.kernel, [[9, 9]])
        axes = plane.plot().axes[0]
        self.assertEqual(axes.get_ylabel(), "position from start (0) to north (1)")
        self.assertEqual(tuple(text.get_text() for text in axes.get_legend().get_texts()), names)

    @parameterized.parameters(([1, 2, 3], "3 weights.* has 2"), ([1, np.nan], "finite weights"))
    def test_a_vector_that_does_not_fit_is_refused(self, vector, cause):
        with self.assertRaisesRegex(ValueError, cause):
            landscapes.line(self.env, at(0, 0), vector)

    def test_random_plane_has_orthogonal_unit_axes(self):
        plane = landscapes.plane(self.env, at(0, 0), n_points=3, **EXACT)
        np.testing.assert_allclose(-plane.means, [[2, 1, 2], [1, 0, 1], [2, 1, 2]], atol=1e-6)

    @pytest.mark.slow
    def test_directions_give_the_bowls_slope_and_curvature_despite_the_noise(self):
        around = landscapes.random_directions(self.env, at(3, 0), n_directions=12, **NOISY)
        # Each episode's noise is the same at all points, so it cancels from a second difference.
        np.testing.assert_allclose(around.curvatures, -2, atol=1e-2)
        np.testing.assert_array_less(around.curvature_errors, 1e-2)
        # The noise adds 2 * N(0, 1) to an episode's slope, which is at most 6 without it.
        np.testing.assert_allclose(around.slope_errors, 2 / 20, rtol=0.15)
        self.assertBetween(np.abs(around.slopes).max(), 5.5, 6.3)
        self.assertLen(around.plot().axes[0].containers[0][0].get_xdata(), 12)
        # A step gains a tenth of the slope and loses 0.01, and two standard errors are 0.02.
        self.assertIn(f"along {np.sum(np.abs(around.slopes) > 0.3)} of the", str(around))

    def test_fixed_spread_is_blended_but_not_extrapolated_and_entropy_is_added(self):
        options = {**EXACT, "entropy_weight": 0.5, "span": (0, 1.5), "n_points": 4}
        line = landscapes.line(self.env, at(0, 0, 3.0), at(0, 0, 1.0), **options)
        entropies = np.log(2 * np.pi * np.e * np.array([3, 2, 1, 1]) ** 2)
        np.testing.assert_allclose(line.means, 0.5 * entropies, rtol=1e-5)

    def test_line_agrees_with_the_exact_discounted_return(self):
        task = gradient_checks.delayed_reward_mdp()
        ends = [custom_policies.SoftmaxTable([[odds, 0.0]] * 6) for odds in (-2.0, 2.0)]
        line = landscapes.line(task.make_batch_env(100), *ends, n_points=2, discount=0.8, **NOISY)
        exact = [task.expected_return(policy, 0.8) for policy in ends]
        np.testing.assert_array_less(np.abs(line.means - exact), 3.5 * line.standard_errors)

    @pytest.mark.slow
    def test_each_end_keeps_its_own_normaliser(self):
        env = batch_env.make_batch_env(lambda: envs.AnySpaces(action_space=envs.SPACES["box"]), 4)
        ends = []
        for seed in range(2):
            normalized = wrappers.Normalize(env)
            policy = policies.make_policy(env, hidden_sizes=(2,), activation="gelu")
            trajectory_collector.collect_trajectories(normalized, policy, seed=seed)
            path = pathlib.Path(self.create_tempdir(), "policy.keras")
            policy_files.save_policy(policy, path, normalized)
            ends.append(policy_files.load_policy(path))
        line = landscapes.line(env, *ends, n_points=2, n_episodes=4, seed=5, progress=False)
        for policy, returns in zip(ends, line.returns, strict=True):
            rewards = trajectory_collector.collect_trajectories(env, policy, seed=5).rewards
            np.testing.assert_allclose(returns, rewards.sum(axis=0), atol=1e-4)

    def test_weights_are_put_back_after_success_and_after_an_interrupt(self):
        policy = at(0.1, 0.2, std=0.3)
        before = policy.get_weights()
        landscapes.line(self.env, policy, at(1, 1), **EXACT)
        np.testing.assert_equal(policy.get_weights(), before)
        with self.assertRaises(KeyboardInterrupt):
            landscapes.line(self.env, policy, at(100, 0), **EXACT)
        np.testing.assert_equal(policy.get_weights(), before)

    @pytest.mark.slow
    def test_progress_is_shown_and_the_report_saves(self):
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            plane = landscapes.plane(self.env, at(0, 0), n_points=2)
        self.assertIn("4/4", shown.getvalue())
        path = pathlib.Path(self.create_tempdir(), "plane.html")
        plane.save(path)
        self.assertRegex(path.read_text(encoding="utf-8"), "<table>.*data:image/png")

    def test_policies_of_different_shapes_are_refused(self):
        with self.assertRaisesRegex(ValueError, r"different shapes.*\(1, 2\).*\(1, 4\)"):
            landscapes.line(self.env, at(0, 0), policies.make_policy(self.env, hidden_sizes=(4,)))

    def test_policies_of_different_activations_are_refused(self):
        ends = [
            policies.make_policy(self.env, hidden_sizes=(4,), activation=name)
            for name in ("relu", "tanh")
        ]
        with self.assertRaisesRegex(ValueError, "with relu .* with tanh"):
            landscapes.line(self.env, *ends)

    @parameterized.parameters(
        ({"n_points": 1}, "n_points must be at least 2"),
        ({"n_points": 1000}, "more than the limit"),
        ({"span": (1, 0)}, "the smaller first"),
        ({"others": [None]}, "two policies"),
        ({"discount": 2}, "between 0 and 1"),
    )
    def test_bad_option_is_named(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            landscapes.plane(self.env, at(0, 0), **options)
