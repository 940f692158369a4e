import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from replay_checks import close, normal, replay
from xcheck.errors import XcheckError
from xcheck.tape.precision import Precision, to_tf32
from xcheck.tape.protocol import Inputs
from xcheck_torch import flags, runtime

X = normal(2, 5, 4)


def recorded(model, precision, *args):
    side = runtime.side(model)
    side.use(precision)
    tape = side.record(Inputs(args), {})
    assert tape.failure is None, tape.failure
    return side, tape, tape.values[tape.outputs[""]]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.rnn = nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5), nn.LSTM(4, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, 0.25)

    def forward(self, x):
        return self.block(self.rnn(self.norm(self.conv(x)))[0])


@pytest.mark.parametrize("mode", ["bfloat16", "float16", "mixed-bfloat16", "mixed-float16"])
def test_16_bit_modes(mode):
    model, name = Mixed(), mode.removeprefix("mixed-")
    side, tape, output = recorded(model, Precision(mode), X)
    ran, dtype = side.run(Inputs((X,)), {})[""], getattr(torch, name)
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    autocast = torch.autocast("cpu", dtype, enabled=mode != name)
    with torch.random.fork_rng(), side.setting.computing(), autocast, torch.no_grad():
        stored = dtype if mode == name else torch.float32
        expected = copy.deepcopy(model).to(stored)(torch.tensor(X).to(stored))
    np.testing.assert_array_equal(ran, expected.float())
    close(output, ran, 3e-2)
    assert tape.narrow[tape.nodes[0].outputs[0]] == name
    assert (tape.weights["conv.weight"] in tape.narrow) == (mode == name)
    np.testing.assert_array_equal(replay(side, tape).values[0], output)

    wide = replay(side, tape, wide=True, unrounded=True)
    twin = copy.deepcopy(model).to(stored).double()
    assert wide.exact
    close(wide.values[0], twin(torch.tensor(X).to(stored).double()).detach().numpy(), 1e-12)
    assert (side.about().precision, side.about().emulated) == (mode, False)


def test_float32_widens_16_bit_weights():
    model = nn.Linear(4, 3).bfloat16()
    assert runtime.side(model).about().precision == "bfloat16"
    side, tape, output = recorded(model, Precision("float32"), X)
    assert (tape.narrow, side.about().precision, model.weight.dtype) == ({}, "float32", torch.bfloat16)
    close(output, X @ side.weights()["weight"].value.T + side.weights()["bias"].value, 1e-6)


@pytest.mark.parametrize("rounding", ["even", "away", "truncate"])
def test_tf32_products_and_their_gradients(rounding):
    a, b, g = normal(6, 9), normal(9, 5, seed=1), normal(6, 5, seed=2)
    a = (a.view("uint32") & 0xFFFFE000 | 0x1000).view("float32")  # Ties.
    side, tape, output = recorded(torch.matmul, Precision("tf32", rounding), a, b)
    ra, rb, rg = (to_tf32(x, rounding).astype(float) for x in (a, b, g))
    result = replay(side, tape, wrt=(0, 1), cotangents=(g,))
    found = (output, side.run(Inputs((a, b)), {})[""], *result.values, *result.gradients)
    for value, expected in zip(found, [ra @ rb] * 3 + [rg @ rb.T, ra.T @ rg], strict=True):
        close(value, expected, 2e-6)
    close(replay(side, tape, wide=True).values[0], a.astype(float) @ b, 1e-14)
    assert side.about().emulated
    assert not tape.nodes[0].complete


def tf32(x):
    return to_tf32(x, "even").astype(float)


def test_tf32_convolution():
    kernel, bias, g = normal(3, 5, 2, seed=1), normal(3), normal(2, 3, 3, seed=2)
    side, tape, output = recorded(F.conv1d, Precision("tf32"), X, kernel, bias)
    windows = sliding_window_view(tf32(X), 2, -1)
    close(output, np.einsum("nitk,oik->not", windows, tf32(kernel)) + bias[:, None], 2e-6)
    of_kernel, of_bias = replay(side, tape, wrt=(1, 2), cotangents=(g,)).gradients
    close(of_kernel, np.einsum("nitk,not->oik", windows, tf32(g)), 2e-6)
    close(of_bias, g.sum((0, 2)), 2e-6)


@pytest.mark.parametrize("region", [torch.enable_grad, torch.inference_mode])
def test_tf32_inside_fused_ops(region):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, scale=1.0)

    x = X[None]
    scores = torch.tensor(tf32(x) @ tf32(x).swapaxes(-1, -2)).float()
    close(
        recorded(region()(attend), Precision("tf32"), x)[2], tf32(scores.softmax(-1).numpy()) @ tf32(x), 2e-6
    )

    lstm = nn.LSTM(4, 3, bias=False)
    i, _, g, o = torch.tensor(tf32(X[:1]) @ tf32(lstm.weight_ih_l0.detach().numpy()).T).chunk(4, -1)
    output = recorded(region()(lambda x: lstm(x)[0]), Precision("tf32"), X[:1])[2]
    close(output, (o.sigmoid() * (i.sigmoid() * g.tanh()).tanh()).numpy(), 1e-6)


def test_flags_hold_only_during_a_call():
    def allowed(x):
        return torch.backends.cuda.matmul.allow_tf32

    default, side = flags.read(), runtime.side(allowed)
    with flags.allowing(True):
        before = flags.read()
        for mode, is_on in (("own", False), ("shipped", True), ("tf32", False)):
            side.use(Precision(mode))
            assert list(side.run(Inputs((X,)), {}).values()) == [is_on]
            assert side.about().flags["torch.set_float32_matmul_precision"] == (
                "high" if is_on else "highest"
            )
            assert flags.read() == before
    assert flags.read() == default
    assert torch.backends.mkldnn.enabled
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize("parent", ["none", "tf32"])
def test_flags_still_follow_their_parent_afterwards(monkeypatch, has_gpu, parent):
    backends = torch.backends
    ops = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(backends, "fp32_precision", parent)
    with flags.allowing(False):
        assert {op.fp32_precision for op in (ops if has_gpu else ops[:2])} == {"ieee"}
    assert backends.fp32_precision == parent
    for value in ("ieee", "tf32"):
        backends.fp32_precision = value
        assert {op.fp32_precision for op in ops} == {value}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu():
    with pytest.raises(XcheckError, match="finds no GPU"):
        runtime.start("cuda")
