"""From a segment that differs to the few ops that are to blame, and to the regions worth fitting."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from xcheck.engine.alignment import Alignment
from xcheck.engine.graph import Graph
from xcheck.engine.judge import Outcome
from xcheck.engine.layout import Layout
from xcheck.engine.links import MATCH, Link
from xcheck.engine.measure import FAINT, is_broken
from xcheck.engine.pair import Pair
from xcheck.engine.probes import REAL
from xcheck.engine.segments import Cutter, Segment
from xcheck.engine.settling import Judged
from xcheck.engine.trials import Request, Trials
from xcheck.tape.data import Array

_RESIZING = ("conv", "pool", "resize")
_TIGHTEST = 3e-7
_REACH = 3
_MOST_VALUES = 1 << 22


def refine(pair: Pair, segment: Segment, outcome: Outcome) -> list[Segment]:
    """Parts of the segment that hold its first fault, the narrowest first and the segment last."""
    reference, port = pair.reference.graph, pair.port.graph
    if outcome.is_gradient or outcome.clearest.changes_weights or not segment.port or not segment.reference:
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
    taken = {link.port for link in judged.cutter.links}
    found: dict[Link, list[Link]] = {}
    for segment, outcome in judged.failing().items():
        is_long = (
            any(at in anchors for at in segment.port) and sum(map(port.graph.computes, segment.port)) > 2
        )
        if is_long and outcome.probe is REAL and not outcome.is_gradient:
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
        return not graph.any_kernel(other.reference)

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


def first_astray(pair: Pair, region: Segment) -> int | None:
    """The port's first op after the last values that occur anywhere in the reference's part.

    It locates a fault where the sides share no whole tensor, as when one stacks what the other loops over.
    """
    trials, runs = Trials(pair, region), (pair.reference, pair.port)
    inside = [run.graph.made_by(nodes) for run, nodes in zip(runs, region.nodes, strict=True)]
    asked = trials.replays(Request(), trials.inputs(REAL))
    theirs, ours = (
        r.replay(replace(a, outputs=tuple(t))).values for r, a, t in zip(runs, asked, inside, strict=True)
    )
    if not theirs or sum(value.size for value in theirs) > _MOST_VALUES:
        return None
    known = np.sort(np.concatenate([value.reshape(-1) for value in theirs]))

    def share(values: Array) -> float:
        slack = _TIGHTEST * abs(values)
        return float(np.mean(np.searchsorted(known, values - slack) < np.searchsorted(known, values + slack)))

    samples = {
        t: value[value != 0][:: 1 + value.size // 64] for t, value in zip(inside[1], ours, strict=False)
    }
    graph = pair.port.graph
    right = {t for t, x in samples.items() if x.size > 3 and share(x) == 1 and share(x * 1.001) < 0.5}
    right = {tensor for tensor in right if graph.computes(graph.producer[tensor])} - {region.output.port}
    cone = graph.cone([region.output.port], {*right, *(link.port for link in region.inputs)})
    return next((at for at in graph.after(right, cone.nodes) if graph.computes(at)), None)


def first_broken(pair: Pair, segment: Segment, side: int) -> int | None:
    """The node from which the float32 values of one side stay NaN or infinite."""
    run, trials = (pair.reference, pair.port)[side], Trials(pair, segment)
    tensors = run.graph.made_by(segment.nodes[side])
    asked = replace(trials.replays(Request(wide=False), trials.inputs(REAL))[side], outputs=tuple(tensors))
    broken = {t for t, value in zip(tensors, run.replay(asked).values, strict=False) if is_broken(value)}
    node, sources = None, [segment.ends[side]]
    while earlier := sorted(broken.intersection(sources)):
        node = run.graph.producer[earlier[0]]
        sources = list(run.graph.nodes[node].inputs)
    return node


def first_resized(pair: Pair, segment: Segment) -> Link | None:
    """The first convolution, pool or resize whose result has another size on the port."""
    reference, port = pair.reference.graph, pair.port.graph
    orders = [
        link.layout.order for link in segment.inputs if len(link.layout.order) == len(link.layout.port) > 2
    ]
    for order in dict.fromkeys(orders):
        results = (
            _resizing(reference, segment.reference, len(order)),
            _resizing(port, segment.port, len(order)),
        )
        for theirs, ours in zip(*results, strict=False):
            layout, shape = Layout.transposing(reference.values[theirs].shape, order), port.values[ours].shape
            # Kernels that one side fuses differ in their channels alone.
            is_alike = (
                _kernel_size(reference, theirs) == _kernel_size(port, ours) and layout.port[0] == shape[0]
            )
            if is_alike and reference.values[theirs].size != port.values[ours].size:
                return Link(theirs, ours, layout, "forced")
    return None


def _kernel_size(graph: Graph, tensor: int) -> int:
    """Of the convolution, pool or resize that led to a tensor; 0 if it has none."""
    while (node := graph.nodes[graph.producer[tensor]]).kind not in _RESIZING:
        tensor = next(source for source in node.inputs if source in graph.signals)
    return max(
        (graph.values[t].size for t in node.inputs if t in graph.weighted and t not in graph.data), default=0
    )


def _resizing(graph: Graph, nodes: tuple[int, ...], rank: int) -> Iterator[int]:
    """Each result in the given rank: Keras computes a 1-D op as a 2-D one, and squeezes the result."""
    for at in nodes:
        if graph.nodes[at].kind in _RESIZING and graph.computes(at):
            result = graph.shifted(at)[-1]
            forms = (
                result,
                *takewhile(lambda tensor: graph.viewed(tensor) is not None, graph.successors(result)),
            )
            yield from [tensor for tensor in forms if graph.values[tensor].ndim == rank][:1]
