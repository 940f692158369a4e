"""Move the TensorFlow variables into the port by hand, then compare outputs and gradients."""

from functools import cache

import data
import jax
import numpy as np
import reference
import tensorflow as tf
from flax import nnx
from flax.traverse_util import flatten_dict

COTANGENT = np.random.default_rng(1).standard_normal((2, 14, 6), dtype=np.float32)


def convert(tensors):
    v = tf.nest.map_structure(lambda tensor: tensor.numpy(), tensors)

    def layer(conv, columns=slice(None)):
        kernel = conv["w"][..., columns]
        return {"kernel": kernel[0] if len(kernel) == 1 else kernel, "bias": conv["b"][columns]}

    units = {}
    for i, source in enumerate(v["layers"]):
        units[i] = {f"to_{name}": layer(source[name]) for name in ("skip", "residual") if name in source}
        for name, half in [("filter", slice(10)), ("gate", slice(10, None))]:
            units[i][f"{name}_conv"] = layer(source["dilated"], half)
            units[i][f"{name}_cond"] = layer(source["local"], half)
    post = {"norm": {"scale": v["norm"]["gamma"], "bias": v["norm"]["beta"]}, "project": layer(v["output"])}
    return {"front": layer(v["input"]), "units": units, "post": post}


@cache
def expected():
    model = reference.build()
    with tf.GradientTape() as tape:
        output = model(*map(tf.constant, data.inputs()))
    gradients = tape.gradient(output, model.v, tf.constant(COTANGENT))
    return convert(model.v), output.numpy(), flatten_dict(convert(gradients))


def observe(port):
    weights, output, gradients = expected()
    graph, state = nnx.split(port.build())
    nnx.replace_by_pure_dict(state, jax.tree.map(jax.numpy.asarray, weights))
    actual, pull = jax.vjp(lambda state: nnx.merge(graph, state)(*data.inputs()), state)
    got = flatten_dict(nnx.to_pure_dict(pull(COTANGENT)[0]))
    return {"output": (output, actual)} | {f"gradient/{path}": (gradients[path], got[path]) for path in got}
