"""Both sides load the checkpoint themselves: compare images, and gradients for the latent vectors."""

from functools import cache

import data
import jax
import numpy as np
import reference
import torch

COTANGENT = np.random.default_rng(1).standard_normal((2, 32, 48, 3), dtype=np.float32)


@cache
def expected():
    noise, labels = map(torch.tensor, data.inputs())
    output = reference.build()(noise.requires_grad_(), labels).permute(0, 2, 3, 1)
    output.backward(torch.tensor(COTANGENT))
    return output.detach().numpy(), noise.grad.numpy()


def observe(port):
    (output, gradient), (noise, labels) = expected(), data.inputs()
    model, variables = port.build()
    actual, pull = jax.vjp(lambda z: model.apply(variables, z, labels), noise)
    return {"output": (output, actual), "gradient/noise": (gradient, pull(COTANGENT)[0])}
