"""What the fits share: telling regions apart, following views, rounding numbers and wording a fix."""

from collections.abc import Callable, Iterable

import numpy as np

from xcheck.causes.evidence import Evidence, View
from xcheck.engine.graph import Graph
from xcheck.engine.segments import Cutter
from xcheck.ops.base import ChannelAxis, Op, Value
from xcheck.spec.program import Inexpressible, wording
from xcheck.tape.data import Array, Shape, is_float
from xcheck.tape.protocol import Replay

ARITHMETIC = frozenset({"move", "cast", "detach", "add", "sub", "mul", "div", "neg"})
ELEMENTWISE = ARITHMETIC | {"root", "other", "opaque"}
CLOSE = 1e-7
"""The relative error within which a fitted number may be rounded."""
NEAR = 1e-4
"""A setting this close on a part of the tensor is worth trying on the whole."""


def has_only(seen: Evidence, kinds: frozenset[str]) -> bool:
    """Whether both sides turn the same floats into floats by these kinds of op, and draw nothing."""
    tensors = (*seen.inputs, recorded(seen.reference), recorded(seen.port))
    if not (seen.inputs and seen.region.is_closed and all(is_float(x) and x.size for x in tensors)):
        return False
    return all(
        node.kind in kinds or (node.kind != "random" and view.graph.data.isdisjoint(node.inputs))
        for view in seen.sides
        for node in view.nodes.values()
    )


def from_first_input(seen: Evidence) -> Evidence:
    """The region from its first input alone, if the others are only made of that.

    Where both sides write a formula out, some of its inner tensors agree, and are taken for inputs.
    """
    first, output = seen.region.inputs[:1], seen.region.output
    if len(seen.inputs) < 2:
        return seen
    region = Cutter(seen.reference.graph, seen.port.graph, first).cut(output)
    for view, nodes in zip(seen.sides, (region.reference, region.port), strict=True):
        graph = view.graph
        sources = graph.data.intersection(graph.reads(nodes))
        if sources != {view.inputs[0]} or graph.any_kernel(nodes):
            return seen
    return Evidence(seen.pair, region, seen.outcome)


def recorded(view: View) -> Array:
    """The side's output on the tape, in its own layout."""
    return view.graph.values[view.result]


def noise(shape: Shape) -> Array:
    """An input without the zeros and ties of real ones."""
    return np.random.default_rng(4).standard_normal(shape)


def moved(view: View, at: int, tensor: int, value: Array) -> Array | None:
    """What a node makes of another value of one operand."""
    result = view.run.replay(Replay((at,), {tensor: value}, view.graph.nodes[at].outputs[:1], wide=True))
    return result.values[0] if result.values else None


def places(view: View, tensor: int, start: int | None = None) -> Array | None:
    """The flat place in the region's input from which each element comes; None if nothing was reordered.

    Cuts are never made at views, so a region may transpose its input before the formula starts.
    """
    graph, start = view.graph, view.inputs[0] if start is None else start
    size, views, shape = graph.values[start].size, [], graph.values[tensor].shape
    while tensor != start and (at := graph.producer.get(tensor)) in view.nodes:
        sources = [t for t in graph.nodes[at].inputs if t in graph.data and graph.values[t].size == size]
        if not sources:
            break
        if graph.nodes[at].kind == "move" and graph.viewed(tensor) is not None:
            views.append((at, sources[0]))
        tensor = sources[0]
    if not views:
        return None
    index = plain = np.arange(size, dtype=np.float64)
    for at, source in reversed(views):
        found = moved(view, at, source, index.reshape(graph.values[source].shape))
        if found is None or found.size != size:
            return None
        index = found
    return None if np.array_equal(index.ravel(), plain) else index.astype(np.intp).reshape(shape)


def arranged(x: Array, index: Array | None, shape: Shape) -> Array:
    return x.reshape(shape) if index is None else x.take(index, mode="clip")


def shortest(value: float, is_right: Callable[[float], bool]) -> float:
    """The value in as few digits as will do."""
    tries = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next(filter(is_right, tries), value)


def number(value: float) -> str:
    return f"{value:.8g}".replace("e-0", "e-")


def neighbours(graph: Graph, tensor: int, *, forward: bool) -> Iterable[int]:
    """The nodes that read this tensor, or the one that made it, past views and biases."""
    found = graph.readers.get(tensor, []) if forward else [graph.producer.get(tensor)]
    for at in (at for at in found if at is not None):
        node = graph.nodes[at]
        sources = [t for t in node.inputs if t in graph.data]
        if node.kind in ("move", "cast", "add") and len(sources) == 1:
            yield from neighbours(graph, node.outputs[0] if forward else sources[0], forward=forward)
        else:
            yield at


def port_channels(seen: Evidence) -> ChannelAxis:
    return 1 if seen.port.framework in ("torch", "onnx") else -1


def code(seen: Evidence, op: Op, shape: Shape) -> str | None:
    """The op in the port's framework, if that takes one line."""
    try:
        text = wording(seen.port.framework, op, Value(shape))
    except Inexpressible:
        return None
    return None if "\n" in text else text
