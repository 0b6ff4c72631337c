"""Collections, and a stage that workers can import, without TensorFlow."""

import functools

import gymnasium as gym
import numpy as np

from rollgrad import wrappers
from rollgrad._acting import jobs, samplers, stages
from rollgrad._acting.actor import Actor
from rollgrad._acting.plan import Plan
from rollgrad._acting.python_executor import PythonExecutor
from rollgrad._batches import watching
from rollgrad._distributions import families, heads
from rollgrad._spaces import conversions, spaces
from rollgrad._tracing import dense
from tests import envs


def collect(env, n_episodes, *, max_steps=100, seed=0, learn=True):
    """Runs a uniformly random policy over Discrete actions, in the workers if there are any."""
    n_choices = int(env.action_space.n)
    kernel = np.zeros((spaces.flat_size(env.observation_space), n_choices), np.float32)
    head = heads.Head(heads.Part(families.Categorical(1, (n_choices,)), 1, (), np.int64))
    actor = Actor(
        conversions.Featurizer(env.observation_space),
        dense.DenseEngine((dense.DenseLayer(kernel, None, "linear"),), [slice(None)]),
        samplers.HeadSampler(head, deterministic=False),
        conversions.ActionConverter(env.action_space),
    )
    plan = Plan(n_episodes, len(env), max_steps, seed, watched_keywords=watching.keywords_of(env))
    make_executor = functools.partial(PythonExecutor, stages.Layers.of(env, True), actor)
    return jobs.Attempt(env, make_executor, plan, jobs.plain_runner(env), learn).episodes()


class Halving(wrappers.Stage):
    """Halves observations, and reports each reward."""

    def __init__(self, inner, dtype=np.float32):
        super().__init__(inner)
        self.dtype, self.seen = dtype, []

    def reset(self, slots, seeds, options):
        observations, infos = self.inner.reset(slots, seeds, options)
        return (observations / 2).astype(self.dtype), infos

    def step(self, slots, actions):
        outcome = self.inner.step(slots, actions)
        self.seen += outcome.rewards.tolist()
        return outcome._replace(observations=(outcome.observations / 2).astype(self.dtype))

    def report(self):
        seen, self.seen = self.seen, []
        return seen


class Scaled(wrappers.BatchWrapper):
    """Multiplies observations, whose space it leaves as it is."""

    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = float(factor)

    def stage_factory(self):
        return functools.partial(_Scaling, factor=self.factor)


class _Scaling(wrappers.Stage):
    def __init__(self, inner, factor):
        super().__init__(inner)
        self.factor = factor

    def reset(self, slots, seeds, options):
        observations, infos = self.inner.reset(slots, seeds, options)
        return observations * self.factor, infos

    def step(self, slots, actions):
        outcome = self.inner.step(slots, actions)
        return outcome._replace(observations=outcome.observations * self.factor)


class Codes(envs.Cue):
    """Channel 0 is 1, but for its centre, which is 5 plus the bit."""

    def __init__(self, dtype=np.uint8, unit=1):
        super().__init__(gym.spaces.Box(0, 255 * unit, (7, 7, 3), dtype))
        self.unit = unit

    def show(self):
        image = np.zeros_like(super().show())
        image[..., 0], image[3, 3, 0] = self.unit, (5 + self.bit) * self.unit
        return image
