"""No forbidden action is taken, wherever the mask is offered. The environment raises at one."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, datasets, evaluation, landscapes, policies, wrappers
from rollgrad.trajectory_collector import repeat_collect_trajectories as collect
from tests import custom_policies, envs

PLACES = ("info", "step_info", "method", "observation")
Mode = gym.vector.AutoresetMode


class MaskedBox(envs.Pay):
    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.ones(1)}


class ActionMasksTest(parameterized.TestCase):
    def assert_obeyed(self, env, policy=None, **options):
        result = collect(env, policy or policies.make_policy(env), 12, seed=0, **options)
        np.testing.assert_allclose(result.log_probs[1:], 0, atol=1e-6)  # There was no choice.
        return result

    @parameterized.parameters(
        (lambda env, policy, **given: datasets.collect(env, policy, n_episodes=1, **given),),
        (lambda env, policy, **given: evaluation.evaluate_policy(policy, env, 1, **given),),
        (
            lambda env, policy, **given: landscapes.random_directions(
                env, policy, n_directions=1, n_episodes=2, progress=False, **given
            ),
        ),
    )
    def test_the_cure_that_an_error_names_works_where_it_was_raised(self, call):
        env = batch_env.BatchEnv([MaskedBox()])
        policy = policies.make_policy(env)
        with self.assertRaisesRegex(ValueError, "Pass use_action_masks=False"):
            call(env, policy)
        call(env, policy, use_action_masks=False, actor="numpy")
        with self.assertRaisesRegex(ValueError, "actor"):
            call(env, policy, use_action_masks=False, actor="none")

    @parameterized.parameters(
        *((where, "serial") for where in PLACES), ("step_info", "process"), ("method", "process")
    )
    @pytest.mark.slow
    def test_they_are_obeyed_under_wrappers_that_change_the_observation(self, where, backend):
        with batch_env.make_batch_env(
            envs.OneAllowed,
            3,
            backend=backend,
            env_kwargs={"where": where},
            wrappers=[gym.Wrapper],
            flatten_dict_observations=True,
        ) as raw:
            env = wrappers.Normalize(wrappers.FrameStack(raw, 2))
            self.assert_obeyed(env)
            self.assert_obeyed(
                env, custom_policies.SoftmaxTable(np.zeros((env.observation_space.shape[0], 4)))
            )
            with self.assertRaisesRegex(RuntimeError, "is forbidden"):
                self.assert_obeyed(env, use_action_masks=False)

    @parameterized.product(where=PLACES, mode=tuple(Mode))
    def test_a_vector_environments_idle_members_get_allowed_actions(self, where, mode):
        factories = [functools.partial(envs.OneAllowed, where)] * 4
        vector_env = gym.vector.SyncVectorEnv(factories, autoreset_mode=mode)
        self.assert_obeyed(batch_env.BatchEnv.from_vector_env(vector_env))

    @pytest.mark.slow
    def test_the_method_is_reached_in_an_async_vector_environment(self):
        factories = [functools.partial(envs.OneAllowed, "method")] * 2
        vector_env = gym.vector.AsyncVectorEnv(factories, context="spawn")
        with batch_env.BatchEnv.from_vector_env(vector_env) as part:
            other = batch_env.BatchEnv(factories)
            with batch_env.BatchEnv.concatenate([part, other]) as env:
                self.assert_obeyed(env)

    def test_act_and_action_probability_take_masks_or_find_them_in_the_observation(self):
        env = batch_env.BatchEnv([envs.OneAllowed("observation") for _ in range(20)])
        policy, observations = policies.make_policy(env), env.reset(seed=0)
        allowed = observations["action_mask"]
        np.testing.assert_array_equal(policy.act(observations), allowed.argmax(axis=1))
        np.testing.assert_array_equal(policy.act(observations, [[1, 0, 0, 0]] * 20), 0)
        np.testing.assert_array_equal(evaluation.action_probability(policy, observations), allowed)
        with self.assertRaisesRegex(ValueError, r"shape \(20, 4\) and allow a choice"):
            policy.act(observations, np.zeros((20, 4)))

    def test_a_method_that_cannot_be_obeyed_warns(self):
        one = envs.Counter(action_space=gym.spaces.MultiBinary(2))
        one.action_masks = lambda: np.ones(4)
        env = batch_env.BatchEnv([one])
        with self.assertWarnsRegex(UserWarning, r"action_masks\(\).*not obeyed"):
            collect(env, policies.make_policy(env), 1)
