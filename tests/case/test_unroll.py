import pytest


def case(model):
    return f"inputs: {{x: {{shape: [2, 4]}}}}\nmodel: {model}"


def wiring(loaded):
    return {layer.name: " ".join(layer.inputs) for layer in loaded.spec.plan.layers}


def test_unnamed_layers_avoid_written_names(load):
    model = "[relu, relu: {}, tanh: {name: relu_1}, {relu: }, relu: {name: 1}]"
    assert list(wiring(load(case(model)))) == ["relu", "relu_2", "relu_1", "relu_3", "1"]


def test_residuals(load):
    loaded = load("""
        inputs: {x: {shape: [2, 4]}}
        model:
          - residual: [relu, tanh]
          - residual:
              name: wider
              layers: [dense: {features: 8}]
              shortcut: [dense: {features: 8, name: skip}]
    """)
    assert wiring(loaded) == {
        "relu": "x",
        "tanh": "relu",
        "residual": "x tanh",
        "dense": "residual",
        "skip": "residual",
        "wider": "skip dense",
    }
    last = loaded.spec.plan.layers[-1]
    assert (last.kind, last.line, loaded.spec.plan.values["wider"].shape) == ("add", "case.yaml:5", (2, 8))


def test_names_in_and_after_a_repeat(load):
    loaded = load("""
        inputs: {x: {shape: [2, 4]}}
        model:
          - repeat:
              name: b
              times: 2
              layers:
                - tanh: {name: gate}
                - repeat: {times: 1, input: b, layers: [multiply: {input: [gate, repeat, x]}]}
          - concat: {input: [b, b.0.gate]}
    """)
    assert wiring(loaded) == {
        "b.0.gate": "x",
        "b.0.repeat.0.multiply": "b.0.gate x x",
        "b.1.gate": "b.0.repeat.0.multiply",
        "b.1.repeat.0.multiply": "b.1.gate b.0.repeat.0.multiply x",
        "concat": "b.1.repeat.0.multiply b.0.gate",
    }


@pytest.mark.parametrize(("reference", "eps"), [("torch", 1e-5), ("jax", 1e-6), ("tensorflow", 1e-3)])
def test_defaults_are_the_references(load, reference, eps):
    (layer,) = load(case(f"[layer_norm]\nreference: {reference}")).spec.plan.layers
    assert (layer.op.eps, layer.stated) == (pytest.approx(eps), {})


@pytest.mark.parametrize(
    ("model", "part"),
    [
        ("[]", "an empty list"),
        ("\n  dense: {features: 2}", "start each layer with `- `"),
        ("\n  - dense:\n    features: 2", "put `features` among the settings of `dense`"),
        ("[Linear: {}]", "did you mean `dense`?"),
        ("[BatchNormalization]", "did you mean `batch_norm`?"),
        ("[dense: 8]", "write `dense: {features: 8}`"),
        ("[dense]", "needs `features`"),
        ("[dense: {units: 8}]", "did you mean `features`?"),
        ("[conv2d: {filters: 8}]", "did you mean `features`?"),
        ("[conv2d: {kernel_size: 3}]", "did you mean `kernel`?"),
        ("[layer_norm: {epsilon: 1e-5}]", "did you mean `eps`?"),
        ("[dense: {features:8}]", "write `features: 8`"),
        ("[dense: {features: 8, activation: relu}]", "as the next layer"),
        ("[dense: {features: true}]", "expected a whole number"),
        ("[dense: {features: 2.5}]", "expected a whole number"),
        ("[dense: {features: '8'}]", "without quotes"),
        ("[dense: {features: 0}]", "case.yaml:2:27"),
        ("[dense: {features: 8, bias: 1}]", "write `true`"),
        ("[dense: {features: 8, bias: no}]", "write `false`"),
        ("[layer_norm: {eps: true}]", "expected a number"),
        ("[layer_norm: {eps: .nan}]", "`eps` is nan"),
        ("[attention: {heads: 1, rotary: {bass: 10}}]", "did you mean `base`?"),
        ("[attention: {heads: 1, rotary: {base: true}}]", "`base` cannot be `true`"),
        ("[layer_norm: {eps: }]", "`eps` has no value"),
        ("[conv2d: {features: 2, kernel: 3, padding: SAME}]", "did you mean `same`?"),
        ("[conv2d: {features: 2, kernel: [3, true]}]", "a list of whole numbers"),
        ("[conv2d: {features: 2, kernel: 3}]", "it reads `x` [2, 4]"),
        ("[residual: [dense: {features: 3}]]", "give `shortcut` layers"),
        ("[relu: {input: [x, x]}]", "error[misfit]"),
        ("[relu: {name: a}, relu: {name: a}]", "the name `a` is taken"),
        ("[relu: {name: x}]", "the name `x` is taken"),
        ("[relu: {input: a}, relu: {name: a}]", "not computed until later"),
        ("[relu, tanh: {input: rleu}]", "did you mean `relu`?"),
        ("[relu, tanh: {input: x}]", "nothing reads the output of `relu`"),
        ("[repeat: {layers: [relu]}]", "needs `times`"),
        ("[repeat: {times: 0, layers: [relu]}]", "at least 1"),
        ("[repeat: {times: 9999, layers: [repeat: {times: 9999, layers: [relu]}]}]", "99,980,001 layers"),
        ("[dense: {features: 100000}, dense: {features: 100000}]", "268,435,456 elements"),
        ("[repeat: {times: 100, layers: [dense: {features: 10000}]}]", "1,073,741,824 elements"),
    ],
)
def test_bad_models(refusal, model, part):
    assert part in refusal(case(model))


def test_an_input_that_nothing_reads(refusal):
    assert "nothing reads the input `y`" in refusal(
        "inputs: {x: {shape: [2, 4]}, y: {shape: [2]}}\nmodel: [relu]"
    )


def test_attention_scores_count_towards_the_limits(refusal):
    assert "score matrix" in refusal("inputs: {x: {shape: [1, 100000, 2]}}\nmodel: [attention: {heads: 1}]")
