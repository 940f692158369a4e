"""Move the NNX state into the port by hand, then compare the three outputs and the gradients."""

from functools import cache

import data
import jax
import numpy as np
import reference
import tensorflow as tf
from flax import nnx

RNG = np.random.default_rng(1)
SHAPES = {"click": (5,), "watch": (5,), "query": (5, 8)}
COTANGENTS = {name: RNG.standard_normal(shape, dtype=np.float32) for name, shape in SHAPES.items()}


def counterparts(model, state):
    """Each weight of the port, with its part of a tree shaped like the reference's state."""
    tree = jax.tree.map(np.asarray, nnx.to_pure_dict(state))
    bottom = tree["bottom"]["layers"]
    layers = [(model.user_table, tree["users"]), (model.item_table, tree["items"])]
    layers += [(model.encoder.dense, bottom[0]), (model.encoder.norm, bottom[1])]
    layers += [(model.attention.project, tree["relevance"])]
    for i, expert in enumerate(model.experts):
        layers.append((expert, {leaf: array[i] for leaf, array in tree["experts"].items()}))
    for task in (model.click, model.watch):
        layers += [(task.gate, tree["gates"][task.name]), (task.tower, tree["towers"][task.name])]
    leaves = {"embeddings": "embedding", "gamma": "scale", "beta": "bias"}
    leaves |= {"moving_mean": "mean", "moving_variance": "var"}
    return [(w, source[leaves.get(w.name, w.name)]) for layer, source in layers for w in layer.weights]


@cache
def expected():
    graph, state = nnx.split(reference.build())
    outputs, pull = jax.vjp(lambda state: nnx.merge(graph, state)(*data.inputs()), state)
    return state, outputs, pull(COTANGENTS)[0]


def observe(port):
    state, outputs, gradients = expected()
    model = port.build()
    for weight, array in counterparts(model, state):
        weight.assign(array)
    with tf.GradientTape() as tape:
        actual = model(*data.inputs())
        scalar = sum(tf.reduce_sum(actual[name] * COTANGENTS[name]) for name in SHAPES)
    seen = {f"output/{name}": (outputs[name], actual[name].numpy()) for name in SHAPES}
    trained = [(weight, array) for weight, array in counterparts(model, gradients) if weight.trainable]
    got = tape.gradient(scalar, [weight for weight, _ in trained])
    for index, (_, array) in enumerate(trained):
        seen[f"gradient/{index}"] = array, tf.convert_to_tensor(got[index]).numpy()
    return seen
