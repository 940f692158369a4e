"""Float64 twins agree with ONNX Runtime's float32 kernels, and hide no float32."""

import numpy as np
import pytest

from onnx_checks import check, model, record
from replay_checks import normal, replay
from xcheck.ops.base import Value
from xcheck.ops.resize import ResizeLayer
from xcheck.tape.data import Role

IMAGE, SEQUENCE = (2, 4, 7, 6), (5, 2, 3)


def recurrent(gates, directions=1):
    shapes = {"w": (4 * gates, 3), "r": (4 * gates, 4), "b": (8 * gates,), "h": (2, 4), "p": (12,)}
    return {
        name: normal(directions, *shape, seed=len(shape) + ord(name)) / 2 for name, shape in shapes.items()
    }


CASES = [
    (
        "y = Conv<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, w, b)",
        IMAGE,
        {"w": normal(6, 2, 3, 2), "b": normal(6)},
    ),
    ('y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w)', IMAGE, {"w": normal(3, 4, 2, 3)}),
    ('y = Conv<auto_pad = "SAME_UPPER">(x, w)', SEQUENCE, {"w": normal(3, 2, 2)}),
    (
        "y = ConvTranspose<group = 2, strides = [2, 3], dilations = [2, 1], pads = [1, 0, 0, 1], "
        "output_padding = [1, 0]>(x, w, b)",
        IMAGE,
        {"w": normal(4, 3, 3, 2), "b": normal(6)},
    ),
    ('y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)', IMAGE, {"w": normal(4, 2, 3, 4)}),
    (
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
        "ceil_mode = 1, count_include_pad = 1>(x)",
        IMAGE,
        {},
    ),
    ('y = AveragePool<kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(x)', IMAGE, {}),
    ("p = MaxPool<kernel_shape = [2, 2]>(x) y = GlobalAveragePool(p)", IMAGE, {}),
    ("y = LayerNormalization(x, s, s)", IMAGE, {"s": normal(6)}),
    ("y = RMSNormalization(x, s)", IMAGE, {"s": normal(6)}),
    ("y = GroupNormalization<num_groups = 2>(x, s, s)", IMAGE, {"s": normal(4)}),
    ("y = InstanceNormalization(x, s, s)", IMAGE, {"s": normal(4)}),
    ("y = LRN<size = 3, alpha = 0.5>(x)", IMAGE, {}),
    ('a = Erf(x) b = Gelu(a) y = Gelu<approximate = "tanh">(b)', IMAGE, {}),
    ("a = LeakyRelu(x) b = Elu(a) c = HardSwish(b) d = Softplus(c) e = Mish(d) y = Softmax(e)", IMAGE, {}),
    ("y = Attention<is_causal = 1>(x, x, x)", IMAGE, {}),
    ('y = Resize<mode = "linear">(x, , s)', IMAGE, {"s": np.float32([1, 1, 2, 1.5])}),
    ('y = Resize<mode = "cubic", antialias = 1>(x, , , s)', IMAGE, {"s": np.array([2, 4, 4, 4])}),
    ('y = Resize<nearest_mode = "floor">(x, , , s)', IMAGE, {"s": np.array([2, 4, 13, 5])}),
    (
        'y = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b, n, h, h, p)',
        SEQUENCE,
        recurrent(4, 2) | {"n": np.int32([5, 3])},
    ),
    ("y = GRU<hidden_size = 4, linear_before_reset = 1>(x, w, r, b)", SEQUENCE, recurrent(3)),
    ('all, y = GRU<hidden_size = 4, direction = "reverse">(x, w, r, b, , h)', SEQUENCE, recurrent(3)),
    ('y = RNN<hidden_size = 4, activations = ["Relu"]>(x, w, r)', SEQUENCE, recurrent(1)),
    ("s = Shape(x) z = ConstantOfShape(s) c = Cast<to = 1>(x) y = Add(z, c)", SEQUENCE, {}),
    ('y = Einsum<equation = "tbi,oi->tbo">(x, w)', SEQUENCE, {"w": normal(4, 3)}),
    ("y = Gemm<transB = 1>(x, w, b)", (2, 3), {"w": normal(4, 3), "b": normal(4)}),
]


@pytest.mark.parametrize(("body", "shape", "tensors"), CASES, ids=[case[0][:40] for case in CASES])
def test_twin(body, shape, tensors):
    check(model(f"(float{list(shape)} x) => (y) {{ {body} }}", **tensors), normal(*shape))


@pytest.mark.parametrize("antialias", [0, 1])
def test_the_shares_of_a_cubic_resize_are_float64(antialias):
    graph = (
        f'(float{list(IMAGE)} x) => (y) {{ y = Resize<mode = "cubic", antialias = {antialias}>(x, , , s) }}'
    )
    x = normal(*IMAGE)
    result = replay(*record(model(graph, s=np.array([2, 4, 5, 11])), x), wide=True)
    op = ResizeLayer(size=(5, 11), method="bicubic", antialias=bool(antialias)).resolve("onnx", Value(IMAGE))
    assert result.exact
    np.testing.assert_allclose(result.values[0], op.apply((x.astype(float),), {}), rtol=0, atol=1e-13)


def test_an_op_without_a_twin_is_not_exact():
    proto = model(
        '(float[2, 1, 3] x) => (y) { y = RNN<hidden_size = 4, activations = ["Softsign"]>(x, w, r) }',
        **recurrent(1),
    )
    side, tape = record(proto, normal(2, 1, 3))
    result = replay(side, tape, wide=True)
    assert not result.exact
    np.testing.assert_array_equal(result.values[0], tape.values[tape.outputs[""]].astype(float), strict=True)


def test_roles_of_a_recurrent_op():
    graph = """(float[5, 2, 3] x) => (y) {
        y = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b, , h)
    }"""
    side, tape = record(
        model(graph, **recurrent(4, 2) | {"h": np.zeros((2, 2, 4), "float32")}), normal(*SEQUENCE)
    )
    assert tape.nodes[0].roles[5:] == (
        Role(2, "kernel", "ooi", part=(slice(1, 2),), unit=3, after=(2,), recurrent=True),
        Role(3, "bias", part=(slice(1, 2), slice(0, 16)), unit=2),
        Role(3, "bias", part=(slice(1, 2), slice(16, 32)), unit=3),
    )
    assert {name: w.gates for name, w in side.weights().items()} == dict.fromkeys("wrb", "iofg") | {"p": ""}
