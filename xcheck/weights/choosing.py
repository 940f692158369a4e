"""Settling an ambiguous pairing by value: which option makes a failing segment agree?"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice, product

from xcheck.engine.links import MATCH
from xcheck.engine.measure import FAINT, relative
from xcheck.engine.probes import REAL
from xcheck.engine.segments import Segment
from xcheck.engine.settling import Judged
from xcheck.tape.data import Array
from xcheck.tape.protocol import Replay
from xcheck.weights.choices import Choice
from xcheck.weights.pairing import Pairing

_KERNELS_BACK = 2
_MOST_TRIALS = 64


def better_picks(judged: Judged, pairing: Pairing) -> dict[str, int] | None:
    """The picks, changed so that the first segment that other options can repair agrees."""
    chooser, tried = pairing.chooser, set()
    for segment, outcome in judged.failing().items():
        if outcome.is_gradient or outcome.probe is not REAL:
            continue
        region = segment
        for _ in range(_KERNELS_BACK + 1):
            choices = [choice for choice in chooser.choices if choice.node in region.port]
            # The same fault in the next block would only repeat the same trials.
            if choices and (key := (len(region.port), *(choice.kind for choice in choices))) not in tried:
                tried.add(key)
                if changes := _repair(judged, pairing, region, choices):
                    # Earlier blocks were right as they were; the same choice in later ones follows this one.
                    first = max(region.port)
                    picks = {c.key: chooser.picked(c) for c in chooser.choices if c.node <= first}
                    later = {name: option for c, option in changes.items() for name in (c.kind, c.key)}
                    return {**chooser.picks, **picks, **later}
            region = _back_to_kernels(judged, region)
    return None


def _changes(pairing: Pairing, choices: Sequence[Choice]) -> Iterator[dict[Choice, int]]:
    """One choice at a time, then two."""
    for count in (1, 2):
        for chosen in combinations(choices[::-1], count):
            others = ([o for o in range(c.options) if o != pairing.chooser.picked(c)] for c in chosen)
            yield from (dict(zip(chosen, options, strict=True)) for options in product(*others))


def _back_to_kernels(judged: Judged, region: Segment) -> Segment:
    graph, dropped = judged.pair.port.graph, set(region.dropped)
    pending = list(region.inputs)
    while pending and len(dropped) < len(region.dropped) + 32:
        link = pending.pop(0)
        if link not in dropped and (maker := judged.made_by.get(link)):
            dropped |= {link, *maker.dropped}
            pending += [] if graph.any_kernel(maker.port) else maker.inputs
    return judged.cutter.cut(region.output, dropped)


def _repair(
    judged: Judged, pairing: Pairing, region: Segment, choices: Sequence[Choice]
) -> dict[Choice, int] | None:
    reference, port = judged.pair.reference, judged.pair.port
    names = port.graph.weights_of(region.port)
    inputs = {
        link.port: link.layout.to_port(reference.graph.values[link.reference]) for link in region.inputs
    }

    def error(weights: Mapping[str, Array]) -> float:
        feeds = inputs | {port.graph.tape.weights[name]: value for name, value in weights.items()}
        found = port.replay(Replay(region.port, feeds, (region.output.port,))).values
        expected = reference.graph.values[region.output.reference]
        return relative(expected, region.output.layout.to_reference(found[0])) if found else 1.0

    enough = min(MATCH, error({}) / 10)
    best: dict[Choice, int] | None = None
    for changes in islice(_changes(pairing, choices), _MOST_TRIALS):
        picks = {**pairing.chooser.picks, **{choice.key: option for choice, option in changes.items()}}
        moves = Pairing(pairing.reference, pairing.port, pairing.rules, picks).map
        if (
            found := error({n: moves.value(n, reference.weight) for n in names if n in moves.targets})
        ) < enough:
            best, enough = changes, found / 10
        if best and found < FAINT:
            break
    return best
