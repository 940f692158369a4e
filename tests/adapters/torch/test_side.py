import copy
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from replay_checks import close, normal, replay
from torch_checks import check, record, source
from xcheck.errors import XcheckError
from xcheck.tape.data import Role
from xcheck.tape.protocol import Inputs, Replay
from xcheck_torch import runtime


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4, eps=1e-3)
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        h = self.norm(x)
        return F.gelu(self.fc(h), approximate="tanh")


def test_places_and_arguments():
    with runtime.watch():
        model = nn.Sequential(Block())
    _, tape = record(copy.deepcopy(model), normal(3, 4))
    norm, fc, gelu = tape.nodes
    assert [node.path for node in tape.nodes] == ["0.norm", "0.fc", "0"]
    assert [source(line) for line in norm.lines] == ["h = self.norm(x)"]
    assert source(norm.built) == "self.norm = nn.LayerNorm(4, eps=1e-3)"
    assert (gelu.built, gelu.args, norm.args["eps"]) == (None, {"approximate": "tanh"}, 1e-3)
    assert norm.roles == (Role(1, "scale"), Role(2, "bias"))
    assert fc.roles[1:] == (Role(1, "kernel", "oi"), Role(2, "bias"))
    assert list(model.state_dict()) == list(nn.Sequential(Block()).state_dict())
    assert record(Block(), normal(3, 4))[1].nodes[0].built is None


def test_nodes_that_differ_have_different_arguments():
    _, tape = record(
        lambda x: (x.clamp(min=x), x.clamp(max=x), x[1:], x[:1], x.add(x, alpha=2), x + x), normal(2)
    )
    assert all(node.complete for node in tape.nodes)
    assert len({(node.op, repr(node.args)) for node in tape.nodes}) == 6


def test_roles_of_convolutions_and_tables():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(3, 2, 3), nn.ConvTranspose1d(2, 2, 3, bias=False))
    _, tape = record(model, np.array([[0, 1, 4]]))
    assert [(node.kind, node.roles) for node in tape.nodes] == [
        ("move", (Role(1, "table"),)),
        ("conv", (Role(1, "kernel", "oik"), Role(2, "bias"))),
        ("conv", (Role(1, "kernel", "iok", flipped=True),)),
    ]


def test_roles_of_a_recurrent_layer():
    side, tape = record(nn.GRU(4, 3, 2, bidirectional=True), normal(5, 2, 4))
    (node,) = (node for node in tape.nodes if node.kind == "rnn")
    names = {tensor: name for name, tensor in tape.weights.items()}
    roles = {names[node.inputs[r.operand]]: (r.name, r.unit, r.after, r.recurrent) for r in node.roles}
    assert len(roles) == 16
    assert roles["weight_hh_l0_reverse"] == ("kernel", 3, (2,), True)
    assert roles["weight_ih_l1"] == ("kernel", 4, (0, 1, 2, 3), False)
    assert roles["bias_hh_l1_reverse"] == ("bias", 7, (), False)
    assert {weight.gates for weight in side.weights().values()} == {"rzn"}


def test_attention_is_opened():
    _, tape = record(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), normal(2, 3, 4))
    inside = [node.kind for node in tape.nodes if node.path == "self_attn" and node.kind != "move"]
    assert inside == ["matmul", "attention", "matmul"]
    assert [node.kind for node in tape.nodes if node.path == "dropout1"] == ["move"]


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    return model


def test_weights():
    side = runtime.side(tied())
    flags = {name: (weight.parameter, weight.trainable) for name, weight in side.weights().items()}
    assert flags == {
        **dict.fromkeys(("0.weight", "1.weight", "1.bias", "2.bias"), (True, True)),
        "0.bias": (True, False),
        **dict.fromkeys(("1.running_mean", "1.running_var"), (False, False)),
    }
    assert side.about().training
    assert not runtime.side(tied().eval()).about().training
    with pytest.raises(XcheckError, match=r"has shape \(4,\), not \(1,\)"):
        side.run(Inputs((normal(3, 4),)), {"0.bias": normal(1)})


def test_export_loads_strictly(tmp_path):
    weight = normal(4, 4).T
    code = runtime.side(tied()).export({"0.weight": weight}, tmp_path / "it's.safetensors").code
    exec(code, {"model": (model := tied())})
    np.testing.assert_array_equal(model[2].weight.detach(), weight)


class Holder:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


@pytest.mark.parametrize(
    "wrap",
    [lambda m: lambda x: m(x), lambda m: m.forward, lambda m: partial(lambda net, x: net(x), m), Holder],
)
def test_a_function_has_the_weights_of_the_module_that_it_calls(wrap):
    tape = check(wrap(Block()), normal(3, 4))
    assert list(tape.weights) == ["norm.weight", "norm.bias", "fc.weight", "fc.bias"]


def test_a_function_of_several_modules():
    first, second, gain = nn.Linear(4, 4, False), nn.Linear(4, 4, False), nn.Parameter(torch.ones(4))
    tape = check(lambda x: second(first(x)) * gain, normal(3, 4))
    assert set(tape.weights) == {"first.weight", "second.weight", "gain"}


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3)
        self.calls, self.seen, self.generator = 0, [], torch.Generator()

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.mul_(2))
        self.fc.weight.data.mul_(0.5)
        noise = torch.rand(4, generator=self.generator) + random.random() + np.random.rand()
        return self.drop(self.norm(self.fc(x))) + noise * self.calls


def test_nothing_is_changed():
    model, x = Restless(), normal(8, 4)

    def state():
        streams = (torch.get_rng_state(), model.generator.get_state(), np.random.get_state()[1])
        tensors = [t.tolist() for t in (*model.state_dict().values(), *streams)]
        settings = (torch.get_default_dtype(), torch.is_grad_enabled(), random.getstate())
        return tensors, settings, model.calls, len(model.seen), x.tolist(), model.fc.weight.grad

    before, side, weights = state(), runtime.side(model), {"fc.bias": normal(4)}
    with ThreadPoolExecutor() as pool:
        tape = pool.submit(side.record, Inputs((x,)), weights).result()
    recorded = [value.copy() for value in tape.values]
    output = side.run(Inputs((x,)), weights)[""]
    for wide in (False, True):
        result = replay(side, tape, wide=wide, wrt=tuple(tape.weights.values()), cotangents=(x,))
        close(result.values[0], output)
        assert result.gradients[0].any()
    assert state() == before
    assert all(map(np.array_equal, recorded, tape.values))


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: F.dropout(x.relu().transpose(1, 2), 0.3), {"dropout", "random"}),
        (lambda x: F.dropout2d(x * 2, 0.5, inplace=True), {"dropout", "random"}),
        (lambda x: F.alpha_dropout(x, 0.3, True), {"dropout", "random"}),
        (lambda x: x + torch.randn_like(x) * torch.empty(4).uniform_(), {"random"}),
        (lambda x: F.gumbel_softmax(x), {"random"}),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), {"dropout", "random"}),
    ],
)
def test_draws_replay_as_recorded(function, kinds):
    tape = check(function, normal(2, 3, 5, 4))
    assert {node.kind for node in tape.nodes} & {"dropout", "random"} == kinds


def test_a_cast_to_16_bits_still_rounds():
    side, tape = record(lambda x: (x.bfloat16().float() * 3).half(), np.array([1.001], "float32"))
    assert sorted(tape.narrow.values()) == ["bfloat16", "float16"]
    assert replay(side, tape, wide=True).values[0] == 3
    assert replay(side, tape, wide=True, unrounded=True).values[0] == 3 * float(np.float32(1.001))


def test_autocast_and_narrow_weights():
    for model in (torch.autocast("cpu", torch.bfloat16)(nn.Linear(4, 4).forward), nn.Linear(4, 4).half()):
        side, tape = record(model, normal(3, 4))
        assert tape.outputs[""] in tape.narrow
        np.testing.assert_array_equal(replay(side, tape).values[0], tape.values[tape.outputs[""]])
        close(replay(side, tape, wide=True).values[0], tape.values[tape.outputs[""]], 2e-2)


def test_defaults_that_depend_on_the_dtype_stay():
    side, tape = record(lambda x: F.rms_norm(x, (1,)), np.array([2.0**-12], "float32"))
    np.testing.assert_allclose(replay(side, tape, wide=True).values[0], 3**-0.5, rtol=1e-14)


def test_an_op_without_float64_is_not_exact():
    side, tape = record(lambda x: x.view(torch.int32) + 1, normal(3))
    result = replay(side, tape, wide=True)
    assert not result.exact
    np.testing.assert_array_equal(result.values[0], tape.values[tape.outputs[""]])


def test_feeds_may_be_read_only_and_strided():
    side, tape = record(lambda x: x.view(6).add_(1), normal(2, 3))
    feed = np.arange(6.0).reshape(3, 2).T
    feed.flags.writeable = False
    for value in (feed, feed[::-1], np.broadcast_to(2.0, (2, 3))):
        np.testing.assert_array_equal(replay(side, tape, {0: value}, wide=True).values[0], value.ravel() + 1)


def test_escapes_and_plain_outputs():
    def function(x):
        scale = x.sum().item()
        return torch.from_numpy(x.numpy() * 2), x.tolist(), x.argmax().item(), scale, "text"

    side, tape = record(function, np.array([1.5], "float32"))
    assert [(at, tensor) for at, tensor, _ in tape.escapes] == [(1, 1), (1, 0), (1, 0)]
    assert source(tape.escapes[0][2]) == "scale = x.sum().item()"
    assert tape.values[tape.outputs["3"]] == 1.5
    assert tape.unseen == ("the output '4', a str",)
    assert list(side.run(Inputs((normal(1),)), {})) == list(tape.outputs)


def test_a_derivative_inside_the_model_is_a_node_or_unseen():
    @torch.enable_grad()
    def force(x):
        return torch.autograd.grad(x.requires_grad_().square().sum(), x)[0]

    side, tape = record(force, x := normal(3))
    asked = Replay(tuple(range(len(tape.nodes))), {tape.inputs["0"]: x + 1}, (tape.outputs[""],))
    close(side.replay([asked])[0].values[0], 2 * x + 2)
    _, tape = record(torch.func.grad(lambda x: x.square().sum()), x)
    close(tape.values[tape.outputs[""]], 2 * x)
    assert tape.unseen[0].startswith("the derivative taken")


def test_a_failure_keeps_the_tape_so_far():
    side, inputs = runtime.side(nn.Sequential(nn.ReLU(), Block())), Inputs((normal(3, 5),))
    tape = side.record(inputs, {})
    assert ([node.op for node in tape.nodes], tape.outputs) == (["relu"], {})
    assert (tape.failure.path, source(tape.failure.lines[0])) == ("1.norm", "h = self.norm(x)")
    assert side.replay([Replay((0,), {}, tape.nodes[0].outputs)])[0].error is None
    with pytest.raises(RuntimeError):
        side.run(inputs, {})


def test_compiled_code_is_recorded_eagerly_and_run_compiled():
    graphs = []
    model = torch.compile(Block(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert runtime.owns(model)
    assert runtime.owns(torch.compile(lambda x: x, backend="eager"))
    side, tape = record(model, x := normal(3, 4))
    assert ([node.path for node in tape.nodes], graphs) == (["norm", "fc", ""], [])
    weights = {"fc.bias": normal(4)}
    close(
        side.run(Inputs((x,)), weights)[""],
        replay(side, tape, {tape.weights["fc.bias"]: normal(4)}).values[0],
    )
    assert len(graphs) == 1


def test_what_cannot_be_a_side_is_refused(tmp_path):
    with pytest.raises(XcheckError, match="call it once"):
        runtime.side(nn.LazyLinear(3))
    with pytest.raises(XcheckError, match="can run code"):
        runtime.load(tmp_path / "model.pt")


def test_no_slow_module_is_imported():
    script = """
import sys, numpy, torch
from xcheck.tape.protocol import Inputs, Replay
from xcheck_torch import runtime
class Custom(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 2)
layer, x = torch.nn.TransformerEncoderLayer(4, 2, 8), numpy.ones((2, 3, 4), "float32")
side = runtime.side(lambda x: Custom.apply(layer(x)))
side.run(Inputs((x,)), {})
tape = side.record(Inputs((x,)), {})
whole = Replay(tuple(range(len(tape.nodes))), {}, (tape.outputs[""],), True, False, (x,), (0,))
print(len(side.replay([whole])[0].gradients), {"sympy", "torch._dynamo"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 set()\n"


def test_layers_in_a_plain_list_are_unseen_and_unchanged():
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.BatchNorm1d(4)]

        def forward(self, x):
            return self.layers[0](x)

    _, tape = record(model := Careless(), normal(3, 4))
    assert tape.unseen[0].startswith("a parameter that the model does not register")
    assert not model.layers[0].running_mean.any()
