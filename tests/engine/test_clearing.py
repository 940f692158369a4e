"""A failure is cleared only by its own evidence, passing in a wider context."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ports import assert_clean, compare, compare_code, normal, only

X = normal(2, 6, 8)


class Backward(torch.autograd.Function):
    """The identity, with another gradient."""

    @staticmethod
    def forward(context, x, rule):
        context.save_for_backward(x)
        context.rule = rule
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.rule(*context.saved_tensors, gradient), None


def test_a_gradient_fault_that_only_a_probe_shows_is_no_tie():
    def port(x):
        return Backward.apply(torch.sin(x), lambda y, g: g * (y.abs().max() > 0.1))

    finding = only(compare(torch.sin, port, X))
    assert (finding.phase, finding.probe) == ("gradient", "small inputs")


def test_a_tie_does_not_clear_the_other_failures_of_its_segment():
    x = X.clip(0, None)

    def port(x):
        return Backward.apply(torch.maximum(x, torch.zeros(())), lambda _, g: g.clamp(-50, 50)) + x.sin()

    report = compare(
        lambda x: torch.relu(x) + x.sin(), lambda x: torch.maximum(x, torch.zeros(())) + x.sin(), x
    )
    assert_clean(report)
    assert "ties and kinks" in report.notes[0]
    assert only(compare(lambda x: torch.relu(x) + x.sin(), port, x)).probe == "large inputs"


def test_every_clearing_is_in_the_report():
    report = compare(lambda x: torch.sigmoid(x).square(), lambda x: torch.sigmoid(x).square().clamp(max=1), X)
    assert_clean(report)
    assert "values that the ops before cannot give" in report.notes[0]


def test_a_probe_that_runs_out_of_memory_is_no_agreement():
    class Greedy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            torch.empty(2**60 if x.abs().max() > 20 else 1, dtype=torch.uint8)
            return x.relu()

        @staticmethod
        def backward(context, gradient):
            return gradient * torch.from_numpy(X > 0)

    report = compare(lambda x: F.relu6(x.detach()), lambda x: Greedy.apply(x.detach()), X)
    assert report.verdict == "inconclusive" and "allocate" in report.doubts[0]


FAULTS = {
    "clip": (lambda h: h.clamp(-8, 8), lambda h: h),
    "cap": (lambda h: 300 * (h / 300).tanh(), lambda h: h),
    "relu6": (F.relu6, F.relu),
    "gelu": (F.gelu, lambda h: F.gelu(h, approximate="tanh")),
    "epsilon": (lambda h: F.rms_norm(h, [8], eps=1e-6), lambda h: F.rms_norm(h, [8], eps=1e-8)),
    "stopped": (lambda h: h * h.sigmoid(), lambda h: h * h.sigmoid().detach()),
    "clipped gradient": (lambda h: Backward.apply(h, lambda _, g: g.clamp(-30, 30)), lambda h: h),
    "one column": (torch.sin, lambda h: h.sin() * torch.tensor([1.001] + [1] * 7)),
}
REWRITES = {
    "none": (lambda m, h: h, lambda m, h: h),
    "linear": (lambda m, h: m.c(h), lambda m, h: h @ m.c.weight.T + m.c.bias),
    "scale moved": (lambda m, h: F.linear(h / 4, m.c.weight), lambda m, h: F.linear(h, m.c.weight) / 4),
    "tie": (lambda m, h: h + h.relu().abs(), lambda m, h: h + torch.maximum(h.relu(), 0 * h)),
    "transposed": (lambda m, h: h.cumsum(1), lambda m, h: h.mT.cumsum(2).mT),
    "chunks": (lambda m, h: F.silu(h), lambda m, h: torch.cat([p * p.sigmoid() for p in h.chunk(2)])),
}
LATER = {
    "linear": lambda m, h: m.b(h),
    "attention": lambda m, h: F.scaled_dot_product_attention(h, m.b(h), h, is_causal=True),
    "written attention": lambda m, h: (
        ((h @ m.b(h).mT).triu() + torch.full((6, 6), -1e4).tril(-1)).softmax(-1) @ h
    ),
    "recurrence": lambda m, h: m.gru(h)[0],
    "norm": lambda m, h: F.layer_norm(m.b(h), [8]),
    "pool": lambda m, h: m.b(h).amax(1),
    "closed gate": lambda m, h: m.gate * h,
    "fill": lambda m, h: h.masked_fill(torch.arange(8) > 5, -5e7),
    "huge column": lambda m, h: torch.cat([h, 1e9 + 0 * h], -1),
    "spectrum": lambda m, h: torch.fft.fft(h),
}


def parts():
    linears = {name: nn.Linear(8, 8) for name in "abc"}
    return linears | {"gru": nn.GRU(8, 8, batch_first=True), "gate": nn.Parameter(torch.zeros(8))}


def run(faults, rewrite="none", later=None, is_before=False):
    def side(at):
        def forward(m, x):
            steps = [lambda m, h: faults[at](h), REWRITES[rewrite][at]]
            h = m.a(x)
            for step in steps[::-1] if is_before else steps:
                h = step(m, h)
            return LATER[later](m, h) if later else h

        return forward

    return compare_code(side(0), side(1), parts, X)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stays_caught_beside_any_rewrite_and_behind_any_layer(fault):
    assert run(FAULTS[fault]).verdict == "diverged"
    draw = random.Random(fault)
    rewrites = itertools.cycle(draw.sample(list(REWRITES), len(REWRITES)))
    for later, rewrite in zip(LATER, rewrites, strict=False):
        report = run(FAULTS[fault], rewrite, later, is_before=draw.random() < 0.5)
        assert report.verdict == "diverged", f"{rewrite}, {later}: {report}"


@pytest.mark.parametrize("rewrite", REWRITES)
def test_the_rewrites_are_harmless(rewrite):
    for later in LATER:
        report = run([torch.sin] * 2, rewrite, later)
        assert report.verdict == "equivalent", f"{later}: {report}"
