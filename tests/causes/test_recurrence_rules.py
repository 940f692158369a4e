import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attention_models import code_of, findings

X = np.random.default_rng(0).standard_normal((2, 4, 5), np.float32)
UNITS = 6


class Recurrent(nn.Module):
    """Runs a stock layer, or its weights through a step that is written out."""

    def __init__(self, layer, step=None, **how):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.step, self.how = layer(X.shape[-1], UNITS, batch_first=True), step, how
        self.head = nn.Linear(UNITS, 3)
        self.eval()

    def forward(self, x):
        if self.step is None:
            return self.head(self.rnn(x)[0])
        h = c = x.new_zeros(len(x), UNITS)
        states = []
        for projected in F.linear(x, self.rnn.weight_ih_l0, self.rnn.bias_ih_l0).unbind(1):
            h, c = self.step(projected, h, c, self.rnn.weight_hh_l0, self.rnn.bias_hh_l0, **self.how)
            states.append(h)
        return self.head(torch.stack(states, 1))


def gru(
    x,
    h,
    c,
    weight,
    bias,
    before=False,
    keeps=True,
    swapped=False,
    merged=False,
    gate=torch.sigmoid,
    slip=False,
):
    (x_r, x_z, x_n), (u_r, u_z, u_n), (b_r, b_z, b_n) = x.chunk(3, -1), weight.chunk(3), bias.chunk(3)
    r, z = gate(x_r + F.linear(h, u_r, b_r)), gate(x_z + F.linear(h, u_z, b_z))
    r, z = (z, r) if swapped else (r, z)
    if before:
        n = torch.tanh(x_n + F.linear(r * h, u_n, b_n))
    else:
        n = torch.tanh(x_n + (r * F.linear(h, u_n) + b_n if merged else r * F.linear(h, u_n, b_n)))
    h = z * h + (1 - (r if slip else z)) * n if keeps else (1 - z) * h + z * n
    return h, c


def lstm(x, h, c, weight, bias, order="ifgo", forget=0.0, gate=torch.sigmoid):
    parts = dict(zip(order, (x + F.linear(h, weight, bias)).chunk(4, -1), strict=True))
    f = gate(parts["f"] + forget if forget else parts["f"])
    c = f * c + gate(parts["i"]) * parts["g"].tanh()
    return gate(parts["o"]) * c.tanh(), c


def only(cause, reference, port):
    found = findings(reference, port, X)
    assert [(one.cause, one.confirmed) for one in found] == [(cause, True)], found
    return found[0]


CELLS = {
    "reset": (nn.GRU, gru, {"before": True}, "reset gate before the recurrent product", "r * h"),
    "update": (nn.GRU, gru, {"keeps": False}, "update gate weights the candidate", "z * n"),
    "gru order": (nn.GRU, gru, {"swapped": True}, "as gates z, r, n", ""),
    "merged bias": (nn.GRU, gru, {"merged": True}, "outside the reset gate", "b_n if merged"),
    "hard gates": (nn.GRU, gru, {"gate": F.hardsigmoid}, "gates are clip(x / 6 + 0.5, 0, 1)", "gate(x_r"),
    "old hard gates": (nn.LSTM, lstm, {"gate": lambda x: (0.2 * x + 0.5).clamp(0, 1)}, "clip(x / 5", "clamp"),
    "lstm order": (nn.LSTM, lstm, {"order": "igfo"}, "as gates i, g, f, o", "chunk(4"),
    "forget bias": (nn.LSTM, lstm, {"forget": 1.0}, "adds 1 to the forget gate", "+ forget"),
    "odd forget bias": (nn.LSTM, lstm, {"forget": 0.3}, "adds 0.3 to the forget gate", "+ forget"),
}


@pytest.mark.parametrize(
    ("name", "fused"), [*((name, True) for name in CELLS), ("reset", False), ("old hard gates", False)]
)
def test_cells(name, fused):
    layer, step, how, words, code = CELLS[name]
    found = only("rnn-convention", Recurrent(layer, None if fused else step), Recurrent(layer, step, **how))
    assert words in found.summary
    assert code in code_of(found)
    assert found.fixed_error < 2e-6


def test_stock_port_is_told_to_write_the_cell_out():
    found = only("rnn-convention", Recurrent(nn.GRU, gru, before=True), Recurrent(nn.GRU))
    assert found.fix.startswith("nn.GRU cannot")


def test_slip_has_no_cause():
    found = findings(Recurrent(nn.GRU), Recurrent(nn.GRU, gru, slip=True), X)
    assert not any(one.confirmed for one in found)


class Joint(nn.Module):
    """One kernel for the input and the state."""

    def __init__(self, forget):
        super().__init__()
        self.gates, self.forget = nn.Linear(X.shape[-1] + UNITS, 4 * UNITS), forget
        self.eval()

    def forward(self, x):
        h = c = x.new_zeros(len(x), UNITS)
        for step in x.unbind(1):
            i, g, f, o = self.gates(torch.cat([step, h], -1)).chunk(4, -1)
            c = (f + self.forget).sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h


def test_joint_kernel():
    assert "add 1 there instead" in only("rnn-convention", Joint(1.0), Joint(0.0)).fix


class BothWays(nn.Module):
    def __init__(self, before=None, after=None):
        super().__init__()
        self.flips, self.head = (before, after), nn.Linear(2 * UNITS, 3)
        self.ahead = nn.GRU(X.shape[-1], UNITS, batch_first=True, bidirectional=before is None)
        self.back = None if before is None else nn.GRU(X.shape[-1], UNITS, batch_first=True)
        self.eval()

    def forward(self, x):
        y = self.ahead(x)[0]
        if self.back is not None:
            back = self.back(x.flip(1) if self.flips[0] else x)[0]
            y = torch.cat([y, back.flip(1) if self.flips[1] else back], -1)
        return self.head(y)


@pytest.mark.parametrize("reference", [(), (True, True)])
@pytest.mark.parametrize(
    ("port", "words"), [((True, False), "opposite order"), ((False, False), "other direction")]
)
def test_backward_direction(reference, port, words):
    found = findings(BothWays(*reference), BothWays(*port), X)
    assert {(one.cause, one.confirmed) for one in found} == {("rnn-convention", True)}
    assert words in found[0].summary


def test_batch_first_forgotten():
    port = Recurrent(nn.LSTM)
    port.rnn.batch_first = False
    assert "batch_first=True" in only("tensor-layout", Recurrent(nn.LSTM), port).fix
