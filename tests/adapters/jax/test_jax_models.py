"""Recording and replaying Flax models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from jax_checks import check, everything, line_of, normal, replay
from xcheck.errors import XcheckError
from xcheck.tape.data import Role
from xcheck.tape.protocol import Inputs, Replay
from xcheck_jax import runtime
from xcheck_jax.ops import is_key

X = normal(2, 3, 4)
INPUTS = Inputs((X,))


def filled(tree):
    """Values for a tree of shapes, without compiling an initialiser for each."""
    leaves, structure = jax.tree.flatten(tree)
    values = [
        jax.random.key(at) if is_key(leaf) else (np.abs(normal(*leaf.shape, seed=at)) / 2).astype(leaf.dtype)
        for at, leaf in enumerate(leaves)
    ]
    return structure.unflatten(jax.device_put(values))


def build(make):
    with runtime.watch():
        graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graph, filled(state))


def pair(module):
    return module, filled(jax.eval_shape(module.init, jax.random.key(0), X))


def check_nnx(model):
    graph, state = nnx.split(model)

    def function(x, weights):
        copy = nnx.merge(graph, state, copy=True)
        for path, variable in nnx.to_flat_state(nnx.state(copy)):
            if (name := ".".join(map(str, path))) in weights:
                variable.set_value(weights[name])
        return copy(x)

    return check(runtime.side(model), INPUTS, function)


def snapshot(model):
    leaves = jax.tree.leaves(nnx.state(model))
    return [np.asarray(jax.random.key_data(a) if is_key(a) else a).tolist() for a in leaves]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(4, rngs=rngs)
        self.dense = nnx.Linear(4, 4, rngs=rngs)  # built

    @nnx.jit
    def __call__(self, x):
        y = self.dense(self.norm(x))  # called
        return x + jnp.tanh(y)


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([Block(rngs), Block(rngs)])
        self.tied = self.layers[0].dense.kernel
        self.unused = nnx.Variable(jnp.ones(2))

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)  # outer
        return x @ self.tied[...].T


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(x))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        layer = nn.Conv(4, (2,), name="conv")  # built
        x = nn.BatchNorm(use_running_average=not train)(layer(x))  # called
        x = nn.Dropout(0.5, deterministic=not train)(x)
        return nn.remat(nn.Dense)(4, name="out")(x)


class Wrapper:
    """Has the traits of a Hugging Face Flax model."""

    def __init__(self, module, params):
        self.module, self.params = module, params

    def __call__(self, x, params=None):
        return {"logits": self.module.apply({"params": params or self.params}, jnp.array(x, dtype="f4"))}


def test_nnx_names_paths_and_lines():
    model = build(Stack)
    before = Block.__dict__["__call__"]
    tape = check_nnx(model)
    weights = runtime.side(model).weights()
    assert list(tape.weights) == list(weights)
    assert len(weights) == 9
    assert [name for name, weight in weights.items() if not weight.parameter] == ["unused"]
    first, second, last = (node for node in tape.nodes if node.kind == "matmul")
    assert (first.path, second.path, last.path) == ("layers.0.dense", "layers.1.dense", "")
    assert second.lines == (line_of(Block, "called"), line_of(Stack, "outer"))
    assert (second.built, last.built) == (line_of(Block, "built"), None)
    assert (second.inputs[1], second.roles[1]) == (
        tape.weights["layers.1.dense.kernel"],
        Role(1, "kernel", "io"),
    )
    assert [(n.path, n.built) for n in tape.nodes if n.op == "tanh"] == [
        ("layers.0", None),
        ("layers.1", None),
    ]
    assert Block.__dict__["__call__"] is before


def test_stacked_weights_reach_their_op_through_moves():
    class Scanned(nnx.Module):
        def __init__(self, rngs):
            self.dense = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(rngs()))

        def __call__(self, x):
            return nnx.scan(lambda h, dense: dense(h), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
                x, self.dense
            )

    side = runtime.side(build(Scanned))
    tape = side.record(INPUTS, {})
    matmuls = [node for node in tape.nodes if node.kind == "matmul"]
    assert [node.path for node in matmuls] == ["dense", "dense"]
    moves = tuple(at for at, node in enumerate(tape.nodes) if node.kind == "move")
    counted = np.arange(32.0).reshape(2, 4, 4)
    kernels = tuple(node.inputs[1] for node in matmuls)
    result = replay(side, Replay(moves, {tape.weights["dense.kernel"]: counted}, kernels, wide=True))
    assert np.array_equal(result.values, counted)


def test_a_model_may_stack_its_own_layers():
    class Stacking(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Linear(4, 4, rngs=rngs)
            self.second = nnx.Linear(4, 4, rngs=rngs)

        def __call__(self, x):
            both = jax.tree.map(lambda *leaves: jnp.stack(leaves), self.first, self.second)
            return jax.lax.scan(lambda h, layer: (layer(h), None), x, both)[0]

    assert [node.kind for node in check_nnx(build(Stacking)).nodes].count("matmul") == 2


@pytest.mark.parametrize(("cell", "gates"), [(nnx.GRUCell, "rzn"), (nnx.OptimizedLSTMCell, "ifgo")])
def test_stock_cells(cell, gates):
    model = build(lambda rngs: nnx.RNN(cell(4, 2, rngs=rngs)))
    tape = check_nnx(model)
    assert {weight.gates for weight in runtime.side(model).weights().values()} == {gates}
    assert "random" not in {node.kind for node in tape.nodes}


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: lambda x: m(x), lambda m: lambda x: nnx.jit(Noisy.__call__)(m, x)]
)
def test_training_mode_changes_nothing_and_repeats(wrap):
    model = build(Noisy)
    before = snapshot(model)
    side = runtime.side(wrap(model))
    tape = side.record(INPUTS, {})
    recorded = tape.values[tape.outputs[""]]
    assert [(node.op, node.args) for node in tape.nodes if node.kind == "random"] == [
        ("bernoulli", {"p": 0.5})
    ]
    assert 0 < np.count_nonzero(recorded) < recorded.size
    for again in (side.run(INPUTS, {})[""], replay(side, everything(tape, wide=True)).values[0]):
        np.testing.assert_allclose(again, recorded, atol=1e-5)
    assert snapshot(model) == before


def test_about_says_the_mode():
    model = build(Noisy)
    assert runtime.side(model).about().training
    model.eval()
    about = runtime.side(model).about()
    assert (about.framework, about.training, about.channels_first) == ("jax", False, False)


def test_a_calls_arguments_decide_the_mode_even_in_a_cached_trace():
    class Switched(Noisy):
        @nnx.jit(static_argnums=2)
        def __call__(self, x, train):
            return self.drop(x, deterministic=not train)

    side = runtime.side(build(Switched))
    for train in (False, True, True, False):
        side.record(Inputs((X, train)), {})
        assert side.about().training == train


def test_weights_replace_the_models_own_for_one_call():
    side = runtime.side(build(lambda rngs: nnx.Linear(4, 4, rngs=rngs)))
    bias = side.weights()["bias"].value
    replaced = {"kernel": np.eye(4)}
    tape = side.record(INPUTS, replaced)
    assert np.array_equal(tape.values[tape.outputs[""]], X + bias)
    assert np.array_equal(side.run(INPUTS, replaced)[""], X + bias)
    assert not np.allclose(side.run(INPUTS, {})[""], X + bias)
    with pytest.raises(XcheckError, match=r"`kernel` has shape \(4, 4\), not \(2, 2\)"):
        side.run(INPUTS, {"kernel": np.eye(2)})


def test_a_failure_names_its_module():
    model = build(lambda rngs: nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(5, 4, rngs=rngs)))
    tape = runtime.side(model).record(INPUTS, {})
    assert tape.failure.path == "layers.1"
    assert [node.path for node in tape.nodes if node.kind == "matmul"] == ["layers.0"]


def test_linen_names_paths_and_lines():
    module, variables = pair(Net())
    side = runtime.side((module, variables))

    def function(x, weights):
        nested = {
            tuple(n.split(".") if n.startswith("batch") else ["params", *n.split(".")]): w
            for n, w in weights.items()
        }
        return module.apply(nnx.traversals.unflatten_mapping(nested), x)

    tape = check(side, INPUTS, function)
    buffers = [name for name, weight in side.weights().items() if not weight.parameter]
    assert buffers == ["batch_stats.BatchNorm_0.mean", "batch_stats.BatchNorm_0.var"]
    conv, dense = (node for node in tape.nodes if node.kind in ("conv", "matmul"))
    assert (conv.path, conv.lines, conv.built) == ("conv", (line_of(Net, "called"),), line_of(Net, "built"))
    assert (conv.inputs[1], conv.roles) == (tape.weights["conv.kernel"], (Role(1, "kernel", "kio"),))
    assert (conv.args["padding"], conv.args["window_strides"]) == (((0, 1),), (1,))
    assert dense.path == "out"
    assert not side.about().training

    training = Inputs((X,), {"train": True})
    tape = side.record(training, {})
    assert side.about().training
    np.testing.assert_allclose(side.run(training, {})[""], tape.values[tape.outputs[""]], atol=1e-5)


def test_a_hugging_face_style_model():
    module, variables = pair(nn.Dense(4))
    model = Wrapper(module, variables["params"])
    assert runtime.owns(model)
    side = runtime.side(model)
    assert {name: weight.parameter for name, weight in side.weights().items()} == {
        "bias": True,
        "kernel": True,
    }
    tape = side.record(INPUTS, {"kernel": np.eye(4), "bias": np.zeros(4)})
    assert np.array_equal(tape.values[tape.outputs["logits"]], X)


def test_exports_load_with_flax(tmp_path):
    def loaded(given, name, **scope):
        code = runtime.side(given).export({name: np.full(4, 7.0)}, tmp_path / 'it\'s "saved".msgpack').code
        exec(code, scope)
        return scope

    model = build(Stack)
    others = snapshot(model.layers[0])
    loaded(model, "layers.1.dense.bias", model=model)
    assert model.layers[1].dense.bias[...].tolist() == [7] * 4
    assert snapshot(model.layers[0]) == others

    module, variables = pair(nn.Dense(4))
    assert (
        loaded((module, variables), "bias", variables=variables)["variables"]["params"]["bias"].tolist()
        == [7] * 4
    )
    wrapper = Wrapper(module, variables["params"])
    loaded(wrapper, "bias", model=wrapper)
    assert wrapper.params["bias"].tolist() == [7] * 4


def test_what_is_owned():
    model = build(Noisy)
    assert all(map(runtime.owns, (model, model.__call__, (Net(), {}), jax.jit(abs), nnx.jit(lambda x: x))))
    assert not any(map(runtime.owns, (abs, lambda x: x, (1, 2), X)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Net, "holds no weights"),
        (lambda: (Net(), 3), "not int"),
        (lambda: nnx.eval_shape(lambda: Noisy(nnx.Rngs(0))), "a shape but no value"),
        (nnx.Module, "has no `__call__`"),
    ],
)
def test_unusable_models_are_refused(make, message):
    with pytest.raises(XcheckError, match=message):
        runtime.side(make())
