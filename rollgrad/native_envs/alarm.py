"""Carries an error out of a function that XLA has compiled, which cannot raise."""

from collections.abc import Mapping

import tensorflow as tf


class Alarm:
    """Holds an error from inside such a function, and raises it at the next use of the batch."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        # 0, or the number of the first text whose rule was broken, counted from 1.
        # Made here: a variable made while a caller's function is traced has that traced twice.
        self._cause = tf.Variable(0, False, name="alarm", dtype=tf.int64)

    def watch(self, rules: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Returns whether these rules hold, and all others have since it last raised."""
        self._texts += [text for text in rules if text not in self._texts]
        cause = self._cause.value()
        for text, holds in rules.items():
            number = tf.constant(self._texts.index(text) + 1, tf.int64)
            cause = tf.where((cause == 0) & ~holds, number, cause)
        self._cause.assign(cause)
        return cause == 0

    def raise_if_set(self) -> None:
        if not self._texts:
            return
        with tf.init_scope():
            if not (cause := int(self._cause)):
                return
            self._cause.assign(0)
        raise tf.errors.InvalidArgumentError(
            None,
            None,
            f"{self._texts[cause - 1]} That was in a function with jit_compile=True, which cannot "
            "raise. From then until now, its collections were empty and their gradients 0.",
        )
