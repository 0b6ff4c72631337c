"""PPO's value network ends in a ReLU layer, unless its weights were learned with tanh."""

import pathlib

import keras
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, policies, training
from tests import envs
from tests.training import runs

BY_HAND = {"relu": lambda x: np.maximum(x, 0), "tanh": np.tanh}


def train(algorithm="ppo", **options):
    keras.utils.set_random_seed(0)
    env = batch_env.make_batch_env(envs.Counter, 4, env_kwargs={"length": 3})
    options = {"iterations": 1, "n_trajectories": 4, "seed": 0, "anneal": False, **options}
    policy = policies.make_policy(env)
    return training.train(env, policy, algorithm=algorithm, show_progress=False, **options)


@pytest.mark.slow
class ValueActivationTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.out = self.folder / "run"

    def assert_has(self, result, activation):
        network = result.value_network
        first, bias, second, second_bias, last, last_bias = network.get_weights()
        rows, bend = np.random.default_rng(0).normal(size=(5, len(first))), BY_HAND[activation]
        expected = bend(np.tanh(rows @ first + bias) @ second + second_bias) @ last + last_bias
        np.testing.assert_allclose(network(rows), expected, atol=1e-5)

    @parameterized.parameters(
        ("ppo", None, "relu"),
        ("ppo", "tanh", "tanh"),
        ("a2c", None, "tanh"),
        ("a2c", "relu", "relu"),
    )
    def test_a_new_run(self, algorithm, named, expected):
        self.assert_has(train(algorithm, value_activation=named), expected)

    def test_it_learns_as_a_network_that_was_made_with_relu(self):
        start = train(learning_rate=1e-30).value_network.get_weights()
        hidden = [keras.layers.Dense(64, each) for each in ("tanh", "relu")]
        own = keras.Sequential([keras.Input([len(start[0])]), *hidden, keras.layers.Dense(1)])
        # At an observation of 0, even the tiniest bias would switch a unit on.
        own.set_weights([each if each.ndim == 2 else 0 * each for each in start])
        train(value_network=own, iterations=2)
        found = train(iterations=2).value_network.get_weights()
        for ours, theirs in zip(found, own.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)

    def test_a_stored_run_resumes_with_its_own_and_no_other(self):
        train(out=self.folder / "whole", value_activation="tanh", iterations=2)
        train(out=self.out, value_activation="tanh")
        with self.assertRaisesRegex(ValueError, "has value_activation=tanh, so it cannot"):
            train(out=self.out, resume=True, iterations=2, value_activation="relu")
        self.assert_has(train(out=self.out, resume=True, iterations=2), "tanh")
        runs.assert_same_run(self.out, self.folder / "whole")

    @parameterized.parameters(("ppo", "a2c", "relu"), ("a2c", "ppo", "tanh"))
    def test_a_warm_start_brings_it_with_the_weights(self, first, second, expected):
        before = train(first, out=self.out).value_network
        after = train(second, init_from=self.out, seed=1, learning_rate=1e-30)
        self.assert_has(after, expected)
        np.testing.assert_allclose(after.value_network.get_weights()[0], before.get_weights()[0])

    def test_a_warm_start_without_a_value_network_leaves_the_default(self):
        train("reinforce", out=self.out)
        self.assert_has(train(init_from=self.out), "relu")

    def test_weights_that_were_learned_with_another_stay_behind(self):
        before = train(out=self.out).value_network
        with self.assertWarnsRegex(UserWarning, "another activation"):
            after = train(init_from=self.out, seed=1, value_activation="tanh", learning_rate=1e-30)
        self.assertFalse(np.allclose(after.value_network.get_weights()[0], before.get_weights()[0]))

    def test_it_is_refused_where_it_would_do_nothing(self):
        own = keras.Sequential([keras.layers.Dense(1)])
        for options in ({"algorithm": "reinforce"}, {"value_network": own}):
            with self.assertRaisesRegex(ValueError, "value_activation is for"):
                train(value_activation="tanh", **options)
