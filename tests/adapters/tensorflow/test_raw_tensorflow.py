import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from xcheck.tape.protocol import Inputs, Replay
from xcheck_tensorflow import runtime


class Affine(tf.Module):
    def __init__(self, seed):
        self.w = tf.Variable(np.random.default_rng(seed).standard_normal((3, 3), np.float32))

    def apply(self, x):
        return x @ self.w


class Net(tf.Module):
    def __init__(self):
        self.blocks = [Affine(0), Affine(1)]
        self.named = {"head": Affine(2)}
        self.tied = self.blocks[0].w
        self.calls = tf.Variable(0.0, trainable=False)

    @tf.function
    def __call__(self, ids, x):
        x += tf.nn.embedding_lookup(self.tied, ids)
        for block in self.blocks:
            x = tf.tanh(block.apply(x))
        return self.named["head"].apply(x) + tf.stop_gradient(x)


def record(function, *args):
    side = runtime.side(function)
    return side, side.record(Inputs(args), {})


def test_a_module_is_named_by_attributes(check, normal):
    model, args = Net(), (np.array([2, 0, 2]), normal(3, 3))
    model(*args)  # Tracing it must not cost its lines.
    tape = check(model, *args)
    assert list(tape.weights) == ["blocks.0.w", "blocks.1.w", "named.head.w", "calls"]
    assert [node.path for node in tape.nodes if node.kind == "matmul"] == [
        "blocks.0",
        "blocks.1",
        "named.head",
    ]
    assert {line.rpartition(":")[0] for node in tape.nodes for line in node.lines} == {__file__}
    assert "detach" in {node.kind for node in tape.nodes}
    assert list(runtime.side(model.__call__).weights()) == list(tape.weights)
    assert list(runtime.side(model.blocks[1].apply).weights()) == ["w"]
    assert runtime.owns(model) and runtime.owns(model.__call__) and not runtime.owns(record)


def test_run_is_compiled_and_record_is_not(check, normal):
    modes = []

    @tf.function(jit_compile=True)
    def function(x):
        modes.append(tf.executing_eagerly())
        return tf.nn.gelu(x)

    check(function, normal(4), native=False)
    assert modes == [True, False]
    assert not tf.config.functions_run_eagerly()


def nchw(function):
    return lambda x, *rest: tf.transpose(function(tf.transpose(x, [0, 2, 3, 1]), *rest), [0, 3, 1, 2])


def by_groups(convolve, count):
    def function(x, k):
        return tf.concat([*map(convolve, tf.split(x, count, -1), tf.split(k, count, -1))], -1)

    return function


PADS = [[0, 0], [1, 0], [0, 2], [0, 0]]
STAND_INS = {
    "channels first": (
        lambda x, k: tf.nn.conv2d(x, k, [1, 2], [PADS[i] for i in (0, 3, 1, 2)], "NCHW"),
        nchw(lambda x, k: tf.nn.conv2d(x, k, [1, 2], PADS)),
        [(2, 3, 5, 6), (2, 3, 3, 4)],
    ),
    "transposed channels first": (
        lambda x, k: tf.nn.conv2d_transpose(x, k, [2, 4, 6, 8], 2, data_format="NCHW"),
        nchw(lambda x, k: tf.nn.conv2d_transpose(x, k, [2, 6, 8, 4], 2)),
        [(2, 5, 3, 4), (3, 3, 4, 5)],
    ),
    "pool and bias channels first": (
        lambda x, b: tf.nn.bias_add(tf.nn.avg_pool2d(x, [3, 2], 2, "SAME", "NCHW"), b, "NCHW"),
        nchw(lambda x, b: tf.nn.avg_pool2d(x, [3, 2], 2, "SAME") + b),
        [(2, 3, 5, 6), (3,)],
    ),
    "dilated": (
        lambda x, k: tf.nn.conv2d(x, k, 1, "SAME", dilations=[2, 3]),
        lambda x, k: tf.nn.convolution(x, k, 1, "SAME", dilations=[2, 3]),
        [(1, 7, 8, 2), (2, 3, 2, 3)],
    ),
    "dilated transposed": (
        lambda x, k: tf.nn.conv2d_transpose(x, k, [1, 6, 6, 2], 1, dilations=2),
        lambda x, k: tf.nn.atrous_conv2d_transpose(x, k, [1, 6, 6, 2], 2, "SAME"),
        [(1, 6, 6, 3), (3, 3, 2, 3)],
    ),
    "a group for each channel": (
        lambda x, k: tf.nn.conv2d(x, k, 2, "SAME"),
        by_groups(lambda x, k: tf.nn.conv2d(x, k, 2, "SAME"), 3),
        [(1, 5, 5, 3), (3, 3, 1, 6)],
    ),
    "groups in 3-D": (
        lambda x, k: tf.nn.conv3d(x, k, [1] * 5, "VALID"),
        by_groups(lambda x, k: tf.nn.conv3d(x, k, [1] * 5, "VALID"), 2),
        [(1, 3, 3, 3, 4), (2, 2, 2, 2, 6)],
    ),
}


@pytest.mark.parametrize("name", STAND_INS)
def test_settings_that_the_cpu_lacks(name, check, normal):
    function, native, shapes = STAND_INS[name]
    check(function, *(normal(*shape) for shape in shapes), native=native)


def batch_norm(x, **settings):
    stats = [x[0, 0, 0], x[0, 0, 1], x[0, 1, 0], x[0, 1, 1] ** 2]
    return tf.compat.v1.nn.fused_batch_norm(x, *stats, **settings)[0]


WIDE = {
    "leaky relu": lambda x: tf.nn.leaky_relu(x, 0.1),
    "bilinear": lambda x: tf.image.resize(x, (7, 3)),
    "bilinear by corners": lambda x: tf.compat.v1.image.resize_bilinear(x, (7, 3), align_corners=True),
    "bilinear as of old": lambda x: tf.compat.v1.image.resize_bilinear(x, (7, 3)),
    "max pool 3-D": lambda x: tf.nn.max_pool3d(x[None], [2, 3, 2], [1, 2, 2], "SAME"),
    "average pool 3-D": lambda x: tf.nn.avg_pool3d(x[None], [2, 3, 2], [1, 2, 2], "SAME"),
    "batch norm": lambda x: batch_norm(x, is_training=False),
    "batch norm in training": lambda x: batch_norm(x, exponential_avg_factor=0.1),
    "casts": lambda x: tf.cast(tf.cast(x, tf.float64) * 3, tf.float32) + tf.one_hot(1, 3),
    "fourier": lambda x: tf.abs(tf.signal.rfft(x)),
    "recomputed": tf.recompute_grad(lambda x: tf.nn.silu(x) * x),
    "loops": lambda x: tf.map_fn(tf.sin, x) + tf.vectorized_map(tf.cos, x),
}


@pytest.mark.parametrize("name", WIDE)
def test_true_float64(name, check, normal):
    tape = check(WIDE[name], normal(2, 4, 5, 3))
    assert not {"opaque", "CustomGradient"} & {word for node in tape.nodes for word in (node.op, node.kind)}


@pytest.mark.parametrize("function", [tf.nn.lrn, lambda x: tf.image.resize(x, (6, 6), "bicubic")])
def test_float32_kernels_are_not_exact(function, check, normal):
    check(function, normal(1, 4, 4, 3), exact=False)


def test_a_custom_gradient_is_replayed_on_new_values(check, replay, normal):
    scale = tf.Variable([2.0, 3.0])

    @tf.custom_gradient
    def wrong(x):
        y = tf.exp(x) * scale
        return y, lambda dy, variables: (dy * y * 5, [dy * 7])

    check(lambda x: tf.sin(wrong(x)), normal(2))
    side, tape = record(lambda x: wrong(x), normal(2))
    x, wrt = np.array([0.1, 0.2]), (tape.inputs["0"], tape.weights["scale"])
    result = replay(side, tape, wide=True, feeds={wrt[0]: x}, wrt=wrt, cotangents=(np.ones(2),))
    np.testing.assert_allclose(result.gradients, [np.exp(x) * [10, 15], [7, 7]], rtol=1e-14)


def test_a_model_that_differentiates(check, normal):
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(x) * x
        return tape.gradient(y, x)

    check(slope, normal(3))


def test_an_op_without_a_gradient(replay, normal):
    side, tape = record(lambda x: tf.image.resize(x, (2, 2), "area"), normal(1, 4, 4, 1))
    result = replay(side, tape, wrt=(tape.inputs["0"],), cotangents=(normal(1, 2, 2, 1),))
    assert (result.values[0].shape, result.gradients) == ((1, 2, 2, 1), None)


def test_one_node_replays_on_fed_values(normal):
    side, tape = record(lambda x, ids: tf.gather(tf.exp(x), ids), normal(3, 2), np.array([0, 1], np.int32))
    node = tape.nodes[-1]
    table = np.broadcast_to(np.arange(3.0)[:, None], (3, 2))
    feeds = {node.inputs[0]: table, node.inputs[1]: np.array([2, 2])}
    settings = {"wide": True, "wrt": (node.inputs[0], tape.inputs["0"]), "cotangents": (np.ones((2, 2)),)}
    (result,) = side.replay([Replay((len(tape.nodes) - 1,), feeds, node.outputs, **settings)])
    np.testing.assert_array_equal(result.values[0], [[2, 2], [2, 2]])
    np.testing.assert_array_equal(result.gradients, [[[0, 0], [0, 0], [2, 2]], np.zeros((3, 2))])


ESCAPES = [
    lambda x: x.numpy(),
    lambda x: float(x[0]),
    lambda x: np.asarray(x[0]),
    np.sin,
    lambda x: tf.numpy_function(np.sin, [x], tf.float32),
    lambda x: tf.py_function(tf.sin, [x], tf.float32),
]


@pytest.mark.parametrize("escape", ESCAPES)
def test_floats_that_leave_tensorflow_are_escapes(escape, normal):
    _, tape = record(lambda x: x + escape(x * 2), normal(2))
    assert tape.failure is None
    assert {line.rpartition(":")[0] for _, _, line in tape.escapes} == {__file__}
    assert memoryview(tf.ones(2)).shape == (2,)


def test_integers_and_printing_are_no_escapes(normal):
    _, tape = record(lambda x: (x[int(tf.argmax(x))], len(str(x)), "text"), normal(2))
    assert not tape.escapes
    assert list(tape.outputs) == ["0", "1"]
    assert "'2'" in tape.unseen[0]


def test_writes_are_followed_and_undone(replay):
    total = tf.Variable([1.0, 2.0])

    def accumulate(x):
        total.assign_add(x)
        return total * 2

    for function in (accumulate, tf.function(accumulate)):
        side, tape = record(function, np.ones(2, np.float32))
        np.testing.assert_array_equal(side.run(Inputs((np.ones(2, np.float32),)), {})[""], [4, 6])
        np.testing.assert_array_equal(
            replay(side, tape, feeds={tape.inputs["0"]: np.zeros(2)}).values[0], [2, 4]
        )
        np.testing.assert_array_equal(total.numpy(), [1, 2])


def test_random_streams_are_left_as_they_were(replay):
    generator = tf.random.Generator.from_seed(1)

    def noisy(x):
        return (
            x
            + tf.random.normal([2], seed=3)
            + tf.random.uniform([2])
            + generator.normal([2])
            + random.random()
        )

    def seed():
        tf.random.set_seed(5)
        random.seed(5)
        generator.reset_from_seed(5)

    x = np.zeros(2, np.float32)
    seed()
    expected = [noisy(x).numpy(), noisy(x).numpy()]
    seed()
    first = noisy(x).numpy()
    side, tape = record(noisy, x)
    assert sum(node.kind == "random" for node in tape.nodes) == 3
    for value in (side.run(Inputs((x,)), {})[""], replay(side, tape).values[0]):
        np.testing.assert_array_equal(value, tape.values[tape.outputs[""]])
    np.testing.assert_array_equal([first, noisy(x).numpy()], expected)


def test_a_failure_restores_the_weights(normal):
    model = Affine(0)
    side, inputs, before = runtime.side(model.apply), Inputs((normal(2, 2),)), model.w.numpy()
    assert "InvalidArgumentError" in side.record(inputs, {"w": np.ones((3, 3))}).failure.message
    with pytest.raises(tf.errors.InvalidArgumentError):
        side.run(inputs, {"w": np.ones((3, 3))})
    np.testing.assert_array_equal(model.w.numpy(), before)


def test_recording_hears_only_its_own_thread(normal):
    def function(x):
        with ThreadPoolExecutor() as other:
            other.submit(tf.cos, 1.0).result()
        return tf.sin(x)

    with ThreadPoolExecutor() as pool:
        _, tape = pool.submit(record, function, normal(2)).result()
    assert [node.op for node in tape.nodes] == ["Sin"]
