"""Specs, from YAML to the report."""

import pytest

FRAMEWORKS = ["torch", "jax", "tensorflow", "onnx", "numpy"]
DEEP = """
inputs:
  x: {shape: [4, 16]}
model:
  - repeat:
      name: blocks
      times: 10
      layers:
        - residual:
            - layer_norm: {name: norm}
            - dense: {features: 16}
            - gelu
"""


def case(model, inputs="{x: {shape: [4, 8]}}", **keys):
    rows = [f"{key}: {value}" for key, value in keys.items()]
    return "\n".join([f"inputs: {inputs}", "model:", *(f"  - {layer}" for layer in model), *rows, ""])


def found(report):
    assert report.verdict == "diverged", report
    return [(x.side, x.tensor, x.cause) for x in report.findings]


def test_a_deep_model_is_equivalent_in_every_framework(run_case):
    report = run_case(DEEP)
    assert (report.verdict, sorted(report.sides)) == ("equivalent", sorted(FRAMEWORKS)), report
    assert report.agreeing == report.segments == 4 * 40
    assert all(0 < side.rounding < 1e-6 for side in report.sides.values())


def test_one_epsilon_in_the_middle_of_forty_layers_is_the_only_finding(run_case):
    report = run_case(DEEP + "frameworks: [torch, jax]\nliteral: {jax: {blocks.5.norm: {}}}\n")
    assert found(report) == [("jax", "blocks.5.norm", "norm-epsilon")]
    [finding] = report.findings
    assert (finding.confirmed, finding.places) == (True, ("blocks.5.norm",))
    assert (report.agreeing, report.doubts) == (39, ())
    assert finding.error < 1e-5 and "epsilon=1e-05" in finding.fix
    assert finding.code[finding.lines[0]] == "- layer_norm: {name: norm}"
    assert "nnx.LayerNorm(16" in finding.code[finding.lines[1]]
    assert finding.referee == "jax departs from the NumPy formula; torch follows it"


def test_the_same_trap_in_every_block_is_one_finding(run_case):
    report = run_case(DEEP.replace("10", "3") + "frameworks: [torch, tensorflow]\n", literal=True)
    assert found(report) == [("tensorflow", "blocks.0.norm", "norm-epsilon")]
    assert report.findings[0].places == ("blocks.0.norm", "blocks.1.norm", "blocks.2.norm")


def test_literal_finds_every_trap_in_one_run(run_case):
    model = [
        "conv2d: {features: 4, kernel: 3, stride: 2, padding: same, name: conv}",
        "batch_norm: {name: bn}",
        "gelu: {name: act}",
        "max_pool2d: {kernel: 2, name: pool}",
        "flatten: {name: flat}",
        "dense: {features: 3}",
    ]
    keys = {"reference": "tensorflow", "frameworks": "[tensorflow, torch, jax]"}
    report = run_case(case(model, "{x: {shape: [2, 12, 12, 3]}}", **keys), literal=True)
    assert found(report) == [
        ("torch", "conv", "raises"),
        ("torch", "bn", "norm-epsilon"),
        ("jax", "bn", "norm-epsilon"),
        ("jax", "act", "gelu-approximation"),
        ("jax", "pool", "stride"),
        ("torch", "flat", "tensor-layout"),
    ]
    assert (report.agreeing, report.segments, report.doubts) == (6, 12, ())
    conv, pool = report.findings[0], report.findings[4]
    assert "not supported for strided" in conv.summary and "F.pad(" in conv.fix
    assert 'padding="same"' in conv.code[conv.lines[1]]
    assert pool.where == "its shape is [2, 5, 5, 4], and the spec's is [2, 3, 3, 4]"
    assert "strides=(2, 2)" in pool.fix


def test_a_literal_layer_may_give_an_empty_result(run_case):
    keys = {"frameworks": "[torch, jax]", "literal": "{jax: {pool: {window_shape: [9]}}}"}
    report = run_case(case(["max_pool1d: {kernel: 2, name: pool}"], "{x: {shape: [2, 3, 4]}}", **keys))
    assert [finding[:2] for finding in found(report)] == [("jax", "pool")]


def test_weights_that_only_one_side_has_are_findings_though_they_change_no_output(run_case):
    model = ["instance_norm: {eps: 1e-5, name: norm}", "gru: {features: 2, name: gru}"]
    report = run_case(case(model, "{x: {shape: [2, 3, 4]}}", frameworks="[torch, jax]"), literal=True)
    assert found(report) == [("jax", "norm", "missing-weight"), ("jax", "gru", "missing-weight")]
    norm, gru = report.findings
    assert "scale [3]" in norm.summary and "use_scale=False" in norm.fix
    assert gru.summary == "the port lacks the spec's recurrent_bias [6]" and "dense_h" in gru.fix


def test_nan_on_one_side_is_reported_where_it_first_appears(run_case):
    model = ["relu", "layer_norm: {name: norm}", "dense: {features: 4}", "tanh"]
    keys = {"frameworks": "[torch, onnx]", "literal": "{onnx: {norm: {epsilon: 0}}}"}
    report = run_case(case(model, "{x: {values: [[-1.0, -2.0, -3.0], [1.0, 2.0, 4.0]]}}", **keys))
    assert found(report) == [("onnx", "norm", "norm-epsilon")]
    assert "NaN or infinity in onnx" in str(report)


def test_infinity_on_every_side_is_no_equivalence_and_is_located(run_case):
    model = ["relu: {name: big}", "multiply: {input: [big, big], name: square}", "dense: {features: 4}"]
    report = run_case(case(model, "{x: {shape: [4, 8], std: 1e25}}", frameworks="[torch, onnx]"))
    assert report.verdict == "inconclusive", report
    [doubt] = report.doubts
    assert doubt.startswith("NaN or infinity first appears at square")


@pytest.mark.parametrize(
    ("layer", "x", "literal", "cause"),
    [
        ("elu: {name: act}", "mean: 9", "{jax: {act: {alpha: 0.5}}}", "activation-parameter"),
        ("relu: {cap: 1.5, name: act}", "mean: -1, std: 0.01", "{jax: {act: {}}}", "activation-parameter"),
        ("gelu: {name: act}", "mean: -1, std: 0.01", "{jax: {act: {}}}", "gelu-approximation"),
    ],
)
def test_an_input_of_one_sign_hides_nothing(run_case, layer, x, literal, cause):
    text = case([layer], f"{{x: {{shape: [4, 8], {x}}}}}", frameworks="[torch, jax]", literal=literal)
    assert found(run_case(text)) == [("jax", "act", cause)]


def test_a_missing_cap_is_named_though_keras_applies_it_as_an_op_of_its_own(run_case):
    keys = {"reference": "tensorflow", "frameworks": "[tensorflow, torch]"}
    report = run_case(case(["relu: {cap: 1.5}"], **keys), literal=True)
    assert found(report) == [("torch", "relu", "activation-parameter")]


@pytest.mark.parametrize(
    ("model", "mean"),
    [(["instance_norm", "global_avg_pool"], 0), (["gelu"], -0.6), (["gelu"], -5), (["gelu"], -9)],
)
def test_a_result_that_comes_to_nothing_is_no_fault(run_case, model, mean):
    inputs = f"{{x: {{shape: [2, 3, 5, 5], mean: {mean}, std: 0.01}}}}"
    report = run_case(case([*model, "dense: {features: 4}"], inputs))
    assert report.verdict == "equivalent", report


@pytest.mark.parametrize(
    ("framework", "layer", "shape"),
    [
        ("torch", "instance_norm", [1, 4, 4, 5]),
        (
            "tensorflow",
            "conv_transpose3d: {features: 3, kernel: [3, 1, 3], stride: [1, 3, 2]}",
            [2, 1, 1, 1, 5],
        ),
        (
            "torch",
            "conv_transpose3d: {features: 6, kernel: 4, stride: 2, padding: [0, [0, 1], [0, 3]]}",
            [2, 3, 4, 5, 5],
        ),
    ],
    ids=["wrong in PyTorch", "wrong in TensorFlow", "aborts in JAX"],
)
def test_gradients_that_a_frameworks_plainest_form_gets_wrong(run_case, framework, layer, shape):
    keys = {"reference": "jax", "frameworks": f"[jax, {framework}]"}
    report = run_case(case([layer], f"{{x: {{shape: {shape}}}}}", **keys))
    assert (report.verdict, report.not_compared) == ("equivalent", ()), report


def test_what_a_framework_cannot_express_is_listed_and_the_rest_is_compared(run_case):
    model = ["relu", "resize: {size: 7, method: bicubic, name: up}", "gelu: {name: act}"]
    text = case(model, "{x: {shape: [2, 3, 4, 4]}}", frameworks="[torch, jax]")
    report = run_case(text)
    assert (report.verdict, report.segments) == ("equivalent", 2), report
    [listed] = report.not_compared
    assert listed.startswith("up in jax: ") and "a = -0.75" in listed
    assert found(run_case(text + "literal: {jax: {act: {}}}")) == [("jax", "act", "gelu-approximation")]


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "onnx"])
def test_the_layer_after_one_that_is_not_compared_is_probed_like_any_other(run_case, framework):
    model = ["conv_transpose1d: {features: 3, kernel: 1, stride: 3, padding: 1, name: up}", "tanh"]
    report = run_case(
        case(model, "{x: {shape: [2, 5, 4]}}", reference="jax", frameworks=f"[jax, {framework}]")
    )
    assert (report.verdict, report.segments) == ("equivalent", 1), report
    assert any(words.startswith(f"up in {framework}: ") for words in report.not_compared)


def test_numpy_stands_in_for_a_reference_that_takes_no_part(run_case):
    text = case(["dense: {features: 4}", "gelu: {name: act}"], reference="jax", frameworks="[torch, onnx]")
    report = run_case(text)
    assert (report.verdict, report.reference) == ("equivalent", "numpy"), report
    assert report.notes == ("the NumPy formulas stand in for jax, which was not run",)
    assert found(run_case(text + "literal: {onnx: {act: {}}}")) == [("onnx", "act", "gelu-approximation")]


@pytest.mark.parametrize("reference", ["tensorflow", "onnx"])
def test_gradients_are_compared_though_the_reference_takes_none(run_case, reference):
    """PyTorch's `padding_idx` changes no output, and stops the gradient for one row."""
    model, inputs = ["embedding: {features: 4, name: table}"], "{ids: {values: [[0, 1, 2]]}}"
    text = case(model, inputs, reference=reference, frameworks="[onnx, torch, jax]")
    report = run_case(text)
    assert report.verdict == "equivalent", report
    assert "gradients were compared with those of torch" in report.notes
    [finding] = run_case(text + "literal: {torch: {table: {padding_idx: 0}}}").findings
    assert (finding.side, finding.tensor, finding.phase) == ("torch", "table", "gradient")


PORT = """
from torch import nn

def build():
    return nn.Sequential(
        nn.ZeroPad2d(PADS),
        nn.Conv2d(3, 4, 3, stride=2),
        nn.BatchNorm2d(4, eps=1e-3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 2),
    ).eval()
"""


def test_a_port_is_checked_against_the_spec(run_case, write):
    conv = "conv2d: {features: 4, kernel: 3, stride: 2, padding: same}"
    model = [conv, "batch_norm", "global_avg_pool", "dense: {features: 2}"]
    text = case(model, "{x: {shape: [2, 8, 8, 3]}}", reference="tensorflow", port="port.py:build")
    write("port.py", PORT.replace("PADS", "(0, 1, 0, 1)"))
    report = run_case(text)
    assert report.verdict == "equivalent", report
    write("port.py", PORT.replace("PADS", "(1, 0, 1, 0)"))
    report = run_case(text)
    assert [(x.side, x.cause, x.confirmed) for x in report.findings] == [("port", "padding", True)], report
    assert "nn.ZeroPad2d((1, 0, 1, 0))" in str(report)


def test_show_code_gives_the_source_that_the_findings_point_into(run_case):
    text = case(["gelu: {name: act}"], frameworks="[torch, jax]", literal="{jax: {act: {}}}")
    assert run_case(text).code is None
    report = run_case(text, show_code=True)
    assert list(report.code) == ["torch", "jax"]
    place = report.findings[0].lines[1]
    assert "nnx.gelu(x)" in report.code["jax"].splitlines()[int(place.removeprefix("<jax>:")) - 1]
    assert report.code["torch"].rstrip() in str(report)


def test_names_need_not_be_ascii(run_case):
    model = [
        "dense: {features: 3, name: 隐藏层}",
        "gelu: {name: активация}",
        "add: {input: [隐藏层, активация]}",
    ]
    keys = {"literal": "{jax: {активация: {}}}", "expect": "{diverges: активация}"}
    report = run_case(case(model, "{entrée: {shape: [4, 8]}}", **keys))
    assert found(report) == [("jax", "активация", "gelu-approximation")]
    assert report.exit_status == 0 and "активация in jax" in str(report)
