import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

from xcheck.tape.data import Role
from xcheck.tape.frames import call_users
from xcheck.tape.protocol import Inputs
from xcheck_tensorflow import runtime

both = pytest.mark.parametrize("package", [keras, tf_keras], ids=["keras", "tf_keras"])


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def only(tape, op):
    (node,) = (node for node in tape.nodes if node.op == op)
    return node


@both
def test_a_convolutional_network(package, check, normal):
    model = package.Sequential(
        [
            package.Input((8, 8, 4)),
            package.layers.Conv2D(4, 3, strides=2, padding="same", activation="swish", name="conv"),
            package.layers.BatchNormalization(name="bn"),
            package.layers.DepthwiseConv2D(2, depth_multiplier=2, name="depthwise"),
            package.layers.Conv2DTranspose(3, 3, strides=2, padding="same", name="up"),
            package.layers.LayerNormalization(),
            package.layers.LeakyReLU(),
            package.layers.UpSampling2D(interpolation="bilinear"),
            package.layers.Conv2D(2, 3, dilation_rate=2, padding="same"),
            package.layers.AveragePooling2D(3, padding="same"),
            package.layers.Dropout(0.5),
        ]
    )
    tape = check(model, normal(2, 8, 8, 4))
    roles = {node.path: node.roles for node in tape.nodes if node.kind == "conv"}
    assert roles["conv"] == (Role(1, "kernel", "kkio"),)
    assert roles["depthwise"] == (Role(1, "kernel", "kkoo"),)
    assert roles["up"] == (Role(1, "kernel", "kkoi", flipped=True),)
    assert only(tape, "AvgPool").args["padding"] == "SAME"
    assert only(tape, "SpaceToBatchND").kind == "pad"
    about = runtime.side(model).about()
    assert (about.input_shapes, about.channels_first) == (((None, 8, 8, 4),), False)
    assert f"({package.__name__} {package.__version__})" in about.version


@both
def test_recurrent_layers_with_a_mask(package, check):
    model = package.Sequential(
        [
            package.Input((None,), dtype="int32"),
            package.layers.Embedding(9, 4, mask_zero=True, name="words"),
            package.layers.LSTM(3, return_sequences=True, name="lstm"),
            package.layers.GRU(3, name="gru"),
        ]
    )
    tape = check(model, np.array([[3, 4, 0], [1, 2, 8]]))
    assert only(tape, "GatherV2").roles == (Role(0, "table"),)
    gates = [(name.split(".")[0], weight.gates) for name, weight in runtime.side(model).weights().items()]
    assert gates == [("words", ""), *[("lstm", "ifgo")] * 3, *[("gru", "zrn")] * 3]


@both
def test_lines_of_a_functional_model(package, normal):
    lines = {}

    def block(x):
        lines["built"] = next_line()
        dense = package.layers.Dense(3, name="shared")
        lines["first"] = next_line()
        x = dense(x)
        lines["second"] = next_line()
        x = dense(x)
        lines["op"] = next_line()
        return (keras.ops if package is keras else tf).tanh(x)

    def build():
        x = package.Input((3,))
        lines["outer"] = next_line()
        return package.Model(x, block(x), name="own")

    with runtime.watch():
        model = call_users(build)
    tape = runtime.side(model).record(Inputs((normal(2, 3),)), {})
    assert [(node.path, node.lines, node.built) for node in tape.nodes if node.kind == "matmul"] == [
        ("shared", (lines[call], lines["outer"]), lines["built"]) for call in ("first", "second")
    ]
    assert only(tape, "Tanh").lines == (lines["op"], lines["outer"])
    assert list(tape.weights) == ["shared.kernel", "shared.bias"]


@both
@pytest.mark.parametrize("deferred", [False, True])
def test_a_sequential_layer_has_its_own_line(package, deferred, normal):
    with runtime.watch():
        model = package.Sequential([] if deferred else [package.Input((3,))])
        line = next_line()
        model.add(package.layers.Dense(2))
        model.add(package.layers.ReLU())
    node = only(runtime.side(model).record(Inputs((normal(2, 3),)), {}), "MatMul")
    assert node.lines[0] == node.built == line


@both
def test_a_subclassed_model_is_built_by_its_first_call(package, check, normal):
    lines = {}

    class Net(package.Model):
        def __init__(self):
            super().__init__()
            lines["built"] = next_line()
            self.attention = package.layers.MultiHeadAttention(2, 2, name="attention")

        def call(self, x, causal=False):
            lines["call"] = next_line()
            y = self.attention(x, x, use_causal_mask=causal)
            return {"a": tf.sin(y), "b": (y,)}

    with runtime.watch():
        model = Net()
    tape = check(model, normal(2, 3, 4), causal=True)
    assert list(tape.outputs) == ["a", "b.0"]
    assert "attention.query.kernel" in tape.weights
    query = next(node for node in tape.nodes if node.path == "attention.query" and node.kind == "matmul")
    assert (query.lines, query.built) == ((lines["call"],), lines["built"])
    assert query.roles[1].axes in ("io", "ioo")
    assert (only(tape, "Sin").path, only(tape, "Sin").built) == ("", None)


@both
def test_several_inputs_by_position_or_name(package, normal):
    a, b = package.Input((2,), name="b_first"), package.Input((2,), name="a_second")
    side = runtime.side(package.Model([a, b], package.layers.Subtract()([a, b])))
    x, y = normal(1, 2), normal(1, 2)
    named = {"a_second": y, "b_first": x}
    for inputs in (Inputs((x, y)), Inputs(([x, y],)), Inputs((), named), Inputs((named,))):
        np.testing.assert_array_equal(side.run(inputs, {})[""], x - y)


@both
def test_a_subclassed_model_that_takes_one_list(package, normal):
    class Difference(package.Model):
        def call(self, inputs, training=None, mask=None):
            return inputs[0] - inputs[1]

    x, y = normal(1, 2), normal(1, 2)
    np.testing.assert_array_equal(runtime.side(Difference()).run(Inputs((x, y)), {})[""], x - y)


@both
def test_frozen_weights_are_parameters_and_statistics_are_not(package):
    frozen = package.layers.Dense(2, use_bias=False, trainable=False, name="frozen")
    inner = package.Sequential(
        [frozen, package.layers.BatchNormalization(center=False, name="bn")], name="inner"
    )
    weights = runtime.side(package.Sequential([package.Input((2,)), inner])).weights()
    assert {name: (weight.parameter, weight.trainable) for name, weight in weights.items()} == {
        "inner.frozen.kernel": (True, False),
        "inner.bn.gamma": (True, True),
        "inner.bn.moving_mean": (False, False),
        "inner.bn.moving_variance": (False, False),
    }


def test_channels_first_and_groups(check, normal):
    first = {"data_format": "channels_first"}
    model = keras.Sequential(
        [keras.Input((4, 6, 5)), layers.Conv2D(6, 2, groups=2, **first), layers.MaxPooling2D(**first)]
    )
    check(model, normal(2, 4, 6, 5))
    assert runtime.side(model).about().channels_first


@both
def test_a_training_call_leaves_no_trace(package, normal):
    model = package.Sequential(
        [package.Input((8,)), package.layers.BatchNormalization(name="bn"), package.layers.Dropout(0.5)]
    )
    before = [variable.numpy() for variable in model.variables]
    side, inputs = runtime.side(model), Inputs((normal(4, 8),), {"training": True})
    weights = {"bn.gamma": np.full(8, 2.0)}
    tape = side.record(inputs, weights)
    np.testing.assert_array_equal(tape.values[tape.outputs[""]], side.run(inputs, weights)[""])
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert (tape.values[tape.weights["bn.gamma"]] == 2).all()
    assert not tape.values[tape.weights["bn.moving_mean"]].any()
    assert "random" in {node.kind for node in tape.nodes}
    assert side.about().training


@both
def test_the_state_of_a_stateful_layer_is_a_buffer(package, check, normal):
    layer = package.layers.GRU(2, stateful=True)
    check(layer, normal(1, 2, 2), native=False)
    state = runtime.side(layer).weights()["states.0"]
    assert not state.parameter and not state.value.any()


def test_mixed_precision(replay, normal):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, dtype="mixed_bfloat16", name="d")])
    side, x = runtime.side(model), normal(2, 4)
    tape = side.record(Inputs((x,)), {})
    recorded = tape.values[tape.outputs[""]]
    assert tape.narrow[tape.outputs[""]] == "bfloat16"
    np.testing.assert_array_equal(replay(side, tape).values[0], recorded)
    rounded = replay(side, tape, wide=True).values[0]
    np.testing.assert_array_equal(rounded, tf.cast(rounded, tf.bfloat16).numpy().astype(np.float64))
    np.testing.assert_allclose(rounded, recorded, atol=0.05)
    exact = x.astype(np.float64) @ side.weights()["d.kernel"].value
    np.testing.assert_allclose(replay(side, tape, wide=True, unrounded=True).values[0], exact, rtol=1e-13)


@both
def test_a_failure_is_located(package, normal):
    with runtime.watch():
        x = package.Input((None,))
        y = package.layers.Activation("tanh")(x)
        line = next_line()
        model = package.Model(x, package.layers.Reshape((5, 1), name="fold")(y))
    tape = runtime.side(model).record(Inputs((normal(2, 3),)), {})
    assert (tape.failure.path, tape.failure.lines[0]) == ("fold", line)
    assert only(tape, "Tanh").kind == "other"
    assert not tape.outputs


def test_a_function_has_the_weights_of_the_models_that_it_uses(check, normal):
    encoder = keras.Sequential([keras.Input((3,)), layers.Dense(2, name="dense")])
    tape = check(lambda x: encoder(x, training=False) * 2, normal(2, 3))
    assert list(tape.weights) == ["encoder.dense.kernel", "encoder.dense.bias"]
    assert only(tape, "MatMul").path == "encoder.dense"
