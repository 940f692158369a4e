"""Naming the cause of an `update` finding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xcheck.causes.registry import Diagnosis
from xcheck.causes.updates import ids, schedules, unfitted, words
from xcheck.causes.updates.differences import Differences, Fitted, differences
from xcheck.causes.updates.fitting import fit_side
from xcheck.causes.updates.groups import moving_steps, quiet_steps
from xcheck.causes.updates.readings import Readings
from xcheck.ops.updates import Update
from xcheck.training.traces import Trace

Found = list[tuple[str, Diagnosis]]
_FEWEST_STEPS = 3
"""In fewer, one formula passes for another."""


@dataclass(frozen=True)
class Observed:
    framework: str
    real: Trace
    ladder: Trace


def diagnose_update(reference: Observed, port: Observed, sources: Mapping[str, Sequence[str]]) -> Found:
    """`sources` gives, for each of the port's tensors, those of the reference that it is made of."""
    if not (reference.ladder.changes.size and port.ladder.changes.size):
        return []
    with np.errstate(all="ignore"):
        return _by_formula(reference, port, sources) or _without_formula(reference, port, sources)


def _by_formula(reference: Observed, port: Observed, sources: Mapping[str, Sequence[str]]) -> Found:
    theirs = _fitted(reference, None)
    ours = theirs and _fitted(port, theirs.fit.update)
    if not (theirs and ours):
        return []
    if theirs.fit.update.kind != ours.fit.update.kind:  # A large epsilon makes several kinds look alike.
        theirs = next(_restated_as(reference, ours.fit.update), theirs)
        if theirs.fit.update.kind != ours.fit.update.kind:
            ours = next(_restated_as(port, theirs.fit.update), ours)
    found = differences(theirs, ours, sources)
    is_sure = all(len(moving_steps(side.ladder)) >= _FEWEST_STEPS for side in (reference, port))
    if "rates" in found.settings and _may_be_clipping(found, reference, port):
        return [(ids.CLIPPING, replace(words.unknown_clipping(), confirmed=False))]
    return [
        (id, replace(d, confirmed=is_sure and d.confirmed))
        for id, d in words.diagnoses(found, port.framework)
    ]


def _fitted(side: Observed, hint: Update | None) -> Fitted | None:
    fit = fit_side(side.ladder, side.real, hint)
    return Fitted([*side.ladder.shapes], Readings.of(side.ladder, side.real), fit) if fit else None


def _restated_as(side: Observed, other: Update) -> Iterator[Fitted]:
    for place in ("outside", "inside"):
        found = _fitted(side, replace(other, eps_place=place))
        if found and found.fit.update.kind == other.kind:
            yield found


def _may_be_clipping(found: Differences, reference: Observed, port: Observed) -> bool:
    """For SGD, clipping by the global norm is a lower rate, unless the real run has that step too."""
    first = schedules.first_difference(found.reference, found.port)
    reached = min(len(side.real.changes) for side in (reference, port))
    return found.port.update.kind == "sgd" and first >= max(reached, quiet_steps(port.ladder))


def _without_formula(reference: Observed, port: Observed, sources: Mapping[str, Sequence[str]]) -> Found:
    wanted, actual = unfitted.scopes(reference.ladder, port.ladder, sources)
    if (wanted != actual).any():
        return [(ids.SCOPE, words.scope([*port.ladder.shapes], wanted, actual, port.framework))]
    ladders = unfitted.Twinned(reference.ladder, port.ladder, sources)
    if not ladders.is_enough:
        return []
    if (ratios := ladders.ratios()) is not None:
        return [(ids.SCHEDULE, schedules.by_ratios(ratios))]
    reals = unfitted.Twinned(reference.real, port.real, sources)
    if (is_sure := unfitted.differs_when_large(ladders, reals, port.ladder)) is not None:
        return [(ids.CLIPPING, replace(words.unknown_clipping(), confirmed=is_sure))]
    return []
