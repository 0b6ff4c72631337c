"""Segments, off-policy estimators and higher derivatives, against the tabular tasks."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from examples import maml
from rollgrad import datasets, gradient_checks, objectives, param_utils, policies, rl_utils
from rollgrad._support import global_random
from rollgrad.trajectory_collector import Collector, score_trajectories

DISCOUNT = 0.9


def small_task():
    return gradient_checks.random_mdp(3, 2, horizon=3)


def table_policy(task, seed):
    policy = task.make_policy()
    kernel = policy.output_layer.kernel
    kernel.assign(np.random.default_rng(seed).normal(size=kernel.shape))
    return policy, tf.nn.softmax(kernel).numpy().astype(float)


def all_episodes(task, table):
    """Returns every possible episode, and its probability under a table of action probabilities."""
    n_states, n_actions, _ = task.transitions.shape
    growing = [([state], [], [], chance) for state, chance in enumerate(task.start) if chance]
    ended = []
    while growing:
        states, actions, rewards, chance = growing.pop()
        for action, state in itertools.product(range(n_actions), range(n_states)):
            move = states[-1], action, state
            longer = [*states, state], [*actions, action], [*rewards, task.rewards[move]]
            is_over = task.is_terminal[state] or len(states) == task.horizon
            (ended if is_over else growing).append(
                (*longer, chance * table[move[:2]] * task.transitions[move])
            )
    states, actions, rewards, chances = zip(*ended, strict=True)
    seen, finals = np.concatenate([s[:-1] for s in states]), np.array([s[-1] for s in states])
    taken, terminated = np.concatenate(actions), task.is_terminal[finals]
    dataset = datasets.Dataset(
        *(task.observation_space, task.action_space, seen, taken, np.concatenate(rewards)),
        *(np.array(list(map(len, actions))), terminated, ~terminated, finals),
        log_probs=np.log(table[seen, taken]).astype(np.float32),
    )
    return dataset, np.float32(chances)


def flat_gradient(tape, value, policy):
    return gradient_checks.flatten_gradients(
        tape.gradient(value, policy.trainable_variables), policy
    )


def exact_hessian_times(task, policy, vector, discount, size=1e-2):
    """By central differences of the exact gradient."""
    weights, length = param_utils.get_flat_params(policy).numpy(), np.linalg.norm(vector)
    ahead, behind = (
        task.exact_gradient(param_utils.set_flat_params(policy, weights + step * vector), discount)
        for step in (size / length, -size / length)
    )
    param_utils.set_flat_params(policy, weights)
    return (ahead - behind) * length / (2 * size)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


class ValuesTest(parameterized.TestCase):
    def test_exact_values_by_hand(self):
        # State 0 pays 1 for staying, and 4 for moving to the terminal state.
        transitions = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
        task = gradient_checks.TabularMDP(transitions, [[1, 4], [9, 9]], 2, terminal_states=[1])
        values = task.exact_values([[0.5, 0.5]] * 2, 0.5)
        np.testing.assert_allclose(values, [[2.5 + 0.5 * 0.5 * 2.5, 0], [2.5, 0], [0, 0]])

    @pytest.mark.slow
    def test_segments_bootstrapped_with_exact_values_are_consistent(self):
        task = gradient_checks.delayed_reward_mdp()
        policy, n_slots = task.make_policy(), 512
        values, env = task.exact_values(policy, DISCOUNT), task.make_batch_env(n_slots)

        def gradient(bootstraps, env, policy, seed):
            collector, loss = Collector(env, policy, seed=seed), 0.0
            with tf.GradientTape() as tape:
                for n_steps in (1, 2, 5):  # The horizon is 8, so each slot's first episode ends.
                    rewards, log_probs, masks, _ = result = collector.segments(n_steps)
                    batch = result.batch
                    finals = values[batch.first_steps + batch.lengths, batch.final_observations]
                    returns = rl_utils.compute_discounted_return(
                        rewards, DISCOUNT, masks, bootstrap_values=finals * bootstraps
                    )
                    ages = batch.first_steps + np.arange(len(masks))[:, None]
                    weights = DISCOUNT**ages * (batch.worlds < n_slots) * returns
                    loss -= tf.reduce_sum(log_probs * weights) / n_slots
            return tape.gradient(loss, policy.trainable_variables)

        verdicts = [
            gradient_checks.check_estimator(
                gradient_fn=lambda *arguments, flag=bootstraps: gradient(flag, *arguments),
                task=task,
                policy=policy,
                env=env,
                discount=DISCOUNT,
                seed=0,
                n_trajectories=n_slots,
            ).verdict
            for bootstraps in (True, False)
        ]
        self.assertEqual(verdicts, ["consistent", "biased"])


class OffPolicyTest(parameterized.TestCase):
    @parameterized.parameters("decision", "episode")
    def test_weighted_return_of_all_episodes_has_the_exact_value_and_gradient(self, per):
        task = small_task()
        (policy, _), (_, behaviour) = table_policy(task, 0), table_policy(task, 1)
        dataset, chances = all_episodes(task, behaviour)
        with tf.GradientTape() as tape:
            rewards, log_probs, masks, _ = result = score_trajectories(policy, dataset)
            weights = rl_utils.importance_weights(log_probs, result.batch.log_probs, masks, per=per)
            value = tf.reduce_sum(weights * rewards * chances)
        np.testing.assert_allclose(value, task.expected_return(policy), rtol=1e-5)
        self.assertLess(
            distance(flat_gradient(tape, value, policy), task.exact_gradient(policy)), 1e-4
        )

    @pytest.mark.slow
    def test_weighted_gradient_is_consistent_where_the_unweighted_one_is_biased(self):
        task = gradient_checks.delayed_reward_mdp()
        behaviour = task.make_policy()
        behaviour.output_layer.bias.assign([0.7, 0.0])

        def verdict(is_weighted):
            def gradient(env, policy, seed):
                batch = Collector(env, behaviour).act(seed=seed)
                with tf.GradientTape() as tape:
                    rewards, log_probs, masks, _ = result = score_trajectories(policy, batch)
                    weights = rl_utils.importance_weights(log_probs, batch.log_probs, masks)
                    weighted = -tf.reduce_sum(weights * rewards) / len(batch)
                    loss = weighted if is_weighted else gradient_checks.reinforce_loss()(result)
                return tape.gradient(loss, policy.trainable_variables)

            return gradient_checks.check_estimator(gradient_fn=gradient, task=task, seed=0).verdict

        self.assertEqual([verdict(True), verdict(False)], ["consistent", "biased"])

    @parameterized.parameters((1.0, 1.0), (1.5, 0.5), (np.inf, 1.0))
    @pytest.mark.slow
    def test_vtrace_meets_its_known_fixed_point(self, max_ratio, max_trace):
        task = small_task()
        (policy, target), (_, behaviour) = table_policy(task, 0), table_policy(task, 1)
        dataset, chances = all_episodes(task, behaviour)
        rewards, log_probs, masks, _ = result = score_trajectories(policy, dataset)
        times = np.arange(task.horizon)[:, None].repeat(len(dataset), axis=1)
        places, values = (times, result.batch.observations), np.zeros((task.horizon, 3))
        for _ in range(30):  # Each value becomes its expected target.
            targets, _ = rl_utils.compute_vtrace(
                *(rewards, values[places], log_probs, result.batch.log_probs, DISCOUNT, masks),
                max_ratio=max_ratio,
                max_trace=max_trace,
            )
            totals, shares = np.zeros((2, *values.shape))
            np.add.at(totals, places, targets * masks * chances)
            np.add.at(shares, places, masks * chances)
            values = totals / np.maximum(shares, 1e-30)
        between = np.minimum(max_ratio * behaviour, target)
        between /= between.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(values, task.exact_values(between, DISCOUNT)[:-1], atol=1e-4)
        self.assertEqual(np.allclose(between, target, atol=0.02), max_ratio == np.inf)


class HigherOrderTest(parameterized.TestCase):
    def test_dice_has_the_exact_hessian_with_any_baseline_and_reinforce_has_not(self):
        task = small_task()
        policy, table = table_policy(task, 0)
        dataset, chances = all_episodes(task, table)
        vector = np.random.default_rng(0).normal(size=8).astype(np.float32)
        dice = objectives.DiCE(discount=DISCOUNT, reduction="none")
        reinforce = objectives.REINFORCE(time_discount=DISCOUNT, reduction="none")
        losses = {
            "dice": lambda x: dice(x.log_probs, x.rewards, x.masks),
            "baseline": lambda x: dice(
                x.log_probs, x.rewards, x.masks, baselines=3.0 + x.batch.observations
            ),
            "reinforce": lambda x: reinforce(
                x.log_probs,
                rl_utils.compute_discounted_return(x.rewards, DISCOUNT, x.masks),
                x.masks,
            ),
        }
        exact, errors = exact_hessian_times(task, policy, vector, DISCOUNT), {}
        for name, loss_fn in losses.items():
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    value = -tf.reduce_sum(loss_fn(score_trajectories(policy, dataset)) * chances)
                gradient = flat_gradient(inner, value, policy)
                slope = tf.reduce_sum(gradient * vector)
            self.assertLess(distance(gradient, task.exact_gradient(policy, DISCOUNT)), 1e-4)
            errors[name] = distance(flat_gradient(outer, slope, policy), exact)
            if name != "reinforce":
                np.testing.assert_allclose(value, task.expected_return(policy, DISCOUNT), rtol=1e-5)
        self.assertLess(max(errors["dice"], errors["baseline"]), 1e-3)
        self.assertGreater(errors["reinforce"], 0.2)

    @pytest.mark.slow
    def test_maml_gradient_through_hidden_layers_is_the_exact_one(self):
        global_random.seed(0)
        task, size = maml.corridor(4), 0.5
        policy = policies.make_policy(task, hidden_sizes=(4, 4))
        start = param_utils.get_flat_params(policy).numpy()
        param_utils.set_flat_params(policy, start + size * task.exact_gradient(policy))
        first_order = task.exact_gradient(policy)
        param_utils.set_flat_params(policy, start)
        exact = first_order + size * exact_hessian_times(task, policy, first_order, 1.0)
        collector = Collector(task.make_batch_env(512), policy, seed=0)
        with tf.GradientTape() as tape:
            value = -maml.loss_after_one_step(collector, 20_000, step_size=size)
        self.assertLess(distance(flat_gradient(tape, value, policy), exact), 0.05)
        self.assertGreater(distance(first_order, exact), 0.2)


@pytest.mark.slow
class ComparisonTest(parameterized.TestCase):
    def test_estimators_see_the_same_batches_and_share_one_table_and_plot(self):
        def spoils(result):
            result.rewards[:] = 0
            return gradient_checks.reinforce_loss()(result)

        loss_fns = {"<b>$": spoils, "plain": gradient_checks.reinforce_loss()}
        loss_fns["loo"] = gradient_checks.reinforce_loss(baseline="leave_one_out")
        options = {"n_batches": 20, "n_trajectories": 64, "seed": 0}
        report = gradient_checks.compare_estimators(loss_fns, **options)
        alone = gradient_checks.check_estimator(loss_fns["plain"], **options)
        np.testing.assert_array_equal(report["plain"].estimates, alone.estimates)
        self.assertLess(report["loo"].variance, report["plain"].variance)
        self.assertRegex(str(report), r"(?s)<b>\$ +biased +100.0%.*plain.*loo")
        self.assertIn("&lt;b&gt;", report.to_html())
        labels = report.plot().axes[0].get_legend().get_texts()
        self.assertEqual([each.get_text() for each in labels], [*loss_fns])
        with self.assertRaisesRegex(TypeError, "must be a dict"):
            gradient_checks.compare_estimators([spoils])
