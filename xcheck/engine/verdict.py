"""Everything that a judged pair has to say, and the checks on the model as a whole."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from xcheck.engine.clearing import Reason
from xcheck.engine.findings import Failing
from xcheck.engine.measure import FAINT, FAULT_SCORE, ROUNDING_CREDIT, norm, ratio, relative
from xcheck.engine.own_calls import check_backward, check_forward
from xcheck.engine.places import place_of
from xcheck.engine.runs import Run
from xcheck.engine.segments import Segment
from xcheck.engine.settling import Judged
from xcheck.engine.tally import Tally, listed
from xcheck.tape.data import is_inexact

_CLEARED: Mapping[Reason, str] = {
    "undone": "the sides differ in {}, and the ops that follow undo the difference",
    "unread": "the sides differ in {}, but only in elements that reach no output",
    "unreachable": "the sides differ in {}, but only on values that the ops before cannot give",
    "tie": "at exact ties and kinks, the frameworks choose different gradients in {}",
    "cancels": "gradients differ inside {}, which cancels out in the end",
    "hooked": "the ops of {} give different gradients, and a hook makes up for it in the real backward pass",
}


def tell(judged: Judged, tally: Tally, explained: Collection[Segment] = ()) -> None:
    """`explained` segments already have a finding about their weights."""
    pair = judged.pair
    failing = [segment for segment in judged.failing() if segment not in explained]
    lacking = [segment for segment, outcome in judged.outcomes.items() if outcome.lacks_gradients]
    if lacking and not failing and not explained and (whole := judged.whole()):
        # Some segments have no gradients of their own, so the model's must speak for them.
        if (whole.state == "agrees" and not whole.lacks_gradients) or (
            whole.is_gradient and judged.backward.overrules_tapes
        ):
            lacking = []
        elif whole.is_gradient and not any(each.reason in ("tie", "hooked") for each in judged.cleared):
            failing.append(lacking.pop(0))
            judged.outcomes[failing[0]] = whole
            if pair.reference.is_stored:
                tally.notes.append("the gradient differs end to end, and may begin to in any later segment")
    if lacking:
        tally.not_compared.append(
            f"gradients in {_places(judged, lacking)}: they could not be taken on both sides"
        )
    for segment in failing:
        Failing(judged, segment, tally).report()
    skipped = [s for s, outcome in judged.outcomes.items() if outcome.state == "skipped"]
    tally.segments = len(judged.outcomes)
    tally.agreeing = tally.segments - len(failing) - len(explained) - len(skipped)
    for reason, words in _CLEARED.items():
        if segments := [each.segment for each in judged.cleared if each.reason == reason]:
            tally.notes.append(words.format(_places(judged, segments)))
    _list_gaps(judged, tally)
    if pair.port.graph.tape.failure is None:
        check_forward(pair, tally)
    if not tally.findings and not tally.doubts:
        _check_outputs(judged, tally)
        check_backward(judged, tally)


def rounding_of(run: Run, names: Iterable[str]) -> float | None:
    """The relative L2 error of these outputs against float64."""
    if run.graph.tape.failure:
        return None
    values = run.untouched()
    floats = [name for name in names if name in run.twin() and name in values and is_inexact(values[name])]
    error = ratio(
        np.hypot.reduce([0.0, *(run.error_of(name, values[name]) for name in floats)]),
        np.hypot.reduce([0.0, *(norm(run.twin()[name]) for name in floats)]),
    )
    return float(error) if floats and np.isfinite(error) else None


def _places(judged: Judged, segments: Iterable[Segment]) -> str:
    return listed(str(Failing(judged, segment, Tally())) for segment in segments)


def _list_gaps(judged: Judged, tally: Tally) -> None:
    pair = judged.pair
    if refusing := {segment: o.refused for segment, o in judged.outcomes.items() if o.refused}:
        probes = listed(str(probe.words) for each in refusing.values() for probe in each)
        why = "the baseline does not hold" if pair.reference.is_stored else "an op there does not take"
        tally.not_compared.append(f"{_places(judged, refusing)} on {probes}, which {why}")
    for run in (pair.reference, pair.port):
        graph = run.graph
        if not run.about.gradients:
            tally.not_compared.append(f"the gradients of {run.name}, which cannot take any")
        tally.not_compared += [f"{run.name}: {words}" for words in graph.tape.unseen]
        opaque = [place_of(graph, [at], -1, at) for at in graph.live if graph.nodes[at].kind == "opaque"]
        if opaque:
            places = listed(map(str, opaque))
            tally.not_compared.append(
                f"the inside of {places} in {run.name}: opaque, so compared at its edges"
            )


def _check_outputs(judged: Judged, tally: Tally) -> None:
    """Segments that all agree must add up to outputs that do."""
    reference, port = judged.pair.reference, judged.pair.port
    for link in judged.outputs:
        expected = reference.graph.values[link.reference]
        gap = relative(expected, link.layout.to_reference(port.graph.values[link.port]))
        if np.isnan(expected).any() and (not judged.pair.has_missing_values or np.isnan(expected).all()):
            tally.doubts.append("the outputs hold NaN on both sides")
        elif gap > ROUNDING_CREDIT:
            tally.doubts.append(
                f"every segment of {port.name} agrees, but rounding grows to {gap:.0e} in the output"
            )
        elif gap > FAINT:
            own = [
                rounding_of(run, [_name(run, t)]) or 0
                for run, t in ((reference, link.reference), (port, link.port))
            ]
            if gap > 2 * FAULT_SCORE * max(own):
                tally.doubts.append(f"every segment of {port.name} agrees, but the output is {gap:.0e} apart")


def _name(run: Run, tensor: int) -> str:
    return next(name for name, output in run.graph.tape.outputs.items() if output == tensor)
