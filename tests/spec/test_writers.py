"""Each writer's model against the formulas."""

import numpy as np
import pytest

from spec_checks import build, image, normal, plan_of
from xcheck.ops import LAYERS
from xcheck.tape.protocol import Replay

FRAMEWORKS = ("torch", "jax", "tensorflow", "onnx", "numpy")
CONVENTIONS = FRAMEWORKS[:3]
ROUNDING = 2e-6
SAME = {"kernel": 3, "stride": 2, "padding": "same"}
BARE = (
    "relu", "relu6", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "elu", "selu", "softplus", "mish",
    "hard_sigmoid", "hard_swish", "hard_tanh", "softmax", "log_softmax", "layer_norm", "rms_norm", "rotary",
)  # fmt: skip

# What these resolve to depends on the convention.
BY_CONVENTION = [
    ("conv2d", {"features": 3, **SAME}, "image"),
    ("conv_transpose2d", {"features": 2, "kernel": (3, 2), "stride": (2, 3), "padding": 1}, "image"),
    ("avg_pool2d", SAME, "image"),
    ("batch_norm", {}, "image"),
    ("instance_norm", {}, "image"),
    ("resize", {"size": (5, 9)}, "image"),
    ("flatten", {}, "image"),
    ("gelu", {}, "sequence"),
    ("gru", {"features": 3}, "sequence"),
    ("attention", {"heads": 2, "causal": True}, "sequence", "mask"),
]
OTHERS = [
    *((kind, {}, "sequence") for kind in BARE),
    ("dense", {"features": 1}, "sequence"),
    ("embedding", {"features": 3}, "mask"),
    ("swish", {"trainable": True}, "sequence"),
    ("gelu", {"approximate": "sigmoid"}, "sequence"),
    ("conv1d", {"features": 4, "kernel": 2, "stride": 2, "dilation": 2, "groups": 2, "padding": 1}, "line"),
    (
        "conv1d",
        {"features": 2, "kernel": 2, "padding": "same", "padding_mode": "wrap", "bias": False},
        "line",
    ),
    ("conv3d", {"features": 2, "kernel": (1, 1, 3), "stride": 3, "padding": "same"}, "volume"),
    ("depthwise_conv1d", {"kernel": 2}, "line"),
    ("depthwise_conv2d", {"multiplier": 2, **SAME}, "image"),
    ("conv_transpose1d", {"features": 6, "groups": 2, "dilation": 2, **SAME}, "line"),
    ("conv_transpose2d", {"features": 2, **SAME}, "image"),
    ("conv_transpose3d", {"features": 1, "kernel": 2, "stride": 2, "output_padding": 1}, "volume"),
    ("max_pool1d", {"kernel": 3, "stride": 2, "ceil_mode": True}, "line"),
    ("max_pool2d", {**SAME, "padding": 1}, "image"),
    ("max_pool3d", {"kernel": (2, 1, 4), "stride": 3, "padding": "same"}, "volume"),
    ("avg_pool1d", {**SAME, "padding": 1, "ceil_mode": True, "count_include_pad": True}, "line"),
    ("avg_pool3d", {"kernel": 2}, "volume"),
    ("global_avg_pool", {}, "image"),
    ("global_max_pool", {"keepdims": True}, "image"),
    ("group_norm", {"groups": 2}, "image"),
    ("layer_norm", {"axis": (1, 3), "bias": False}, "image"),
    ("lstm", {"features": 3}, "sequence"),
    ("gru", {"features": 3, "reset_after": False}, "sequence"),
    ("attention", {"heads": 2, "scale": 0.2, "rotary": True, "masked_rows": "zeros"}, "sequence", "mask"),
    ("resize", {"size": 5, "method": "bilinear", "align_corners": True}, "image"),
    ("resize", {"size": 5, "method": "bicubic", "antialias": True}, "image"),
    ("pad", {"padding": ((1, 2), 0), "mode": "symmetric"}, "image"),
    ("reshape", {"shape": (-1, 8)}, "image"),
    ("transpose", {"axes": (1, 2, 0)}, "sequence"),
    ("concat", {}, "image", "image"),
    ("add", {}, "image", "image", "image"),
    ("multiply", {}, "image", "image"),
    ("normalize", {"mean": (1.0, 2.0, 3.0, 4.0), "std": 2.0}, "image"),
    ("dropout", {"rate": 0.25}, "sequence"),
    ("dropout", {"keep_prob": 0.75, "active": True}, "sequence"),
]


def catalogue(convention):
    inputs = {
        "line": image(convention, 4, 6),
        "image": image(convention, 4, 8, 6),
        "volume": image(convention, 2, 4, 9, 4),
        "sequence": normal(3, 4, 8) * 4,
        "mask": np.array([[0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0]]),
    }
    layers = BY_CONVENTION + (OTHERS if convention == "tensorflow" else [])
    return plan_of(convention, inputs, {f"{layer[0]} {at}": layer for at, layer in enumerate(layers)}), inputs


def test_every_layer_is_tried():
    assert {kind for kind, *_ in BY_CONVENTION + OTHERS} == set(LAYERS)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_model_computes_the_formulas(framework, convention):
    built = build(*catalogue(convention), framework)
    assert not built.program.skipped
    shapes = {name: weight.value.shape for name, weight in built.side.weights().items()}
    assert {name: value.shape for name, value in built.weights.items()} == shapes
    assert {name: error for name, error in built.errors().items() if not error < 2 * ROUNDING} == {}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_recorded_op_has_a_line_of_its_layer(framework):
    layers = {"a": ("dense", {"features": 4}), "b": ("rotary", {}), "c": ("layer_norm", {})}
    inputs = {"x": normal(2, 3, 4)}
    built = build(plan_of("torch", inputs, layers), inputs, framework)
    tape = built.side.record(built.inputs, built.weights)
    at = {f"model.py:{line}": layer for line, layer in built.program.layer_at.items()}
    owners = [next(at[line] for line in node.lines if line in at) for node in tape.nodes]
    assert list(dict.fromkeys(owners)) == ["a", "b", "c"]


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_layer_that_cannot_be_exact_is_skipped_and_its_output_taken_as_an_input(framework):
    inputs = {"x": image("torch", 2, 4, 4)}
    plan = plan_of(
        "torch", inputs, {"up": ("resize", {"scale": 2.0, "method": "bicubic"}), "act": ("relu", {})}
    )
    built = build(plan, inputs, framework)
    assert list(built.program.skipped) == ["up"]
    assert "a = -0.75" in built.program.skipped["up"]
    assert max(built.errors().values()) < ROUNDING


def test_the_formulas_replay_in_float64_and_give_their_weights_roles():
    built = build(*catalogue("tensorflow"), "numpy")
    tape = built.side.record(built.inputs, built.weights)
    whole = Replay(tuple(range(len(tape.nodes))), {}, tuple(tape.outputs.values()), wide=True)
    for value, expected in zip(built.side.replay([whole])[0].values, built.expected.values(), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-13, strict=True)
    with_role = {node.inputs[role.operand] for node in tape.nodes for role in node.roles}
    assert {name.split(".")[1] for name, tensor in tape.weights.items() if tensor not in with_role} == {
        "beta",
        "mask",
    }
