"""What changes between a recording and today is found, and what does not count is not."""

import pytest

from xcheck.baselines import cases

ALONE = "reference: model.py:build\ninputs: model.py:inputs\n"
INPUTS = """
    import numpy as np

    def inputs():
        return 2 * np.random.default_rng().standard_normal((6, 8))
"""
TORCH = (
    INPUTS
    + """
    import torch
    from torch import nn
    from torch.nn import functional as F

    class Squash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            [x] = ctx.saved_tensors
            return gradient * x.cos()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(8, 12), nn.LayerNorm(12, eps=1e-5), nn.Linear(12, 3)
            self.act = nn.LeakyReLU(0.1)

        def forward(self, x):
            h = self.act(self.norm(self.first(x)))
            h = h + Squash.apply(h)
            return self.last(h)

    def build():
        return Model().eval()

    def make_step(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-8)

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        return step
"""
)
TRAINED = "reference: {model: model.py:build, step: model.py:make_step}\ninputs: model.py:inputs\nsteps: 3\n"


def found(report):
    assert report.verdict == "diverged", report
    return [(f.phase, f.tensor, f.cause) for f in report.findings]


@pytest.fixture
def recorded(bench):
    bench.write("model.py", TORCH)
    bench.record(ALONE)
    return bench


def test_other_seeds_do_not_count(recorded):
    report = recorded.verify()
    assert (report.verdict, report.not_compared) == ("equivalent", ())
    assert report.agreeing == report.segments > 3
    assert 0 < report.sides["baseline"].rounding < 1e-6


def test_another_order_of_summation_does_not_count(recorded):
    reversed_sum = "(h[:, None] * self.last.weight).flip(-1).cumsum(-1)[..., -1] + self.last.bias"
    recorded.edit("model.py", "self.last(h)", reversed_sum)
    assert recorded.verify().verdict == "equivalent"


def test_a_slope_is_named(recorded):
    recorded.edit("model.py", "LeakyReLU(0.1)", "LeakyReLU(0.2)")
    report = recorded.verify()
    assert found(report) == [("forward", "act", "activation-parameter")]
    assert report.findings[0].summary == "today's leaky_relu has slope 0.2, and the baseline's has slope 0.1"
    assert report.findings[0].confirmed


def test_an_epsilon_is_found(recorded):
    recorded.edit("model.py", "eps=1e-5)", "eps=1e-3)")
    assert found(recorded.verify()) == [("forward", "norm", "norm-epsilon")]


def test_renamed_weights_are_paired_by_their_roles(recorded):
    recorded.edit("model.py", "self.first", "self.stem")
    assert recorded.verify().verdict == "equivalent"
    recorded.edit("model.py", "LeakyReLU(0.1)", "ReLU()")
    assert [x[:2] for x in found(recorded.verify())] == [("forward", "act")]


def test_a_gradient_is_found(recorded):
    recorded.edit("model.py", "gradient * x.cos()", "gradient * x.cos() * 1.001")
    assert [x[0] for x in found(recorded.verify())] == ["gradient"]


def test_a_backward_kernel_that_is_wrong_only_in_float32(recorded):
    wrong = "gradient * x.cos() * (1.01 if x.dtype == torch.float32 else 1)"
    recorded.edit("model.py", "gradient * x.cos()", wrong)
    report = recorded.verify()
    assert [(x[0], x[2]) for x in found(report)] == [("gradient", "float32-result")]
    assert report.findings[0].side == "reference"
    recorded.record(update=True)
    assert recorded.verify().verdict == "equivalent"
    recorded.edit("model.py", wrong, "gradient * x.cos()")
    assert recorded.verify().findings[0].side == "baseline"


def test_a_forward_kernel_that_loses_its_accuracy(recorded):
    recorded.edit(
        "model.py", "return x.sin()", "return x.sin() * (1.0005 if x.dtype == torch.float32 else 1)"
    )
    assert [(x[0], x[2]) for x in found(recorded.verify())] == [("forward", "float32-result")]


def test_dropout_masks_are_stored(bench):
    bench.write("model.py", TORCH.replace("self.last(h)", "self.last(F.dropout(h, 0.25))"))
    bench.record(ALONE)
    bench.edit("model.py", "def build():", "def build():\n    torch.seed()")
    assert bench.verify().verdict == "equivalent"
    bench.edit("model.py", "h, 0.25", "h, 0.5")
    assert [x[0] for x in found(bench.verify())] == ["forward"]


def test_a_model_that_does_not_repeat_itself_is_refused(bench):
    counting = "self.last(h) + next(CALLS)"
    bench.write("model.py", TORCH.replace("self.last(h)", counting))
    bench.edit("model.py", "def build():", "CALLS = iter(range(99))\n\ndef build():")
    assert "does not repeat itself" in bench.try_record(ALONE).error


def test_an_optimizers_setting_is_named(bench):
    bench.write("model.py", TORCH)
    bench.record(TRAINED)
    report = bench.verify()
    assert (report.verdict, report.not_compared) == ("equivalent", ()), report
    bench.edit("model.py", "eps=1e-8", "eps=1e-5")
    report = bench.verify()
    assert [(x[0], "epsilon" in x[2]) for x in found(report)] == [("update", True)]
    assert report.findings[0].step == 0


def test_a_step_with_dropout(bench):
    bench.write("model.py", TORCH.replace("self.last(h)", "self.last(F.dropout(h, 0.25))"))
    bench.record(TRAINED)
    bench.edit("model.py", "def build():", "def build():\n    torch.seed()")
    assert (report := bench.verify()).verdict == "equivalent", report
    bench.edit("model.py", "lr=1e-2", "lr=2e-2")
    assert [x[0] for x in found(bench.verify())] == ["update"]


SPEC = """
    frameworks: [torch, onnx, numpy]
    inputs: {x: {shape: [4, 6], std: 2}}
    model:
      - dense: {features: 8}
      - hard_sigmoid: {name: act}
      - dense: {features: 2}
    literal: {onnx: {act: {}}}
    expect: {diverges: act}
"""


def test_a_spec_keeps_each_framework_and_its_expect_does_not_apply(bench):
    bench.record(SPEC)
    report = bench.verify()
    assert (report.verdict, report.expected, report.exit_status) == ("equivalent", None, 0)
    assert list(report.sides) == ["baseline", "torch", "onnx"]


def test_the_formula_referees_a_spec(bench, monkeypatch):
    from xcheck.baselines import specs

    bench.record(SPEC.replace("{onnx: {act: {}}}", "{}"))
    real = specs.write
    monkeypatch.setattr(specs, "write", lambda plan, name, _: real(plan, name, {"act": {}}))
    report = bench.verify()
    assert found(report) == [("forward", "act", "activation-parameter")]
    assert report.findings[0].side == "onnx"
    assert report.findings[0].referee == "today's run departs from the NumPy formula; the baseline follows it"


KERAS = """
    import keras
    import numpy as np

    def inputs():
        return np.random.default_rng(0).standard_normal((2, 6, 6, 3))

    def build():
        layers = keras.layers
        stack = [layers.Conv2D(4, 3), layers.ReLU(), layers.Reshape((16, 4)), layers.LSTM(5)]
        return keras.Sequential([keras.Input((6, 6, 3)), *stack, layers.Dense(8, "gelu"), layers.Dense(2)])
"""
PORT = """
    from torch import nn

    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.rnn = nn.Conv2d(3, 4, 3), nn.LSTM(4, 5, batch_first=True)
            self.head = nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.Linear(8, 2))

        def forward(self, x):
            return self.head(self.rnn(self.conv(x).relu().flatten(2).mT)[0][:, -1])

    def build():
        return Port().eval()
"""


def test_a_port_meets_the_recording_of_a_reference_that_cannot_run(bench, monkeypatch):
    bench.write("model.py", KERAS)
    bench.write("port.py", PORT)
    bench.record(ALONE)
    assert bench.verify().verdict == "equivalent"
    real = cases.why_absent
    monkeypatch.setattr(
        cases,
        "why_absent",
        lambda side, pool: "gone" if side.model.file.name == "model.py" else real(side, pool),
    )
    assert bench.verify().error == "gone"
    report = bench.verify(ALONE + "port: port.py:build\nweights: copy")
    assert report.verdict == "equivalent", report
    assert not any("gradients" in words for words in report.not_compared), report
    bench.edit("port.py", "nn.GELU()", "nn.GELU('tanh')")
    assert found(bench.verify()) == [("forward", "head.1", "gelu-approximation")]
    bench.edit("port.py", "nn.GELU('tanh')", "nn.GELU()")
    bench.edit("port.py", ".relu()", ".relu().detach()")
    assert [x[0] for x in found(bench.verify())] == ["gradient"]


def test_the_formulas_referee_a_specs_training(bench, monkeypatch):
    from xcheck.baselines import specs

    bench.record("""
        reference: tensorflow
        frameworks: [torch]
        inputs: {x: {shape: [4, 6]}}
        model: [{dense: {features: 3}}]
        train: {steps: 3, loss: mse, optimizer: {adam: {lr: 1e-2, eps: 1e-2}}}
    """)
    assert bench.verify().verdict == "equivalent"
    real = specs.write
    monkeypatch.setattr(specs, "write", lambda plan, name, _: real(plan, name, {"optimizer": {}}))
    report = bench.verify()
    assert found(report) == [("update", "optimizer", "optimizer-epsilon")]
    assert report.findings[0].referee == "today's run departs from the NumPy formula; the baseline follows it"


CLOSURE = """
    import numpy as np

    def inputs():
        return np.linspace(-1, 1, 32).reshape(4, 8)

    def build():
        kernel = np.random.default_rng(0).standard_normal((8, 8), np.float32)
        table = np.sin(np.arange(32, dtype=np.float32).reshape(4, 8) / 3)
        return lambda x: np.tanh(x @ kernel) + table
"""


def test_a_functions_drawn_constants_are_stored_and_its_tables_stay_under_test(bench):
    bench.write("model.py", CLOSURE)
    bench.record(ALONE)
    bench.edit("model.py", "default_rng(0)", "default_rng(1)")
    report = bench.verify()
    assert report.verdict == "equivalent" and "new random draws" in report.notes[-1]
    bench.write("model.py", CLOSURE.replace("/ 3", "/ 7"))
    assert bench.verify().verdict == "diverged"
    bench.edit("model.py", "default_rng(0)", "default_rng(1)")
    assert bench.verify().verdict == "diverged"


def test_a_model_in_16_bits_is_stored_in_float32(bench):
    bench.write(
        "model.py",
        TORCH.replace("Model().eval()", "Model().eval().bfloat16()").replace(
            "first(x)", "first(x.to(self.first.weight.dtype))"
        ),
    )
    bench.record(ALONE)
    assert (report := bench.verify()).verdict == "equivalent", report
    assert "other precisions" in report.not_compared[0]
    bench.edit("model.py", "LeakyReLU(0.1)", "LeakyReLU(0.101)")
    assert found(bench.verify()) == [("forward", "act", "activation-parameter")]


def test_a_converters_weights_stay_under_test(bench):
    bench.write("model.py", TORCH.replace("def build():", "def build():\n        torch.manual_seed(0)"))
    bench.write("port.py", "import model\n\ndef build():\n    port = model.build()\n    return port")
    bench.record(ALONE + "port: port.py:build")
    bench.edit("model.py", "manual_seed(0)", "manual_seed(1)")
    assert bench.verify().verdict == "equivalent"
    bench.edit("model.py", "manual_seed(1)", "manual_seed(0)")
    bench.edit(
        "port.py", "return port", "port.last.weight.data = port.last.weight.data.flip(0)\n    return port"
    )
    assert [x[:2] for x in found(bench.verify())] == [("weights", "last.weight")]


def test_a_converter_that_no_longer_loads_any_weight(bench):
    bench.write("model.py", TORCH.replace("def build():", "def build():\n        torch.manual_seed(0)"))
    port = """
        import model

        def build():
            weights, port = model.build().state_dict(), model.Model()
            port.load_state_dict(weights, strict=False)
            return port.eval()
    """
    bench.write("port.py", port)
    bench.record(ALONE + "port: port.py:build")
    assert bench.verify().verdict == "equivalent"
    bench.edit("port.py", "state_dict()", "state_dict(prefix='module.')")
    assert found(bench.verify())[0][::2] == ("weights", "weights-not-loaded")


def test_a_recorded_port_whose_framework_no_longer_starts(bench, monkeypatch):
    bench.write("model.py", TORCH)
    bench.write("port.py", TORCH)
    bench.record(ALONE + "port: port.py:build\nweights: copy")
    why = "importing torch raised ImportError"
    monkeypatch.setattr(cases, "why_absent", lambda side, _: why if side.model.file.stem == "port" else None)
    assert (report := bench.verify()).verdict == "inconclusive" and why in report.doubts[0]
    monkeypatch.setattr(cases, "is_installed", lambda _: False)
    assert (report := bench.verify()).verdict == "equivalent" and why in report.not_compared[-1]


@pytest.mark.parametrize(
    ("old", "new", "probe"),
    [
        ("h = h + Squash", "h = h.clamp(max=500) + Squash", "larger inputs"),
        ("self.first(x)))", "self.first(x).clamp(-40, 40)))", "large inputs"),
    ],
)
def test_a_baseline_has_probes(bench, old, new, probe):
    bench.write("model.py", TORCH)
    bench.record(ALONE)
    bench.edit("model.py", old, new)
    assert [finding.probe for finding in bench.verify().findings] == [probe]


@pytest.mark.parametrize("is_added", [True, False])
def test_a_hook_that_comes_or_goes(bench, is_added):
    hooked = TORCH.replace("self.act = ", "self.first.bias.register_hook(torch.neg); self.act = ")
    bench.write("model.py", TORCH if is_added else hooked)
    bench.record(ALONE)
    assert bench.verify().verdict == "equivalent"
    bench.write("model.py", hooked if is_added else TORCH)
    assert [(finding.phase, finding.tensor) for finding in bench.verify().findings] == [("gradient", "first")]
