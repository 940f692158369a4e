"""Move the linen parameters into the port by hand, then compare logits and gradients."""

from functools import cache

import data
import jax
import numpy as np
import reference
import torch

COTANGENT = np.random.default_rng(1).standard_normal((2, 7), dtype=np.float32)


def convert(variables):
    p = jax.tree.map(np.asarray, variables["params"])
    local = p["local"]
    converted = {"stage1.gamma": local["layer_scale"].reshape(1, -1, 1, 1)}
    layers = {"stem.conv": p["patches"], "stem.norm": p["patches_ln"], "norm": p["final_ln"]}
    layers |= {"downsample.norm": p["merge_ln"], "downsample.reduction": p["merge"], "head": p["classifier"]}
    layers |= {"stage1.conv_dw": local["spatial"], "stage1.norm": local["ln"]}
    for index, name in [(0, "widen"), (2, "narrow")]:
        layers[f"stage1.mlp.{index}"] = local[name] | {"kernel": local[name]["kernel"][None, None]}
    for i in range(2):
        block = p[f"windows_{i}"]
        converted[f"stage2.{i}.attn.bias_table"] = block["offsets"]
        qkv = [block[name] for name in ("query", "key", "value")]
        parts = {"norm1": block["ln_attn"], "norm2": block["ln_mlp"], "fc1": block["mlp_in"]}
        parts["fc2"] = block["mlp_out"]
        parts["attn.proj"] = block["out"] | {"kernel": block["out"]["kernel"].reshape(16, 16)}
        parts["attn.qkv"] = {
            "kernel": np.hstack([layer["kernel"].reshape(16, 16) for layer in qkv]),
            "bias": np.hstack([layer["bias"].ravel() for layer in qkv]),
        }
        layers |= {f"stage2.{i}.{name}": layer for name, layer in parts.items()}
    for name, layer in layers.items():
        for leaf, array in layer.items():
            moved = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
            converted[f"{name}.{'bias' if leaf == 'bias' else 'weight'}"] = moved
    return converted


@cache
def expected():
    model, variables = reference.build()
    output, pull = jax.vjp(jax.jit(lambda v: model.apply(v, *data.inputs())), variables)
    return convert(variables), np.asarray(output), convert(pull(COTANGENT)[0])


def observe(port):
    weights, output, gradients = expected()
    model = port.build()
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    actual = model(torch.tensor(data.inputs()[0].transpose(0, 3, 1, 2)))
    actual.backward(torch.tensor(COTANGENT))
    return {"output": (output, actual.detach().numpy())} | {
        f"gradient/{name}": (gradients[name], p.grad.numpy()) for name, p in model.named_parameters()
    }
