"""Settling an ambiguous pairing by value: which option makes a failing segment agree?"""

from collections.abc import Mapping

from xcheck.engine.links import MATCH
from xcheck.engine.measure import relative
from xcheck.engine.probes import REAL
from xcheck.engine.segments import Segment
from xcheck.engine.settling import Judged
from xcheck.tape.data import Array
from xcheck.tape.protocol import Replay
from xcheck.weights.pairing import Choice, Pairing

_KERNELS_BACK = 2


def better_picks(judged: Judged, pairing: Pairing) -> dict[str, int] | None:
    """The picks, with one choice changed so that the first segment that it can repair agrees."""
    tried = set()
    for segment, outcome in judged.failing().items():
        if outcome.is_gradient or outcome.probe is not REAL:
            continue
        region = segment
        for _ in range(_KERNELS_BACK + 1):
            for choice in pairing.choices:
                key = choice.kind, len(region.port)
                if choice.node in region.port and choice.key not in pairing.picks and key not in tried:
                    tried.add(key)
                    if (option := _best(judged, pairing, region, choice)) is not None:
                        return {**pairing.picks, choice.key: option, choice.kind: option} | _settled(
                            pairing, choice
                        )
            region = _back_to_kernels(judged, region)
    return None


def _settled(pairing: Pairing, choice: Choice) -> dict[str, int]:
    """Earlier blocks were right as they were, so the new default is only for later ones."""
    earlier = (other for other in pairing.choices if other.kind == choice.kind and other.node < choice.node)
    return {other.key: pairing.picks.get(other.key, pairing.picks.get(other.kind, 0)) for other in earlier}


def _back_to_kernels(judged: Judged, region: Segment) -> Segment:
    graph, dropped = judged.pair.port.graph, set(region.dropped)
    pending = list(region.inputs)
    while pending and len(dropped) < len(region.dropped) + 32:
        link = pending.pop(0)
        if link not in dropped and (maker := judged.made_by.get(link)):
            dropped |= {link, *maker.dropped}
            pending += [] if any(graph.has_kernel(graph.nodes[at]) for at in maker.port) else maker.inputs
    return judged.cutter.cut(region.output, dropped)


def _best(judged: Judged, pairing: Pairing, region: Segment, choice: Choice) -> int | None:
    reference, port = judged.pair.reference, judged.pair.port
    names = {name for name in port.graph.weights_of(region.port) if name in port.given}
    inputs = {
        link.port: link.layout.to_port(reference.graph.values[link.reference]) for link in region.inputs
    }

    def error(weights: Mapping[str, Array]) -> float:
        feeds = inputs | {port.graph.tape.weights[name]: value for name, value in weights.items()}
        found = port.replay(Replay(region.port, feeds, (region.output.port,))).values
        expected = reference.graph.values[region.output.reference]
        return relative(expected, region.output.layout.to_reference(found[0])) if found else 1.0

    errors = {}
    for option in range(choice.options if names else 0):
        other = Pairing(pairing.reference, pairing.port, pairing.rules, {**pairing.picks, choice.key: option})
        errors[option] = error(
            {n: other.map.value(n, reference.weight) for n in names if n in other.map.targets}
        )
    best = min(errors, key=errors.__getitem__, default=None)
    return best if best is not None and errors[best] < min(MATCH, error({}) / 10) else None
