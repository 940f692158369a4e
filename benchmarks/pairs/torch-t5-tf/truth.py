"""Move the PyTorch weights into the port by hand, then compare logits and gradients."""

from functools import cache

import data
import numpy as np
import reference
import tensorflow as tf
import torch

COTANGENT = np.random.default_rng(1).standard_normal((2, 7, 37), dtype=np.float32)


def sources(ours, theirs):
    """Each variable of the port, with the reference's modules whose transposed weights it joins."""
    for stack, source in [(ours.enc, theirs.encoder), (ours.dec, theirs.decoder)]:
        yield stack.rel, [source.position_bias.table]
        yield stack.g, [source.final_layer_norm]
        for i, (first, *middle, last) in enumerate(source.block):
            attn, mlp = stack.attn[i], stack.mlp[i]
            yield from [
                (attn.g, [first.layer_norm]),
                (attn.qkv, [first.q, first.k, first.v]),
                (attn.o, [first.o]),
            ]
            yield from [(mlp.g, [last.layer_norm]), (mlp.wi, [last.wi_0, last.wi_1]), (mlp.wo, [last.wo])]
            for second in middle:
                cross = stack.cross[i]
                yield from [(cross.g, [second.layer_norm]), (cross.q, [second.q])]
                yield from [(cross.kv, [second.k, second.v]), (cross.o, [second.o])]


@cache
def expected():
    model = reference.build()
    output = model(*map(torch.tensor, data.inputs()))
    output.backward(torch.tensor(COTANGENT))
    return model, output.detach().numpy()


def observe(port):
    (theirs, output), ours = expected(), port.build()
    ours.emb.assign(theirs.shared.weight.detach().numpy())
    variables, gradients = [ours.emb], [theirs.shared.weight.grad.numpy()]
    for variable, modules in sources(ours, theirs):
        shape = tuple(variable.shape)
        variable.assign(torch.cat([m.weight.detach() for m in modules]).t().reshape(shape).numpy())
        variables.append(variable)
        gradients.append(torch.cat([m.weight.grad for m in modules]).t().reshape(shape).numpy())
    with tf.GradientTape() as tape:
        actual = ours(*map(tf.constant, data.inputs()))
    got = tape.gradient(actual, variables, tf.constant(COTANGENT), unconnected_gradients="zero")
    seen = {"output": (output, actual.numpy())}
    for index, gradient in enumerate(got):
        seen[f"gradient/{index}"] = gradients[index], tf.convert_to_tensor(gradient).numpy()
    return seen
