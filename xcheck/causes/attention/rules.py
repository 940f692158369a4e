"""Attention's scale and mask, and the axis of a softmax."""

import math
from itertools import permutations

import numpy as np

from xcheck.causes.attention.masks import contrast
from xcheck.causes.attention.shares import Difference
from xcheck.causes.attention.sites import Site, is_attention, scalings
from xcheck.causes.evidence import Evidence, View
from xcheck.causes.positions.rotations import explained
from xcheck.causes.registry import Diagnosis, also, cause
from xcheck.causes.surgery import CLOSE
from xcheck.engine.graph import Graph

_SCALE_ARGUMENTS = {
    "torch": "F.scaled_dot_product_attention(..., scale={})",
    "onnx": "scale={} on the Attention node",
}
_SOFTMAXES = {
    "torch": "F.{}(x, dim={})",
    "jax": "jax.nn.{}(x, axis={})",
    "tensorflow": "tf.nn.{}(x, axis={})",
}


def _differing(seen: Evidence, part: str) -> Difference | None:
    """A softmax outside attention has no attention scale or position bias to blame."""
    found = seen.once(explained).shares
    if found is None or part not in found.parts:
        return None
    if any(is_attention(view.graph, site) for view, site in zip(seen.sides, found.sites, strict=True)):
        return found
    is_masked = found.reference.hidden.any() or found.port.hidden.any()
    return found if found.parts <= ({"axis", "mask"} if is_masked else {"axis"}) else None


@cause("attention-scale")
def scaled_otherwise(seen: Evidence) -> Diagnosis | None:
    """The attention scores are multiplied by another number.

    Every framework's stock attention divides the scores by the root of one head's width. Code that is
    written out often uses the model's width, forgets the factor, or applies it twice: once to the queries,
    and once more inside a fused op. T5 does not scale at all, and Keras's `Attention` layer does not either.
    The softmax gets sharper or flatter, which typically moves the output by 0.1 to 1.

    PyTorch: `F.scaled_dot_product_attention(..., scale=s)`. JAX: `jax.nn.dot_product_attention(...,
    scale=s)`. Keras: `ops.dot_product_attention(..., scale=s)`. ONNX: the `scale` attribute. The stock
    multi-head layers have no such argument: multiply the queries by s * sqrt(head width) first.
    """
    if (found := _differing(seen, "scale")) is None:
        return None
    steps = [scalings(view.graph, site) for view, site in zip(seen.sides, found.sites, strict=True)]
    wanted, actual = (
        s.scale * math.prod(own.values()) for s, own in zip((found.reference, found.port), steps, strict=True)
    )
    site = found.sites[1]
    if math.isclose(wanted, actual * found.factor, rel_tol=10 * CLOSE):
        summary = (
            f"the port scales the attention scores by {_number(actual)}, "
            f"and the reference by {_number(wanted)}"
        )
        fix = f"scale the scores by {_number(wanted)}" + ", in one place only" * (
            len(steps[1]) + (site.logits is None) > 1
        )
        if site.logits is None and not steps[1] and seen.port.framework in _SCALE_ARGUMENTS:
            fix = _SCALE_ARGUMENTS[seen.port.framework].format(f"{wanted:.7g}")
    else:
        summary = f"the port's attention scores are {_number(1 / found.factor)} times the reference's"
        fix = f"multiply the scores by {_number(found.factor)}"
    node = max(steps[1], default=site.node if site.product is None else site.product)
    return Diagnosis(summary=summary, fix=fix, fixed_error=found.fixed_error, node=node)


def _number(scale: float) -> str:
    """As a root, if it is one; else with the fewest digits that match."""
    width = round(scale**-2)
    if 1 < width < 2**15 and math.isclose(width**-0.5, scale, rel_tol=CLOSE / 2):
        return f"1/sqrt({width})"
    texts = (f"{scale:.{digits}g}" for digits in range(1, 9))
    return next(f"{float(text):.8g}" for text in texts if math.isclose(float(text), scale, rel_tol=CLOSE / 2))


@cause("attention-mask")
def masked_otherwise(seen: Evidence) -> Diagnosis | None:
    """The queries see other keys, or the mask does not really hide them.

    A boolean True means blocked in PyTorch's `nn.MultiheadAttention` and `masked_fill`, but visible in its
    `scaled_dot_product_attention` and in JAX, Keras and ONNX. PyTorch and ONNX add a float mask to the
    scores, so a mask of ones and zeros hides nothing: it must be boolean, or 0 and minus infinity. A padding
    mask of shape (batch, time) belongs on the key axis, as `mask[:, None, None, :]`. Sliding windows differ
    by one in whether they count the query itself. Keras passes a padding mask on by itself, from
    `Embedding(mask_zero=True)`; elsewhere it must be given. The output typically moves by 0.1 to 2.

    A query that may see no key gives zeros in PyTorch's fused attention and in ONNX, the mean of the values
    in JAX and Keras, and NaN in `nn.MultiheadAttention`. No setting is shared: overwrite such rows.

    For a causal mask, pass `is_causal=True` (PyTorch, JAX), `use_causal_mask=True` (Keras) or `is_causal=1`
    (ONNX). The size of the fill value, from -1e4 to minus infinity, is no difference.
    """
    if (found := _differing(seen, "mask")) is None:
        return None
    summary, fix = contrast(found.reference, found.port, seen.port.framework)
    site = found.sites[1]
    node = _applying(seen.port, site, site.steps if found.port.kept.all() else site.tail[::-1])
    return Diagnosis(summary=summary, fix=fix, fixed_error=found.fixed_error, node=node)


@also("position-encoding")
def biased_otherwise(seen: Evidence) -> Diagnosis | None:
    """Relative-position and ALiBi biases: what is added to the scores, other than a mask."""
    if (found := _differing(seen, "bias")) is None:
        return None
    if found.port.gap is not None:
        summary = "the reference adds a position bias to the attention scores, and the port does not"
        fix = "add the reference's bias to the scaled scores"
    elif found.reference.gap is not None:
        summary = "the port adds a position bias to the attention scores, and the reference does not"
        fix = "remove the bias"
    else:
        summary = "the port adds another position bias to the attention scores than the reference"
        fix = (
            "compute the bias as the reference does: check the sign of the distance, "
            "each head's slope or row, and that it is added after the scaling"
        )
    site = found.sites[1]
    adding = tuple(at for at in site.steps[::-1] if seen.port.graph.nodes[at].kind in ("add", "sub"))
    return Diagnosis(
        summary=summary, fix=fix, fixed_error=found.fixed_error, node=_applying(seen.port, site, adding)
    )


def _applying(view: View, site: Site, nodes: tuple[int, ...]) -> int:
    """The first of these ops that combines the scores with a whole tensor; else the softmax."""
    graph = view.graph
    for at in filter(graph.computes, nodes):
        if any(t not in graph.signals and graph.values[t].size > 1 for t in graph.nodes[at].inputs):
            return at
    return site.node


def _callers_axes(graph: Graph, at: int, rank: int) -> tuple[int, ...]:
    """TensorFlow moves the axis to the end first; the user's axes are those before that."""
    node = graph.nodes[at]
    before = graph.producer.get(node.inputs[0])
    if (
        before is not None
        and graph.nodes[before].op == "Transpose"
        and graph.nodes[before].lines == node.lines
    ):
        source, moved = graph.values[graph.nodes[before].inputs[0]], graph.values[node.inputs[0]]
        orders = permutations(range(rank)) if source.ndim == rank else ()
        return next((o for o in orders if np.array_equal(source.transpose(o), moved)), tuple(range(rank)))
    return tuple(range(rank))


@cause("softmax-axis")
def normalised_otherwise(seen: Evidence) -> Diagnosis | None:
    """A softmax runs along another axis.

    JAX, TensorFlow and Keras default to the last axis. PyTorch's `softmax` without `dim` takes axis 0 of a
    tensor with 1 or 3 axes, and else axis 1. ONNX takes the last axis from opset 13 on, and before that all
    axes from 1 together. The classes of an image are axis 1 when channels come first, and -1 when they come
    last. In attention, the axis must be that of the keys. The shapes still fit, and the error is near 1.

    Name the axis: `dim=` in PyTorch, `axis=` elsewhere.
    """
    if (found := _differing(seen, "axis")) is None:
        return None
    rank, name = found.port.bias.ndim, "log_softmax" if found.port.log else "softmax"
    order = _callers_axes(seen.port.graph, found.sites[1].node, rank)
    moved = (tuple(sorted(order[axis] for axis in side.axes)) for side in (found.reference, found.port))
    wanted, actual = ((-1,) if axes == (rank - 1,) else axes for axes in moved)
    words = [f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}" for axes in (actual, wanted)]
    call = _SOFTMAXES.get(seen.port.framework) if len(wanted) == 1 else None
    return Diagnosis(
        summary=f"the port's {name.replace('_', '-')} runs along {words[0]} of its input, "
        f"and the reference's along what is {words[1]} there",
        fix=call.format(name, wanted[0]) if call else f"take it along {words[1]}",
        fixed_error=found.fixed_error,
        node=found.sites[1].node,
    )
