"""Classes of the running script, for which Keras stores no module."""

import pathlib
import subprocess
import sys

import pytest
from absl.testing import absltest

from rollgrad import training

SCRIPT = """
import keras, numpy as np, tensorflow as tf, tensorflow_probability as tfp
from rollgrad import batch_env, policies, training

class Double(keras.Layer):
    def call(self, x):
        return 2 * x

class Plain(policies.Policy):
    def __init__(self, body=None):
        super().__init__()
        self.body, self.mean = body or Double(), keras.layers.Dense(1)

    def get_dist(self, features):
        return tfp.distributions.Normal(self.mean(self.body(features)), 1.0)

class Outer:
    class Nested(Plain):
        pass

def local():
    class Third(keras.initializers.Initializer):
        def __call__(self, shape, dtype=None):
            return tf.ones(shape) / 3

    class Local(Plain):
        pass

    return Local(keras.Sequential([Double(), keras.layers.Dense(2, kernel_initializer=Third())]))

def halve(x):
    return x / 2

env = batch_env.make_batch_env("Pendulum-v1", 2, max_episode_steps=3)
options = dict(iterations=1, n_trajectories=2, show_progress=False)
for policy in Plain(), Outer.Nested(Double()), local():
    training.train(env, policy, out=type(policy).__name__, **options)
    loaded = training.load_run(type(policy).__name__, n_envs=1).policy
    assert type(loaded) is type(policy)
    np.testing.assert_equal(loaded.get_weights(), policy.get_weights())
halving = policies.make_policy(env, hidden_sizes=(2,), activation=halve)
training.train(env, halving, out="function", **options)
training.load_run("function", n_envs=1, custom_objects={"halve": halve})
"""


class ScriptTest(absltest.TestCase):
    @pytest.mark.slow
    def test_a_script_saves_and_loads_its_own_classes_and_elsewhere_they_are_named(self):
        folder = pathlib.Path(self.create_tempdir())
        (folder / "script.py").write_text(SCRIPT)
        done = subprocess.run(
            [sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, check=False
        )
        self.assertEqual(done.returncode, 0, done.stderr[-2000:])
        with self.assertRaisesRegex(ValueError, "class Nested of __main__.*--import=SCRIPT"):
            training.load_run(folder / "Nested")
