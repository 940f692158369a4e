"""The rules for attention and recurrent layers, with each side in another framework."""

import flax.linen as linen
import jax
import keras
import numpy as np
import pytest
import torch
from flax import nnx
from onnx import TensorProto, helper, numpy_helper, save
from torch import nn

from attention_models import HEADS, TIME, WIDTH, X, causal, findings


def causes(reference, port, *inputs):
    found = findings(reference, port, *inputs)
    assert all(one.confirmed for one in found), found
    return {one.cause: one for one in found}


class Both(keras.Model):
    def __init__(self, **options):
        super().__init__()
        self.attention, self.options = keras.layers.MultiHeadAttention(HEADS, WIDTH // HEADS), options

    def call(self, x, real):
        return self.attention(x, x, attention_mask=real[:, None, :], **self.options)


@pytest.mark.parametrize("scores", [False, True])
def test_keras_attention(scores):
    class Model(Both):
        def call(self, x, real):
            y = super().call(x, real)
            return y[0] if scores else y

    found = causes({"keep": causal, "scale": 1.0, "fused": True}, Model(return_attention_scores=scores))
    assert found.keys() == {"attention-scale", "attention-mask"}
    assert "use_causal_mask=True" in found["attention-mask"].fix
    assert found["attention-scale"].summary.endswith("by 1/sqrt(8), and the reference by 1")


class Grouped(nnx.Module):
    def __init__(self):
        layers = (
            nnx.Linear(WIDTH, width, rngs=nnx.Rngs(0)) for width in (WIDTH, WIDTH // 2, WIDTH // 2, WIDTH)
        )
        self.query, self.key, self.value, self.out = layers

    def __call__(self, x, real):
        q, k, v = (f(x).reshape(len(x), TIME, -1, WIDTH // HEADS) for f in (self.query, self.key, self.value))
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(3, 0))
        return self.out(y.reshape(x.shape))


@pytest.mark.parametrize("fused", [False, True])
def test_jax_attention_with_shared_keys(fused):
    found = causes(Grouped(), {"shared": 2, "keep": causal, "fused": fused})
    assert found.keys() == {"attention-mask"}
    assert "causal window of 4 keys" in found["attention-mask"].summary


def onnx_file(path, nodes, x, **weights):
    declared = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", x.shape), ("y", None))
    ]
    draw = np.random.default_rng(0).standard_normal
    tensors = [
        numpy_helper.from_array(0.3 * draw(shape, np.float32), name) for name, shape in weights.items()
    ]
    graph = helper.make_graph(nodes, "model", declared[:1], declared[1:], tensors)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11), path)
    return path


def test_onnx_attention(tmp_path):
    def model(name, **attributes):
        nodes = [helper.make_node("MatMul", ["x", f"w{part}"], [part]) for part in "qkv"]
        nodes.append(
            helper.make_node("Attention", list("qkv"), ["y"], q_num_heads=4, kv_num_heads=4, **attributes)
        )
        return onnx_file(tmp_path / name, nodes, X, **{f"w{part}": (WIDTH, WIDTH) for part in "qkv"})

    found = causes(model("a.onnx", is_causal=1), model("b.onnx", scale=0.1), X)
    assert {cause: one.fix for cause, one in found.items()} == {
        "attention-mask": "make it causal: is_causal=1",
        "attention-scale": "scale=0.3535534 on the Attention node",
    }


def test_softmax_that_jax_writes_out():
    found = causes(lambda x: torch.log_softmax(x, 1), lambda x: jax.nn.log_softmax(x), X)
    assert found["softmax-axis"].fix == "jax.nn.log_softmax(x, axis=1)"


SEQUENCE = X[:2, :4, :5]


class Last(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.rnn = layer(5, 6, batch_first=True, **options)
        self.eval()

    def forward(self, x):
        return self.rnn(x)[0]


def keras_model(*layers):
    return keras.Sequential([keras.Input(SEQUENCE.shape[1:]), *layers])


def test_keras_reset_before_against_a_stack():
    reference = keras_model(
        *(keras.layers.GRU(6, reset_after=False, return_sequences=True) for _ in range(2))
    )
    found = causes(reference, Last(nn.GRU, num_layers=2), SEQUENCE)
    assert "reset gate after the recurrent product" in found["rnn-convention"].summary


def test_onnx_gru_resets_first(tmp_path):
    def model(name, **attributes):
        node = helper.make_node("GRU", ["x", "W", "R", "B"], ["y"], hidden_size=6, **attributes)
        return onnx_file(tmp_path / name, [node], SEQUENCE, W=(1, 18, 5), R=(1, 18, 6), B=(1, 36))

    found = causes(model("a.onnx", linear_before_reset=1), model("b.onnx"), SEQUENCE)
    assert found["rnn-convention"].fix.startswith("linear_before_reset=1")


def test_linen_gru_against_keras():
    model = linen.RNN(linen.GRUCell(6))
    port = keras_model(keras.layers.GRU(6, reset_after=False, return_sequences=True))
    found = findings(port, (model, model.init(jax.random.key(0), SEQUENCE)), SEQUENCE)
    assert "rnn-convention" in {one.cause for one in found}, found
