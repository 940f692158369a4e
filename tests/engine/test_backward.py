"""The sides' own backward passes have the last word."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F

from ports import assert_clean, code_of, compare, net, normal, only

X = normal(5, 8)


def plain(m, x):
    return m.b(m.a(x).tanh())


def model(function=plain):
    torch.manual_seed(0)
    return net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8))


def with_tensor_hook():
    def forward(m, x):
        if (h := m.a(x).tanh()).requires_grad:
            h.register_hook(lambda g: g.clamp(-20, 20))
        return m.b(h)

    return model(forward)


def with_parameter_hook():
    (hooked := model()).a.bias.register_hook(torch.zeros_like)
    return hooked


def with_module_hook():
    (hooked := model()).b.register_full_backward_hook(lambda _, given, __: (-given[0],))
    return hooked


@pytest.mark.parametrize("make", [with_tensor_hook, with_parameter_hook, with_module_hook])
def test_a_hook_that_the_port_lacks_is_found(make):
    finding = only(compare(make(), model(), X))
    assert (finding.phase, finding.side, finding.tensor) == ("gradient", "reference", "a")
    assert_clean(compare(make(), make(), X))


def test_a_hook_may_be_ported_as_an_op():
    report = compare(with_module_hook(), model(lambda m, x: m.b(2 * (h := m.a(x).tanh()).detach() - h)), X)
    assert_clean(report)
    assert any("a hook makes up for it" in note for note in report.notes)


def test_the_check_leaves_no_gradient_behind():
    reference, port = model(), model().requires_grad_(False)
    assert_clean(compare(reference, port, X))
    assert all(p.grad is None for p in (*reference.parameters(), *port.parameters()))
    assert not any(p.requires_grad for p in port.parameters())


def test_a_gradient_that_only_float32_loses():
    def port(x):
        return torch.where(x < 30, torch.log1p(x.exp()), x)

    finding = only(compare(lambda x: F.softplus(x, threshold=30), port, 100 * X))
    assert (finding.cause, finding.phase) == ("non-finite", "gradient") and "log1p" in code_of(finding)


def test_a_nan_gradient_is_no_tie():
    x = X.copy()
    x[2] = 0
    port = lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12)  # noqa: E731
    finding = only(compare(lambda x: F.normalize(x), port, x))
    assert (finding.cause, finding.phase, finding.side) == ("non-finite", "gradient", "port")


def test_a_backward_pass_that_raises_is_a_doubt():
    report = compare(model(lambda m, x: m.a(x).exp() + 1), model(lambda m, x: m.a(x).exp().add_(1)), X)
    assert report.verdict == "inconclusive" and "inplace operation" in report.doubts[0]


def slope(energy, *, create_graph=True):
    def force(x):
        with torch.enable_grad():
            return torch.autograd.grad(energy(x.requires_grad_()).sum(), x, create_graph=create_graph)[0]

    return force


def test_a_derivative_inside_the_model_is_recorded():
    reference = slope(lambda x: torch.sin(x) * x)
    assert_clean(report := compare(reference, lambda x: jax.grad(lambda x: (jnp.sin(x) * x).sum())(x), X))
    assert not report.not_compared
    assert only(compare(reference, slope(lambda x: x.sin() * x, create_graph=False), X)).phase == "gradient"
    assert only(compare(reference, slope(lambda x: x.sin() * x.clamp(-9, 9)), X)).probe


def test_the_own_backward_pass_speaks_for_what_no_tape_holds():
    energy = lambda x: torch.sin(x) * x  # noqa: E731
    port = lambda x: torch.func.grad(lambda x: energy(x).sum())(x)  # noqa: E731
    assert_clean(compare(slope(energy), port, X))
    assert compare(slope(energy, create_graph=False), port, X).findings


def test_it_does_not_abort_xla():
    reference = nn.ConvTranspose3d(3, 6, 4, 2)
    port = nnx.ConvTranspose(3, 6, (4, 4, 4), 2, padding=((3, 3), (3, 2), (3, 0)), rngs=nnx.Rngs(0))
    cropped = net(lambda m, x: m.up(x)[..., :-1, :-3], up=reference)
    assert_clean(compare(cropped, port, normal(2, 3, 4, 5, 5), layouts=("channels_first", "channels_last")))
