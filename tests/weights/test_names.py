"""A copy follows the names."""

import pytest
from torch import nn
from torch.nn import functional as F

from ports import assert_clean, compare, net, normal

X = normal(4, 8)


def chain(*order, stored=None):
    def forward(m, x):
        for name in order:
            x = getattr(m, name)(x).tanh()
        return x

    return net(forward, **{name: nn.Linear(8, 8) for name in stored or sorted(order)})


def branches(first, second, join=lambda a, b: F.silu(a) * b):
    layers = {name: nn.Linear(8, 8) for name in (first, second)}
    return net(lambda m, x: join(getattr(m, first)(x), getattr(m, second)(x)), **layers)


@pytest.mark.parametrize(
    ("reference", "port"),
    [
        (branches("fc_mu", "fc_logvar"), branches("logvar", "mu")),
        (branches("shift", "slope"), branches("steepness", "shiftHead")),
        (chain("block1", "block2"), chain("block2", "block1")),
        (chain("enc", "mid", "dec"), chain("mid", "dec", "enc")),
    ],
)
def test_a_map_against_the_names_is_no_pass(reference, port):
    report = compare(reference, port, X)
    assert report.verdict == "inconclusive" and "give `map: {" in report.doubts[0]


def test_the_user_may_pin_such_a_map():
    assert_clean(compare(branches("mu", "var"), branches("var", "mu"), X, map={"var": "mu", "mu": "var"}))


def test_a_symmetric_formula_fits_the_names_too():
    report = compare(*(branches(*order, join=lambda a, b: a * b) for order in ("ab", "ba")), X, show_map=True)
    assert_clean(report)
    assert report.weight_map["a.weight"] == "a.weight"


@pytest.mark.parametrize(
    ("reference", "port"),
    [
        (chain("fc1", "fc2", "fc3"), chain("fc0", "fc1", "fc2")),
        (chain("Dense_0", "Dense_1"), chain("Dense_1", "Dense_0")),
        (chain("attention_out", "mlp_proj"), chain("attn_proj", "ffn_down")),
        (chain("up3", "up2", "up1"), chain("decoder1", "decoder2", "decoder3")),
    ],
)
def test_other_habits_of_naming_contradict_nothing(reference, port):
    assert_clean(compare(reference, port, X))


def test_a_fused_kernel_lists_its_parts_in_order():
    def forward(m, x):
        gate, up = m.gate_up(x).chunk(2, -1)
        return F.silu(gate) * up

    fused = net(forward, gate_up=nn.Linear(8, 16))
    assert_clean(compare(fused, branches("gate", "up"), X))
    assert (
        "gate_up.weight holds up.weight, gate.weight" in compare(fused, branches("up", "gate"), X).doubts[0]
    )
    assert_clean(compare(fused, branches("up", "gate"), X, map={"up": "gate_up", "gate": "gate_up"}))
