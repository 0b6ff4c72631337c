"""A use of each TensorFlow operation that may go to ONNX Runtime, and awkward values for them.

Each takes `[rows, 4]` reals `x` and whole numbers `n`.
"""

import keras
import numpy as np
import tensorflow as tf
from tensorflow import math

ORDINARY = [0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, 7.0, -7.0, 0.3, -0.1, 1e-6, -1e-6]
LARGE = [6.0, 9.0, 20.0, -20.0, 60.0, -60.0, 100.0, -100.0, 2.0**24, 1e9, -1e9, 1e30, -1e30]
NOT_FINITE = [np.inf, -np.inf, np.nan]
WHOLE = [0, 1, -1, 2, -2, 3, -3, 5, -7, 100, 2**24 + 1, -(2**24) - 1, 2**30 + 1]

SCALE = tf.Variable(3.0)
GRU, LSTM = keras.layers.GRU(3), keras.layers.LSTM(3, return_sequences=True)


def pairs_of(values, dtype):
    """Returns rows `[a, b, b, a]` for all pairs, so that every row has ties."""
    first, second = (each.ravel() for each in np.meshgrid(values, values))
    return np.stack([first, second, second, first], axis=1).astype(dtype)


def inputs_from(reals):
    x = pairs_of(reals, np.float32)
    return x, np.resize(pairs_of(WHOLE, np.int32), x.shape)


def real(n):
    return tf.cast(n, tf.float32)


def other(values):
    return tf.reverse(tf.reshape(values, (-1, 2, 2)), [2])[:, 0, :1]


def nonzero(n):
    return n + tf.cast(n == 0, n.dtype)


def image(x):
    """`[rows, 4, 4, 2]`, with no two places alike."""
    return tf.reshape(tf.tile(x, (1, 8)), (-1, 4, 4, 2)) * np.cos(range(32), dtype="f").reshape(
        4, 4, 2
    )


def kernel(*shape):
    return np.sin(np.arange(np.prod(shape)) + 1, dtype=np.float32).reshape(shape)


def square(x):
    return tf.reshape(x, (-1, 2, 2))


def of_reals(*functions):
    return {f.__name__: lambda x, n, f=f: f(x) for f in functions}


def of_both(*functions):
    return of_reals(*functions) | {f"whole_{f.__name__}": lambda x, n, f=f: f(n) for f in functions}


def binary(*functions):
    cases = {f.__name__: lambda x, n, f=f: f(x, other(x)) for f in functions}
    return cases | {
        f"whole_{f.__name__}": lambda x, n, f=f: f(n, nonzero(other(n))) for f in functions
    }


def along_rows(*functions):
    cases = {f.__name__: lambda x, n, f=f: f(x, 1) for f in functions}
    return cases | {f"whole_{f.__name__}": lambda x, n, f=f: f(n % 9 - 4, 1) for f in functions}


# These must be right for NaN and the infinities too.
FOR_ANY_VALUE = {
    **of_reals(tf.exp, math.expm1, math.log, math.log1p, tf.sqrt, math.rsqrt, math.reciprocal),
    **of_reals(tf.tanh, tf.sigmoid, math.softplus, math.softsign, math.erf, math.erfc),
    **of_reals(tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.selu, tf.nn.silu),
    **of_reals(tf.floor, math.ceil, tf.round, math.rint, math.is_nan, math.is_inf, math.is_finite),
    **of_reals(tf.sin, tf.cos, tf.tan, tf.asin, tf.acos, tf.atan, tf.sinh, tf.cosh),
    **of_reals(tf.asinh, tf.acosh, tf.atanh, math.log_sigmoid, tf.stop_gradient),
    **of_both(tf.abs, tf.negative, tf.sign, tf.square, tf.zeros_like, tf.ones_like),
    **binary(tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum, math.squared_difference),
    **binary(tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater, tf.greater_equal),
    **binary(tf.truediv, math.floordiv, math.floormod),
    **along_rows(tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min),
    **along_rows(tf.cumsum),
    "truncatediv": lambda x, n: tf.truncatediv(n, nonzero(other(n))),
    "divide_no_nan": lambda x, n: math.divide_no_nan(x, other(x)),
    "multiply_no_nan": lambda x, n: math.multiply_no_nan(x, other(x)),
    "xlogy": lambda x, n: math.xlogy(x, other(x)),
    "pow": lambda x, n: tf.pow(x, other(x)),
    "cube": lambda x, n: x**3,
    "whole_pow": lambda x, n: (n % 30 - 15) ** 7,
    "xlog1py": lambda x, n: math.xlog1py(x, other(x)),
    "add_as_grappler_writes_it": lambda x, n: tf.raw_ops.Add(x=x, y=real(n)),
    "add_n": lambda x, n: tf.add_n([x, x, real(n)]),
    "clip": lambda x, n: tf.clip_by_value(x, -1, 2),
    "raw_clip": lambda x, n: tf.raw_ops.ClipByValue(t=x, clip_value_min=-1, clip_value_max=2),
    "leaky_by_hand": lambda x, n: tf.maximum(0.3 * x, x),
    "where": lambda x, n: tf.where(n > 0, x, other(x)),
    "where_by_row": lambda x, n: tf.compat.v1.where(n[:, 0] > 0, x, 1 / x),
    "whole_where": lambda x, n: tf.where(x > 0, n, other(n)),
    "where_of_flags": lambda x, n: tf.where(x > 0, n > 0, other(n) > 0),
    "logic": lambda x, n: ((x > 0) & (n > 0)) | ~(n < 3),
    "any_and_all": lambda x, n: tf.reduce_any(x > 0, 1) & ~tf.reduce_all(n > 0, 1),
    "bits": lambda x, n: tf.bitwise.bitwise_xor(n & other(n), ~n | 5),
    "cast_to_flag": lambda x, n: real(tf.cast(x, tf.bool)),
    "wide_maximum": lambda x, n: tf.maximum(tf.cast(n, tf.int64) * 3, 5),
    "wide_reduce_max": lambda x, n: tf.reduce_max(tf.cast(n, tf.int64) * 3, 1),
    "large_whole_sum": lambda x, n: tf.reduce_sum(n[:, :1] * [1, -1, 1], 1),
    "cast_there_and_back": lambda x, n: tf.cast(real(n), tf.int64),
    "shifts": lambda x, n: tf.bitwise.right_shift(tf.bitwise.left_shift(n, 1), 2),
    "reverse_sequence": lambda x, n: tf.reverse_sequence(x, n[:, 0] % 5, 1),
    "reductions_over_no_axis": lambda x, n: tf.reduce_max(x, []) + tf.reduce_sum(x, []),
    "band_of_flags": lambda x, n: tf.linalg.band_part(square(x > 0), 0, 1),
    "other_diagonal": lambda x, n: tf.linalg.diag_part(tf.linalg.diag(x, k=1), k=1),
    "strided_backwards": lambda x, n: x[:, 2::-2] + x[:, :0:-2],
    "segments": lambda x, n: tf.transpose(
        math.unsorted_segment_sum(tf.transpose(x), [2, 0, 2, -1], 4)
    ),
    "wide_reals": lambda x, n: tf.sigmoid(math.log1p(tf.cast(x, tf.float64))),
    "one_hot": lambda x, n: tf.one_hot(n, 3),
    "one_hot_inside": lambda x, n: tf.one_hot(tf.cast(n, tf.int64), 3, 5, -1, axis=1),
    "gather": lambda x, n: tf.gather(kernel(5, 2), n % 5),
    "gather_by_row": lambda x, n: tf.gather(x, n % 4, batch_dims=1),
    "gather_nd": lambda x, n: tf.gather_nd(kernel(5, 5), n[:, :2] % 5),
    "reverse_cumsum": lambda x, n: tf.cumsum(real(n), 1, exclusive=True, reverse=True),
    "slices": lambda x, n: x[:, ::-1][..., -3:, None][:, :9:2],
    "slice": lambda x, n: tf.slice(x, (0, 1), (-1, 2)),
    "split": lambda x, n: tf.concat([*tf.split(x, [1, -1], 1)[::-1], *tf.split(x, 2, 1)], -1),
    "stack": lambda x, n: tf.stack(tf.unstack(x, axis=1)[::-1], -1),
    "axes": lambda x, n: tf.squeeze(tf.transpose(tf.expand_dims(square(x), 1), (0, 3, 2, 1)), -1),
    "pad": lambda x, n: tf.pad(tf.pad(x, [[0, 0], [1, 0]]), [[0, 0], [0, 2]], constant_values=3),
    "mirror": lambda x, n: tf.pad(x, [[0, 0], [2, 1]], "REFLECT"),
    "roll": lambda x, n: tf.roll(x[:, 1:], -1, 1),
    "repeat": lambda x, n: tf.repeat(x, 2, axis=1),
    "broadcast": lambda x, n: tf.broadcast_to(
        x[:, :1], tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(n[:, :1]))
    ),
    "sizes": lambda x, n: tf.fill(tf.shape(x), tf.size(n)) + tf.range(tf.shape(x)[0])[:, None],
    "band": lambda x, n: tf.linalg.band_part(square(x), -1, 0),
    "diagonals": lambda x, n: tf.linalg.set_diag(tf.linalg.diag(x[:, :2]), x[:, 1:3]),
    "diagonal": lambda x, n: tf.linalg.diag_part(square(x)),
    "diag": lambda x, n: tf.linalg.diag(x),
    "scatter_update": lambda x, n: tf.transpose(
        tf.tensor_scatter_nd_update(tf.transpose(x), [[1]], real(n[:, 0])[None])
    ),
    "scatter_add": lambda x, n: tf.transpose(
        tf.tensor_scatter_nd_add(tf.transpose(x), [[1], [1]], tf.transpose(x[:, :2]))
    ),
    "scatter": lambda x, n: tf.transpose(
        tf.scatter_nd([[1], [1]], tf.transpose(x[:, :2]), (3, tf.shape(x)[0]))
    ),
    "ensure_shape": lambda x, n: tf.identity_n([tf.ensure_shape(x, (None, 4))])[0],
    "branch": lambda x, n: tf.cond(
        n[0, 0] > 0, lambda: x, lambda: tf.where(n > 0, x, real(n // 3))
    ),
    "loop": lambda x, n: tf.while_loop(lambda i, _: i < 3, lambda i, m: (i + 1, m // -2), (0, n))[
        1
    ],
}

# TensorFlow itself treats a NaN in these as its vector instructions happen to.
FOR_NUMBERS = {
    **along_rows(tf.argmax, tf.argmin, tf.sort, tf.argsort),
    "atan2": lambda x, n: tf.atan2(x, other(x)),
    "threshold": lambda x, n: real(x > 1) * x,
    "cross_entropy": lambda x, n: tf.nn.sparse_softmax_cross_entropy_with_logits(n[:, 0] % 4, x),
    "checked": lambda x, n: tf.debugging.check_numerics(x, "x"),
    "top_k": lambda x, n: math.top_k(x, 3).indices,
    "softmax": lambda x, n: tf.nn.softmax(x),
    "log_softmax": lambda x, n: tf.nn.log_softmax(x),
    "logsumexp": lambda x, n: tf.reduce_logsumexp(x, 1),
    "cast_to_whole": lambda x, n: real(tf.cast(tf.clip_by_value(x, -1e9, 1e9), tf.int32)),
    "cast_to_byte": lambda x, n: tf.cast(tf.cast(n, tf.uint8), tf.int32),
    "pools": lambda x, n: tf.nn.max_pool2d(image(x), 3, 2, "SAME"),
}

# Sums of products, which large values of both signs would cancel into rounding.
FOR_ORDINARY_NUMBERS = {
    "dense": lambda x, n: 2 * tf.nn.bias_add(x @ kernel(4, 3), kernel(3)),
    "scaled_product": lambda x, n: 0.5 * (x @ kernel(4, 3)) + 3 * kernel(3),
    "product_plus_rows": lambda x, n: x[:, :1] @ kernel(1, 1) + x,
    "transposed": lambda x, n: tf.matmul(square(x), square(x), transpose_b=True),
    "einsum": lambda x, n: tf.einsum("bij,jk->bki", square(x), kernel(2, 3)),
    "convolution": lambda x, n: tf.nn.conv2d(image(x), kernel(3, 3, 2, 2), 2, "SAME"),
    "dilated": lambda x, n: tf.nn.atrous_conv2d(image(x), kernel(2, 2, 2, 1), 2, "VALID"),
    "one_dimensional": lambda x, n: tf.nn.conv1d(x[..., None], kernel(2, 1, 2), 1, "SAME"),
    "three_dimensional": lambda x, n: tf.nn.conv3d(
        image(x)[..., None], kernel(2, 2, 2, 1, 1), [1] * 5, "SAME"
    ),
    "depthwise": lambda x, n: tf.nn.depthwise_conv2d(image(x), kernel(2, 2, 2, 2), [1] * 4, "SAME"),
    "up_convolution": lambda x, n: tf.nn.conv2d_transpose(
        image(x), kernel(3, 3, 1, 2), (tf.shape(x)[0], 8, 8, 1), 2
    ),
    "average_pool": lambda x, n: tf.nn.avg_pool2d(image(x), 3, 2, "SAME"),
    "pools_3d": lambda x, n: tf.nn.max_pool3d(
        tf.nn.avg_pool3d(image(x)[..., None], 2, 1, "SAME"), 2, 2, "VALID"
    ),
    "batch_norm": lambda x, n: tf.compat.v1.nn.fused_batch_norm(
        image(x), kernel(2), kernel(2), kernel(2), kernel(2), is_training=False
    )[0],
    "depth": lambda x, n: tf.nn.depth_to_space(tf.nn.space_to_depth(image(x), 2)[..., ::-1], 2),
    "bilinear": lambda x, n: tf.image.resize(image(x), (3, 7)),
    "nearest": lambda x, n: tf.image.resize(image(x), (3, 7), "nearest"),
    "local_response": lambda x, n: tf.nn.local_response_normalization(image(x), 1),
    "determinant": lambda x, n: tf.linalg.det(square(x) + kernel(2, 2)),
    "gru": lambda x, n: GRU(square(x)),
    "branch_with_a_variable": lambda x, n: tf.cond(n[0, 0] > 0, lambda: x, lambda: x * SCALE),
    "lstm": lambda x, n: LSTM(square(x)),
    **along_rows(math.cumprod),
    "nonzero_places": lambda x, n: tf.boolean_mask(x, n > 0),
}
