"""Joining the fragments of segments back into episodes."""

import numpy as np

from rollgrad._support import trees


def ended_episodes(batches):
    """Returns the episodes that ended, by slot and turn. It checks each joint on the way."""
    episodes, pending, turns = {}, {}, {}
    for batch in batches:
        assert (np.diff(batch.slots) >= 0).all()
        np.testing.assert_array_equal(batch.cut, ~(batch.terminated | batch.truncated))
        for column, slot in enumerate(batch.slots.tolist()):
            fragment, earlier = batch[column], pending.pop(slot, [])
            assert fragment.first_steps[0] == sum(each.n_steps for each in earlier)
            if earlier:
                first = trees.take(fragment.packed.observations, slice(1))
                np.testing.assert_equal(first, earlier[-1].final_observations)
            steps = trees.concatenate([vars(each.packed) for each in (*earlier, fragment)])
            np.testing.assert_allclose(
                fragment.episode_returns, steps["raw_rewards"].sum(), atol=1e-9
            )
            if fragment.cut[0]:
                pending[slot] = [*earlier, fragment]
            else:
                turns[slot] = turns.get(slot, -1) + 1
                episodes[slot, turns[slot]] = steps, *_ending(fragment)
    return episodes


def assert_join_into(batches, collect_whole, n_slots, atol=1e-5):
    """`collect_whole(n)` gives the first `n` whole episodes of the same seed."""
    episodes = ended_episodes(batches)
    whole = collect_whole(n_slots * (1 + max((turn for _, turn in episodes), default=0)))
    for (slot, turn), found in episodes.items():
        expected = whole[turn * n_slots + slot]
        assert_close(found, (vars(expected.packed), *_ending(expected)), atol)
    return len(episodes)


def assert_same_segments(found, expected, atol=0):
    def arrays(batch):
        columns = batch.lengths, batch.first_steps, batch.slots, batch.worlds, batch.first_states
        return vars(batch.packed), *columns, batch.episode_returns, *_ending(batch)

    assert_close(tuple(map(arrays, found)), tuple(map(arrays, expected)), atol)


def assert_close(found, expected, atol):
    for ours, theirs in zip(trees.leaves(found), trees.leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, atol=atol, rtol=atol)


def _ending(batch):
    return batch.final_observations, batch.terminated, batch.truncated
