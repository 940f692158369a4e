"""Values worked by hand."""

import math

import numpy as np
import pytest

from xcheck import ops
from xcheck.ops.special import normal_cdf

LN2, LN3 = math.log(2), math.log(3)


def check(op, inputs, expected, **weights):
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    for dtype, tolerance in ((np.float64, 1e-12), (np.float32, 1e-5)):
        arrays = tuple(x if isinstance(x, np.ndarray) else np.array(x, dtype) for x in inputs)
        slots = {name: np.array(value, dtype) for name, value in weights.items()}
        shapes = [x.shape for x in arrays]
        assert {name: slot.shape for name, slot in op.slots(*shapes).items()} == {
            n: w.shape for n, w in slots.items()
        }
        y = op.apply(arrays, slots)
        assert (y.dtype, y.shape, op.shape(*shapes)) == (dtype, np.shape(expected), np.shape(expected))
        np.testing.assert_allclose(y, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("settings", "x", "expected"),
    [
        ({"function": "relu", "cap": 6.0}, [-1, 2, 7], [0, 2, 6]),
        ({"function": "leaky_relu", "slope": 0.25}, [-2, 3], [-0.5, 3]),
        ({"function": "gelu"}, [1, -1000, 1000], [0.8413447460685429, 0, 1000]),
        ({"function": "gelu", "form": "tanh"}, [1], [0.8411919906082768]),
        ({"function": "gelu", "form": "sigmoid"}, [LN3 / 1.702], [0.75 * LN3 / 1.702]),
        ({"function": "swish", "beta": LN3}, [1, -1], [0.75, -0.25]),
        ({"function": "sigmoid"}, [LN3, -1000, 1000], [0.75, 0, 1]),
        ({"function": "elu", "alpha": 3.0}, [-LN2, 1000], [-1.5, 1000]),
        ({"function": "softplus", "beta": 2.0}, [0, 1000], [LN2 / 2, 1000]),
        ({"function": "mish"}, [LN2], [0.8 * LN2]),
        ({"function": "hard_sigmoid", "ramp": 0.2}, [-3, 1, 3], [0, 0.7, 1]),
        ({"function": "hard_swish"}, [-4, 1.5, 4], [0, 1.125, 4]),
    ],
)
def test_activations(settings, x, expected):
    check(ops.Activation(**settings), x, expected)


def test_a_trainable_beta_is_read_from_its_slot():
    check(ops.Activation(function="swish", trainable=True), [1], [0.75], beta=[LN3])


def test_the_normal_distribution_is_as_exact_as_the_standard_library():
    x = np.random.default_rng(0).uniform(-9, 9, 5000)
    np.testing.assert_allclose(
        normal_cdf(x), [math.erfc(-v / math.sqrt(2)) / 2 for v in x], rtol=1e-11, atol=3e-16
    )
    np.testing.assert_array_equal(normal_cdf(np.array([-np.inf, np.inf, np.nan])), [0, 1, np.nan])


def line(**settings):
    usual = {
        "stride": (1,),
        "dilation": (1,),
        "pads": ((0, 0),),
        "groups": 1,
        "bias": False,
        "channel_axis": 1,
    }
    return {"features": 1, "kernel": (2,)} | usual | settings


def test_convolution():
    x, kernel = [[[1, 2, 3, 4]]], [[[1]], [[10]]]
    check(ops.Conv(**line(stride=(2,), pads=((1, 1),))), x, [[[10, 32, 4]]], kernel=kernel)
    check(
        ops.Conv(**line(dilation=(2,), pads=((0, 1),), pad_mode="reflect")),
        x,
        [[[31, 42, 33]]],
        kernel=kernel,
    )
    grouped = ops.Conv(**line(features=2, kernel=(1,), groups=2, bias=True, channel_axis=-1))
    check(grouped, [[[1, 2, 3, 4]]], [[[21.5, 4300]]], kernel=[[[1, 100], [10, 1000]]], bias=[0.5, 0])


def test_a_window_of_many_inputs():
    x, kernel = (
        np.arange(3.0).repeat(200).reshape(1, 3, 200),
        np.array([1, 10]).repeat(200).reshape(2, 200, 1),
    )
    check(ops.Conv(**line(channel_axis=-1)), x.tolist(), [[[2000], [4200]]], kernel=kernel)


def test_transposed_convolution_crops_and_extends_before_the_bias():
    op = ops.ConvTranspose(**line(kernel=(3,), stride=(2,), pads=((1, -1),), bias=True))
    check(op, [[[1, 2]]], [[[10.5, 102.5, 20.5, 200.5, 0.5]]], kernel=[[[1]], [[10]], [[100]]], bias=[0.5])


@pytest.mark.parametrize(
    ("reduction", "pad_value", "ceil_mode", "expected"),
    [
        ("max", None, False, [-3, -6]),
        ("max", 0.0, False, [0, -6]),
        ("mean", None, True, [-4.5, -9, -12]),
        ("mean", 0.0, True, [-3, -9, -6]),
    ],
)
def test_pooling_at_the_border(reduction, pad_value, ceil_mode, expected):
    op = ops.Pool(
        reduction=reduction,
        kernel=(3,),
        stride=(2,),
        pads=((1, 1),),
        pad_value=pad_value,
        ceil_mode=ceil_mode,
        channel_axis=1,
    )
    check(op, [[[-3, -6, -9, -12]]], [[expected]])


@pytest.mark.parametrize(
    ("settings", "x", "expected"),
    [
        ({"eps": 7.0}, [[1, 7]], [[-0.75, 0.75]]),
        ({"eps": 7.0, "ddof": 1}, [[1, 7]], [[-0.6, 0.6]]),
        ({"eps": 7.0, "eps_inside": False}, [[1, 7]], [[-0.3, 0.3]]),
        ({"eps": 0.0, "centred": False}, [[1, 7]], [[0.2, 1.4]]),
        ({"eps": 0.0, "groups": 2}, [[1, 7, 30, 10]], [[-1, 1, 1, -1]]),
    ],
)
def test_norms(settings, x, expected):
    check(ops.Norm(axes=(1,), weight_axes=(1,), scale=False, bias=False, **settings), x, expected)


def test_stored_statistics():
    op = ops.Norm(axes=(0, 2), weight_axes=(1,), eps=1.0, scale=True, bias=True, stored=True)
    check(op, [[[5], [5]]], [[[21], [2]]], mean=[1, 2], variance=[3, 8], scale=[10, 2], bias=[1, 0])


def test_lstm_gates_are_ifgo():
    # i = 3/4, f = 1/4, g = 0.6, o = 1/2, so c = 0.45 and then 0.5625.
    weights = {"kernel": [[LN3, -LN3, LN2, 0]], "recurrent_kernel": [[0] * 4], "bias": [0] * 4}
    check(ops.LSTM(features=1), [[[1], [1]]], [[[math.tanh(0.45) / 2], [math.tanh(0.5625) / 2]]], **weights)


@pytest.mark.parametrize(("reset_after", "bias"), [(True, 4 * LN2), (False, LN2)])
def test_gru_resets_its_recurrent_bias_only_after_the_product(reset_after, bias):
    # r = 1/4, z = 3/4, n = 0.6.
    weights = {"kernel": [[-LN3, LN3, 0]], "recurrent_kernel": [[0] * 3], "bias": [0] * 3}
    op = ops.GRU(features=1, reset_after=reset_after, recurrent_bias=True)
    check(op, [[[1], [1]]], [[[0.15], [0.2625]]], recurrent_bias=[0, 0, bias], **weights)


@pytest.mark.parametrize(("rows", "blind"), [("zeros", 0), ("mean", 4), ("nan", np.nan)])
def test_attention_under_masks(rows, blind):
    query, key, value = np.ones((3, 1)), np.array([[5], [0], [2 * LN3]]), np.array([[0.0], [4], [8]])
    y = ops.attend(
        query, key, value, scale=0.5, causal=True, mask=np.array([False, True, True]), masked_rows=rows
    )
    np.testing.assert_allclose(y, [[blind], [4], [7]])


@pytest.mark.parametrize(("interleaved", "order"), [(False, [0, 1, 2, 3]), (True, [0, 2, 1, 3])])
def test_rotary_pairs(interleaved, order):
    x, y = np.array([1, 0, 0, 1]), np.array([math.cos(2), -math.sin(0.2), math.sin(2), math.cos(0.2)])
    check(ops.Rotary(base=100.0, interleaved=interleaved, offset=2), [[list(x[order])]], [[y[order]]])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"method": "nearest", "coordinates": "half_pixel"}, [4, 12]),
        ({"method": "nearest", "coordinates": "half_pixel", "rounding": "half_down"}, [0, 8]),
        ({"method": "linear", "coordinates": "half_pixel"}, [2, 10]),
        ({"method": "linear", "coordinates": "align_corners"}, [0, 12]),
        ({"method": "linear", "coordinates": "half_pixel", "antialias": True}, [20 / 7, 64 / 7]),
        ({"method": "cubic", "coordinates": "half_pixel", "exclude_outside": False}, [1.75, 10.25]),
    ],
)
def test_resizing(settings, expected):
    check(ops.Resize(size=(2,), channel_axis=1, **settings), [[[0, 4, 8, 12]]], [[expected]])


def test_small_layers():
    check(ops.Dense(features=1, bias=True), [[1, 2]], [[21.5]], kernel=[[1], [10]], bias=[0.5])
    check(ops.Embedding(vocabulary=2, features=1), np.array([1, 1, 0]), [[7], [7], [5]], table=[[5], [7]])
    check(ops.Softmax(axis=0), [[1000, 0], [1000, LN3]], [[0.5, 0.25], [0.5, 0.75]])
    check(ops.Flatten(order=(0, 2, 1)), [[[1, 2], [3, 4]]], [[1, 3, 2, 4]])
    check(ops.Pad(pads=((2, 1),), mode="symmetric"), [1, 2, 3], [2, 1, 1, 2, 3, 3])
    check(ops.Normalize(mean=(1.0, 2.0), std=(2.0,), axis=0), [[3], [8]], [[1], [3]])
    check(ops.Dropout(rate=0.75, active=True), [1, 2], [0, 8], mask=[0, 1])
    check(ops.Combine(how="multiply"), ([[1, 2]], [[3], [4]], [[10]]), [[30, 60], [40, 80]])
