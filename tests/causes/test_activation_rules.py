import flax.linen as linen
import jax
import keras
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rule_checks import Net, assert_unexplained, between_dense, compare, normal, only

X = normal(4, 12)


def check(reference, port, **options):
    return compare(between_dense(reference, **options), between_dense(port, **options), X)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("reference", "port", "form", "fix"),
    [
        (tanh_gelu, F.gelu, "exact form", 'approximate="tanh"'),
        (F.gelu, tanh_gelu, "tanh approximation", 'approximate="none"'),
        (F.gelu, lambda x: x * torch.sigmoid(1.702 * x), "sigmoid approximation", 'approximate="none"'),
    ],
)
def test_forms_of_gelu(reference, port, form, fix):
    finding = only(check(reference, port), "gelu-approximation")
    assert finding.summary.startswith(f"the port's GELU is the {form}")
    assert fix in finding.fix


def test_gelu_in_flax_is_approximate():
    port = linen.Sequential([linen.Dense(12), linen.gelu, linen.Dense(5)])
    report = compare(between_dense(F.gelu), (port, port.init(jax.random.key(0), X)), X)
    assert "approximate=False" in only(report, "gelu-approximation").fix


def test_the_default_slope_of_keras():
    layers = keras.layers
    port = keras.Sequential([keras.Input((12,)), layers.Dense(12), layers.LeakyReLU(), layers.Dense(5)])
    finding = only(compare(between_dense(nn.LeakyReLU()), port, X), "activation-parameter")
    assert finding.summary == "the port's leaky_relu has slope 0.3, and the reference's has slope 0.01"
    assert "0.01" in finding.fix


@pytest.mark.parametrize(
    ("reference", "port", "theirs", "ours"),
    [
        (nn.LeakyReLU(0.2), lambda x: torch.maximum(x, 0.125 * x), "slope 0.2", "slope 0.125"),
        (F.relu6, F.relu, "cap 6", "no cap"),
        (nn.Hardtanh(0, 20), F.relu6, "cap 20", "cap 6"),
        (nn.ELU(0.5), F.elu, "alpha 0.5", "alpha 1"),
        (F.silu, lambda x: x * torch.sigmoid(2.5 * x), "beta 1", "beta 2.5"),
        (nn.Softplus(10), F.softplus, "beta 10", "beta 1"),
        (F.hardsigmoid, lambda x: (0.2 * x + 0.5).clamp(0, 1), "slope 1/6", "slope 0.2"),
        (F.hardswish, lambda x: x * (x / 4 + 0.5).clamp(0, 1), "slope 1/6", "slope 0.25"),
    ],
)
def test_parameters(reference, port, theirs, ours):
    finding = only(check(reference, port), "activation-parameter")
    assert finding.summary.endswith(f"has {ours}, and the reference's has {theirs}")


@pytest.mark.parametrize(
    ("reference", "port", "theirs", "ours"),
    [
        (F.silu, F.mish, "silu", "mish"),
        (torch.tanh, F.softsign, "tanh", "softsign"),
        (lambda x: F.relu(x) ** 2, F.selu, "squared relu", "selu"),
        (F.leaky_relu, F.relu, "leaky_relu with slope 0.01", "relu"),
        (F.relu, nn.Identity(), "relu", "no activation"),
        (nn.Identity(), torch.sigmoid, "no activation", "sigmoid"),
        (lambda x: F.silu(x.T).T, lambda x: F.relu(x), "silu", "relu"),
    ],
)
def test_functions(reference, port, theirs, ours):
    finding = only(check(reference, port), "activation-function")
    assert finding.summary == f"the port applies {ours} where the reference applies {theirs}"


def test_a_gate_within_one_op():
    finding = only(check(F.glu, lambda x: x[:, :6] * F.silu(x[:, 6:]), narrower=2), "activation-function")
    assert finding.summary == "the port applies silu where the reference applies sigmoid"


def gated(product):
    parts = {name: nn.Linear(12, 12) for name in ("gate", "up", "down")}
    return Net(lambda m, x: m.down(product(m.gate(x), m.up(x))), **parts)


def test_a_gate_mixed_into_its_product():
    report = compare(gated(lambda a, b: F.gelu(a) * b), gated(lambda a, b: a * b * a.sigmoid()), X)
    assert only(report, "activation-function").summary.startswith("the port applies silu")


@pytest.mark.parametrize("port", [lambda x: 2 * F.relu(x), lambda x: F.relu(x + 1), lambda x: F.relu(-x)])
def test_other_arithmetic_has_no_cause(port):
    assert_unexplained(check(F.relu, port))


def test_a_misplaced_activation_has_no_cause():
    def block(forward):
        return Net(forward, **{name: nn.Linear(12, 12) for name in "abc"})

    reference = block(lambda m, x: m.c(m.b(h := F.relu(m.a(x))) + h))
    assert_unexplained(compare(reference, block(lambda m, x: m.c(m.b(F.relu(h := m.a(x))) + h)), X))
    assert_unexplained(compare(reference, block(lambda m, x: m.c(F.relu(m.b(h := m.a(x))) + h)), X))
