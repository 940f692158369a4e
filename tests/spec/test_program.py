import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from spec_checks import build, formulas, normal, plan_of
from xcheck import ops
from xcheck.ops.base import Value
from xcheck.spec.program import Inexpressible, draw_weights, wording, write

X = {"x": normal(8, 6, 32)}
DENSE = ("dense", {"features": 32})
NORM = ops.Norm(axes=(1,), weight_axes=(1,), eps=1e-3, scale=True, bias=True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    "block",
    [
        [DENSE],
        [DENSE, ("relu", {})],
        [DENSE, ("gelu", {}), DENSE],
        [("conv1d", {"features": 32, "kernel": 3, "padding": "same"}), ("batch_norm", {}), ("relu", {})],
        [("layer_norm", {}), ("attention", {"heads": 4})],
    ],
)
def test_activations_keep_a_size_near_one_through_forty_blocks(block, residual, seed):
    layers, last = {}, "x"
    for depth in range(40):
        layers |= {f"{depth}.{at}": layer for at, layer in enumerate(block)}
        if residual:
            layers[f"{depth}"], last = ("add", {}, last, list(layers)[-1]), f"{depth}"
    plan = plan_of("jax", X, layers)
    sizes = [np.sqrt(np.mean(y**2)) for y in formulas(plan, X, draw_weights(plan, seed)).values()]
    assert 0.1 < sizes[-1] <= max(sizes) < 20


def test_weights_are_seeded_and_hide_nothing():
    plan = plan_of("jax", X, {"fc": DENSE, "bn": ("batch_norm", {})})
    weights, again, other = (draw_weights(plan, seed) for seed in (0, 0, 1))
    assert list(weights) == ["fc.kernel", "fc.bias", "bn.scale", "bn.bias", "bn.mean", "bn.variance"]
    for name, value in weights.items():
        assert value.dtype == np.float32 and value.std() > 0.1
        assert np.array_equal(value, again[name]) and not np.array_equal(value, other[name])
    assert weights["bn.variance"].min() > 0.1


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow", "onnx", "numpy"])
def test_placing_moves_each_integer_to_exactly_one_place(framework):
    layers = {
        "up": ("conv_transpose1d", {"features": 4, "kernel": 2, "groups": 2}),
        "lstm": ("lstm", {"features": 3}),
        "gru": ("gru", {"features": 4}),
        "attend": ("attention", {"heads": 2}),
        "act": ("swish", {"trainable": True}),
    }
    plan, numbered, count = plan_of("jax", X, layers), {}, 0
    for name, value in draw_weights(plan, 0).items():
        numbered[name], count = (
            np.arange(count + 1, count + 1 + value.size).reshape(value.shape),
            count + value.size,
        )
    moved = np.concatenate([value.ravel() for value in write(plan, framework, {}).place(numbered).values()])
    np.testing.assert_array_equal(np.sort(moved[moved != 0]), np.arange(1, count + 1), strict=True)


@pytest.mark.parametrize(
    ("framework", "op", "expected"),
    [
        ("jax", ops.Activation(function="gelu"), "nnx.gelu(x, approximate=False)"),
        ("torch", ops.Activation(function="gelu", form="tanh"), 'F.gelu(x, approximate="tanh")'),
        ("torch", NORM, "nn.LayerNorm(32, eps=0.001)"),
        ("tensorflow", NORM, "layers.LayerNormalization(epsilon=0.001)"),
        ("onnx", NORM, "g.LayerNormalization(x, scale, bias, epsilon=0.001)"),
        ("numpy", ops.Normalize(mean=(0.5,), std=(2.0,), axis=-1), "(x - 0.5) / 2.0"),
    ],
)
def test_wording(framework, op, expected):
    assert wording(framework, op, Value((4, 32))) == expected


def test_wording_is_for_the_frameworks_own_image_layout():
    inputs = {"x": normal(1, 8, 8, 3)}
    plan = plan_of("jax", inputs, {"conv": ("conv2d", {"features": 4, "kernel": 3, "stride": 2})})
    expected = "nn.Conv2d(3, 4, 3, stride=2)(F.pad(x, (0, 1, 0, 1)))"
    assert wording("torch", plan.layers[0].op, plan.values["x"]) == expected


def test_wording_raises_where_there_is_none():
    with pytest.raises(Inexpressible, match="group norm"):
        wording("torch", replace(NORM, groups=2, ddof=1), Value((4, 32)))


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow", "onnx"])
def test_a_norm_that_no_stock_layer_has_is_written_out(framework):
    plan = plan_of("torch", X, {"norm": ("layer_norm", {"eps": 0.1})})
    layer = replace(plan.layers[0], op=replace(plan.layers[0].op, ddof=1, eps_inside=False))
    assert build(replace(plan, layers=(layer,)), X, framework).errors()["norm"] < 1e-6


def test_writers_import_no_framework():
    writers = ", ".join(f"xcheck_{name}.writer" for name in ("torch", "jax", "tensorflow", "onnx", "numpy"))
    code = f"import sys, xcheck.spec.program, {writers}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "jax", "flax", "tensorflow", "keras", "onnx", "pydantic"} & set(loaded.split())
