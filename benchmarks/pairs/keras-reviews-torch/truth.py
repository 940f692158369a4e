"""Each side loads the checkpoint itself; compare logits and the embedding table's gradient."""

from functools import cache

import data
import numpy as np
import reference
import tensorflow as tf
import torch

COTANGENT = np.random.default_rng(1).standard_normal((3, 5), dtype=np.float32)


@cache
def expected():
    model = reference.build()
    with tf.GradientTape() as tape:
        logits = model(tf.constant(data.inputs()[0]))
    gradient = tape.gradient(logits, model.get_layer("tokens").embeddings, tf.constant(COTANGENT))
    return logits.numpy(), tf.convert_to_tensor(gradient).numpy()


def observe(port):
    logits, gradient = expected()
    model = port.build()
    actual = model(torch.tensor(data.inputs()[0]))
    actual.backward(torch.tensor(COTANGENT))
    return {
        "output": (logits, actual.detach().numpy()),
        "gradient/embedding.weight": (gradient, model.embedding.weight.grad.numpy()),
    }
