"""The sample of visited rows is small, and comes from all over the record."""

import numpy as np
from absl.testing import parameterized

from rollgrad._records.visits import Visits


def shown(size, n_ticks, width=1):
    """Each tick has four rows, which hold its number."""
    visits = Visits(size)
    for tick in range(n_ticks):
        visits.note(np.full((4, width), tick, np.float32), np.full(4, -tick))
    return visits


class VisitsTest(parameterized.TestCase):
    def test_a_short_record_is_kept_whole(self):
        features, _ = shown(128, 3).sample()
        np.testing.assert_array_equal(features[:, 0], np.repeat([0, 1, 2], 4))

    def test_each_part_of_a_long_record_has_its_share_of_whole_rows(self):
        features, states = shown(1000, 5000).sample()
        np.testing.assert_array_equal(features[:, 0], -states)
        # Each count is binomial, with a mean of 200 and a standard deviation of 13.
        np.testing.assert_allclose(np.histogram(features, 5, (0, 5000))[0], 200, atol=40)

    def test_large_rows_are_fewer(self):
        self.assertLen(shown(128, 10, width=100_000).sample()[0], 16)

    @parameterized.parameters((1, 128), (2, 256), (8, 256), (64, 256))
    def test_more_workers_send_no_more_rows(self, n_workers, expected):
        self.assertEqual(n_workers * len(shown(128, 50).sample(1 / n_workers)[0]), expected)
