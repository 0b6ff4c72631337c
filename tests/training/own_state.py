"""Learners whose state the stored runs in tests/data hold. They use only released names."""

import tensorflow as tf

from rollgrad import learners


class Descending:
    """Has its optimiser inside a `Descent`, and a running baseline."""

    def __init__(self, policy, rate=0.25, scale=1.0):
        self.policy, self.rate, self.factor = policy, rate, scale
        self.descent = learners.Descent(policy, learning_rate=rate)
        self.baseline = tf.Variable(0.0, trainable=False)
        self.variables = [self.baseline, *self.descent.optimizer.variables]

    def update(self, batch, context):
        rewards = batch.packed.rewards
        with tf.GradientTape() as tape:
            log_probs, _ = learners.minibatches(batch)[0].score(self.policy)
            loss = -self.factor * tf.reduce_mean(log_probs * (rewards - self.baseline))
        self.descent.step(tape, loss, batch)
        self.baseline.assign(0.5 * self.baseline + 0.5 * rewards.mean())
        return {"rate": self.descent.learning_rate, "baseline": self.baseline, "loss": loss}
