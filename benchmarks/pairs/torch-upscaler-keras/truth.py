"""Move the PyTorch weights into the port by hand, then compare images and gradients."""

from functools import cache

import data
import numpy as np
import reference
import tensorflow as tf
import torch

LAYERS = {"widen": "body.0", "narrow": "body.2", "gate_conv": "gate.1"}
LAYERS |= {"subpixel": "decode.0", "shuffle_act": "decode.2", "rgb": "decode.4"}
LAYERS |= {
    f"{stage}_{part}": f"encode.{outer}.{inner}"
    for outer, stage in enumerate(["stem", "down"])
    for inner, part in enumerate(["conv", "norm", "act"], start=1)
}
LEAVES = {"kernel": "weight", "gamma": "weight", "alpha": "weight", "bias": "bias", "beta": "bias"}
LEAVES |= {"g": "parametrizations.weight.original0", "v": "parametrizations.weight.original1"}
COTANGENT = np.random.default_rng(1).standard_normal((2, 24, 32, 3), dtype=np.float32)


def counterpart(variable, tensors):
    layer, leaf = variable.path.split("/")
    array = tensors[f"{LAYERS[layer]}.{LEAVES[leaf]}"].detach().numpy()
    return (array.transpose(2, 3, 1, 0) if array.ndim == 4 else array).reshape(variable.shape)


@cache
def expected():
    model = reference.build()
    output = model(torch.tensor(data.inputs()[0])).permute(0, 2, 3, 1)
    output.backward(torch.tensor(COTANGENT))
    weights = dict(model.named_parameters())
    return weights, output.detach().numpy(), {name: weight.grad for name, weight in weights.items()}


def observe(port):
    weights, output, gradients = expected()
    model = port.build()
    for variable in model.weights:
        variable.assign(counterpart(variable, weights))
    with tf.GradientTape() as tape:
        actual = model(data.inputs()[0].transpose(0, 2, 3, 1))
    found = tape.gradient(actual, model.weights, tf.constant(COTANGENT))
    seen = {"output": (output, actual.numpy())}
    for variable, gradient in zip(model.weights, found, strict=True):
        seen[f"gradient/{variable.path}"] = counterpart(variable, gradients), gradient.numpy()
    return seen
