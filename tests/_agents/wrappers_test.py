"""A saved policy holds its wrappers, or says which it lacks."""

import functools
import warnings
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, env_spec, policies, training, wrappers
from rollgrad._exports import visiting
from rollgrad.trajectory_collector import Collector
from tests import envs, tiny
from tests._agents import cue
from tests._agents.cue import raw, score, train
from tests._exports import runtimes
from tests.wrappers import helpers

G, make = gym.wrappers, batch_env.make_batch_env


def centred(observation):
    return 2 * (observation - 100.5)


class CentringSpec(env_spec.EnvSpec):
    def convert_obs_gym_to_tf(self, observations):
        return centred(super().convert_obs_gym_to_tf(observations))


class Centring(gym.Wrapper):
    """Its class does not tell that it changes observations."""

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return centred(observation), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return centred(observation), *rest


class Nosy(gym.Wrapper):
    """It needs an info and a list of the real environment's."""

    def step(self, action):
        observation, *rest, info = self.env.step(action)
        return observation + info["offset"] + self.unwrapped.offsets[0], *rest, info


class Shaping(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 0 * self.unwrapped.base, *rest


class Contrary(gym.Wrapper):
    def step(self, action):
        return self.env.step(1 - action)


class Bonus(wrappers.BatchWrapper):
    class Stage(wrappers.Stage):
        def step(self, slots, actions):
            outcome = self.inner.step(slots, actions)
            return outcome._replace(rewards=outcome.rewards + 1)

    def stage_factory(self):
        return self.Stage


def doubled(env):
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return G.TransformObservation(env, lambda x: np.tile(centred(x), 2), space)


class HeldTest(cue.WithFolder):
    def test_actions_are_on_the_environments_scale(self):
        rescale = functools.partial(G.RescaleAction, min_action=0.0, max_action=1.0)
        env = make("Pendulum-v1", 2, wrappers=[rescale])
        options = {"iterations": 1, "n_trajectories": 2, "max_steps": 5, "learning_rate": 0.01}
        policy = train(env, out=self.out, **options).policy
        shown = np.float32([1, 0, 0])
        torque = 4 * policy.get_dist(shown[None]).mean()[0] - 2
        loaded = training.load_policy(self.path)
        loaded.set_deterministic(True)
        np.testing.assert_allclose(loaded.act([shown])[0], torque, atol=1e-6)
        for each in (policy, loaded):
            training.export_policy(each, self.folder / "policy.onnx", env)
            (found,) = runtimes.replay(self.folder / "policy.onnx", [shown])
            np.testing.assert_allclose(found["action"], torque, atol=1e-6)
        behind = training.load_policy(self.path, env=rescale(gym.make("Pendulum-v1")))
        np.testing.assert_allclose(behind.get_dist(shown[None]).mean()[0], (torque + 2) / 4, 1e-5)
        by_hand = functools.partial(
            G.TransformAction, func=lambda x: 4 * x - 2, action_space=env.action_space
        )
        same = env, make("Pendulum-v1", 2, wrappers=[by_hand])
        for each in (policy, loaded):
            rewards = (Collector(x, each, max_steps=3).act(seed=0).rewards for x in same)
            np.testing.assert_allclose(*rewards, rtol=1e-5)
        other = make("Pendulum-v1", wrappers=[lambda x: G.RescaleAction(x, -1.0, 1.0)])
        with self.assertRaisesRegex(ValueError, r"RescaleAction with the bounds \[0.0\]"):
            Collector(other, loaded)

    @pytest.mark.slow
    def test_a_squashed_policy_samples_the_same_episodes_with_its_wrapper_inside(self):
        def pendulum(*own):
            return make("Pendulum-v1", 2, max_episode_steps=5, wrappers=own)

        env = pendulum(lambda x: G.RescaleAction(x, 0.0, 1.0))
        policy = policies.make_policy(env, squash=True)
        training.save_policy(policy, self.path, env)
        found = Collector(pendulum(), training.load_policy(self.path)).episodes(seed=0)
        expected = Collector(env, policy).episodes(seed=0)
        np.testing.assert_allclose(found.rewards, expected.rewards, rtol=1e-4)
        np.testing.assert_allclose(found.log_probs, expected.log_probs - np.log(4), atol=1e-4)

    @parameterized.parameters(
        (lambda: wrappers.FrameStack(raw(), 2), [[0, 3], [3, 5]], [[0, 3]]),
        (
            lambda: raw(wrappers=[lambda x: G.FrameStackObservation(x, 2)]),
            [[3, 3], [3, 5]],
            [[[3], [3]]],
        ),
    )
    def test_frames_are_stacked_unless_they_come_stacked(self, make_env, stacks, stacked):
        env = make_env()
        policy = policies.make_policy(env)
        policy.set_weights([np.array(1.0), np.eye(2), np.zeros(2)][-len(policy.weights) :])
        training.save_policy(policy, self.path, env)
        loaded = training.load_policy(self.path)
        state = loaded.initial_state(1)
        for frame, expected in zip((3.0, 5.0), stacks, strict=True):
            dist, state = loaded.get_dist_and_state([[frame]], state)
            np.testing.assert_array_equal(dist.logits, [expected])
        self.assertEqual(loaded.act(np.float32(stacked)).shape, (1,))
        with self.assertRaisesRegex(ValueError, "needs its state"):
            loaded.act([[3.0]])

    def test_stacked_frames_that_have_missed_the_normaliser_are_refused(self):
        env = wrappers.FrameStack(wrappers.Normalize(raw()), 2)
        training.save_policy(policies.make_policy(env), self.path, env)
        loaded = training.load_policy(self.path)
        with self.assertRaisesRegex(ValueError, "behind Normalize"):
            loaded.act([[100.0, 101.0]])
        with self.assertRaisesRegex(ValueError, "behind Normalize"):
            Collector(wrappers.FrameStack(raw(), 2), loaded)

    def test_what_gym_make_puts_on_belongs_to_the_task(self):
        gym.register("CentredCue-v0", lambda: Centring(cue.Cue()), disable_env_checker=True)
        self.addCleanup(gym.registry.pop, "CentredCue-v0")
        train(make("CentredCue-v0", 8), out=self.out)
        loaded = training.load_policy(self.path)
        loaded.set_deterministic(True)
        np.testing.assert_array_equal(loaded.act([[-1.0], [1.0]]), [0, 1])

    def test_wrappers_that_change_only_rewards_are_no_obstacle(self):
        env = Bonus(wrappers.Normalize(raw(wrappers=[Shaping])))
        with warnings.catch_warnings(action="error", category=UserWarning):
            training.save_policy(train(env).policy, self.path, env)
        self.assertEqual(score(training.load_policy(self.path), raw()), 8)

    def test_sticky_actions_belong_to_the_task(self):
        env = raw(wrappers=[lambda x: G.StickyAction(x, 0.25)])
        policy = policies.make_policy(env)
        training.save_policy(policy, self.path, env)
        self.assertEqual(score(training.load_policy(self.path), raw()), score(policy, raw()))

    def test_a_policy_is_saved_whole_after_its_batch_has_been_closed(self):
        with cue.NORMALIZED["gymnasium"]() as env:
            policy = train(env).policy
        training.save_policy(policy, self.path, env)
        self.assertEqual(score(training.load_policy(self.path), raw()), 8)

    def test_masks_are_asked_for_if_it_was_trained_with_them(self):
        env = make(envs.TAXI, 2)
        train(env, out=self.out, iterations=1, n_trajectories=2, max_steps=3)
        loaded = training.load_policy(self.path)
        with self.assertRaisesRegex(ValueError, "trained with action masks"):
            loaded.act([7])
        self.assertEqual(loaded.act([7], np.eye(6)[[4]]), [4])
        self.assertBetween(loaded.act([7], True)[0], 0, 5)


class LackingTest(cue.WithFolder):
    @parameterized.named_parameters(
        (
            "function",
            "TransformObservation",
            lambda: raw(wrappers=[lambda x: G.TransformObservation(x, centred, None)]),
        ),
        ("plain_wrapper", "Centring", lambda: raw(wrappers=[Centring])),
        ("of_actions", "Contrary", lambda: wrappers.Normalize(raw(wrappers=[Contrary]))),
        ("of_a_batch", "Scaled", lambda: helpers.Scaled(wrappers.Normalize(raw()), -1.0)),
        (
            "of_a_vector_env",
            "vector.NormalizeObservation",
            lambda: batch_env.BatchEnv.from_vector_env(
                G.vector.NormalizeObservation(gym.vector.SyncVectorEnv([cue.Cue] * 8))
            ),
        ),
    )
    def test_one_whose_absence_would_pass_unnoticed_is_named(self, name, make_env):
        env = make_env()
        policy = train(env, out=self.out).policy
        loaded = training.load_policy(self.path)
        for use in (
            lambda: score(loaded, raw()),
            lambda: loaded.act([[100.0]]),
            lambda: training.save_policy(policy, self.folder / "other.keras", env),
            lambda: training.export_policy(policy, self.folder / "policy.onnx", env),
        ):
            with self.assertRaisesRegex(ValueError, f"trained behind {name}"):
                use()
        self.assertEqual(list(self.folder.iterdir()), [self.out])
        self.assertEqual(score(loaded, env), 8)

    def test_so_is_one_that_reads_the_infos_and_the_state_of_its_environment(self):
        inner = cue.Cue()
        inner.offsets = [2.0]
        env = batch_env.BatchEnv([Nosy(inner)])
        with self.assertRaisesRegex(ValueError, "trained behind Nosy"):
            training.save_policy(policies.make_policy(env), self.path, env)

    def test_each_cure_that_the_error_names_works(self):
        env = raw(wrappers=[Centring])
        policy, shown = train(env, out=self.out).policy, np.float32([[-1], [1]])
        training.save_policy(policy, self.folder / "p.keras", env, part_of_env=["Centring"])
        for loaded in (
            training.load_policy(self.folder / "p.keras"),
            training.load_policy(self.path, env=Centring(cue.Cue())),
        ):
            loaded.set_deterministic(True)
            np.testing.assert_array_equal(loaded.act(shown), [0, 1])
        training.export_policy(policy, self.folder / "p.onnx", env, part_of_env=["Centring"])
        self.assertEqual(
            [x["action"] for x in runtimes.replay(self.folder / "p.onnx", shown)], [0, 1]
        )
        with self.assertRaisesRegex(ValueError, "part_of_env names Centering.*are: Centring"):
            training.save_policy(policy, self.path, env, part_of_env=["Centering"])

    def test_a_loaded_policy_is_exported_behind_the_batch_wrapper_that_it_lacks(self):
        env = helpers.Scaled(wrappers.FrameStack(raw(), 2), 2.0)
        with mock.patch.object(visiting, "_play", wraps=visiting._play) as play:
            training.save_policy(policies.make_policy(env), self.path, env, part_of_env=["Scaled"])
            training.export_policy(training.load_policy(self.path), self.folder / "p.onnx", env)
        self.assertIs(play.call_args.args[0].env, env)

    def test_one_that_changes_the_shape_is_left_to_the_user_and_the_file_says_so(self):
        env = wrappers.Normalize(raw(wrappers=[doubled]))
        policy = train(env).policy
        for save, name in ((training.save_policy, "p.keras"), (training.export_policy, "p.onnx")):
            with self.assertWarnsRegex(
                UserWarning, "takes the observations of TransformObservation"
            ):
                save(policy, self.folder / name, env)
        loaded = training.load_policy(self.folder / "p.keras")
        self.assertEqual(score(loaded, raw(wrappers=[doubled])), 8)
        for use in (lambda: score(loaded, raw()), lambda: loaded.act([[100.0]])):
            with self.assertRaisesRegex(ValueError, r"\(2,\).*as behind TransformObservation"):
                use()

    def test_a_spec_of_ones_own_is_named(self):
        env = raw()
        spec = CentringSpec(env)
        policy = train(env, policies.make_policy(spec), env_spec=spec, out=self.out).policy
        loaded = training.load_policy(self.path)
        for use in (
            lambda: score(loaded, env),
            lambda: loaded.act([[100.0]]),
            lambda: training.export_policy(policy, self.folder / "policy.onnx", env),
            lambda: training.export_policy(loaded, self.folder / "policy.onnx", env),
            lambda: training.save_policy(policy, self.folder / "other.keras", env),
        ):
            with self.assertRaisesRegex(ValueError, "CentringSpec"):
                use()
        self.assertEqual(list(self.folder.iterdir()), [self.out])
        self.assertEqual(score(loaded, env, env_spec=spec), 8)

    def test_a_policy_that_was_trained_with_a_wrapper_of_ones_own_does_not_take_it_along(self):
        policy = train(helpers.Scaled(tiny.pay(3), 5.0), tiny.plain(), iterations=1).policy
        batch = Collector(tiny.pay(3), policy).act()
        np.testing.assert_array_equal(batch.features()[:, 0, 0], [0, 1, 2])
