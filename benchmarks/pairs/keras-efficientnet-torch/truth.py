"""Move the Keras weights into the port by hand, then compare probabilities and gradients."""

from functools import cache

import data
import numpy as np
import reference
import tensorflow as tf
import torch

LAYERS = {"stem_conv": "stem.conv", "stem_bn": "stem.bn", "top_conv": "head_conv", "top_bn": "head_bn"}
LAYERS["predictions"] = "classifier"
PARTS = {f"{part}_{kind}": f"{part}.{kind}" for part in ("expand", "project") for kind in ("conv", "bn")}
PARTS |= {"dwconv2": "depthwise.conv", "bn": "depthwise.bn", "se_reduce": "se.fc1", "se_expand": "se.fc2"}
LAYERS |= {
    f"block{block}_{old}": f"blocks.{index}.{new}"
    for index, block in enumerate(["1a", "2a", "2b", "3a", "3b"])
    for old, new in PARTS.items()
}
LEAVES = {"kernel": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}
LEAVES |= {"moving_mean": "running_mean", "moving_variance": "running_var"}
COTANGENT = np.random.default_rng(1).standard_normal((3, 7), dtype=np.float32)


def convert(variables, values):
    converted = {}
    for variable, value in zip(variables, values, strict=True):
        layer, leaf = variable.path.split("/")
        array = value.numpy()
        axes = (2, 3, 0, 1) if "dwconv" in layer else (3, 2, 0, 1)
        converted[f"{LAYERS[layer]}.{LEAVES[leaf]}"] = array.transpose(axes) if array.ndim == 4 else array.T
    return converted


@cache
def expected():
    model = reference.build()
    with tf.GradientTape() as tape:
        output = model(*data.inputs())
        scalar = tf.reduce_sum(output * COTANGENT)
    gradients = convert(model.trainable_weights, tape.gradient(scalar, model.trainable_weights))
    return convert(model.weights, model.weights), output.numpy(), gradients


def observe(port):
    weights, output, gradients = expected()
    model = port.build()
    state = model.state_dict()
    model.load_state_dict({name: torch.tensor(a).reshape(state[name].shape) for name, a in weights.items()})
    actual = model(torch.tensor(data.inputs()[0]).permute(0, 3, 1, 2).contiguous())
    actual.backward(torch.tensor(COTANGENT))
    seen = {"output": (output, actual.detach().numpy())}
    for name, parameter in model.named_parameters():
        seen[f"gradient/{name}"] = gradients[name].reshape(parameter.shape), parameter.grad.numpy()
    return seen
