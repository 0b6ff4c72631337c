import numpy as np
from absl.testing import absltest

from rollgrad import batch_env, wrappers
from tests import envs
from tests.wrappers import helpers


class Noting(wrappers.BatchWrapper):
    info_keywords = ("time", "absent")

    def __init__(self, env):
        super().__init__(env)
        self.heard = []

    def episodes_ended(self, episodes):
        self.heard += [(x.slot, x.raw_return, x.length, x.info) for x in episodes]


def counters():
    return wrappers.ScaleReward(batch_env.BatchEnv([envs.Counter(3), envs.Counter(1)]), 5)


class WatchingTest(absltest.TestCase):
    def test_it_hears_the_same_of_a_collection_and_of_steps_by_hand(self):
        collected, stepped = Noting(counters()), Noting(counters())
        helpers.collect(collected, 2)
        helpers.collect(collected, 2, learn=False)
        stepped.reset()
        for _ in range(4):
            stepped.step(np.zeros(2, int))
        expected = [(slot, n, n, {"time": n, "absent": None}) for slot, n in ((1, 1), (0, 3))]
        self.assertEqual((collected.heard, stepped.heard), (expected, expected))

    def test_a_subclass_may_add_a_stage_around_the_inherited_one(self):
        class Halved(Noting):
            def stage_factory(self):
                inherited = super().stage_factory()
                return lambda inner: helpers.Halving(inherited(inner))

        env = Halved(counters())
        self.assertEqual(helpers.collect(env, 1).packed.observations[:, 0].tolist(), [0, 0.5, 1])
        self.assertLen(env.heard, 1)

    def test_one_text_is_no_list_of_keywords(self):
        env = Noting(counters())
        env.info_keywords = "time"
        with self.assertRaisesRegex(TypeError, "list of names"):
            env.reset()
