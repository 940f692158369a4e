"""Layers left as a line-by-line port would leave them."""

import ast

import numpy as np
import pytest

from spec_checks import build, error, formulas, image, normal, plan_of
from xcheck.errors import XcheckError
from xcheck.spec.program import draw_weights, write

INPUTS = {
    "image": image("tensorflow", 4, 8, 8),
    "sequence": normal(2, 4, 8),
    "mask": np.array([[1, 1, 0, 0]] * 2),
}
CONV = ("conv2d", {"features": 2, "kernel": 3, "stride": 2, "padding": "same"}, "image")


def one(layer, convention="tensorflow"):
    return plan_of(convention, INPUTS, {"it": layer})


@pytest.mark.parametrize(
    ("framework", "layer", "native", "becomes"),
    [
        ("jax", ("gelu", {}, "sequence"), {}, {"approximate": True}),
        ("jax", ("layer_norm", {}, "sequence"), {}, {"eps": 1e-6}),
        ("jax", ("layer_norm", {"eps": 0.5}, "sequence"), {"epsilon": 0.25}, {"eps": 0.25}),
        ("jax", ("max_pool2d", {"kernel": 2}, "image"), {}, {"stride": 1}),
        ("jax", CONV, {"padding": [[1, 1], [1, 1]]}, {"padding": 1}),
        ("torch", CONV, {"padding": 1}, {"padding": 1}),
        ("torch", ("batch_norm", {}, "image"), {}, {"eps": 1e-5}),
        ("torch", ("leaky_relu", {}, "image"), {}, {"slope": 0.01}),
        ("torch", ("gru", {"features": 3}, "sequence"), {}, {}),
        ("torch", ("attention", {"heads": 2, "scale": 1.0}, "sequence"), {}, {"scale": 0.5}),
        ("tensorflow", ("gelu", {}, "sequence"), {"approximate": True}, {"approximate": True}),
        ("onnx", CONV, {"auto_pad": "SAME_LOWER"}, {"padding": ((1, 0), (1, 0))}),
        ("onnx", ("hard_sigmoid", {}, "image"), {}, {"slope": 0.2}),
        ("onnx", ("leaky_relu", {}, "image"), {"alpha": 1}, {"slope": 1}),
    ],
)
def test_it_has_the_stated_values_then_its_own_defaults_then_the_native_arguments(
    framework, layer, native, becomes
):
    built = build(one(layer), INPUTS, framework, {"it": native})
    other = one((layer[0], layer[1] | becomes, *layer[2:]))
    built.expected["it"] = formulas(other, INPUTS, draw_weights(other, 0))["it"]
    assert built.errors()["it"] < 1e-6


def output(layer, framework):
    built = build(one(layer), INPUTS, framework, {"it": {}})
    (y,) = built.side.run(built.inputs, built.weights).values()
    return y, built.expected["it"]


def test_flatten_follows_the_frameworks_own_image_layout():
    y, _ = output(("flatten", {}, "image"), "torch")
    np.testing.assert_array_equal(y, INPUTS["image"].transpose(0, 3, 1, 2).reshape(2, -1))
    np.testing.assert_array_equal(*output(("flatten", {}, "sequence"), "torch"))


def test_a_keep_probability_is_copied_as_the_rate():
    y, expected = output(("dropout", {"keep_prob": 0.8, "active": True}, "sequence"), "torch")
    assert error(y, expected * 4) < 1e-6


def test_pytorch_reads_the_mask_the_other_way_round():
    layer = ("attention", {"heads": 2}, "sequence", "mask")
    inverted = formulas(one(layer), INPUTS | {"mask": 1 - INPUTS["mask"]}, draw_weights(one(layer), 0))
    assert error(output(layer, "torch")[0], inverted["it"]) < 1e-6


def test_it_may_raise():
    with pytest.raises(ValueError, match="strided"):
        build(one(CONV), INPUTS, "torch", {"it": {}})


@pytest.mark.parametrize("convention", ["torch", "jax", "tensorflow", "onnx"])
def test_the_references_own_framework_is_unchanged(convention):
    layers = {
        "conv": CONV,
        "flat": ("flatten", {}),
        "attend": ("attention", {"heads": 2}, "sequence", "mask"),
    }
    plan = plan_of(convention, INPUTS, layers)
    assert write(plan, convention, {name: {} for name in layers}).source == write(plan, convention, {}).source


@pytest.mark.parametrize(
    ("framework", "layer", "native", "placed"),
    [
        ("torch", ("dense", {"features": 2}, "sequence"), {"bias": False}, ["it_1.weight"]),
        ("torch", ("instance_norm", {}, "image"), {}, []),
        ("torch", CONV, {"padding": 1, "kernel_size": 5}, ["it_1.bias"]),
        ("jax", ("dense", {"features": 2, "bias": False}, "sequence"), {"use_bias": True}, ["it_1.kernel"]),
        ("tensorflow", CONV, {"kernel_size": [3, 3], "use_bias": False}, ["it_1.kernel"]),
    ],
)
def test_only_weights_that_both_have_in_one_shape_are_placed(framework, layer, native, placed):
    built = build(one(layer), INPUTS, framework, {"it": native})
    assert list(built.weights) == placed
    assert all(built.side.weights()[name].value.shape == value.shape for name, value in built.weights.items())


def test_arguments_that_nothing_takes_are_refused():
    with pytest.raises(XcheckError, match=r"case.yaml:1: literal layer 'it'.*alpha"):
        write(one(("add", {}, "image", "image")), "torch", {"it": {"alpha": 2}})


def test_a_mapping_is_no_argument_as_keras_would_import_what_it_names():
    with pytest.raises(XcheckError, match="cannot be a mapping"):
        write(one(CONV), "tensorflow", {"it": {"activation": {"module": "math", "config": "sqrt"}}})


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow", "onnx"])
def test_a_cases_text_stays_text(framework):
    text = 'é"""\\\'\n)+ marker() #$body'
    plan = plan_of("torch", {text: INPUTS["sequence"]}, {f"{text} ": ("gelu", {})})
    source = write(plan, framework, {f"{text} ": {"approximate": text, text: [text], "class": 1}}).source
    nodes = list(ast.walk(ast.parse(source)))
    assert sum(isinstance(node, ast.Constant) and node.value == text for node in nodes) == 3
    assert not any(isinstance(node, ast.Name) and node.id == "marker" for node in nodes)


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "onnx", "numpy"])
def test_any_layer_name_works(framework):
    names = [
        "class",
        "forward",
        "weights",
        "bfloat16",
        "training",
        "a.b",
        "a_b",
        "a_b_1",
        "0",
        "层",
        "值",
        "g",
    ]
    inputs = {"self": normal(2, 3)}
    built = build(
        plan_of("torch", inputs, dict.fromkeys(names, ("dense", {"features": 3}))), inputs, framework
    )
    assert max(built.errors().values()) < 1e-6
