import flax.linen as linen
import jax
import keras
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rule_checks import (
    Net,
    assert_unexplained,
    between_convs,
    between_dense,
    compare,
    confirmed,
    normal,
    only,
    source,
)

TOKENS, IMAGES = normal(2, 5, 12), normal(3, 3, 6, 6)


def on_tokens(reference, port):
    return compare(between_dense(reference), between_dense(port), TOKENS)


def on_images(reference, port):
    return compare(between_convs(reference), between_convs(port), IMAGES)


def written(eps=1e-5, correction=0, outside=False, axis=-1):
    def forward(m, x):
        centred = x - x.mean(axis, keepdim=True)
        variance = x.var(axis, keepdim=True, correction=correction)
        spread = variance.sqrt() + eps if outside else (variance + eps).sqrt()
        return centred / spread * m.weight + m.bias

    return Net(forward, weight=nn.Parameter(torch.ones(12)), bias=nn.Parameter(torch.zeros(12)))


def rms(eps):
    def forward(m, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * (1 + m.weight)

    return Net(forward, weight=nn.Parameter(torch.zeros(12)))


def channels_last(eps):
    return Net(lambda m, x: m.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), norm=nn.LayerNorm(6, eps))


def per_head(eps):
    return Net(lambda m, x: m.norm(x.view(2, 5, 3, 4)).view(2, 5, 12), norm=nn.RMSNorm(4, eps))


@pytest.mark.parametrize(
    ("check", "make"),
    [
        (on_tokens, lambda eps: nn.LayerNorm(12, eps)),
        (on_tokens, lambda eps: nn.LayerNorm((5, 12), eps)),
        (on_tokens, lambda eps: nn.RMSNorm(12, eps)),
        (on_tokens, written),
        (on_tokens, rms),
        (on_tokens, per_head),
        (on_tokens, lambda eps: lambda x: x / (x.norm(dim=-1, keepdim=True) + eps)),
        (on_images, lambda eps: nn.BatchNorm2d(6, eps)),
        (on_images, lambda eps: nn.GroupNorm(2, 6, eps)),
        (on_images, lambda eps: nn.InstanceNorm2d(6, eps)),
        (on_images, channels_last),
    ],
)
def test_epsilon(check, make):
    finding = only(check(make(1e-12), make(1e-3)), "norm-epsilon")
    assert finding.summary == "the port's epsilon is 0.001, and the reference's is 1e-12"


def test_epsilon_outside_the_root():
    finding = only(on_tokens(nn.LayerNorm(12), written(outside=True)), "norm-epsilon")
    assert (
        finding.summary
        == "the port divides by sqrt(variance) + 1e-5, and the reference by sqrt(variance + 1e-5)"
    )
    assert "+ eps" in source(finding)


def test_epsilon_in_an_l2_norm():
    report = on_tokens(
        lambda x: F.normalize(x, dim=-1), lambda x: x * (x.square().sum(-1, True) + 1e-6).rsqrt()
    )
    assert only(report, "norm-epsilon").fix == "divide by max(sqrt(sum(x^2)), 1e-12)"


@pytest.mark.parametrize(
    ("reference", "port"),
    [
        (nn.BatchNorm2d(6), keras.layers.BatchNormalization()),
        (nn.GroupNorm(3, 6), keras.layers.GroupNormalization(3)),
    ],
)
def test_the_epsilon_of_keras(reference, port):
    model = keras.Sequential(
        [keras.Input((6, 6, 3)), keras.layers.Conv2D(6, 1), port, keras.layers.Conv2D(2, 1)]
    )
    assert only(compare(between_convs(reference), model, IMAGES), "norm-epsilon").fix == "epsilon=1e-5"


def test_the_epsilon_of_flax():
    model = linen.Sequential([linen.Dense(12), linen.LayerNorm(), linen.Dense(5)])
    report = compare((model, model.init(jax.random.key(0), TOKENS)), between_dense(nn.LayerNorm(12)), TOKENS)
    assert only(report, "norm-epsilon").fix == "eps=1e-6"


def test_two_norms_that_share_inner_tensors():
    def model(eps):
        layers = keras.layers
        return keras.Sequential(
            [keras.Input((5, 12)), layers.Dense(12), layers.LayerNormalization(epsilon=eps)]
        )

    assert only(compare(model(1e-5), model(1e-3), TOKENS), "norm-epsilon").fix == "epsilon=1e-5"


def test_variance():
    finding = only(on_tokens(nn.LayerNorm(12), written(correction=1)), "norm-variance")
    assert finding.summary == "the port divides the variance by n - 1, and the reference by n"
    assert "x.var(" in source(finding)


def test_two_settings_give_two_findings():
    report = on_tokens(nn.LayerNorm(12), written(correction=1, outside=True))
    assert sorted(confirmed(report)) == ["norm-epsilon", "norm-variance"]


def test_groups():
    finding = only(on_images(nn.GroupNorm(2, 6), nn.GroupNorm(3, 6)), "norm-axes")
    assert finding.fix == "normalise over axes 2, 3 and each of 2 groups on axis 1, in its shape (3, 6, 6, 6)"


def test_interleaved_groups():
    def port(x):
        return F.group_norm(x[:, [0, 2, 4, 1, 3, 5]], 2)[:, [0, 3, 1, 4, 2, 5]]

    assert confirmed(on_images(lambda x: F.group_norm(x, 2), port))[:1] in (["norm-axes"], ["tensor-layout"])


def test_axes():
    finding = only(on_tokens(nn.LayerNorm(12), written(axis=1)), "norm-axes")
    assert finding.summary == "the port takes statistics over axis 1, and the reference over axis 2"


def test_centring():
    report = on_tokens(nn.RMSNorm(12, 1e-5), nn.LayerNorm(12, bias=False))
    assert only(report, "norm-axes").summary == "only the port subtracts the mean"


@pytest.mark.parametrize(("training", "fix"), [(0, "call `model.train()`"), (1, "call `model.eval()`")])
def test_batch_statistics(training, fix):
    models = [between_convs(nn.BatchNorm2d(6)) for _ in range(2)]
    models[training].train()
    assert only(compare(*models, IMAGES), "train-mode").fix == fix


@pytest.mark.parametrize(
    "port",
    [
        lambda x: (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5),
        lambda x: (x - x.mean(-1, True)) / (x.abs().mean(-1, True) + 1e-5),
        lambda x: F.normalize(x, dim=-1),
    ],
)
def test_another_formula_has_no_cause(port):
    assert_unexplained(on_tokens(lambda x: F.layer_norm(x, (12,)), port))
