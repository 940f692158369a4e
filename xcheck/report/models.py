"""The report on two models."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from xcheck.causes.weights import MISSING
from xcheck.engine.models import Comparison, Options
from xcheck.engine.runs import both
from xcheck.engine.tally import Tally, listed
from xcheck.engine.verdict import rounding_of
from xcheck.gap.explaining import Asked, explain
from xcheck.precision.modes import half_of, modes_of
from xcheck.precision.unrounded import Unrounded
from xcheck.report.building import build, side_report
from xcheck.report.data import Report
from xcheck.report.paths import shortened
from xcheck.sides import Given, Opened
from xcheck.weights import listing

if TYPE_CHECKING:
    from xcheck.checks import Wishes
    from xcheck.precision.costs import Costs


@dataclass(frozen=True)
class Contest:
    sides: tuple[Opened, Opened]
    """The reference, then the port."""
    given: Given
    copy: bool = False
    pinned: Mapping[str, str] = field(default_factory=dict)
    is_remote: bool = False


def report_on(contest: Contest, path: str, wishes: "Wishes") -> Report:
    (theirs, ours), given = contest.sides, contest.given
    stated = any(map(half_of, theirs.precision)), any(map(half_of, ours.precision))
    options = Options(contest.copy, contest.pinned, (theirs.layout, ours.layout), contest.is_remote, stated)
    comparison = Comparison((theirs.side, ours.side), given.inputs, options, given.weights)
    tally, labels = comparison.run(), (theirs.label, ours.label)
    pair, names = comparison.pair, comparison.outputs
    batch = given.course.batch(0) if given.course and wishes.gates else None
    steps = [(theirs.trainer, batch), (ours.trainer, comparison.images.for_port(batch))] if batch else []
    explain(comparison.judged, tally, Asked(wishes.gates, wishes.attribute), steps)
    tallies = _with_steps(comparison, contest) if given.course else [tally]
    if comparison.is_copied and not wishes.show_map and (reordered := listing.reordered(pair)):
        tally.notes.append(
            f"a converter must fuse, add or reorder parts of {listed(reordered)}; see --show-map"
        )
    masked = comparison.judged.pair  # With the dropout masks that were compared.
    roundings = both(
        lambda: rounding_of(masked.reference, names) if wishes.rounding else None,
        lambda: rounding_of(masked.port, names.values()) if wishes.rounding else None,
        at_once=pair.port.is_remote,
    )
    runs = zip((pair.reference, pair.port), roundings, labels, strict=True)
    sides = {run.name: side_report(run, rounding, label) for run, rounding, label in runs}
    weight_map = listing.describe(pair) if wishes.show_map or wishes.page else None
    if costs := _costs(comparison, contest, wishes):
        sides |= {name: replace(side, source=sides[name].source) for name, side in costs.sides.items()}
        tallies.append(costs.tally)
    table = costs.table if costs else None
    report = build(
        path, tallies, sides=sides, weight_map=weight_map, prints_map=wishes.show_map, precision=table
    )
    if not wishes.export:
        return report
    from xcheck.report.exporting import export

    # A port whose only fault is that it has not loaded the weights is what an export is for.
    faults = [x for x in report.findings if x.phase != "weights" or x.cause == MISSING]
    note = export(comparison, wishes.export, sides_agree=not (faults or report.doubts))
    return replace(report, notes=(*report.notes, shortened(note)))


def _costs(comparison: Comparison, contest: Contest, wishes: "Wishes") -> "Costs | None":
    runs, course = (comparison.reference, comparison.port), contest.given.course
    modes = [
        modes_of([*wishes.precision, *opened.precision, *filter(half_of, [shipped.mode])])
        for opened, shipped in zip(contest.sides, comparison.shipped, strict=True)
    ]
    if not any(modes) and all(run.about.device == "cpu" for run in runs):
        return None
    from xcheck.precision.costs import costs_of
    from xcheck.precision.layers import shared_layers
    from xcheck.precision.measuring import Subject
    from xcheck.precision.steps import Step

    layers, names = shared_layers(comparison.judged), comparison.outputs
    batches = (course.batch(0), comparison.images.for_port(course.batch(0))) if course else None
    return costs_of(
        [
            Subject(
                replace(runs[at], side=shipped.side),
                layers[at],
                list(names.values() if at else names),
                modes[at],
                Step(opened.side, opened.trainer, batches[at]) if opened.trainer and batches else None,
                shipped.judged,
                shipped.mode,
            )
            for at, (opened, shipped) in enumerate(zip(contest.sides, comparison.shipped, strict=True))
        ]
    )


def _with_steps(comparison: Comparison, contest: Contest) -> list[Tally]:
    from xcheck.training.checking import compare_steps

    tally, pair, course = comparison.tally, comparison.pair, contest.given.course
    theirs, ours = (opened.trainer for opened in contest.sides)
    if not (course and theirs and ours):
        tally.not_compared.append("training, for which one side has no step")
    elif pair.port.graph.tape.failure:
        tally.not_compared.append("training, since the port's model raises")
    elif casting := [run.name for run in (pair.reference, pair.port) if isinstance(run.side, Unrounded)]:
        tally.doubts.append(f"the steps are not compared: the {casting[0]}'s own code casts to 16 bits")
    else:
        return compare_steps(pair, (theirs, ours), course, comparison.images, tally)
    return [tally]
