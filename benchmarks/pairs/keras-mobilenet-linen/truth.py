"""Move the Keras weights into the port by hand, then compare logits and gradients."""

from functools import cache

import data
import jax
import numpy as np
import reference
import tensorflow as tf
from flax.traverse_util import flatten_dict, unflatten_dict

COTANGENT = np.random.default_rng(1).standard_normal((2, 8, 6, 5), dtype=np.float32)
PARTS = {"expand": "pw", "depthwise": "dw", "project": "pwl", "squeeze": "se/reduce", "excite": "se/restore"}
PARTS |= {"expand_bn": "bn1", "depthwise_bn": "bn2", "project_bn": "bn3"}
LAYERS = {f"block{i}_{old}": f"mb{i + 1}/{new}" for i in range(3) for old, new in PARTS.items()}
LAYERS |= {"stem": "conv0", "stem_bn": "bn0", "aspp": "head/proj", "aspp_bn": "head/bn"}
LAYERS |= {"context": "head/gate", "coarse_logits": "head/high_cls", "fine_logits": "head/low_cls"}
LEAVES = {"gamma": "scale", "beta": "bias", "moving_mean": "mean", "moving_variance": "var"}


def convert(variables, tensors):
    converted = {}
    for variable, tensor in zip(variables, tensors, strict=True):
        (layer, leaf), array = variable.path.split("/"), tensor.numpy()
        if layer.endswith("depthwise"):
            array = array.swapaxes(2, 3)
        elif array.shape[:2] == (1, 1):
            array = array[0, 0]
        converted[f"{LAYERS[layer]}/{LEAVES.get(leaf, leaf)}"] = array
    return unflatten_dict(converted, sep="/")


@cache
def expected():
    model = reference.build()
    trained, fixed = model.trainable_weights, model.non_trainable_weights
    with tf.GradientTape() as tape:
        output = model(*data.inputs())
    gradients = convert(trained, tape.gradient(output, trained, tf.constant(COTANGENT)))
    return convert(trained, trained), convert(fixed, fixed), output.numpy(), flatten_dict(gradients, sep="/")


def observe(port):
    params, statistics, output, gradients = expected()
    model, _ = port.build()
    actual, pull = jax.vjp(
        lambda p: model.apply({"params": p, "batch_stats": statistics}, *data.inputs()), params
    )
    got = flatten_dict(pull(COTANGENT)[0], sep="/")
    return {"output": (output, actual)} | {f"gradient/{name}": (gradients[name], got[name]) for name in got}
