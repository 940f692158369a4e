"""Both sides load the checkpoint themselves: compare logits, and gradients for the readings."""

from functools import cache

import data
import jax
import numpy as np
import reference
import tensorflow as tf

COTANGENT = np.random.default_rng(1).standard_normal((3, 5), dtype=np.float32)


@cache
def expected():
    model, variables = reference.build()
    output, pull = jax.vjp(lambda readings: model.apply(variables, readings), *data.inputs())
    return np.asarray(output), np.asarray(pull(COTANGENT)[0])


def observe(port):
    output, gradient = expected()
    model, readings = port.build(), tf.constant(*data.inputs())
    with tf.GradientTape() as tape:
        tape.watch(readings)
        actual = model(readings)
    got = tape.gradient(actual, readings, tf.constant(COTANGENT))
    return {"output": (output, actual.numpy()), "gradient/readings": (gradient, got.numpy())}
