import gymnasium as gym
import numpy as np
from absl.testing import parameterized

from rollgrad import batch_env, policies, training
from rollgrad._support import global_random
from tests.training import runs


class Idle:
    def update(self, batch, context):
        return {}


class Lottery(gym.Env):
    """Shows a number drawn at the reset, and pays -1 a step for 2 steps or, if unlucky, for 100."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, luck=0.25):
        self.luck = luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drawn = self.np_random.random(1, np.float32)
        self.left = 2 if self.drawn < self.luck else 100
        return self.drawn, {}

    def step(self, action):
        self.left -= 1
        return self.drawn, -1.0, self.left == 0, False, {}


def make(n_slots=2, luck=0.25, **options):
    return batch_env.make_batch_env(Lottery, n_slots, env_kwargs={"luck": luck}, **options)


def train(env, **options):
    policy = policies.make_policy(env, hidden_sizes=())
    return training.train(env, policy, learner=Idle(), show_progress=False, **options).metrics


def draws(env, iterations=1, **options):
    """Returns the number of each iteration's first episode."""
    seen = []
    note = lambda progress: seen.append(progress.trajectories.batch.packed.observations[0, 0])  # noqa: E731
    train(env, iterations=iterations, callbacks=[note], **options)
    return seen


@parameterized.parameters({"n_trajectories": 2}, {"segment_steps": 100})
class SeedTest(parameterized.TestCase):
    def test_unseeded_calls_get_new_episodes_that_the_batch_or_keras_decides(self, **size):
        def twice(global_seed, **options):
            global_random.seed(global_seed)
            env = make(luck=1, **options)
            return draws(env, **size) + draws(env, **size)

        self.assertLen({*twice(0), *twice(1), *twice(0, seed=0), *twice(0, seed=1)}, 8)
        self.assertEqual(twice(0), twice(0))
        self.assertEqual(twice(0, seed=5), twice(1, seed=5))

    def test_a_resumed_run_keeps_the_seed_that_it_drew(self, **size):
        whole = draws(make(seed=3), 2, **size)
        options = {"out": self.create_tempdir().full_path, "resume": True, **size}
        first = draws(make(seed=3), 1, **options)
        with self.assertRaisesRegex(ValueError, "seed"):
            draws(make(), 2, seed=0, **options)
        self.assertEqual(first + draws(make(), 2, **options), whole)


class StopTest(parameterized.TestCase):
    @parameterized.parameters((8, 0), (8, 1), (8, 2), (2, 0), (1, 0))
    def test_short_episodes_that_end_first_do_not_stop_a_run(self, n_slots, seed):
        metrics = train(
            make(n_slots), segment_steps=8, iterations=30, stop_at_return=-10, seed=seed
        )
        self.assertLen(metrics, 30)

    @parameterized.parameters(
        (8, 1, 1),  # All 32 episodes of the first segment end in it.
        (1, 1, 2),  # Four end in each.
        (8, 0, 13),  # The first ones end at step 100.
    )
    def test_a_good_policy_stops_once_enough_episodes_have_ended(self, n_slots, luck, expected):
        metrics = train(make(n_slots, luck), segment_steps=8, iterations=30, stop_at_return=-100)
        self.assertLen(metrics, expected)

    def test_a_resumed_run_stops_where_an_unbroken_one_does(self):
        options = {"segment_steps": 8, "seed": 0, "resume": True}
        whole, broken = (self.create_tempdir().full_path for _ in range(2))
        global_random.seed(0)
        n_taken = len(train(make(8), iterations=30, stop_at_return=-100, out=whole, **options))
        self.assertBetween(n_taken, 13, 14)  # A long episode that began in the first 8 steps.
        global_random.seed(0)
        train(make(8), iterations=7, out=broken, **options)
        for _ in range(2):
            train(make(8), iterations=30, stop_at_return=-100, out=broken, **options)
            self.assertEqual(runs.metrics_of(broken), runs.metrics_of(whole))
