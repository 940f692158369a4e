"""The user's own calls, untouched, against the tapes that speak for them."""

from collections.abc import Sequence

import numpy as np

from xcheck.causes import precision
from xcheck.engine.backward import Departure, OwnBackward
from xcheck.engine.measure import FAINT, FAULT_SCORE, ROUNDING_CREDIT, norm, ratio, relative
from xcheck.engine.pair import Pair
from xcheck.engine.places import Place, place_of
from xcheck.engine.runs import Run, both
from xcheck.engine.settling import Judged
from xcheck.engine.tally import Tally, listed
from xcheck.engine.trials import Request, Trials
from xcheck.precision.modes import SPACING
from xcheck.report.data import Finding
from xcheck.tape.data import Array
from xcheck.tape.protocol import Replay

_DEPARTURES = {
    "not finite": (precision.NON_FINITE, "is NaN or infinite in float32; the other side's stays finite"),
    "not the twin's": (precision.FLOAT32_RESULT, "agrees in float64, but loses its accuracy in float32"),
    "not the baseline's": (None, "has changed, though that of each op has not: a hook may be gone"),
    "not the tape's": (None, "is not that of its ops: a hook or a compiled backward pass changes it"),
}


def check_forward(pair: Pair, tally: Tally) -> None:
    """A runtime's fault that the baseline has too is no change."""
    both(pair.reference.untouched, pair.port.untouched, at_once=pair.port.is_remote)
    own = Tally()
    for run in (pair.reference, pair.port):
        _check_untouched(run, own)
    if pair.is_upgrade and (own.findings or own.doubts):
        then, now = (list(run.untouched().values()) for run in (pair.reference, pair.port))
        if len(then) == len(now) and max(map(relative, then, now)) <= FAINT:
            tally.notes.append("the optimised run differs from the same ops run one by one, as it did before")
            return
    tally.findings += own.findings
    tally.doubts += own.doubts
    tally.warnings += own.warnings


def optimised_trail(run: Run, output: int) -> dict[int, Array]:
    """Optimised runs that stop ever earlier and still go wrong. The last ends where the fault begins."""
    graph, trail, right = run.graph, {}, set[int]()

    def is_wrong(tensor: int) -> bool:
        found = run.replay(Replay(graph.cone([tensor]).nodes, {}, (tensor,), optimised=True)).values
        if found and relative(graph.values[tensor], found[0]) > ROUNDING_CREDIT:
            trail[tensor] = found[0]
        return tensor in trail

    suspects = graph.made_by(graph.cone([output]).nodes) if is_wrong(output) else []
    while suspects := [t for t in suspects if t not in trail and t not in right]:
        if is_wrong(middle := suspects[len(suspects) // 2]):
            suspects = graph.made_by(graph.cone([middle]).nodes)
        else:
            right.update(graph.made_by(graph.cone([middle]).nodes))
    return trail


def _check_untouched(run: Run, tally: Tally) -> None:
    """The segments speak for the recording, which must be what the user's own call computes."""
    graph = run.graph
    if graph.random_nodes():
        return
    # A compiler may skip the rounding of a cast to 16 bits.
    least = max([FAINT, *(FAULT_SCORE * SPACING.get(dtype, 0) for dtype in graph.tape.narrow.values())])
    for name, tensor in graph.tape.outputs.items():
        recorded, actual = graph.values[tensor], run.untouched().get(name)
        gap = np.inf if actual is None else relative(recorded, actual)
        if gap <= least or (
            name in run.twin()
            and gap <= 2 * FAULT_SCORE * ratio(run.error_of(name, recorded), norm(run.twin()[name]))
        ):
            continue
        again = run.side.run(run.inputs, run.given).get(name)
        if actual is None or again is None or relative(actual, again) > gap / 10:
            tally.warnings.append(f"{run.name} does not repeat itself: two calls give different results")
            tally.doubts.append(f"the recording of {run.name} is only one of its results")
        elif gap <= ROUNDING_CREDIT:
            tally.doubts.append(f"{run.name} as a whole is {gap:.0e} from its ops run one by one")
        else:
            trail = optimised_trail(run, tensor)
            *_, first = tensor, *trail
            nodes = graph.cone([first]).nodes
            place = place_of(graph, [*filter(graph.computes, nodes)][-1:] or nodes[-1:], first)
            finding = Finding(
                side=run.name,
                phase="forward",
                tensor=place.tensor,
                lines=place.lines,
                node=place.node,
                cause=precision.OPTIMISED_RUN,
                confirmed=True,
                fix="turn off the runtime's graph optimisation, compilation or fast path for this model",
                summary="the optimised run differs from the same ops run one by one: the runtime is at fault",
                where=None if trail else "it shows in this output, and may begin at an earlier op",
                error=float(gap) if gap < np.inf else None,
            )
            tally.findings.append((finding, None))
        return


def check_backward(judged: Judged, tally: Tally) -> None:
    """For a pair whose segments all agree."""
    backward = judged.backward
    if departure := backward.departure(has_ties=any(each.reason == "tie" for each in judged.cleared)):
        tally.findings.append((_finding(judged, departure), None))
    for side, result in enumerate(backward.results or ()):
        name, failure = backward.runs[side].name, result.failure
        if failure and not all(backward.failures):
            place = "".join(f" ({line})" for line in failure.lines[:1])
            tally.doubts.append(f"the backward pass of {name} raises {failure.message}{place}")
        elif not result.values:
            tally.not_compared.append(f"the own backward pass of {name}, whose code runs for inference only")


def _finding(judged: Judged, departure: Departure) -> Finding:
    cause, words = _DEPARTURES[departure.kind]
    run, names = judged.backward.runs[departure.side], departure.names
    place = _first_lost(judged, departure.side) if departure.kind == "not finite" else None
    place = place or _last_use(judged.backward, departure.side, names)
    return Finding(
        side=run.name,
        phase="gradient",
        tensor=place.tensor,
        lines=place.lines,
        node=place.node,
        cause=cause,
        confirmed=cause is not None,
        summary=f"the {run.name}'s gradient for {listed(reversed(names))} {words}",
        error=departure.error,
        rounding=departure.rounding,
    )


def _first_lost(judged: Judged, side: int) -> Place | None:
    """The last segment whose float32 gradient is not finite: the first that a backward pass meets."""
    for segment in reversed(judged.outcomes):
        result = Trials(judged.pair, segment).run(Request(wide=False, gradients=True))[0][side]
        if not all(np.isfinite(gradient).all() for gradient in result.gradients.values()):
            return place_of(judged.backward.runs[side].graph, segment.nodes[side], segment.ends[side])
    return None


def _last_use(backward: OwnBackward, side: int, names: Sequence[str]) -> Place:
    """The change lies at, or soon after, the last op that reads one of these weights."""
    graph, moves = backward.runs[side].graph, backward.pair.map
    own = [target for name in names for target in moves.origins.get(name, ())] if side else names
    tensors = [graph.tape.weights[name] for name in own if name in graph.tape.weights]
    firsts = [min(filter(graph.computes, graph.after([tensor], graph.live)), default=0) for tensor in tensors]
    chosen = [max(firsts)] if firsts else [*filter(graph.computes, graph.live)][:1]
    return place_of(graph, chosen, graph.ends[0])
