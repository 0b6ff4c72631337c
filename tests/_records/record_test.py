import copy
import dataclasses
import pickle

import hypothesis
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import batch_env, policies, testing
from rollgrad._scoring.lanes import Lanes
from rollgrad._scoring.rows import Spans
from rollgrad._support import trees
from rollgrad.trajectory_collector import Collector, EpisodeBatch
from tests import envs

VIEWS = ("observations", "actions", "rewards", "raw_rewards", "masks", "log_probs")


def collector_of(*lengths, **options):
    env = batch_env.BatchEnv([testing.ScriptedEnv(length) for length in lengths])
    return Collector(env, policies.make_policy(env), seed=0, **options)


class RecordTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.result = collector_of(3, 1, 2, keep_infos=True).episodes()

    @parameterized.named_parameters(
        ("itself", lambda batch: batch),
        ("slice", lambda batch: batch[:2]),
        ("joined", lambda batch: EpisodeBatch.concatenate([batch, batch])),
        ("replaced", lambda batch: dataclasses.replace(batch, lengths=np.array(batch.lengths))),
        ("copied", copy.deepcopy),
        ("pickled", lambda batch: pickle.loads(pickle.dumps(batch))),
    )
    def test_no_array_of_a_record_takes_a_write(self, derive):
        batch = derive(self.result.batch)
        views = tuple(getattr(batch, name) for name in VIEWS)
        arrays = trees.leaves((batch.columns(), batch.packed.columns(), views))
        self.assertGreater(len(arrays), 18)
        for array in arrays:
            with self.assertRaisesRegex(ValueError, "read-only"):
                array[0] = array[0]

    def test_the_unpacked_rewards_and_masks_are_the_callers_own(self):
        rewards, _, masks, _ = result = collector_of(2, 1).episodes()
        rewards += 10
        masks[:] = 0
        self.assertEqual(rewards.tolist(), [[11, 11], [11, 10]])
        self.assertEqual(result.batch.rewards.tolist(), [[1, 1], [1, 0]])
        self.assertEqual(result.batch.masks.tolist(), [[1, 1], [1, 0]])

    @hypothesis.given(st.lists(st.integers(0, 2), min_size=1, max_size=5))
    def test_a_new_column_follows_slicing_and_joining(self, chosen):
        batch, rows = self.result.batch, [[0, 1, 2], [3], [4, 5]]
        steps = dataclasses.replace(batch.packed, extras={"row": {"deep": np.arange(6)}})
        batch = dataclasses.replace(batch, packed=steps, extras={"name": np.array([7, 8, 9])})
        for found in (batch[chosen], EpisodeBatch.concatenate([batch[i] for i in chosen])):
            expected = [row for index in chosen for row in rows[index]]
            self.assertEqual(found.packed.extras["row"]["deep"].tolist(), expected)
            self.assertEqual(found.extras["name"].tolist(), [7 + index for index in chosen])
            self.assertEqual(list(map(len, found.infos)), [len(rows[index]) for index in chosen])

    def test_a_segment_is_scored_as_ticks_by_slots_wherever_its_episodes_end(self):
        collector, flags = collector_of(3, 1, 9), []
        for _ in range(2):
            lanes = Lanes(Spans.of(collector.segments(4).batch), n_lanes=1)
            self.assertEqual(lanes.rows.T.tolist(), np.arange(12).reshape(3, 4).tolist())
            flags.append(lanes.starts.T.astype(int).tolist())
        self.assertEqual(flags[0], [[1, 0, 0, 1], [1, 1, 1, 1], [1, 0, 0, 0]])
        self.assertEqual(flags[1], [[0, 0, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0]])

    def test_slots_that_wait_for_their_world_leave_padding_in_their_lanes(self):
        env = batch_env.make_batch_env(envs.LeavingAgents, 1)
        batch = Collector(env, policies.make_policy(env), seed=0).segments(2).batch
        lanes = Lanes(Spans.of(batch), n_lanes=1)
        self.assertEqual((lanes.rows.shape, batch.n_steps), ((2, 3), 5))
        self.assertEqual(lanes.pack(lanes.rows).numpy().tolist(), [0, 1, 2, 3, 4])
