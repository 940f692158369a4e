"""Faults are found, each once and at its line."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ports import code_of, compare, compare_code, net, normal, only


def mlp():
    return {"a": nn.Linear(8, 16), "b": nn.Linear(16, 8)}


def test_one_gelu_call():
    def reference(m, x):
        h = F.gelu(m.a(x), approximate="tanh")
        return m.b(h)

    def port(m, x):
        h = F.gelu(m.a(x))
        return m.b(h)

    finding = only(compare_code(reference, port, mlp, normal(4, 8)))
    assert code_of(finding) == "h = F.gelu(m.a(x))"
    assert finding.code[finding.reference_lines[0]] == 'h = F.gelu(m.a(x), approximate="tanh")'
    assert (finding.cause, finding.confirmed, finding.phase) == ("gelu-approximation", True, "forward")
    assert finding.error > 100 * finding.rounding


class Block(nn.Module):
    def __init__(self, activation, eps=1e-5):
        super().__init__()
        self.norm, self.a, self.b = nn.LayerNorm(8, eps), nn.Linear(8, 16), nn.Linear(16, 8)
        self.activation = activation

    def forward(self, x):
        return x + self.b(self.activation(self.a(self.norm(x))))


def test_the_same_fault_in_twelve_blocks_is_one_finding():
    models = (nn.Sequential(*(Block(f) for _ in range(12))) for f in (torch.tanh, torch.relu))
    assert only(compare(*models, normal(4, 8))).places == tuple(map(str, range(12)))


def test_independent_faults_are_all_found_in_order():
    reference = nn.Sequential(*(Block(F.gelu) for _ in range(6)))
    port = nn.Sequential(
        *(Block(torch.sin if at == 1 else F.gelu, 1e-6 if at == 4 else 1e-5) for at in range(6))
    )
    report = compare(reference, port, normal(4, 8))
    assert [finding.tensor for finding in report.findings] == ["1", "4.norm"]
    assert report.agreeing == report.segments - 2


def test_a_cap_that_the_input_never_reaches():
    report = compare_code(
        lambda m, x: m.b(F.relu6(m.a(x))), lambda m, x: m.b(F.relu(m.a(x))), mlp, normal(4, 8)
    )
    assert only(report).probe == "large inputs"


def test_a_lost_residual():
    def port(m, x):
        h = m.b(m.a(x).relu())
        return h.tanh()

    finding = only(compare_code(lambda m, x: (x + m.b(m.a(x).relu())).tanh(), port, mlp, normal(4, 8)))
    assert code_of(finding) == "return h.tanh()"
    assert finding.cause is None and not finding.confirmed


def test_a_wrong_operand_is_found_where_it_is_read():
    def parts():
        return {"norm": nn.LayerNorm(8), "c": nn.Linear(8, 3), **mlp()}

    def reference(m, x):
        h = m.norm(x)
        return m.c(h + m.b(m.a(h)))

    def port(m, x):
        h = m.b(m.a(m.norm(x)))
        h = x + h
        return m.c(h)

    assert code_of(only(compare_code(reference, port, parts, normal(4, 8)))) == "h = x + h"


def convs(padding):
    return {"conv": nn.Conv2d(3, 4, 3, padding=padding), "fc": nn.Linear(4 * 6 * 5, 2)}


def test_flatten_order_names_the_transposition():
    def port(m, x):
        h = m.conv(x).flatten(1)
        return m.fc(h)

    def reference(m, x):
        return m.fc(m.conv(x).permute(0, 2, 3, 1).flatten(1))

    finding = only(compare_code(reference, port, lambda: convs(1), normal(2, 3, 6, 5)))
    assert (finding.cause, code_of(finding)) == ("tensor-layout", "h = m.conv(x).flatten(1)")
    assert "(0, 2, 3, 1)" in finding.fix and "converter" in finding.fix


def test_a_port_that_raises_is_located_where_the_shape_went_wrong():
    def forward(m, x):
        h = m.conv(x).relu()
        return m.fc(h.flatten(1))

    first, second = compare(net(forward, **convs(1)), net(forward, **convs(0)), normal(2, 3, 6, 5)).findings
    assert (first.tensor, first.cause) == ("conv", "padding")
    assert (second.tensor, second.cause) == ("fc", "raises")


def test_a_shape_that_changes_midway_without_raising():
    def forward(m, x):
        return m.conv(x).relu().mean((2, 3))

    models = (net(forward, conv=nn.Conv2d(3, 4, 3, stride)) for stride in (1, 2))
    finding = only(compare(*models, normal(2, 3, 9, 9)))
    assert (finding.tensor, finding.where) == ("conv", "the shape is (2, 4, 4, 4) for (2, 4, 7, 7)")


def test_where_in_the_tensor():
    def pool(counted):
        return lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=counted)

    assert "borders of axes 2 and 3" in only(compare(pool(True), pool(False), normal(2, 3, 8, 8))).where
    scale = torch.tensor([1.0, 1.0, 2.0, 1.0])
    report = compare(lambda x: torch.tanh(x), lambda x: torch.tanh(x) * scale, normal(5, 4))
    assert "index 2 of axis 1" in only(report).where


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_to_16_bits_on_one_side(dtype):
    def port(m, x):
        h = m.a(x).to(dtype).float()
        return m.b(h.tanh())

    finding = only(compare_code(lambda m, x: m.b(m.a(x).tanh()), port, mlp, normal(4, 8)))
    assert (finding.cause, finding.confirmed) == ("precision", True)
    assert code_of(finding) == "h = m.a(x).to(dtype).float()"


def test_nan_is_reported_where_it_first_appears():
    def port(m, x):
        h = torch.exp(200 * m.a(x))
        p = h / h.sum(-1, keepdim=True)
        return m.b(p)

    finding = only(compare_code(lambda m, x: m.b((200 * m.a(x)).softmax(-1)), port, mlp, normal(4, 8)))
    assert (finding.side, finding.cause) == ("port", "non-finite")
    assert code_of(finding) == "h = torch.exp(200 * m.a(x))"


def test_nan_on_both_sides_is_never_equivalent():
    def forward(m, x):
        return m.b(m.a(x).log())

    report = compare_code(forward, forward, mlp, normal(4, 8))
    assert report.verdict == "inconclusive"
    assert "NaN" in report.doubts[0]


def test_an_unstable_float32_formula():
    def port(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    finding = only(
        compare(
            lambda x: torch.var(x, -1, correction=0), lambda x: port(torch.clone(x)), 1000 + normal(40, 32)
        )
    )
    assert (finding.side, finding.cause) == ("port", "float32-result")


@pytest.mark.parametrize("stop", [torch.detach, lambda h: h.data])
def test_a_stopped_gradient(stop):
    def port(m, x):
        return x + m.b(stop(m.a(x)).tanh())

    finding = only(compare_code(lambda m, x: x + m.b(m.a(x).tanh()), port, mlp, normal(4, 8)))
    assert (finding.phase, finding.cause, finding.confirmed) == ("gradient", "stop-gradient", True)


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * 1.01


@pytest.mark.parametrize(("swapped", "right"), [(False, "reference"), (True, "port")])
def test_finite_differences_say_whose_gradient_is_right(swapped, right):
    sides = [lambda m, x: m.b(m.a(x).sin()), lambda m, x: m.b(WrongSlope.apply(m.a(x)))]
    finding = only(compare_code(*sides[:: -1 if swapped else 1], mlp, normal(4, 8)))
    assert (finding.phase, finding.cause) == ("gradient", None)
    assert finding.referee.startswith(f"finite differences agree with the gradient of {right},")


def test_swapped_outputs():
    report = compare(
        lambda x: (torch.sin(x), torch.cos(x)), lambda x: (torch.cos(x), torch.sin(x)), normal(6, 8)
    )
    assert report.verdict == "diverged"


def test_an_output_in_another_layout():
    finding = only(compare(lambda x: torch.tanh(x), lambda x: torch.tanh(x).mT, normal(2, 6, 6)))
    assert finding.cause == "tensor-layout"


def test_integer_outputs():
    assert (
        compare(lambda x: torch.argmax(x, 1), lambda x: torch.argmin(x, 1), normal(6, 8)).verdict
        == "diverged"
    )


def test_faults_back_to_back():
    def model(pads, eps):
        norm = nn.BatchNorm2d(4, eps)
        norm.running_var.copy_(torch.tensor([1e-3, 2e-3, 3e-3, 4e-3]))
        return nn.Sequential(
            nn.ZeroPad2d(pads), nn.Conv2d(3, 4, 3, 2), norm, nn.ReLU(), nn.Conv2d(4, 2, 1)
        ).eval()

    report = compare(model((0, 1, 0, 1), 1e-3), model((1, 0, 1, 0), 1e-5), normal(2, 3, 8, 8))
    assert [finding.cause for finding in report.findings] == ["padding", "norm-epsilon"]


def test_a_gradient_that_cancels_within_a_faulty_formula_is_no_second_finding():
    def reference(x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean.detach()).square().mean(-1, keepdim=True)
        return x * torch.rsqrt(variance + 1e-3) - mean * torch.rsqrt(variance + 1e-3)

    def port(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (torch.sqrt((centred * centred).mean(-1, keepdim=True)) + 1e-3)

    finding = only(compare(reference, port, normal(8, 16)))
    assert (finding.phase, finding.cause) == ("forward", "norm-epsilon")


def test_a_gradient_that_no_single_segment_can_show():
    def port(x, y):
        return torch.tanh(x) + torch.tanh(torch.tensor(y.tolist()))

    report = compare(lambda x, y: torch.tanh(x) + torch.tanh(y), port, normal(6, 8), normal(6, 8, seed=1))
    assert only(report).phase == "gradient"


def test_a_slope_that_the_real_input_never_reaches():
    def parts():
        layers = mlp()
        nn.init.uniform_(layers["a"].bias, 20, 21)
        return layers

    report = compare_code(
        lambda m, x: m.b(F.leaky_relu(m.a(x))), lambda m, x: m.b(m.a(x).relu()), parts, normal(4, 8)
    )
    assert report.verdict == "diverged"
