"""Findings about weights: loaded wrongly, or present on one side only."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from xcheck.causes import weights as causes
from xcheck.causes.registry import Diagnosis
from xcheck.engine.measure import FAINT, relative
from xcheck.engine.pair import Pair
from xcheck.engine.places import place_of
from xcheck.engine.probes import REAL
from xcheck.engine.runs import Run
from xcheck.engine.segments import Segment
from xcheck.engine.settling import Judged
from xcheck.engine.tally import listed
from xcheck.engine.trials import Request, Trials
from xcheck.report.data import Finding
from xcheck.tape.data import Array


def misloaded(judged: Judged) -> dict[str, bool]:
    """The port's own weights that make a segment diverge, and whether the reference's values repair it."""
    pair, found = judged.pair, dict[str, bool]()
    for segment, outcome in judged.failing().items():
        trials = Trials(pair, segment)
        theirs, ours = trials.weights
        wrong = {
            name: pair.mapped(name) for name in ours if name in pair.map.targets and not pair.is_same(name)
        }
        # Where one side has folded weights together, their values are not meant to be equal.
        if outcome.is_gradient or not wrong or _unpaired(pair, theirs, ours):
            continue
        vectors = {name: value for name, value in wrong.items() if value.ndim == 1}
        as_is, partly, repaired = (_output(trials, fed) for fed in ({}, vectors, wrong))
        if as_is is None or partly is None or repaired is None or relative(as_is, repaired) < FAINT / 100:
            continue
        is_redundant = relative(as_is, partly) < FAINT / 100  # Biases that are shared out in another way.
        expected = pair.reference.graph.values[segment.output.reference]
        confirmed = _is_repaired(expected, as_is, repaired)
        for name in (name for name in wrong if not (is_redundant and name in vectors)):
            # The port's code may well expect its own order.
            if confirmed or not causes.is_reordering(wrong[name], pair.port.weight(name)):
                found[name] = confirmed or found.get(name, False)
    return found


def loading_finding(pair: Pair, name: str, confirmed: bool) -> Finding:
    wanted, held, sources = pair.mapped(name), pair.port.weight(name), pair.map.sources(name)
    finding = weight_finding(pair.port, name, *causes.wrong_weight(wanted, held, sources, confirmed))
    return replace(
        finding,
        reference_tensor=next(iter(sources), None),
        error=relative(wanted, held) if wanted.any() else None,
    )


def missing(judged: Judged, *, copied: bool) -> dict[Segment, Finding]:
    """Parameters that only one side has, by the segment that uses them."""
    pair, found = judged.pair, {}
    for segment, outcome in judged.outcomes.items():
        is_failing = outcome.state == "differs" and not outcome.is_gradient
        lone = _unpaired(pair, *Trials(pair, segment).weights) if is_failing or copied else []
        lone = [
            (run, name) for run, name in lone if run.own[name].trainable and (is_failing or run is pair.port)
        ]
        # Several that the port lacks may have been folded into the weights that it loaded.
        if lone and (copied or len(lone) == 1):
            found[segment] = _lone_finding(pair, segment, lone)
    return found


def unpaired_alike(pair: Pair) -> str | None:
    """As many numbers left over on both sides: the pairing is more likely at fault than the port."""
    used = (run.graph.weights_of(run.graph.live) for run in (pair.reference, pair.port))
    lone = _unpaired(pair, *used)
    theirs, ours = ([name for owner, name in lone if owner is run] for run in (pair.reference, pair.port))
    sizes = {
        sum(run.own[n].value.size for n in names)
        for run, names in ((pair.reference, theirs), (pair.port, ours))
    }
    if not ours or len(sizes) > 1:
        return None
    return f"the port's {listed(ours)} could not be paired with the reference's {listed(theirs)}; try `map`"


def frozen_on_one_side(pair: Pair) -> list[str]:
    return [
        name
        for source, targets in pair.map.origins.items()
        for name in targets
        if pair.port.learns(name) != pair.reference.learns(source)
    ]


def weight_finding(run: Run, name: str, cause: str, diagnosis: Diagnosis) -> Finding:
    return Finding(
        side=run.name,
        phase="weights",
        tensor=name,
        lines=_lines_of(run, name),
        cause=cause,
        confirmed=diagnosis.confirmed,
        fix=diagnosis.fix,
        summary=diagnosis.summary,
    )


def _lone_finding(pair: Pair, segment: Segment, lone: Sequence[tuple[Run, str]]) -> Finding:
    theirs, ours = ([name for owner, name in lone if owner is run] for run in (pair.reference, pair.port))
    wanted = listed(f"{name} {pair.reference.own[name].value.shape}" for name in theirs)
    held = listed(f"{name} {pair.port.own[name].value.shape}" for name in ours)
    if theirs and ours:
        summary, fix = f"the port has {held} where the reference has {wanted}", "use the reference's sizes"
    elif ours:
        summary, fix = f"the reference has nothing to match the port's {held}", "remove it"
    else:
        summary, fix = f"the port has nothing to match the reference's {wanted}", "add it"
    place = place_of(pair.port.graph, segment.port, segment.output.port)
    return Finding(
        side=pair.port.name,
        phase="weights",
        tensor=ours[0] if ours else place.tensor,
        lines=_lines_of(pair.port, ours[0]) if ours else place.lines,
        cause=causes.MISSING,
        fix=fix,
        summary=summary,
        reference_tensor=theirs[0] if theirs else None,
        reference_lines=_lines_of(pair.reference, theirs[0]) if theirs else (),
    )


def _lines_of(run: Run, name: str) -> tuple[str, ...]:
    """Where a weight first meets the data."""
    graph, tensor = run.graph, run.graph.tape.weights[name]
    users = [
        at for at in graph.after([tensor], graph.live) if not graph.data.isdisjoint(graph.nodes[at].inputs)
    ]
    return place_of(graph, users[:1], tensor).lines


def _unpaired(pair: Pair, theirs: Collection[str], ours: Collection[str]) -> list[tuple[Run, str]]:
    lone = [(pair.port, name) for name in ours if name not in pair.map.targets]
    lone += [(pair.reference, name) for name in theirs if name not in pair.map.origins]
    return [(run, name) for run, name in lone if run.own[name].parameter]


def _is_repaired(expected: Array, before: Array, after: Array) -> bool:
    """Most of the error goes, or all of it in many elements: padded positions may differ for good."""
    if relative(expected, after) < relative(expected, before) / 10:
        return True
    if not expected.shape == before.shape == after.shape:
        return False
    was, now = (np.isclose(x, expected, FAINT, 0) & (expected != 0) for x in (before, after))
    return bool(np.mean(now & ~was) > 0.25)


def _output(trials: Trials, weights: Mapping[str, Array]) -> Array | None:
    port = trials.pair.port
    _, asked = trials.replays(Request(), trials.inputs(REAL))
    feeds = {**asked.feeds, **{port.graph.tape.weights[name]: value for name, value in weights.items()}}
    values = port.replay(replace(asked, feeds=feeds)).values
    return trials.segment.output.layout.to_reference(values[0]) if values else None
