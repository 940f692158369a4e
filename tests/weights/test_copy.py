"""Weights move with no map."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import linen, nnx
from safetensors.torch import load_file
from torch import nn

import xcheck
from ports import assert_clean, compare, net, normal, only

X = normal(2, 5, 8)


def attend(q, k, v):
    heads = (t.unflatten(-1, (2, 4)).transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def separate(names="abc", order=(0, 1, 2)):
    def forward(m, x):
        projected = {at: getattr(m, names[at])(x) for at in order}
        return m.out(attend(*(projected[at] for at in range(3))))

    return net(forward, **{name: nn.Linear(8, 8) for name in names}, out=nn.Linear(8, 8))


def fused(split=lambda h: h.chunk(3, -1)):
    return net(lambda m, x: m.out(attend(*split(m.qkv(x)))), qkv=nn.Linear(8, 24), out=nn.Linear(8, 8))


def by_head(h):
    return (t.flatten(2) for t in h.unflatten(-1, (2, 3, 4)).unbind(-2))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "models",
    [
        lambda: (fused(), separate()),
        lambda: (fused(), separate(order=(2, 0, 1))),
        lambda: (fused(by_head), separate()),
        lambda: (separate(), separate(order=(1, 2, 0))),
    ],
)
def test_fused_separate_and_reordered_projections(models, order):
    assert_clean(compare(*models()[::order], X))


def test_a_map_that_contradicts_the_names_is_inconclusive():
    report = compare(separate("qkv"), separate("kqv"), X)
    assert report.verdict == "inconclusive"
    assert "the port's k.weight is the reference's q.weight" in " ".join(report.doubts)


def test_the_users_map_is_obeyed():
    assert compare(separate(), separate(), X, map={"a": "c", "c": "a"}).verdict == "diverged"
    with pytest.raises(xcheck.XcheckError, match="`map` names z, which the port lacks"):
        compare(separate(), separate(), X, map={"z": "c"})


def test_tied_and_bare_parameters():
    def forward(m, ids):
        h = m.table(ids) * m.gain + m.positions[: ids.shape[1]]
        return F.linear(h.tanh(), m.table.weight, m.bias)

    def model():
        bare = {"gain": torch.ones(8), "positions": torch.randn(12, 8), "bias": torch.zeros(20)}
        return net(forward, table=nn.Embedding(20, 8), **{k: nn.Parameter(v) for k, v in bare.items()})

    assert_clean(compare(model(), model(), np.arange(10).reshape(2, 5)))


def test_a_1x1_convolution_against_a_dense_layer():
    dense = net(lambda m, x: m.fc(x.movedim(1, -1)).movedim(-1, 1), fc=nn.Linear(4, 4))
    assert_clean(compare(nn.Conv2d(4, 4, 1), dense, normal(2, 4, 3, 5)))


def test_depthwise_and_transposed_kernels_and_running_statistics():
    layers = keras.layers
    stack = [
        layers.DepthwiseConv2D(3, depth_multiplier=2),
        layers.BatchNormalization(),
        layers.Conv2DTranspose(4, 3, 2),
    ]
    port = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4, 1e-3), nn.ConvTranspose2d(4, 4, 3, 2)
    )
    assert_clean(compare(keras.Sequential(stack), port.eval(), normal(2, 6, 7, 2)))


def recurrent(layer):
    return net(lambda m, x: m.rnn(x)[0], rnn=layer(8, 6, batch_first=True))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_gates_and_double_biases_against_keras(kind, order):
    models = recurrent(getattr(nn, kind)), getattr(keras.layers, kind)(6, return_sequences=True)
    assert_clean(compare(*models[::order], X))


def test_gates_against_flax():
    assert_clean(compare(recurrent(nn.LSTM), nnx.RNN(nnx.OptimizedLSTMCell(8, 6, rngs=nnx.Rngs(0))), X))
    for cell, layer in (
        (linen.GRUCell, nn.GRU),
        (linen.OptimizedLSTMCell, nn.LSTM),
        (linen.LSTMCell, nn.LSTM),
    ):
        module = linen.RNN(cell(6))
        assert_clean(compare((module, module.init(nnx.Rngs(0)(), X)), recurrent(layer), X))


def test_a_bias_that_one_side_lacks_is_found_even_if_it_is_zero():
    def model(bias):
        return nn.Sequential(nn.Linear(8, 8, bias), nn.Tanh(), nn.Linear(8, 8))

    reference = model(True)
    nn.init.zeros_(reference[0].bias)
    finding = only(compare(reference, model(False), X))
    assert (finding.phase, finding.cause, finding.reference_tensor) == ("weights", "missing-weight", "0.bias")
    assert only(compare(model(False), reference, X)).tensor == "0.bias"


def test_a_buffer_is_not_copied():
    def model(base):
        found = net(lambda m, x: m.fc(x + m.table), fc=nn.Linear(8, 8))
        found.register_buffer("table", (torch.arange(40.0).reshape(5, 8) / base).sin())
        return found

    assert compare(model(10), model(20), X).verdict == "diverged"


def test_the_map_is_shown_and_exported(tmp_path):
    reference, port = (
        keras.Sequential([keras.Input((5, 8)), keras.layers.Dense(8, name="d")]),
        nn.Linear(8, 8),
    )
    report = compare(reference, port, X, show_map=True, export=tmp_path / "port.safetensors")
    assert report.weight_map == {"weight": "d.kernel.transpose(1, 0)", "bias": "d.bias"}
    port.load_state_dict(load_file(tmp_path / "port.safetensors"))
    np.testing.assert_allclose(port(torch.tensor(X)).detach(), reference(X), atol=1e-6)


def test_a_kernel_on_joined_inputs_against_one_on_each():
    joined = net(lambda m, x, y: m.fc(torch.cat([x, y], -1)).tanh(), fc=nn.Linear(11, 6))
    apart = net(lambda m, x, y: (m.a(x) + m.b(y)).tanh(), a=nn.Linear(8, 6), b=nn.Linear(3, 6, bias=False))
    assert_clean(compare(joined, apart, X, normal(2, 5, 3)))
    assert_clean(compare(apart, joined, X, normal(2, 5, 3)))


def test_a_cell_with_one_kernel_and_its_own_gate_order():
    def forward(m, x):
        h = c = torch.zeros(len(x), 6)
        states = []
        for step in x.unbind(1):
            i, g, f, o = m.fc(torch.cat([step, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            states.append(h := o.sigmoid() * c.tanh())
        return torch.stack(states, 1)

    assert_clean(compare(net(forward, fc=nn.Linear(14, 24)), recurrent(nn.LSTM), X))


def test_a_convolution_written_as_a_sum_over_its_taps():
    def taps(m, x):
        return sum(m.conv.weight[..., at] @ x[..., at : at + 6] for at in range(3)) + m.conv.bias[:, None]

    assert_clean(compare(nn.Conv1d(5, 4, 3), net(taps, conv=nn.Conv1d(5, 4, 3)), X))


def test_summed_kernels_follow_each_other():
    def fused(m, x, y):
        signal, gate = (m.a(x) + m.b(y)).chunk(2, -1)
        return signal.tanh() * gate.sigmoid()

    def apart(m, x, y):
        return (m.a(x) + m.b(y)).sigmoid() * (m.c(x) + m.d(y)).tanh()

    reference = net(fused, a=nn.Linear(8, 12), b=nn.Linear(3, 12))
    port = net(apart, a=nn.Linear(8, 6), b=nn.Linear(3, 6), c=nn.Linear(8, 6), d=nn.Linear(3, 6))
    assert_clean(compare(reference, port, X, normal(2, 5, 3)))


def test_layers_that_are_applied_to_fixed_positions():
    def model(dense):
        def forward(m, x):
            table = dense(m, torch.arange(40.0).reshape(5, 8).sin()).tanh()
            return (m.q(x) + m.u) @ table.T + (m.q(x) + m.v) @ x.mT

        vectors = {name: nn.Parameter(torch.zeros(8)) for name in "uv"}
        return net(forward, q=nn.Linear(8, 8, bias=False), r=nn.Linear(8, 8), **vectors)

    assert_clean(compare(model(lambda m, p: m.r(p)), model(lambda m, p: p @ m.r.weight + m.r.bias), X))


def test_what_a_layer_assigns_as_it_builds_is_kept():
    class Shuffle(keras.layers.Layer):
        def build(self, shape):
            self.order = self.add_weight((8,), "zeros", dtype="int32", trainable=False)
            self.order.assign(np.arange(8)[::-1])

        def call(self, x):
            return keras.ops.take(x, self.order, axis=-1)

    assert_clean(compare(Shuffle(), lambda x: torch.flip(x, [-1]), X))


@pytest.mark.parametrize("bias", [False, True])
def test_a_norm_that_is_folded_into_the_kernel_at_each_call(bias):
    def folded(m, x):
        scale = m.norm.weight * torch.rsqrt(m.norm.running_var + m.norm.eps)
        shift = ((m.conv.bias if bias else 0) - m.norm.running_mean) * scale + m.norm.bias
        return F.conv1d(x, m.conv.weight * scale[:, None, None], shift).tanh()

    def model(forward):
        return net(forward, conv=nn.Conv1d(5, 4, 3, bias=bias), norm=nn.BatchNorm1d(4))

    assert_clean(compare(model(lambda m, x: m.norm(m.conv(x)).tanh()), model(folded), X))


def test_a_layer_scale_that_is_folded_into_the_kernel():
    def model(forward):
        return net(forward, fc=nn.Linear(8, 8), gain=nn.Parameter(torch.full((8,), 1e-6)))

    folded = model(lambda m, x: F.linear(x, m.gain[:, None] * m.fc.weight, m.gain * m.fc.bias))
    assert_clean(compare(model(lambda m, x: m.fc(x) * m.gain), folded, X))


def test_a_layer_of_another_width_is_not_cut_to_fit():
    models = (nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 2)) for width in (8, 6))
    finding = only(compare(*models, X))
    assert (finding.tensor, finding.cause) == ("0.weight", "missing-weight")
    assert "0.weight (6, 8)" in finding.summary and "0.weight (8, 8)" in finding.summary


def test_parallel_branches_of_equal_width_in_another_order():
    def model(order):
        def branch(size):
            tail = [nn.Conv1d(4, 4, size, padding="same")] if size else []
            return nn.Sequential(nn.Conv1d(5, 4, 1), nn.Tanh(), *tail)

        def forward(m, x):
            results = {at: m.branches[at](F.max_pool1d(x, 3, 1, 1) if at == 4 else x) for at in order}
            return m.out(torch.cat([results[at] for at in range(5)], 1))

        return net(forward, branches=nn.ModuleList(map(branch, (0, 3, 5, 7, 0))), out=nn.Conv1d(20, 2, 1))

    assert_clean(compare(model(range(5)), model((4, 2, 3, 1, 0)), X))
