"""Move the PyTorch weights into the port by hand, then compare logits and gradients."""

from functools import cache

import data
import jax.numpy as jnp
import numpy as np
import reference
import torch
from flax import nnx

SHARED = {"linear1": "mlp.up", "linear2": "mlp.down"}
PARTS = {
    "encoder": SHARED | {"self_attn": "attention", "norm1": "attention_norm", "norm2": "mlp_norm"},
    "decoder": SHARED
    | {"self_attn": "self_attention", "multihead_attn": "cross_attention"}
    | {"norm1": "self_norm", "norm2": "cross_norm", "norm3": "mlp_norm"},
}
MODULES = {"generator": "logits"} | {f"transformer.{stack}.norm": f"{stack}_norm" for stack in PARTS}
MODULES |= {
    f"transformer.{stack}.layers.{index}.{old}": f"{stack}.{index}.{new}"
    for stack, parts in PARTS.items()
    for index in range(2)
    for old, new in parts.items()
}
COTANGENT = np.random.default_rng(1).standard_normal((3, 7, 31), dtype=np.float32)


def convert(arrays):
    """The port's names and axis order; the axis of heads is not yet split."""
    converted = {
        "source_embedding.table.embedding": arrays["src_embed.weight"],
        "target_embedding.table.embedding": arrays["tgt_embed.weight"],
    }
    for old, new in MODULES.items():
        for theirs, ours in [("weight", "scale" if "norm" in new else "kernel"), ("bias", "bias")]:
            if old.endswith("attn"):
                thirds = np.split(arrays[f"{old}.in_proj_{theirs}"], 3)
                for name, third in zip(("query", "key", "value"), thirds, strict=True):
                    converted[f"{new}.{name}.{ours}"] = third.T
                converted[f"{new}.out.{ours}"] = arrays[f"{old}.out_proj.{theirs}"].T
            else:
                converted[f"{new}.{ours}"] = arrays[f"{old}.{theirs}"].T
    return converted


def named(state):
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}


@cache
def expected():
    model = reference.build()
    output = model(*map(torch.tensor, data.inputs()))
    output.backward(torch.tensor(COTANGENT))
    weights = {name: p.detach().numpy() for name, p in model.named_parameters()}
    gradients = {name: p.grad.numpy() for name, p in model.named_parameters()}
    return convert(weights), output.detach().numpy(), convert(gradients)


def project(model):
    logits = model(*map(jnp.asarray, data.inputs()))
    return jnp.sum(logits * COTANGENT), logits


def observe(port):
    weights, output, gradients = expected()
    model = port.build()
    for name, variable in named(nnx.state(model, nnx.Param)).items():
        variable[...] = jnp.asarray(weights[name].reshape(variable.shape))
    actual_gradients, actual = nnx.grad(project, has_aux=True)(model)
    seen = {"output": (output, np.asarray(actual))}
    for name, gradient in named(actual_gradients).items():
        if not name.endswith("key.bias"):  # softmax cancels it, so its gradient is only rounding noise
            seen[f"gradient/{name}"] = gradients[name].reshape(gradient.shape), np.asarray(gradient[...])
    return seen
