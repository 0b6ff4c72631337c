"""The exact returns and gradients, against enumeration, quadrature and hand arithmetic."""

import warnings

import numpy as np
import pytest
from absl.testing import parameterized
from gymnasium.utils import env_checker
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats

from rollgrad import gradient_checks, policies, trajectory_collector
from tests import custom_policies

TASKS = (
    ("delayed_reward", gradient_checks.delayed_reward_mdp),
    ("random_mdp", gradient_checks.random_mdp),
    ("linear_quadratic", gradient_checks.LinearQuadratic),
    ("clipped_bandit", gradient_checks.ClippedBandit),
)
STAY = [[[1.0, 0.0]], [[0.0, 1.0]]]


def sum_over_paths(mdp, choices, discount):
    def onwards(state, time):
        if time == mdp.horizon or mdp.is_terminal[state]:
            return 0.0
        return sum(
            choices[state, action]
            * chance
            * (mdp.rewards[state, action, after] + discount * onwards(after, time + 1))
            for (action, after), chance in np.ndenumerate(mdp.transitions[state])
        )

    return sum(chance * onwards(state, 0) for state, chance in enumerate(mdp.start))


def linear_normal(kernel, bias, std):
    policy = policies.NormalPolicyLearnedStd(1, std)
    policy(np.ones((1, 1)))
    policy.output_layer.set_weights([np.array([[kernel]]), np.array([bias])])
    return policy


class TabularTest(parameterized.TestCase):
    def test_return_by_hand(self):
        # Each step pays 1 and ends the episode half of the time: 1 + 0.5 * 0.8 + (0.5 * 0.8)**2.
        mdp = gradient_checks.TabularMDP(
            [[[0.5, 0.5]], [[0.0, 1.0]]], [[1.0], [9.0]], horizon=3, terminal_states=[1]
        )
        self.assertAlmostEqual(mdp.expected_return([[1.0], [1.0]], 0.8), 1.56)

    @settings(max_examples=10)
    @given(st.integers(0, 1000), st.integers(1, 3), st.floats(0, 1))
    def test_return_and_gradient_equal_the_sum_over_all_paths(self, seed, horizon, discount):
        mdp = gradient_checks.random_mdp(3, 2, horizon, seed=seed)
        logits = np.random.default_rng(seed).normal(size=(3, 2))

        def reference(flat):
            return sum_over_paths(mdp, special.softmax(flat.reshape(3, 2), axis=1), discount)

        policy = custom_policies.SoftmaxTable(logits)
        self.assertAlmostEqual(mdp.expected_return(policy, discount), reference(logits), places=5)
        slopes = optimize.approx_fprime(logits.ravel(), reference)
        np.testing.assert_allclose(mdp.exact_gradient(policy, discount), slopes, atol=1e-5)

    def test_default_task_has_uneven_lengths_and_both_endings(self):
        task = gradient_checks.delayed_reward_mdp()
        batch = trajectory_collector.repeat_collect_trajectories(
            task.make_batch_env(64), task.make_policy(), 500, seed=0
        ).batch
        self.assertEqual(set(batch.lengths), set(range(1, 9)))
        self.assertTrue(batch.terminated.any() and batch.truncated.any())

    @parameterized.parameters(
        ({"transitions": [[[0.5, 0.4]], [[0, 1]]]}, r"transitions\[0, 0\] .* sums to 0.9"),
        ({"transitions": [[[1.5, -0.5]], [[0, 1]]]}, "at least 0"),
        ({"transitions": [[1.0]]}, r"\[S, A, S\] is needed"),
        ({"transitions": np.broadcast_to(0.0, (4000, 1, 4000))}, "the limit"),
        ({"rewards": [1.0, 2.0]}, r"rewards has shape \(2,\)"),
        ({"rewards": [[np.nan], [0.0]]}, "rewards must be finite"),
        ({"start": [0.2, 0.2]}, "start is .* sums to 0.4"),
        ({"terminal_states": [2]}, "no state 2"),
        ({"terminal_states": [0]}, "State 0 is terminal"),
        ({"horizon": 0}, "horizon must be at least 1"),
    )
    def test_bad_table_is_named(self, changes, message):
        arguments = {"transitions": STAY, "rewards": [[0.0], [0.0]], "horizon": 2, **changes}
        with self.assertRaisesRegex(ValueError, message):
            gradient_checks.TabularMDP(**arguments)


class ClosedFormTest(parameterized.TestCase):
    def test_linear_quadratic_by_hand(self):
        task = gradient_checks.LinearQuadratic(
            [[1.0]], [[2.0]], 2, action_cost=[[3.0]], start_std=0.5, noise_std=0.1
        )

        def reference(parameters):
            log_std, gain, offset = parameters
            mean, variance, noise, total = 1.0, 0.25, np.exp(2 * log_std), 0.0
            for weight in (1.0, 0.9):
                action_square = (gain * mean + offset) ** 2 + gain**2 * variance + noise
                mean = (1 + 2 * gain) * mean + 2 * offset
                variance = (1 + 2 * gain) ** 2 * variance + 4 * noise + 0.01
                total -= weight * (mean**2 + variance + 3 * action_square)
            return total

        policy, parameters = linear_normal(-0.3, 0.2, 0.5), np.array([np.log(0.5), -0.3, 0.2])
        self.assertAlmostEqual(task.expected_return(policy, 0.9), reference(parameters), places=5)
        slopes = optimize.approx_fprime(parameters, reference)
        np.testing.assert_allclose(task.exact_gradient(policy, 0.9), slopes, rtol=1e-4)

    @parameterized.parameters((0.5, 1.0), (-3.0, 0.7), (0.0, 0.2))
    def test_clipped_bandit_equals_quadrature(self, mean, std):
        def reference(parameters):
            def integrand(z):
                action = parameters[1] + parameters[2] + np.exp(parameters[0]) * z
                return -((np.clip(action, -1, 2) - 0.3) ** 2) * np.exp(-z * z / 2)

            grid = np.linspace(-9, 9, 200_001)
            return integrate.trapezoid(integrand(grid), grid) * stats.norm.pdf(0)

        task = gradient_checks.ClippedBandit(0.3, -1.0, 2.0)
        policy, parameters = linear_normal(0.0, mean, std), np.array([np.log(std), 0.0, mean])
        self.assertAlmostEqual(task.expected_return(policy), reference(parameters), places=5)
        slopes = optimize.approx_fprime(parameters, reference, 1e-6)
        np.testing.assert_allclose(task.exact_gradient(policy), slopes, atol=1e-4)

    @parameterized.named_parameters(*TASKS)
    @pytest.mark.slow
    def test_task_is_a_gymnasium_environment_whose_episodes_have_the_exact_mean(self, make_task):
        with warnings.catch_warnings(action="ignore"):
            env_checker.check_env(make_task(), skip_render_check=True)
        task = make_task()
        policy = task.make_policy()
        rewards = trajectory_collector.repeat_collect_trajectories(
            task.make_batch_env(256), policy, 3000, seed=0
        ).rewards
        returns = 0.9 ** np.arange(len(rewards)) @ rewards
        self.assertLess(
            abs(returns.mean() - task.expected_return(policy, 0.9)), 3.5 * stats.sem(returns)
        )

    @parameterized.parameters(
        ({"hidden_sizes": (4,)}, "linear in the state"),
        # Linear at its present weights, but not at any near them.
        (
            {"layer_arguments": {"kernel_initializer": "zeros"}, "hidden_sizes": (4,)},
            "linear in the state",
        ),
        ({"recurrent": "gru"}, "no memory"),
    )
    def test_policy_outside_the_closed_form_is_refused(self, options, message):
        policy = policies.NormalPolicyFixedStd(1, 1.0, **options)
        with self.assertRaisesRegex(ValueError, message):
            gradient_checks.LinearQuadratic().exact_gradient(policy)

    def test_policy_that_is_not_normal_is_refused(self):
        with self.assertRaisesRegex(ValueError, "diagonal Normal policy.*SquashedNormal"):
            gradient_checks.ClippedBandit().expected_return(policies.SquashedNormalPolicy(1))
