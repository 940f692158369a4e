"""Which trials a segment needs."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np

from xcheck.engine.graph import Graph
from xcheck.engine.links import Link
from xcheck.engine.measure import norm
from xcheck.engine.probes import (
    LARGE,
    NEGATED,
    REAL,
    SHRUNK,
    SMALL,
    UNEVEN,
    VARIED,
    Probe,
    any_sign,
    larger_weights,
    scaled_inputs,
)
from xcheck.engine.segments import is_affine
from xcheck.engine.trials import Trials
from xcheck.tape.data import is_float, is_inexact

_LEAST_BOUND, _MOST_BOUND = 1e-6, 6e4
"""Numbers beyond these are fills, or only guard against a division by zero or an overflow of float16."""
_MOST_POWER = 20
_AXES = ("dim", "axis", "dimension", "k", "diagonal")


def is_identical(trials: Trials) -> bool:
    """The same ops with the same arguments and weights, in the same runtime."""
    pair, segment = trials.pair, trials.segment
    theirs, ours = pair.reference.graph, pair.port.graph
    runtimes = {
        (run.about.framework, run.about.version, run.about.device) for run in (pair.reference, pair.port)
    }
    links = (*segment.inputs, segment.output)
    if len(runtimes) > 1 or len(segment.reference) != len(segment.port) or not segment.is_closed:
        return False
    if not all(link.layout.is_same for link in links):
        return False
    same = {link.reference: link.port for link in segment.inputs}
    for first, second in zip(segment.reference, segment.port, strict=True):
        a, b = theirs.nodes[first], ours.nodes[second]
        described = [(n.op, n.kind, {**n.args, "name": ""}, len(n.inputs), len(n.outputs)) for n in (a, b)]
        if not (a.complete and b.complete and described[0] == described[1]):
            return False
        for x, y in zip(a.inputs, b.inputs, strict=True):
            if x in same:
                if same[x] != y:
                    return False
            elif (
                y in same.values()
                or theirs.values[x].dtype != ours.values[y].dtype
                or not np.array_equal(theirs.values[x], ours.values[y])
            ):
                return False
        same.update(zip(a.outputs, b.outputs, strict=True))
    return same.get(segment.output.reference) == segment.output.port


def probes_for(trials: Trials) -> list[Probe]:
    pair, segment = trials.pair, trials.segment
    sides = [(pair.reference.graph, segment.reference), (pair.port.graph, segment.port)]
    if not segment.is_closed:
        return [REAL]
    is_linear = all(is_affine(*side) for side in sides)
    if pair.reference.is_stored:
        return [REAL, *(p for p in probes_to_store(trials) if p.changes_weights or not is_linear)]
    return [REAL, *_probes(trials, sides, is_linear=is_linear)]


def probes_to_store(trials: Trials) -> list[Probe]:
    """A baseline cannot know which bounds a later version will have, so it tries two more sizes."""
    side = trials.pair.reference.graph, trials.segment.reference
    probes = _probes(trials, [side], is_linear=False) if is_inexact(trials.recorded) else []
    further = [scaled_inputs(2.0**power) for power in (8, 12) if LARGE in probes]
    return list(dict.fromkeys(replace(probe, has_gradients=False) for probe in (*probes, *further)))


def _probes(
    trials: Trials, sides: Sequence[tuple[Graph, tuple[int, ...]]], *, is_linear: bool
) -> list[Probe]:
    segment, shares_weights = trials.segment, _shares_weights(trials)
    probes = [VARIED] if _can_vary_constants(trials) else []
    # Far out, a loss on probabilities clips them, each framework at its own level.
    is_bounded = any(_takes_logarithm(*side) for side in sides)
    has_roots = any(_has_kind(*side, "root", "norm", "opaque") for side in sides)
    has_kernels = shares_weights and any(graph.any_kernel(nodes) for graph, nodes in sides)
    if is_probed := bool(segment.inputs) and not is_linear:
        probes += [SMALL, *([SHRUNK] if has_kernels else [])]
    if not has_roots and (
        (is_probed and has_kernels) or (shares_weights and any(map(_bends_weights, sides)))
    ):
        probes.append(NEGATED)
    if is_bounded:
        return probes
    if is_probed:
        chance = _one_signed_by_chance(trials)
        probes += [LARGE, *(any_sign(set(segment.inputs) - chance) if chance else ())]
        probes += [UNEVEN] if any(map(_spreads_one_number, sides)) else []
    gains = [gain for side in sides for gain in _gains_needed(*side)]
    for_inputs = [gain for gain, of_weights in gains if not of_weights] if segment.inputs else []
    # `SMALL` puts every value below a floor, where a floor on each and one on their mean agree again.
    least = min([1.0, *for_inputs])
    rungs = [*_rungs(max([1.0, *for_inputs])), *([least, math.sqrt(least)] if least < 1 else [])]
    probes += [scaled_inputs(gain) for gain in dict.fromkeys(rungs) if not 1 < gain <= LARGE.scale]
    most = max((gain for gain, of_weights in gains if of_weights and shares_weights), default=1)
    return probes + [larger_weights(gain) for gain in _rungs(most)]


def _gains_needed(graph: Graph, nodes: tuple[int, ...]) -> Iterator[tuple[float, bool]]:
    """The factors for the inputs, or with True for the weights, that reach each bound in these nodes.

    The tape says where they lie: `clamp(x, -8, 8)` needs an `x` beyond 8, and `tanh(x / 50)` one beyond 50.
    """
    weighted = {graph.tape.weights[name] for name in graph.weights_of(nodes)}
    weighted.update(t for at in graph.after(weighted, nodes) for t in graph.nodes[at].outputs)
    for node in (graph.nodes[at] for at in nodes if graph.nodes[at].kind == "other"):
        varying = [t for t in node.inputs if t in graph.signals or t in weighted]
        fixed = (graph.values[t] for t in node.inputs if t not in varying)
        numbers = [x.flat[0] for x in fixed if x.size and is_float(x) and x.min() == x.max()]
        numbers += [x for name, x in node.args.items() if type(x) in (int, float) and name not in _AXES]
        bounds = [abs(float(x)) for x in numbers if _LEAST_BOUND <= abs(x) < _MOST_BOUND]
        highest = max([1.0, *bounds])
        for tensor in (t for t in varying if is_float(graph.values[t]) and graph.values[t].size):
            value, is_signal = graph.values[tensor], tensor in graph.signals
            low, high = float(value.min()), float(value.max())
            if 0 < max(-low, high) < highest:
                gain = 4 * highest * math.sqrt(value.size) / norm(value)
                yield from [(gain, False)] * is_signal
                yield from [(gain, True)] * (tensor in weighted and (not is_signal or highest > 1))
            if is_signal and bounds and min(bounds) < low and high < math.inf:
                yield min(bounds) / float(np.median(value)), False


def _rungs(gain: float) -> list[float]:
    """Powers of two. The root is for a product of two inputs, or an exponential, which would overshoot."""
    power = min(round(math.log2(gain)), _MOST_POWER)
    return [2.0**each for each in dict.fromkeys((power // 2, power)) if each]


def _bends_weights(side: tuple[Graph, tuple[int, ...]]) -> bool:
    """Whether a weight passes through a function before it meets the data."""
    graph, nodes = side
    results = (t for at in nodes if graph.nodes[at].kind == "other" for t in graph.nodes[at].outputs)
    return any(tensor in graph.weighted and tensor not in graph.data for tensor in results)


def _spreads_one_number(side: tuple[Graph, tuple[int, ...]]) -> bool:
    """Whether a statistic of a whole tensor, such as its maximum, goes on to change many elements."""
    graph, nodes = side
    return any(
        any(t in graph.signals and graph.values[t].size == 1 and t in graph.producer for t in node.inputs)
        and any(graph.values[t].size > 1 for t in node.outputs)
        for node in map(graph.nodes.__getitem__, nodes)
    )


def _shares_weights(trials: Trials, may_be_alone: Container[tuple[int, str]] = ()) -> bool:
    """Whether both sides hold the same values, so that they can change together. A table stays as it is."""
    pair, (theirs, ours) = trials.pair, trials.weights
    paired = [name for name in ours if name in pair.map.targets]
    sources = {source for name in paired for source in pair.map.sources(name)}
    alone = [
        (0, n)
        for n in theirs
        if n not in sources
        and (pair.reference.own[n].parameter or n in pair.map.origins or n in trials.constants[0])
    ]
    alone += [(1, name) for name in ours if name not in paired and pair.port.own[name].parameter]
    return all(map(pair.is_same, paired)) and sources <= set(theirs) and all(x in may_be_alone for x in alone)


def _can_vary_constants(trials: Trials) -> bool:
    """An export may leave out a zero bias. A side that trains may not."""
    pair, (theirs, ours) = trials.pair, trials.constants
    alone = {(0, name) for name in theirs if name not in pair.map.origins} | {(1, name) for name in ours}
    return bool(theirs or ours) and _shares_weights(trials, alone if pair.has_gradients else ())


def _one_signed_by_chance(trials: Trials) -> set[Link]:
    """What a layer with weights gives could have either sign, unlike what a ReLU gives."""
    graph, given = trials.pair.reference.graph, zip(trials.segment.inputs, trials.inputs(REAL), strict=True)
    return {link for link, x in given if _sums_a_layer(graph, link.reference) and not x.min() < 0 < x.max()}


def _sums_a_layer(graph: Graph, tensor: int) -> bool:
    """Whether it is the result of a layer with weights, or has one as a term, as in `dense(x) + 3`."""
    pending, seen = [tensor], set[int]()
    while pending:
        at = graph.producer.get(graph.root(pending.pop()))
        if (
            at is None
            or at in seen
            or (node := graph.nodes[at]).kind not in ("matmul", "conv", "norm", "add")
        ):
            continue
        if any(t in graph.weighted and t not in graph.data for t in node.inputs):
            return True
        seen.add(at)
        pending += node.inputs if node.kind == "add" else ()
    return False


def _takes_logarithm(graph: Graph, nodes: tuple[int, ...]) -> bool:
    words = (graph.nodes[at].op.lower() for at in nodes if graph.nodes[at].outside and graph.computes(at))
    return any(op in ("log", "log1p", "xlogy", "binary_cross_entropy") for op in words)


def _has_kind(graph: Graph, nodes: tuple[int, ...], *kinds: str) -> bool:
    return any(graph.nodes[at].kind in kinds for at in nodes)
