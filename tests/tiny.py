"""The smallest batch, policy and subclasses of distributions that still show a rule."""

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from rollgrad import batch_env, policies
from tests.envs import Pay

tfd, tfb = tfp.distributions, tfp.bijectors


class Own(policies.Policy):
    """Has one weight vector `w`, and gives the distribution `make(w, features)`."""

    def __init__(self, make, w=(0.0,), **options):
        super().__init__()
        start = keras.initializers.Constant(np.float32(w))
        self.make, self.w = make, self.add_weight(shape=(len(w),), initializer=start, **options)

    def get_dist(self, features):
        return self.make(tf.convert_to_tensor(self.w), features)


def plain(**options):
    return Own(lambda w, x: tfd.Normal(w + 0 * x, 1.0), **options)


def pay(*arguments, n_slots=1, **options):
    return batch_env.BatchEnv([Pay(*arguments, **options) for _ in range(n_slots)])


class Halved(tfd.Categorical):
    """Samples and scores by half its logits, and leaves its statistics to the base class."""

    def real(self):
        return tfd.Categorical(self.logits / 2)

    def _log_prob(self, k):
        return self.real().log_prob(k)

    def _sample_n(self, n, seed=None):
        return self.real().sample(n, seed=seed)


class NotFirst(Halved):
    """Rules choice 0 out."""

    def real(self):
        return tfd.Categorical(tf.where([False, True, True], self.logits, -np.inf))


class Contrary(tfd.Categorical):
    def _mode(self):
        return tf.argmin(self.logits, -1, tf.int32)


class Unit(tfd.Normal):
    def __init__(self, mean):
        super().__init__(mean, 1.0)


class Wide(tfd.Normal):
    """Is the Normal of `loc + 3` and twice the scale, but only in its sampler and its density."""

    def real(self):
        return tfd.Normal(self.loc + 3, 2 * self.scale)

    _log_prob, _sample_n = Halved._log_prob, Halved._sample_n
