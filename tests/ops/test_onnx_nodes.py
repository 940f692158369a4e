"""The formulas against the node tests that ship inside the `onnx` package."""

import warnings
from collections import Counter

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.case.node import collect_testcases

from xcheck import ops
from xcheck.ops.attention import rotate
from xcheck.ops.conv import same_crops
from xcheck.ops.windows import extents, same_pads


class Outside(Exception):
    """The test uses a feature that the catalogue does not have."""


def needs(condition):
    if not condition:
        raise Outside


def run(op, *inputs, **weights):
    return op.apply(inputs, weights)


def activation(function, **fixed):
    def make(x, **attributes):
        return run(ops.Activation(function=function, **fixed | attributes), x)

    return make


def pairs(flat):
    return tuple(zip(map(int, flat[: len(flat) // 2]), map(int, flat[len(flat) // 2 :]), strict=True))


def window(x, kernel, same=same_pads, strides=None, dilations=None, pads=None, auto_pad="NOTSET"):
    ones = (1,) * len(kernel)
    stride, dilation = tuple(strides or ones), tuple(dilations or ones)
    pads = pairs(pads or [0] * 2 * len(kernel))
    if auto_pad.startswith("SAME"):
        pads = same(x.shape[2:], extents(kernel, dilation), stride)
        pads = pads if auto_pad == "SAME_UPPER" else tuple(pair[::-1] for pair in pads)
    return {"kernel": tuple(kernel), "stride": stride, "dilation": dilation, "pads": pads, "channel_axis": 1}


def conv(x, w, b=None, group=1, kernel_shape=None, **geometry):
    op = ops.Conv(features=len(w), groups=group, bias=b is not None, **window(x, w.shape[2:], **geometry))
    return run(op, x, kernel=np.moveaxis(w, (0, 1), (-1, -2)), bias=b)


def conv_transpose(
    x, w, b=None, group=1, kernel_shape=None, output_padding=None, output_shape=None, **geometry
):
    kernel = np.concatenate(np.split(np.moveaxis(w, (0, 1), (-2, -1)), group, -2), -1)
    settings = window(x, w.shape[2:], lambda _, *sizes: same_crops(*sizes), **geometry)
    settings |= {"features": kernel.shape[-1], "groups": group, "bias": b is not None}
    if output_shape:
        output_padding = np.subtract(output_shape, ops.ConvTranspose(**settings).full(x.shape))
        needs(output_padding.min() >= 0)
    if output_padding is not None:
        settings["pads"] = tuple(
            (a, z - q) for (a, z), q in zip(settings["pads"], output_padding, strict=True)
        )
    return run(ops.ConvTranspose(**settings), x, kernel=kernel, bias=b)


def pool(reduction):
    def make(x, kernel_shape, ceil_mode=0, count_include_pad=0, storage_order=0, **geometry):
        settings = window(x, kernel_shape, **geometry)
        needs(set(settings.pop("dilation")) == {1})
        border = 0.0 if count_include_pad else None
        return run(ops.Pool(reduction=reduction, pad_value=border, ceil_mode=bool(ceil_mode), **settings), x)

    return make


def norm(x, axes, weight_axes, eps, scale, bias=None, groups=1, centred=True, **stored):
    op = ops.Norm(
        axes=tuple(axes),
        weight_axes=tuple(weight_axes),
        eps=eps,
        scale=True,
        bias=bias is not None,
        groups=groups,
        centred=centred,
        stored=bool(stored),
    )
    return run(op, x, scale=scale, bias=bias, **stored)


def batch_norm(x, scale, bias, mean, variance, epsilon=1e-5, training_mode=0):
    stored = {} if training_mode else {"mean": mean, "variance": variance}
    return norm(x, (0, *range(2, x.ndim)), (1,), epsilon, scale, bias, **stored)


def layer_norm(centred):
    def make(x, scale, bias=None, axis=-1, epsilon=1e-5):
        axes = range(axis % x.ndim, x.ndim)
        return norm(x, axes, axes, epsilon, scale, bias, centred=centred)

    return make


def gemm(a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    needs(alpha == beta == 1)
    a, b = a.T if transA else a, b.T if transB else b
    return run(ops.Dense(features=b.shape[1], bias=c is not None), a, kernel=b, bias=c)


def recurrent(x, w, r, b=None, *rest, hidden_size, layout=0, linear_before_reset=0, direction="forward"):
    needs(direction == "forward" and all(operand is None for operand in rest))
    if w.shape[1] == 4 * hidden_size:
        op, order = ops.LSTM(features=hidden_size), [0, 2, 3, 1]
    else:
        op = ops.GRU(features=hidden_size, reset_after=bool(linear_before_reset), recurrent_bias=True)
        order = [1, 0, 2]
    first, second = np.split(np.zeros(2 * w.shape[1], x.dtype) if b is None else b[0], 2)
    slots = {"kernel": w[0].T, "recurrent_kernel": r[0].T, "recurrent_bias": second}
    slots["bias"] = first + second if isinstance(op, ops.LSTM) else first
    slots = {
        k: np.concatenate([np.split(v, len(order), -1)[at] for at in order], -1) for k, v in slots.items()
    }
    y = run(op, x if layout else x.swapaxes(0, 1), **slots)
    return (y[:, :, None], y[:, -1:]) if layout else (y.swapaxes(0, 1)[:, None], y[None, :, -1])


def by_head(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def like(x, y):
    return y if x.ndim == 4 else y.swapaxes(1, 2).reshape(*x.shape[:2], -1)


def attention(q, k, v, mask=None, *cache, q_num_heads=0, kv_num_heads=0, is_causal=0, scale=None, **other):
    needs(not cache and set(other) <= {"qk_matmul_output_mode"})
    query, key, value = by_head(q, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    key, value = (part.repeat(query.shape[1] // part.shape[1], 1) for part in (key, value))
    masks = {} if mask is None else {"mask" if mask.dtype == bool else "bias": mask}
    return like(
        q, ops.attend(query, key, value, scale=scale or key.shape[-1] ** -0.5, causal=is_causal, **masks)
    )


def rotary(x, cos, sin, positions=None, num_heads=0, interleaved=0, rotary_embedding_dim=0):
    needs(not rotary_embedding_dim)
    cos, sin = (table[:, None] if positions is None else table[positions][:, None] for table in (cos, sin))
    return like(x, rotate(by_head(x, num_heads), cos, sin, bool(interleaved)))


def resize(
    x,
    roi=None,
    scales=None,
    sizes=None,
    mode="nearest",
    coordinate_transformation_mode="half_pixel",
    nearest_mode="round_prefer_floor",
    cubic_coeff_a=-0.75,
    exclude_outside=0,
    antialias=0,
    axes=(0, 1, 2, 3),
    **other,
):
    needs(not other and coordinate_transformation_mode in ("half_pixel", "asymmetric", "align_corners"))
    shape = np.array(x.shape, float)
    shape[list(axes)] = sizes if scales is None else shape[list(axes)] * scales
    needs(np.all(shape % 1 == 0))
    rounding = {"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up"}.get(
        nearest_mode, nearest_mode
    )
    op = ops.Resize(
        size=tuple(map(int, shape[2:])),
        method=mode,
        coordinates=coordinate_transformation_mode,
        channel_axis=1,
        rounding=rounding,
        cubic_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias),
    )
    return run(op, x)


def pad(x, pads, value=0.0, axes=None, mode="constant"):
    named = dict(zip(np.mod(range(x.ndim) if axes is None else axes, x.ndim), pairs(pads), strict=True))
    return run(
        ops.Pad(pads=tuple(named.get(axis, (0, 0)) for axis in range(x.ndim)), mode=mode, value=value), x
    )


def flatten(x, axis=1):
    needs(axis % x.ndim == 1)
    return run(ops.Flatten(order=tuple(range(x.ndim))), x)


def dropout(x, ratio=0.5, training=False, **attributes):
    needs(not training or ratio == 0)
    return run(ops.Dropout(rate=float(ratio), active=False), x)


FORMULAS = {
    **{name: activation(name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "Elu", "Softplus", "Mish")},
    "HardSwish": activation("hard_swish"),
    "Selu": lambda x, **constants: needs(not constants) or activation("selu")(x),
    "Swish": lambda x, alpha=1.0: activation("swish", beta=alpha)(x),
    "LeakyRelu": lambda x, alpha=0.01: activation("leaky_relu", slope=alpha)(x),
    "Gelu": lambda x, approximate="none": activation("gelu", form=approximate.replace("none", "erf"))(x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (
        needs(beta == 0.5) or activation("hard_sigmoid", ramp=alpha)(x)
    ),
    "Softmax": lambda x, axis=-1: run(ops.Softmax(axis=axis), x),
    "LogSoftmax": lambda x, axis=-1: run(ops.Softmax(axis=axis, log=True), x),
    "Gemm": gemm,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": pool("max"),
    "AveragePool": pool("mean"),
    "GlobalMaxPool": lambda x: run(ops.GlobalPool(reduction="max", keepdims=True, channel_axis=1), x),
    "GlobalAveragePool": lambda x: run(ops.GlobalPool(reduction="mean", keepdims=True, channel_axis=1), x),
    "BatchNormalization": batch_norm,
    "LayerNormalization": layer_norm(centred=True),
    "RMSNormalization": layer_norm(centred=False),
    "InstanceNormalization": lambda x, *affine, epsilon=1e-5: norm(
        x, range(2, x.ndim), (1,), epsilon, *affine
    ),
    "GroupNormalization": lambda x, *affine, num_groups, epsilon=1e-5: norm(
        x, range(1, x.ndim), (1,), epsilon, *affine, groups=num_groups
    ),
    "LSTM": recurrent,
    "GRU": recurrent,
    "Attention": attention,
    "RotaryEmbedding": rotary,
    "Resize": resize,
    "Pad": pad,
    "Flatten": flatten,
    "Dropout": dropout,
    "Concat": lambda *inputs, axis: run(ops.Concat(axis=axis), *inputs),
    "Transpose": lambda x, perm=None: run(ops.Transpose(axes=tuple(perm or range(x.ndim)[::-1])), x),
    **dict.fromkeys(("Add", "Sum"), lambda *inputs: run(ops.Combine(how="add"), *inputs)),
    "Mul": lambda *inputs: run(ops.Combine(how="multiply"), *inputs),
}


@pytest.fixture(scope="module")
def cases():
    state = np.random.get_state()
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    np.random.set_state(state)
    return [case for case in found if "_expanded" not in case.name and len(case.model.graph.node) == 1]


def compare(case):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    needs(getattr(inputs[0], "dtype", None) in (np.float32, np.float64) or node.op_type == "Pad")
    values = map(helper.get_attribute_value, node.attribute)
    attributes = {
        a.name: v.decode() if isinstance(v, bytes) else v for a, v in zip(node.attribute, values, strict=True)
    }
    given = iter(inputs)
    results = FORMULAS[node.op_type](*(next(given) if name else None for name in node.input), **attributes)
    results = results if isinstance(results, tuple) else (results,)
    named = dict(zip(filter(None, node.output), outputs, strict=True))
    compared = [(result, named[name]) for result, name in zip(results, node.output, strict=False) if name]
    needs(compared)
    for result, expected in compared:
        assert result.shape == expected.shape, case.name
        np.testing.assert_allclose(result, expected, rtol=case.rtol, atol=case.atol, err_msg=case.name)


@pytest.mark.parametrize("op_type", FORMULAS)
def test_the_formula_passes_the_operators_node_tests(op_type, cases, record_property):
    counts = Counter()
    for case in cases:
        if case.model.graph.node[0].op_type == op_type:
            try:
                compare(case)
                counts["passed"] += 1
            except Outside:
                counts["outside the catalogue"] += 1
    record_property("node tests", dict(counts))
    assert counts["passed"]
