"""Unstack the NNX weights into the port by hand, then compare logits and gradients."""

from functools import cache

import data
import jax
import numpy as np
import reference
import torch
from flax import nnx

COTANGENT = np.random.default_rng(1).standard_normal((2, 9, 43), dtype=np.float32)


def convert(state):
    tree = jax.tree.map(np.asarray, nnx.to_pure_dict(state))
    converted = {
        "tok": tree["embedder"]["embedding"],
        "norm": tree["final_norm"]["scale"],
        "head": tree["unembed"]["kernel"].T,
    }
    for i in range(reference.DEPTH):
        layer = {name: array[i] for name, leaves in tree["stack"].items() for array in leaves.values()}
        q, k, v = np.split(layer["qkv"].reshape(32, -1).T, [48, 64])
        block = {"n1": layer["attn_norm"], "n2": layer["mlp_norm"], "down": layer["down"].T}
        block |= {"attn.wq": q, "attn.wk": k, "attn.wv": v, "attn.wo": layer["out"].reshape(-1, 32).T}
        block["gate_up"] = np.hstack([layer["gate"], layer["up"]]).T
        converted |= {f"blocks.{i}.{name}": array for name, array in block.items()}
    return {f"{name}.weight": array for name, array in converted.items()}


@cache
def expected():
    graph, state = nnx.split(reference.build())
    output, pull = jax.vjp(lambda state: nnx.merge(graph, state)(*data.inputs()), state)
    return convert(state), np.asarray(output), convert(pull(COTANGENT)[0])


def observe(port):
    weights, output, gradients = expected()
    model = port.build()
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    actual = model(*map(torch.tensor, data.inputs()))
    actual.backward(torch.tensor(COTANGENT))
    return {"output": (output, actual.detach().numpy())} | {
        f"gradient/{name}": (gradients[name], p.grad.numpy()) for name, p in model.named_parameters()
    }
