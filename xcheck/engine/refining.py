"""From a segment that differs to the few ops that are to blame, and to the regions worth fitting."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from xcheck.engine.alignment import Alignment
from xcheck.engine.graph import Graph
from xcheck.engine.judge import Outcome
from xcheck.engine.layout import Layout
from xcheck.engine.links import MATCH, Link
from xcheck.engine.measure import FAINT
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
    if outcome.is_gradient or outcome.clearest.weight_scale != 1 or not segment.port or not segment.reference:
        return [segment]
    trials = Trials(pair, segment)
    probe = outcome.clearest
    inputs, inside = trials.inputs(probe), reference.made_by(segment.reference)
    wide = outcome.state == "differs"
    asked = replace(trials.replays(Request(probe, wide), inputs)[0], outputs=tuple(inside))
    expected = dict(zip(inside, pair.reference.replay(asked).values, strict=False))
    expected |= {link.reference: value for link, value in zip(segment.inputs, inputs, strict=True)}
    if segment.output.reference not in expected:
        return [segment]
    tolerance = min(max(max(outcome.peak, outcome.error) / 20, _TIGHTEST), MATCH)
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


def inner_links(judged: Judged, anchors: Mapping[int, Sequence[int]]) -> dict[Link, list[Link]]:
    """More cuts for long segments that fail, by their outputs.

    The sides can come close again by themselves, as after a norm, with several faults before that.
    """
    reference, port = judged.pair.reference.graph, judged.pair.port
    taken, found = {link.port for link in judged.cutter.links}, {}
    for segment, outcome in judged.failing().items():
        is_long = (
            any(at in anchors for at in segment.port) and sum(map(port.graph.computes, segment.port)) > 2
        )
        if is_long and segment.output.how != "forced" and outcome.probe is REAL and not outcome.is_gradient:
            tensors = [*reference.made_by(segment.reference), *(link.reference for link in segment.inputs)]
            tolerance = min(max(outcome.error / 20, FAINT), MATCH)
            alignment = Alignment(
                reference, {t: reference.values[t] for t in tensors}, port, segment.inputs, tolerance
            )
            alignment.sweep([segment.output.port], anchors)
            fresh = [
                k for k in alignment.links if k.port not in taken and k.reference != segment.output.reference
            ]
            taken |= {link.port for link in fresh}
            found |= {segment.output: fresh} if fresh else {}
    return found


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
    return [graph.shifted(at)[-1] for at in nodes if graph.nodes[at].kind in _RESIZING and graph.computes(at)]
