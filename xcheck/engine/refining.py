"""From a segment that differs to the few ops that are to blame, and to the regions worth fitting."""

import math
from collections.abc import Iterator
from dataclasses import replace

from xcheck.engine.alignment import Alignment
from xcheck.engine.graph import Graph
from xcheck.engine.judge import Outcome
from xcheck.engine.layout import Layout
from xcheck.engine.links import MATCH, Link
from xcheck.engine.pair import Pair
from xcheck.engine.probes import REAL
from xcheck.engine.segments import Cutter, Segment
from xcheck.engine.settling import Judged
from xcheck.engine.trials import Request, Trials

_RESIZING = ("conv", "pool", "resize")
_TIGHTEST = 3e-7
_REACH = 3


def refine(pair: Pair, segment: Segment, outcome: Outcome) -> list[Segment]:
    """Parts of the segment that hold its first fault, the narrowest first and the segment last."""
    reference, port = pair.reference.graph, pair.port.graph
    if outcome.is_gradient or outcome.probe.weight_scale != 1 or not segment.port or not segment.reference:
        return [segment]
    trials = Trials(pair, segment)
    probe = outcome.probe if outcome.state == "differs" else REAL
    inputs, inside = trials.inputs(probe), reference.made_by(segment.reference)
    wide = outcome.state == "differs"
    asked = replace(trials.replays(Request(probe, wide), inputs)[0], outputs=tuple(inside))
    expected = dict(zip(inside, pair.reference.replay(asked).values, strict=False))
    expected |= {link.reference: value for link, value in zip(segment.inputs, inputs, strict=True)}
    if segment.output.reference not in expected:
        return [segment]
    tolerance = min(max(outcome.error / 20, _TIGHTEST), MATCH)
    alignment = Alignment(reference, expected, pair.port, segment.inputs, tolerance, wide=wide)
    alignment.advance(segment.port)
    if segment.output.port in alignment.by_port or segment.output.reference in alignment.by_reference:
        chain = [replace(segment.output, how="forced")]
    else:
        chain = alignment.narrow(replace(segment.output, how="forced"))
    fine, coarse = Cutter(reference, port, alignment.links), Cutter(reference, port, segment.inputs)
    if resized := first_resized(pair, fine.cut(chain[-1])):
        chain.append(resized)
    regions = [cutter.cut(link) for link in reversed(chain) for cutter in (fine, coarse)]
    distinct = {(region.reference, region.port): region for region in [*regions, segment]}
    return list(distinct.values())


def surroundings(judged: Judged, segment: Segment) -> Iterator[Segment]:
    """The segment with its neighbours, for a formula that the cuts have split."""
    graph = judged.pair.reference.graph

    def is_formula(other: Segment) -> bool:
        return not any(graph.has_kernel(graph.nodes[at]) for at in other.reference)

    longer = segment
    for _ in range(_REACH + 1):
        if longer is not segment:
            yield longer
        earlier = longer
        for link in longer.inputs:
            maker = judged.made_by.get(link)
            if maker and link.how == "matched" and is_formula(maker):
                earlier = judged.joined(maker, earlier)
        if earlier is not longer:
            yield earlier
        readers = judged.readers.get(longer.output, [])
        if len(readers) != 1 or longer.output.how == "declared" or not is_formula(readers[0]):
            return
        longer = judged.joined(longer, readers[0])


def first_resized(pair: Pair, segment: Segment) -> Link | None:
    """The first convolution, pool or resize whose result has another size on the port."""
    reference, port = pair.reference.graph, pair.port.graph
    images = [link.layout for link in segment.inputs if len(link.layout.order) == len(link.layout.port) > 2]
    for theirs, ours in zip(
        _resizing(reference, segment.reference), _resizing(port, segment.port), strict=False
    ):
        expected, actual = reference.values[theirs].shape, port.values[ours].shape
        for layout in images:
            if len(expected) == len(actual) == len(layout.order) and math.prod(expected) != math.prod(actual):
                return Link(theirs, ours, Layout.transposing(expected, layout.order), "forced")
    return None


def _resizing(graph: Graph, nodes: tuple[int, ...]) -> list[int]:
    """Each such op's result, after any bias and crop that follow it."""
    found = []
    for at in nodes:
        if graph.nodes[at].kind in _RESIZING and graph.computes(at):
            tensor = graph.nodes[at].outputs[0]
            while len(readers := graph.readers.get(tensor, ())) == 1 and readers[0] in nodes:
                node = graph.nodes[readers[0]]
                is_alone = len(graph.signals.intersection(node.inputs)) == 1
                if node.kind != "add" or not is_alone:
                    break
                tensor = node.outputs[0]
            found.append(tensor)
    return found
