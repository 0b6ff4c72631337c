import logging
import types

import hypothesis
import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import strategies as st

from rollgrad._support import state


def _thing():
    weight = keras.Variable([1.0, 2.0])
    optimizer = keras.optimizers.SGD(0.5, momentum=0.5)
    optimizer.build([weight])
    return types.SimpleNamespace(
        variables=[weight],
        optimizer=optimizer,
        duals={"cost": tf.Variable(0.0)},
        n=0,
        baseline=None,
        moments=RunningMeanStd(shape=(2,)),
        logger=logging.getLogger(),
    )


class _Counter:
    def __init__(self):
        self.counts, self.ignored = np.zeros(2), 0

    def get_state(self):
        return {"a/b": self.counts}

    def set_state(self, state):
        self.counts = state["a/b"]


def _through_a_file(tree):
    return state.unflatten(state.flatten(tree))


class StateTest(parameterized.TestCase):
    def test_default_state_has_variables_optimisers_numbers_and_arrays(self):
        old, new = _thing(), _thing()
        old.optimizer.apply([tf.ones(2)], old.variables)
        old.duals["cost"].assign(3.0)
        old.n, old.baseline, old.late = 7, tf.constant(2.0), np.float32(4)
        old.moments.mean += 5

        state.restore(new, _through_a_file(state.of(old)))

        new.optimizer.apply([tf.ones(2)], new.variables)  # Steps of 0.5, and then of 0.75.
        np.testing.assert_allclose(new.variables[0].numpy(), [-0.25, 0.75])
        self.assertEqual(new.duals["cost"].numpy(), 3)
        self.assertEqual((new.n, type(new.n), new.late, type(new.late)), (7, int, 4, np.float32))
        self.assertEqual(new.baseline.numpy(), 2)
        np.testing.assert_array_equal(new.moments.mean, [5, 5])

    def test_variables_kept_elsewhere_are_left_alone(self):
        old, new = _thing(), _thing()
        new.optimizer.learning_rate = 0.25
        own = state.variables_of(old, without=[old.optimizer.learning_rate])
        kept = state.default_of(old, {path: np.array(x.numpy()) for path, x in own.items()})
        state.restore(new, kept, without=[new.optimizer.learning_rate])
        self.assertEqual(new.optimizer.learning_rate.numpy(), 0.25)

    def test_own_state_replaces_the_default_and_is_a_copy(self):
        counter = _Counter()
        kept = _through_a_file(state.of(counter))
        for _ in range(2):
            counter.counts += 1
            counter.ignored += 1
            state.restore(counter, kept)
        self.assertEqual((list(counter.counts), counter.ignored), ([0, 0], 2))

    def test_own_state_that_lacks_an_array_is_refused(self):
        with self.assertRaisesRegex(ValueError, "_Counter lacks 'a/b'"):
            state.restore(_Counter(), {})

    @parameterized.parameters(
        ("variables", "variables.0", np.zeros(3), r"shape \(3,\), and not \(2,\)"),
        ("variables", "other", np.zeros(3), "unknown other"),
        ("variables", "variables.0", np.array(["a", "b"]), "not numbers"),
        ("numbers", "logger", np.array(1), "not a RootLogger"),
        ("numbers", "n", np.zeros(2), "is one number"),
        ("arrays", "moments.mean", np.zeros(3), "3 values, not 2"),
        ("arrays", "logger.mean", np.zeros(3), "unknown logger.mean"),
        ("other", "n", np.zeros(3), "unknown part"),
    )
    def test_state_that_does_not_fit_changes_nothing(self, kind, name, array, message):
        thing = _thing()
        kept = state.of(thing)
        kept.setdefault(kind, {})[name] = array
        thing.n = 1
        thing.duals["cost"].assign(1.0)
        with self.assertRaisesRegex(ValueError, message):
            state.restore(thing, kept)
        self.assertEqual((thing.n, thing.duals["cost"].numpy()), (1, 1))

    @hypothesis.settings(derandomize=True, deadline=None, max_examples=50)
    @hypothesis.given(
        st.recursive(
            st.integers(0, 9),
            lambda children: (
                st.dictionaries(st.text("a/#@%0é", max_size=3), children, min_size=1)
                | st.lists(children, min_size=1)
                | st.tuples(children, children)
            ),
            max_leaves=6,
        )
    )
    def test_any_tree_comes_back_from_its_paths(self, tree):
        self.assertEqual(_through_a_file({"top": tree}), {"top": tree})

    def test_path_inside_an_array_is_refused(self):
        with self.assertRaisesRegex(ValueError, "a/b clashes"):
            state.unflatten({"a": np.zeros(1), "a/b": np.zeros(1)})
