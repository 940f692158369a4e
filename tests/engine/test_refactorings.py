"""A refactoring is never a fault."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ports import assert_clean, compare, compare_code, net, normal


def parts():
    return {"a": nn.Linear(8, 16), "b": nn.Linear(16, 8), "norm": nn.LayerNorm(16)}


def fast_norm(m, h):
    mean = h.mean(-1, keepdim=True)
    variance = (h * h).mean(-1, keepdim=True) - mean * mean
    return (h - mean) * torch.rsqrt(variance + 1e-5) * m.norm.weight + m.norm.bias


def plain_norm(m, h):
    mean = h.mean(-1, keepdim=True)
    variance = ((h - mean) ** 2).mean(-1, keepdim=True)
    return (h - mean) / torch.sqrt(variance + 1e-5) * m.norm.weight + m.norm.bias


def shifted_softmax(stop):
    def softmax(m, h):
        e = (h - stop(h.amax(-1, keepdim=True))).exp()
        return e / e.sum(-1, keepdim=True)

    return softmax


def in_place(m, h):
    h = h.clone()
    h[:, :8].mul_(2)
    return h.relu_()


SAME = {
    "norm, fused and written out": (lambda m, h: m.norm(h), plain_norm),
    "two forms of the variance": (plain_norm, fast_norm),
    "gelu written out": (lambda m, h: F.gelu(h), lambda m, h: 0.5 * h * (1 + torch.erf(h / math.sqrt(2)))),
    "relu6 in two steps": (lambda m, h: F.relu6(h), lambda m, h: h.relu().clamp(max=6)),
    "a clip that a sigmoid never reaches": (
        lambda m, h: h.sigmoid() * 2,
        lambda m, h: (h.sigmoid().clamp(0, 1)) * 2,
    ),
    "a redundant abs after relu": (lambda m, h: h.relu() + 1, lambda m, h: h.relu().abs() + 1),
    "the maximum's gradient stopped or not": (shifted_softmax(torch.detach), shifted_softmax(lambda h: h)),
    "a shift that softmax ignores": (
        lambda m, h: (2 * h).softmax(-1),
        lambda m, h: (2 * h + 1e-4).softmax(-1),
    ),
    "a scale undone later": (lambda m, h: (2 * h).relu(), lambda m, h: (2.001 * h).relu() * (2 / 2.001)),
    "in place": (lambda m, h: torch.cat([2 * h[:, :8], h[:, 8:]], 1).relu(), in_place),
    "a gradient stopped before or after an op": (
        lambda m, h: h + h.detach().tanh(),
        lambda m, h: h + h.tanh().detach(),
    ),
    "another layout inside": (lambda m, h: h.softmax(-1), lambda m, h: h.T.contiguous().softmax(0).T),
    "a hidden float32 cast": (lambda m, h: m.norm(h), lambda m, h: plain_norm(m, h.float())),
    "a value read for logging": (lambda m, h: h.tanh(), lambda m, h: (h.mean().item(), h.tanh())[1]),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", SAME)
def test_is_equivalent(name, order):
    reference, port = (lambda m, x, f=f: m.b(f(m, m.a(x))) for f in SAME[name][::order])
    assert_clean(compare_code(reference, port, parts, normal(6, 8)))


def test_zeros_may_pad_a_pool_after_a_relu():
    def reference(x):
        return F.max_pool2d(F.pad(x.relu(), (1, 1, 1, 1)), 3, 2)

    assert_clean(compare(reference, lambda x: F.max_pool2d(x.relu(), 3, 2, 1), normal(2, 3, 8, 8)))


@pytest.mark.parametrize("fill", [-1e4, -1e9, -math.inf])
def test_the_size_of_a_masks_fill_value(fill):
    def reference(x, mask):
        return F.scaled_dot_product_attention(x, x.roll(1, -1), x.flip(-1), mask[:, None] > 0)

    def port(x, mask):
        scores = x @ x.roll(1, -1).mT / math.sqrt(8)
        return (scores + torch.where(mask[:, None] > 0, 0.0, fill)).softmax(-1) @ x.flip(-1)

    mask = (np.arange(6) < np.array([[6], [3]])).astype(np.float32)
    assert_clean(compare(reference, port, normal(2, 6, 8), mask))


def test_a_tie_convention_is_a_note():
    x = np.round(normal(8, 8))
    report = compare(lambda x: F.relu(x), lambda x: torch.maximum(x, torch.zeros(())), x)
    assert_clean(report)
    assert "ties" in report.notes[0]


def test_a_table_stored_from_float64():
    def rotated(dtype):
        angles = torch.arange(512, dtype=dtype)[:, None] * 1e4 ** -(torch.arange(8, dtype=dtype) / 8)
        table = angles.cos().float()
        return lambda x: torch.mul(x, table)

    assert_clean(compare(rotated(torch.float32), rotated(torch.float64), normal(2, 512, 8)))


def test_batch_norm_folded_by_the_converter():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval()
    reference[1].running_var.uniform_(0.5, 2)
    reference[1].running_mean.normal_()
    port = nn.Sequential(nn.utils.fuse_conv_bn_eval(reference[0], reference[1]), nn.ReLU(), reference[3])
    report = compare(reference, port, normal(2, 3, 6, 6), weights="keep")
    assert_clean(report)
    assert any("0.weight" in words for words in report.not_compared)


def test_a_stopped_mean_inside_a_variance_beside_another_fault():
    def reference(m, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return m.a((x - mean) / torch.sqrt(variance + 1e-5)).tanh()

    def port(m, x):
        mean = x.mean(-1, keepdim=True)
        factor = torch.rsqrt((x - mean.detach()).pow(2).mean(-1, keepdim=True) + 1e-5)
        return m.a(x * factor - mean * factor).sin()

    assert [f.phase for f in compare_code(reference, port, parts, normal(6, 8)).findings] == ["forward"]


def test_a_weight_that_one_side_freezes_and_the_other_detaches():
    reference = net(lambda m, x: m.norm(m.a(x)), a=nn.Linear(8, 16), norm=nn.LayerNorm(16, bias=False))
    reference.norm.requires_grad_(False)
    port = copy.deepcopy(reference).requires_grad_()
    port.function = lambda m, x: F.layer_norm(m.a(x), (16,), m.norm.weight.detach())
    report = compare(reference, port, normal(6, 8))
    assert_clean(report)
    assert report.not_compared == ("gradients for norm.weight, which only one side trains",)


def test_padded_positions_that_are_masked_out_later_beside_another_fault():
    def forward(fill, last):
        def run(m, x, mask):
            h = torch.where(mask[..., None], m.a(x).tanh(), fill)
            return last(m.b(m.norm(h)).mul(mask[..., None]).sum(1))

        return run

    mask = np.arange(6) < np.array([[6], [3]])
    report = compare_code(
        forward(0.0, torch.tanh), forward(torch.arange(16.0), torch.sin), parts, normal(2, 6, 8), mask
    )
    assert [finding.tensor for finding in report.findings] == ["sin"]


def test_a_tensor_that_each_side_computes_twice_in_another_order():
    def reference(m, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean.detach()).square().mean(-1, keepdim=True)
        return m.a((x - mean) / torch.sqrt(variance + 1e-3)).tanh()

    def port(m, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = (x - x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True)
        return m.a(centred / torch.sqrt(variance + 1e-3)).sin()

    assert [f.phase for f in compare_code(reference, port, parts, normal(2, 8)).findings] == ["forward"]
