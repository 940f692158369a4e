"""From the segments that fail to findings and doubts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from xcheck.causes import precision
from xcheck.causes.evidence import Evidence
from xcheck.causes.fits.masks import draws
from xcheck.causes.gradients import finite_differences
from xcheck.causes.registry import Diagnosis
from xcheck.causes.search import diagnose
from xcheck.causes.training import dropping_otherwise
from xcheck.engine.graph import Graph
from xcheck.engine.judge import Outcome
from xcheck.engine.measure import FAINT, ROUNDING_CREDIT, is_broken
from xcheck.engine.places import Place, place_of, where_in
from xcheck.engine.probes import REAL
from xcheck.engine.refining import refine, surroundings
from xcheck.engine.segments import Segment
from xcheck.engine.settling import Judged
from xcheck.engine.trials import Request, Trials
from xcheck.report.data import Finding


@dataclass
class Tally:
    """What the comparison of one port with the reference has to say."""

    findings: list[tuple[Finding, Segment | None]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    segments: int = 0
    agreeing: int = 0


class Reporter:
    def __init__(self, judged: Judged, tally: Tally) -> None:
        self.judged, self.pair, self.tally = judged, judged.pair, tally
        self.names = self.pair.reference.name, self.pair.port.name

    def report(self, segment: Segment, outcome: Outcome) -> None:
        if outcome.state == "unreplayable" and not outcome.error > ROUNDING_CREDIT:
            self._doubt(segment, f"could not be run again: {outcome.words}")
        elif outcome.state in ("broken", "float32"):
            self._report_float32(segment, outcome)
        elif all(_is_random(*side) for side in self._sides(segment)):
            self._report_random(segment, outcome)
        elif (outcome.probe is not REAL or not segment.is_closed) and (line := self._escape(segment)):
            self._doubt(
                segment, f"depends on a value that left the framework at {line}, and differs on other inputs"
            )
        else:
            self._report_difference(segment, outcome)

    def describe(self, segment: Segment) -> str:
        if segment.output.name:
            return f"{segment.output.name} in {self.names[1]}"
        place = self._places(segment, segment)[1]
        return f"{place.tensor} ({place.lines[0]})" if place.lines else place.tensor

    def _report_random(self, segment: Segment, outcome: Outcome) -> None:
        """The draws differ by right; the rate and scale of a dropout must not."""
        with np.errstate(all="ignore"):
            diagnosis = dropping_otherwise(Evidence(self.pair, segment, outcome))
        if diagnosis is None:
            self._doubt(segment, "draws random numbers on both sides, so its results cannot be compared")
        else:
            finding = self._finding(segment, segment, outcome, "dropout-rate", diagnosis)
            self.tally.findings.append((finding, segment))

    def _report_difference(self, segment: Segment, outcome: Outcome) -> None:
        regions = refine(self.pair, segment, outcome)
        found = diagnose(self.pair, chain(regions, surroundings(self.judged, segment)), outcome)
        if (
            outcome.peak < FAINT
            and outcome.state == "differs"
            and not any(diagnosis.confirmed for _, diagnosis in found)
        ):
            figures = f"{outcome.error:.0e} where rounding explains {outcome.rounding:.0e}"
            return self._doubt(
                segment, f"differs faintly in {_quantity(outcome)}, by {figures}, for no known cause"
            )
        trials, request = Trials(self.pair, segment), Request(outcome.probe, gradients=outcome.is_gradient)
        where = referee = None
        if outcome.is_gradient:
            referee = self._referee(finite_differences(trials, outcome.quantity, request))
        else:
            [(theirs, ours)] = Trials(self.pair, regions[0]).run(request)
            where = (
                None if theirs.output is None or ours.output is None else where_in(theirs.output, ours.output)
            )
        for cause, diagnosis in found or [(None, self._unknown(regions[0], segment, outcome))]:
            finding = self._finding(regions[0], segment, outcome, cause, diagnosis)
            self.tally.findings.append((replace(finding, where=where, referee=referee), segment))
        return None

    def _finding(
        self, region: Segment, segment: Segment, outcome: Outcome, cause: str | None, diagnosis: Diagnosis
    ) -> Finding:
        theirs, ours = self._places(region, segment, diagnosis.node)
        return Finding(
            side=self.names[1],
            phase="gradient" if outcome.is_gradient else "forward",
            tensor=ours.tensor,
            lines=ours.lines,
            node=ours.node,
            cause=cause,
            confirmed=diagnosis.confirmed,
            fix=diagnosis.fix,
            summary=diagnosis.summary,
            reference_tensor=theirs.tensor,
            reference_lines=theirs.lines,
            error=outcome.error if outcome.error < math.inf else None,
            rounding=outcome.rounding,
            fixed_error=diagnosis.fixed_error,
            probe=outcome.probe.words,
        )

    def _unknown(self, region: Segment, segment: Segment, outcome: Outcome) -> Diagnosis:
        theirs, ours = self._places(region, segment)
        summary = f"the port computes {ours.ops} where the reference computes {theirs.ops}"
        if outcome.is_gradient:
            summary = f"the outputs agree, and {_quantity(outcome)} does not"
        elif not region.is_closed and not any(
            any(map(graph.computes, nodes)) for graph, nodes in self._sides(region)
        ):
            made = [
                place_of(graph, (), -1, graph.producer.get(graph.root(tensor)))
                for graph, tensor in self._ends(region)
            ]
            summary = f"the port reads the result of {made[1].tensor} where the reference reads that of {made[0].tensor}"
        elif not region.is_closed:
            summary += ", from other tensors"
        return Diagnosis(summary=summary, fix=None, confirmed=False)

    def _report_float32(self, segment: Segment, outcome: Outcome) -> None:
        is_broken_output = outcome.state == "broken"
        if len(outcome.culprits) == 2:
            words = "is where NaN or infinity first appears, on both sides, so what follows is not compared"
            far = f"agrees in float64, but is so ill-conditioned that the sides are {outcome.error:.0e} apart in float32"
            return self._doubt(self._first_broken(segment, 1)[0], words if is_broken_output else far)
        index = ("reference", "port").index(outcome.culprits[0])
        if is_broken_output:
            cause, summary = (
                precision.NON_FINITE,
                "NaN or infinity first appears here; the other side stays finite",
            )
        else:
            cause, summary = (
                precision.FLOAT32_RESULT,
                "agrees in float64, but loses most of its accuracy in float32",
            )
        region, node = self._first_broken(segment, index) if is_broken_output else (segment, None)
        diagnosis = Diagnosis(summary=summary, fix=None, node=node if index else None)
        finding = self._finding(region, segment, outcome, cause, diagnosis)
        if index == 0:
            place = place_of(self.pair.reference.graph, region.reference, region.output.reference, node)
            other = {"reference_tensor": finding.tensor, "reference_lines": finding.lines}
            finding = replace(finding, side=self.names[0], tensor=place.tensor, lines=place.lines, **other)  # type: ignore[arg-type]
        self.tally.findings.append((finding, segment))
        return None

    def _first_broken(self, segment: Segment, index: int) -> tuple[Segment, int | None]:
        """The segment up to the op from which the values stay broken."""
        run = (self.pair.reference, self.pair.port)[index]
        nodes, trials = (segment.reference, segment.port)[index], Trials(self.pair, segment)
        tensors = run.graph.made_by(nodes)
        asked = replace(
            trials.replays(Request(wide=False), trials.inputs(REAL))[index], outputs=tuple(tensors)
        )
        values = dict(zip(tensors, run.replay(asked).values, strict=False))
        broken = [t for t, value in values.items() if np.isnan(value).any()] or [
            t for t in values if is_broken(values[t])
        ]
        if not broken:
            return segment, None
        node = run.graph.producer[broken[0]]
        while earlier := [t for t in run.graph.nodes[node].inputs if t in values and is_broken(values[t])]:
            node = run.graph.producer[earlier[0]]
        kept = tuple(at for at in nodes if at <= node)
        return (replace(segment, port=kept) if index else replace(segment, reference=kept)), node

    def _referee(self, is_right: tuple[bool, bool] | None) -> str | None:
        if is_right is None:
            return None
        if is_right[0] == is_right[1]:
            return "finite differences agree with neither side's gradient"
        right, wrong = self.names if is_right[0] else self.names[::-1]
        return f"finite differences agree with the gradient of {right}, and not with that of {wrong}"

    def _escape(self, segment: Segment) -> str | None:
        """A value that went through Python is frozen in the tape, so replays on other inputs are wrong."""
        for (graph, nodes), (_, output) in zip(self._sides(segment), self._ends(segment), strict=True):
            last = max(nodes, default=len(graph.nodes))
            for count, tensor, line in graph.tape.escapes:
                if count <= last + 1 and tensor in graph.data and tensor != output:
                    return line
        return None

    def _doubt(self, segment: Segment, words: str) -> None:
        self.tally.doubts.append(f"{self.describe(segment)} {words}")

    def _sides(self, segment: Segment) -> Iterator[tuple[Graph, Sequence[int]]]:
        return zip(
            (self.pair.reference.graph, self.pair.port.graph), (segment.reference, segment.port), strict=True
        )

    def _ends(self, segment: Segment) -> list[tuple[Graph, int]]:
        return [
            (self.pair.reference.graph, segment.output.reference),
            (self.pair.port.graph, segment.output.port),
        ]

    def _places(self, region: Segment, segment: Segment, node: int | None = None) -> tuple[Place, Place]:
        """Of a region within a segment, on the reference and on the port."""
        around = [segment, *self.judged.readers.get(segment.output, ())]
        theirs, ours = [at for s in around for at in s.reference], [at for s in around for at in s.port]
        return (
            place_of(self.pair.reference.graph, region.reference, region.output.reference, None, theirs),
            place_of(self.pair.port.graph, region.port, region.output.port, node, ours),
        )


def _quantity(outcome: Outcome) -> str:
    return f"the gradient for {outcome.quantity}" if outcome.is_gradient else "its output"


def _is_random(graph: Graph, nodes: Sequence[int]) -> bool:
    return any(draws(graph.nodes[at]) for at in nodes)
