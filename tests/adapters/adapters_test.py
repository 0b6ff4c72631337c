import functools
import types

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from absl.testing import parameterized
from stable_baselines3.common import atari_wrappers, callbacks, evaluation, monitor, vec_env

from rollgrad import adapters, batch_env
from tests import envs

Mode = gym.vector.AutoresetMode
DICT_SPACE = gym.spaces.Dict(a=envs.SPACES["box"], b=envs.SPACES["discrete"])
FACTORIES = (
    ("cartpole", functools.partial(gym.make, "CartPole-v1", max_episode_steps=15)),
    ("pendulum", functools.partial(gym.make, "Pendulum-v1", max_episode_steps=7)),
    ("infos", functools.partial(envs.Counter, 4)),
    ("dict", functools.partial(envs.AnySpaces, DICT_SPACE)),
)


def random_actions(space, n_steps, n_envs):
    space.seed(0)
    return [np.array([space.sample() for _ in range(n_envs)]) for _ in range(n_steps)]


class AutoResetTest(parameterized.TestCase):
    def test_no_transition_joins_two_episodes(self):
        view = adapters.AutoResetEnv(batch_env.BatchEnv([envs.Counter(3, 2.0)]))
        before, transitions, episodes = view.reset(), [], []
        for _ in range(9):
            step = view.step([0])
            transitions.append((before.item(), step.final_obs.item(), step.terminated.item()))
            episodes += [(each["l"], each["r"]) for each in step.episodes.values()]
            before = step.obs
        self.assertEqual(transitions, [(0, 1, False), (1, 2, False), (2, 3, True)] * 3)
        self.assertEqual(episodes, [(3, 6.0)] * 3)

    def test_agent_that_leaves_idles_until_its_world_ends(self):
        view = adapters.AutoResetEnv(batch_env.BatchEnv([envs.LeavingAgents]))
        view.reset()
        steps = [view.step([0] * 3) for _ in range(4)]
        self.assertEqual([step.rewards.sum() for step in steps], [3, 2, 1, 3])
        self.assertEqual([step.terminated.sum() for step in steps], [0, 0, 3, 0])
        self.assertEqual(steps[1].infos, [{"live": False}, {}, {}])
        self.assertEqual([each["l"] for each in steps[2].episodes.values()], [1, 2, 3])


class GymnasiumTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{name}_{mode.name}", factory, mode)
        for name, factory in FACTORIES
        for mode in (Mode.NEXT_STEP, Mode.SAME_STEP)
    )
    def test_stream_equals_sync_vector_env(self, factory, mode):
        ours = adapters.to_gymnasium(batch_env.BatchEnv([factory] * 3), autoreset_mode=mode)
        theirs = gym.vector.SyncVectorEnv([factory] * 3, autoreset_mode=mode)
        self.assertEqual(ours.observation_space, theirs.observation_space)
        self.assertEqual(ours.action_space, theirs.action_space)
        calls = [lambda env: env.reset(seed=3)]
        for actions in random_actions(ours.single_action_space, 40, 3):
            calls.append(lambda env, actions=actions: env.step(actions))
        calls.insert(9, lambda env: env.reset(options={"reset_mask": np.array([0, 1, 0], bool)}))
        for call in calls:
            found, expected = call(ours), call(theirs)
            for infos in (found[-1], expected[-1]):
                infos.pop("options", None)  # Gymnasium hands on an emptied dict, and not None.
                infos.pop("_options", None)
                infos["final_obs"] = list(infos.get("final_obs", ()))
            np.testing.assert_equal(found, expected)

    def test_vector_wrappers_and_attributes_work(self):
        def wrap(env):
            wrappers = gym.wrappers.vector
            env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(env))
            return wrappers.ClipAction(wrappers.NormalizeReward(env))

        factory, results = FACTORIES[1][1], []
        batch = batch_env.BatchEnv([factory] * 2)
        for env in (adapters.to_gymnasium(batch), gym.vector.SyncVectorEnv([factory] * 2)):
            env.set_attr("g", [1.0, 2.0])
            self.assertEqual(env.get_attr("g"), (1.0, 2.0))
            self.assertEqual(env.call("has_wrapper_attr", "g"), (True, True))
            env = wrap(env)
            env.reset(seed=0)
            *step, infos = [env.step(np.full((2, 1), 9, np.float32)) for _ in range(15)][-1]
            results.append([*step, infos["episode"]["r"], infos["episode"]["l"]])
            env.close()
        np.testing.assert_equal(*results)


class StableBaselinesTest(parameterized.TestCase):
    @parameterized.named_parameters(*FACTORIES)
    def test_stream_equals_dummy_vec_env(self, factory):
        ours = adapters.to_sb3(batch_env.BatchEnv([factory] * 3))
        theirs = vec_env.DummyVecEnv([lambda: monitor.Monitor(factory())] * 3)
        for env in (ours, theirs):
            env.seed(3)
            env.set_options([{}, {"unused": 1}, {}])
        np.testing.assert_equal(
            ours.reset(), dict(o) if isinstance(o := theirs.reset(), dict) else o
        )
        for actions in random_actions(ours.action_space, 40, 3):
            found, expected = ours.step(actions), theirs.step(actions)
            for ours_info, theirs_info in zip(found[3], expected[3], strict=True):
                if "episode" in theirs_info:
                    first, second = ours_info.pop("episode"), theirs_info.pop("episode")
                    self.assertEqual(first["l"], second["l"])
                    self.assertAlmostEqual(first["r"], second["r"], places=5)
            np.testing.assert_equal(found, expected)
            self.assertEqual(found[1].dtype, expected[1].dtype)
            self.assertEqual(ours.reset_infos, theirs.reset_infos)

    @pytest.mark.slow
    def test_a_lost_life_is_no_episode_to_a_monitor_inside(self):
        def make():
            game = gym.make("ale_py:SpaceInvadersNoFrameskip-v4")
            return atari_wrappers.AtariWrapper(monitor.Monitor(game))

        firing = types.SimpleNamespace(predict=lambda *_, **__: (np.array([1]), None))
        scores = []
        for env in (adapters.to_sb3(batch_env.make_batch_env(make)), vec_env.DummyVecEnv([make])):
            env.seed(0)
            scores.append(evaluation.evaluate_policy(firing, env, 2, return_episode_rewards=True))
            env.close()
        self.assertEqual(*scores)

    def test_an_info_of_none_is_an_empty_one(self):
        env = adapters.to_sb3(batch_env.BatchEnv([envs.GivesInfo(None)]))
        env.reset()
        self.assertEqual(env.step([0])[3], [{"TimeLimit.truncated": False}])

    def test_attributes_and_images(self):
        batch = batch_env.make_batch_env(
            "CartPole-v1", 2, env_kwargs={"render_mode": "rgb_array"}, wrappers=[monitor.Monitor]
        )
        env = adapters.to_sb3(batch)
        self.addCleanup(env.close)
        env.reset()
        env.set_attr("gravity", 1.0, 1)
        self.assertEqual(env.get_attr("gravity"), [9.8, 1.0])
        self.assertEqual((env.has_attr("tau"), env.has_attr("nothing")), (True, False))
        self.assertEqual(env.env_method("get_total_steps", indices=[0]), [0])
        self.assertEqual(env.env_is_wrapped(monitor.Monitor), [True, True])
        self.assertEqual(env.render().shape, (800, 600, 3))

    @pytest.mark.slow
    def test_ppo_learns_through_workers_and_sb3s_own_wrappers(self):
        def make(**options):
            env = adapters.to_sb3(batch_env.make_batch_env("CartPole-v1", 8, seed=0, **options))
            self.addCleanup(env.close)
            return vec_env.VecNormalize(vec_env.VecFrameStack(env, 2))

        env, eval_env = make(backend="process", n_workers=2), make()
        callback = callbacks.EvalCallback(eval_env, eval_freq=512, verbose=0, warn=False)
        model = sb3.PPO("MlpPolicy", env, n_steps=128, batch_size=256, learning_rate=2e-3, seed=0)
        model.learn(4096, callback)
        eval_env.training = eval_env.norm_reward = False
        mean, _ = evaluation.evaluate_policy(model, eval_env, 8, warn=False)
        self.assertGreater(mean, 80)  # A random policy gets 22.
        self.assertGreater(callback.best_mean_reward, 0)
        self.assertNotEmpty(model.ep_info_buffer)
        self.assertEqual(env.env_is_wrapped(monitor.Monitor, 0), [False])
        ((modules, _),) = env.unwrapped.batch.batch_core.apply(0, envs.process_facts)
        self.assertNotIn("torch", modules)
