"""Finding the softmaxes of a region in the tape, fused into attention or written out."""

import math
from dataclasses import dataclass

import numpy as np

from xcheck.causes.evidence import View
from xcheck.causes.surgery import Twin, Unfit, activations, is_close
from xcheck.engine.graph import Graph
from xcheck.tape.data import Array, Node

_ELEMENTWISE = ("move", "cast", "detach", "add", "sub", "mul", "div", "neg", "other")
_LONGEST_TAIL = 24


@dataclass(frozen=True)
class Site:
    node: int
    """The fused attention, the softmax, or the exponential of a softmax that is written out."""
    logits: int | None = None
    """None if the attention is fused."""
    steps: tuple[int, ...] = ()
    """The elementwise ops that lead to the logits, the last first. Some may lie before the region."""
    product: int | None = None
    """The product of queries and keys, in the region or before it."""
    tail: tuple[int, ...] = ()
    """The ops of the region that read only the logits and what is made of them."""


def sites(view: View) -> list[Site]:
    graph = view.graph
    found = [Site(at) for at in view.of_kind("attention") if not graph.has_kernel(graph.nodes[at])]
    for at in view.of_kind("softmax", "other"):
        if graph.nodes[at].kind == "softmax":
            found.append(_written(view, at, graph.nodes[at].inputs[0]))
        elif graph.nodes[at].op.lower() == "exp":
            found.append(_written(view, at, _unshifted(view, graph.nodes[at].inputs[0])))
    return found


def _unshifted(view: View, tensor: int) -> int:
    """The tensor before its maximum was subtracted."""
    graph, at = view.graph, view.graph.producer.get(tensor, -1)
    if at in view.nodes and graph.nodes[at].kind == "sub" and len(both := activations(graph, at)) == 2:
        return both[0]
    return tensor


def _written(view: View, node: int, logits: int) -> Site:
    graph = view.graph
    steps = steps_to(graph, logits)
    source = graph.producer.get(activations(graph, steps[-1])[0] if steps else logits)
    # Under `vmap`, the maximum is taken of the logits before they are transposed.
    root = graph.root(logits, view.inputs)
    tail, reached = [], {root}
    for at in graph.after([root], view.positions)[:_LONGEST_TAIL]:
        if graph.nodes[at].kind != "matmul" and reached.issuperset(activations(graph, at)):
            tail.append(at)
            reached.update(graph.nodes[at].outputs)
    product = source if source is not None and is_product(graph, source) else None
    return Site(node, logits, tuple(steps), product, tuple(tail))


def steps_to(graph: Graph, tensor: int) -> list[int]:
    """The elementwise ops on one activation that end in this tensor, the last first."""
    steps = []
    while (at := graph.producer.get(tensor)) is not None and graph.nodes[at].kind in _ELEMENTWISE:
        if len(sources := activations(graph, at)) != 1:
            break
        steps.append(at)
        tensor = sources[0]
    return steps


def is_product(graph: Graph, at: int) -> bool:
    """Whether the node contracts two activations."""
    node = graph.nodes[at]
    operands = [node.inputs[role.operand] for role in node.roles if role.name == "kernel"]
    return node.kind == "matmul" and len(operands) == 2 and graph.signals.issuperset(operands)


def is_attention(graph: Graph, site: Site) -> bool:
    """Whether the softmax is fused into attention, reads a product of activations, or feeds one."""
    if site.logits is None or site.product is not None:
        return True
    pending = list(graph.nodes[site.node].outputs)
    for tensor in pending:
        for at in graph.readers.get(tensor, ()):
            if is_product(graph, at):
                return True
            if at in site.tail or graph.nodes[at].kind in ("move", "cast"):
                pending += graph.nodes[at].outputs
    return False


def factors(twin: Twin, at: int) -> list[Array]:
    """Both operands of a product, as (shared axes, own axes, summed axes), each group merged."""
    node = twin.view.graph.nodes[at]
    roles = [role for role in node.roles if role.name == "kernel"]
    found = []
    for role, value in zip(roles, twin.read(*(node.inputs[role.operand] for role in roles)), strict=True):
        groups = [[axis for axis, known in enumerate(role.axes) if known == letter] for letter in "boi"]
        shape = [math.prod(value.shape[axis] for axis in group) for group in groups]
        found.append(value.transpose([axis for group in groups for axis in group]).reshape(shape))
    batch = max(len(value) for value in found)
    if any(batch % len(value) for value in found):
        raise Unfit
    return [np.repeat(value, batch // len(value), axis=0) for value in found]


@dataclass(frozen=True)
class Fused:
    """A fused attention's operands, seen as (..., heads, time, features)."""

    node: Node

    def operands(self, twin: Twin) -> list[Array]:
        """Queries, keys and values, with as many heads each."""
        q, k, v = (self.split(at, x) for at, x in enumerate(twin.read(*self.node.inputs[:3])))
        if q.ndim > 2 and k.ndim == v.ndim == q.ndim and q.shape[-3] % k.shape[-3] == 0:
            k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
        if q.shape[-1] != k.shape[-1] or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
            raise Unfit
        return [q, k, v]

    def split(self, operand: int, x: Array) -> Array:
        """ONNX also takes (batch, time, heads * features), with the number of heads as an attribute."""
        args = self.node.args
        heads = args.get("kv_num_heads" if operand else "q_num_heads") or args.get("num_heads")
        return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) if heads and x.ndim == 3 else x

    def merged(self, x: Array, rank: int) -> Array:
        return x if x.ndim == rank else x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)

    def shares(self, twin: Twin) -> Array:
        """The weight of each key for each query: the output when the values are the identity matrix."""
        tensor, graph = self.node.inputs[2], twin.view.graph
        if tensor in self.node.inputs[:2]:
            raise Unfit
        value = graph.values[tensor]
        shape = self.split(2, value).shape
        parts = []
        for start in range(0, shape[-2], shape[-1]):
            identity = np.broadcast_to(np.eye(shape[-2], shape[-1], k=-start), shape)
            [part] = twin.fed({tensor: self.merged(identity, value.ndim)}).read(self.node.outputs[0])
            parts.append(self.split(0, part))
        return np.concatenate(parts, axis=-1)[..., : shape[-2]]


def scalings(graph: Graph, site: Site) -> dict[int, float]:
    """The ops that multiply the scores, the queries or the keys by a number, with that number."""
    start = site.node if site.logits is None else site.product
    operands = [] if start is None else activations(graph, start)[:2]
    found = {}
    for at in [*site.steps, *(step for tensor in operands for step in steps_to(graph, tensor))]:
        node = graph.nodes[at]
        if node.kind in ("mul", "div"):
            before, after = graph.values[activations(graph, at)[0]], graph.values[node.outputs[0]]
            if before.shape == after.shape and is_close(after, before * (factor := slope(before, after))):
                found[at] = factor
    return found


def slope(x: Array, y: Array) -> float:
    """The factor that takes x closest to y; 1 if x is all zeros."""
    x, y = x.astype(np.float64).ravel(), y.astype(np.float64).ravel()
    return float(x @ y / (x @ x)) if x.any() else 1.0
