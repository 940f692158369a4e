import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xcheck
from attention_models import (
    AHEAD,
    HEADS,
    TIME,
    WIDTH,
    X,
    causal,
    code_of,
    confirmed,
    findings,
    padding,
    rotary,
)  # fmt: skip

FORMS = {
    "written": ({}, {}),
    "fused": ({"fused": True}, {"fused": True}),
    "packed reference": ({"fused": True, "packed": True}, {}),
    "packed port": ({}, {"fused": True, "packed": True}),
    "shared keys": ({"fused": True, "shared": 2}, {"shared": 2}),
    "rotary": ({"turn": rotary(), "packed": True}, {"turn": rotary(), "fused": True}),
}
SLOPES = 2.0 ** -torch.arange(1, HEADS + 1)[:, None, None]


@pytest.mark.parametrize(("reference", "port"), FORMS.values(), ids=FORMS)
def test_scale(reference, port):
    found = confirmed(
        "attention-scale", reference | {"keep": causal}, port | {"keep": causal, "scale": WIDTH**-0.5}
    )
    assert (
        found.summary == "the port scales the attention scores by 1/sqrt(32), and the reference by 1/sqrt(8)"
    )
    assert ("scale=0.3535534" if port.get("fused") else "1/sqrt(8)") in found.fix
    assert "how.scale" in code_of(found)


@pytest.mark.parametrize("form", ["packed port", "shared keys"])
def test_missing_causal_mask(form):
    reference, port = FORMS[form]
    found = confirmed("attention-mask", reference | {"keep": causal}, port)
    assert found.summary == "the port hides nothing, where the reference hides later keys"
    assert "is_causal=True" in found.fix


def window(size):
    return lambda real: (AHEAD <= 0) & (-size < AHEAD)


MASKS = {
    "window": (
        {"keep": window(3)},
        {"keep": window(4)},
        "window of 4 keys, where the reference hides all but a causal window of 3",
    ),
    "inverted": ({"keep": padding}, {"keep": lambda real: ~padding(real)}, "inverted"),
    "ones and zeros": (
        {"keep": padding},
        {"bias": lambda real: padding(real).float()},
        "only moves scores by 1",
    ),
    "on the queries": ({"keep": padding}, {"keep": lambda real: real[:, None, :, None]}, "transposed"),
    "transposed": ({"keep": causal}, {"keep": lambda real: AHEAD >= 0}, "it hides earlier keys"),
    "no padding": (
        {"keep": lambda real: causal(real) & padding(real)},
        {"keep": causal},
        "later keys and padded keys",
    ),
    "extra": ({}, {"keep": causal}, "the reference hides nothing"),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("reference", "port", "words"), MASKS.values(), ids=MASKS)
def test_masks(reference, port, words, fused):
    found = confirmed("attention-mask", reference, port | {"fused": fused})
    assert words in found.summary
    assert ("scaled_dot" if fused else "how.keep" if "keep" in port else "how.bias") in code_of(found)


@pytest.mark.parametrize(
    ("switch", "words"), [("after", "after the softmax"), ("times", "sets scores to zero")]
)
def test_mask_that_is_multiplied(switch, words):
    found = confirmed("attention-mask", {"keep": padding, "fused": True}, {switch: padding})
    assert words in found.summary
    assert f"how.{switch}" in code_of(found)


def test_fully_masked_rows():
    both = {"keep": lambda real: padding(real) & real[:, None, :, None]}
    found = confirmed("attention-mask", both, both | {"fused": True})
    assert "gives zeros in the port, and the mean of the values in the reference" in found.summary


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("fused", [False, True])
def test_axis_in_attention(axis, fused):
    found = confirmed("softmax-axis", {"keep": padding, "fused": fused}, {"keep": padding, "axis": axis})
    assert f"along axis {axis} of" in found.summary
    assert found.fix == "F.softmax(x, dim=-1)"
    assert "softmax" in code_of(found)


@pytest.mark.parametrize("layer", [nn.Softmax, nn.LogSoftmax])
def test_bare_softmax(layer):
    models = [nn.Sequential(nn.Linear(WIDTH, 5), layer(axis)).eval() for axis in (-1, 1)]
    assert confirmed("softmax-axis", *models, X).fix.endswith("softmax(x, dim=-1)")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("bias", "words"), [(None, "the port does not"), (lambda real: -SLOPES * AHEAD, "another")]
)
def test_alibi(bias, words, fused):
    both = {"keep": causal, "fused": fused}
    found = confirmed(
        "position-encoding", both | {"bias": lambda real: SLOPES * AHEAD}, both | {"bias": bias}
    )
    assert words in found.summary


def test_mask_beside_a_bias_is_only_a_mask():
    both = {"bias": lambda real: -SLOPES * AHEAD.abs()}
    confirmed("attention-mask", both | {"keep": padding, "fused": True}, both | {"keep": causal})


def test_every_setting_that_differs_is_named():
    reference = {"fused": True, "packed": True, "keep": causal, "turn": rotary()}
    found = findings(reference, {"scale": 1.0, "turn": rotary(500)})
    assert {(one.cause, one.confirmed) for one in found} == {
        ("attention-scale", True), ("attention-mask", True), ("position-encoding", True),
    }  # fmt: skip


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("pairs", ["qq", "kk"])
def test_wrong_operand_has_no_cause(pairs, fused):
    found = findings({"keep": causal}, {"keep": causal, "pairs": pairs, "fused": fused})
    assert not {one.cause for one in found if one.confirmed} - {"missing-weight"}


def test_threshold_on_the_weights_is_no_mask():
    def pruned(q, k):
        weights = torch.softmax(q @ k.mT / 9, -1)
        return torch.where(weights > 0.1, weights, 0) @ k

    found = findings(lambda q, k: torch.softmax(q @ k.mT / 9, -1) @ k, pruned, X, X[::-1].copy())
    assert not any(one.confirmed for one in found)


def test_mild_mask_beside_a_bias():
    def bias(real):
        return -SLOPES * AHEAD.abs()

    confirmed("attention-mask", {"bias": lambda real: bias(real) - 100.0 * (AHEAD > 2)}, {"bias": bias})


def test_temperature_of_a_classifier_is_no_attention_scale():
    found = findings(lambda x: F.softmax(x.sin(), -1), lambda x: F.softmax(x.sin() * 2, -1), torch.tensor(X))
    assert "attention-scale" not in {one.cause for one in found}


class Stock(nn.Module):
    def __init__(self, call, heads=HEADS, batch_first=True):
        super().__init__()
        self.attention, self.call = nn.MultiheadAttention(WIDTH, heads, batch_first=batch_first), call

    def forward(self, x, real):
        return self.call(self.attention, x, real)[0]


@pytest.mark.parametrize("need_weights", [False, True])
def test_stock_layer_in_cross_attention(need_weights):
    def call(mask):
        return lambda layer, x, real: layer(x[:, :4].sin(), x, x, mask(real), need_weights)

    models = Stock(call(lambda real: ~real)), Stock(call(lambda real: real.float()))
    assert "only moves scores by 1" in confirmed("attention-mask", *(m.eval() for m in models)).summary


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("change", "words"), [({"batch_first": False}, "batch_first=True"), ({"heads": 2}, "heads of 8 features")]
)
def test_stock_layer_regrouped(change, words, need_weights):
    def call(layer, x, real):
        return layer(x, x, x, need_weights=need_weights)

    found = findings(Stock(call).eval(), Stock(call, **change).eval())
    assert {(one.cause, one.confirmed) for one in found} == {("tensor-layout", True)}
    assert words in found[0].fix


REGROUPED = {
    "no transpose": {"split": lambda x, heads: x.reshape(len(x), heads, TIME, -1)},
    "features first": {"split": lambda x, heads: x.unflatten(-1, (-1, heads)).permute(0, 3, 1, 2)},
    "tiled keys": {"shared": 2, "tiled": True},
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("change", REGROUPED.values(), ids=REGROUPED)
def test_heads_split_in_another_order(change, fused):
    both = {"keep": causal, "shared": change.get("shared", 1), "packed": fused}
    found = findings(both | {"fused": True}, both | change | {"fused": fused})
    assert {(one.cause, one.confirmed) for one in found} == {("tensor-layout", True)}


def test_the_axis_is_named_as_the_tensorflow_call_has_it():
    import tensorflow as tf

    x = np.random.default_rng(0).standard_normal((3, 5, 5), np.float32)
    [finding] = xcheck.compare(lambda x: torch.softmax(x, -1), lambda x: tf.nn.softmax(x, axis=1), x).findings
    assert finding.fix == "tf.nn.softmax(x, axis=-1)"
    assert "runs along axis 1" in finding.summary
