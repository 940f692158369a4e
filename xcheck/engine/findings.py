"""From the segments that fail to findings and doubts."""

import math
from functools import partial
from itertools import chain

import numpy as np

from xcheck.causes import precision
from xcheck.causes.evidence import Evidence
from xcheck.causes.fits.masks import draws
from xcheck.causes.gradients import finite_differences
from xcheck.causes.registry import Diagnosis
from xcheck.causes.search import diagnose
from xcheck.causes.training import dropping_otherwise
from xcheck.engine.clearing import Clearer
from xcheck.engine.judge import Outcome
from xcheck.engine.measure import FAINT, FAULT_SCORE, ROUNDING_CREDIT, UNIT, norm
from xcheck.engine.places import Place, map_of, place_of, where_in
from xcheck.engine.probes import LARGE, REAL
from xcheck.engine.refining import first_astray, first_broken, refine, surroundings
from xcheck.engine.segments import Segment
from xcheck.engine.settling import Judged
from xcheck.engine.tally import Tally
from xcheck.engine.trials import Request, Trials
from xcheck.report.data import Finding
from xcheck.report.profile import ErrorMap
from xcheck.tape.training import LOSS


class Failing:
    """One segment that does not agree. Sides are numbered: 0 is the reference, 1 the port."""

    def __init__(self, judged: Judged, segment: Segment, tally: Tally) -> None:
        self.judged, self.pair, self.segment, self.tally = judged, judged.pair, segment, tally
        self.outcome: Outcome = judged.outcomes[segment]
        self.runs = self.pair.reference, self.pair.port

    def report(self) -> None:
        outcome, segment = self.outcome, self.segment
        self.tally.failing.add(segment)
        if outcome.error < FAULT_SCORE * UNIT and Trials(self.pair, segment).is_double:
            self.tally.notes.append(
                "the sides are held to float64; if they run in float32, give them float32 inputs"
            )
        is_random = (
            any(draws(run.graph.nodes[at]) for at in segment.nodes[i]) for i, run in enumerate(self.runs)
        )
        if outcome.state == "unreplayable" and not outcome.error > ROUNDING_CREDIT:
            self._doubt(f"could not be run again: {outcome.words}")
        elif outcome.state == "broken":
            self._report_broken()
        elif outcome.state == "float32":
            self._report_float32()
        elif all(is_random):
            self._report_random()
        elif outcome.probe is not REAL and (line := self._escape()):
            self._doubt(f"differs on other inputs, perhaps because a value left the framework at {line}")
        elif outcome.probe is not REAL and self._may_be_unreachable():
            self._doubt(f"differs on {outcome.probe.words}, which the ops before it may never give")
        elif outcome.probe.is_speculative:
            self._doubt(
                f"differs on {outcome.probe.words}; if the model can get such, put some in its inputs"
            )
        else:
            self._report_difference()

    def __str__(self) -> str:
        name = self.segment.output.name
        return f"{name} in {self.runs[1].name}" if name else str(self._place(self.segment, 1))

    def _report_difference(self) -> None:
        outcome = self.outcome
        regions = [r for r in refine(self.pair, self.segment, outcome) if self._is_level(r)]
        regions = regions or [self.segment]
        found = self._diagnose(regions)
        is_explained = any(diagnosis.confirmed for _, diagnosis in found)
        if (
            outcome.state == "differs"
            and outcome.peak < FAINT * Trials(self.pair, self.segment).fineness
            and not is_explained
        ):
            figures = f"{outcome.error:.0e} where rounding explains {outcome.rounding:.0e}"
            self._doubt(f"differs faintly in {self._quantity()}, by {figures}, for no known cause")
            return
        request = Request(outcome.probe, gradients=outcome.is_gradient)
        trials = Trials(self.pair, self.segment if outcome.is_gradient else regions[0])
        [results] = trials.run(request)
        theirs, ours = (
            r.gradients.get(outcome.quantity) if outcome.is_gradient else r.output for r in results
        )
        referee = self._referee(trials, request) if outcome.is_gradient else None
        where = error_map = None
        if (
            theirs is not None
            and ours is not None
            and not trials.is_sketched(outcome.probe, outcome.quantity)
        ):
            where = None if outcome.is_gradient else where_in(theirs, ours)
            error_map = map_of(self._quantity(), theirs, ours)
        add = partial(self._add, regions[0], where=where, referee=referee, error_map=error_map)
        for cause, diagnosis in found:
            add(cause, diagnosis)
        if not found:
            add(None, self._unknown(regions[0]))

    def _is_level(self, region: Segment) -> bool:
        """A piece of one side's loss against a layer of the other's model is no formula."""
        kinds = [
            {run.graph.nodes[at].outside for at in nodes if run.graph.computes(at)}
            for run, nodes in zip(self.runs, region.nodes, strict=True)
        ]
        return kinds not in ([{True}, {False}], [{False}, {True}])

    def _diagnose(self, regions: list[Segment]) -> list[tuple[str, Diagnosis]]:
        values, around = self.pair.reference.graph.values, surroundings(self.judged, self.segment)
        # The formulas are those of real numbers.
        real = (
            region
            for region in chain(regions, around)
            if all(values[link.reference].dtype.kind != "c" for link in (*region.inputs, region.output))
        )
        return diagnose(self.pair, real, self.outcome)

    def _report_random(self) -> None:
        """The draws differ by right; the rate and scale of a dropout must not."""
        with np.errstate(all="ignore"):
            diagnosis = dropping_otherwise(Evidence(self.pair, self.segment, self.outcome))
        if diagnosis:
            self._add(self.segment, "dropout-rate", diagnosis)
        else:
            self._doubt("draws random numbers on both sides, so its results cannot be compared")

    def _report_broken(self) -> None:
        side = self.outcome.culprits[-1]
        node = first_broken(self.pair, self.segment, side)
        if self.outcome.is_gradient and len(self.outcome.culprits) == 2:
            self._doubt(f"has NaN or infinity in {self._quantity()} on both sides, in different elements")
        elif self.outcome.is_gradient:
            summary = f"NaN or infinity appears in {self._quantity()}; the other side's stays finite"
            self._add(self.segment, precision.NON_FINITE, Diagnosis(summary=summary, fix=None), side)
        elif len(self.outcome.culprits) == 2:
            place = self.segment.output.name or self._place(self.segment, side, node)
            words = "on both sides, so what follows is not compared"
            self.tally.doubts.append(f"NaN or infinity first appears at {place}, {words}")
        elif found := [x for x in self._diagnose([self.segment]) if x[1].confirmed]:
            for cause, diagnosis in found:
                self._add(
                    self.segment,
                    cause,
                    diagnosis,
                    where=f"it gives NaN or infinity in {self.runs[side].name}",
                )
        else:
            summary = "NaN or infinity first appears here; the other side stays finite"
            self._add(
                self.segment, precision.NON_FINITE, Diagnosis(summary=summary, fix=None, node=node), side
            )

    def _report_float32(self) -> None:
        if len(self.outcome.culprits) == 2:
            gap = f"{self.outcome.error:.0e}"
            self._doubt(f"agrees in float64, but is so ill-conditioned that float32 differs by {gap}")
        else:
            diagnosis = Diagnosis(summary="agrees in float64, but loses its accuracy in float32", fix=None)
            self._add(self.segment, precision.FLOAT32_RESULT, diagnosis, self.outcome.culprits[0])

    def _add(
        self,
        region: Segment,
        cause: str | None,
        diagnosis: Diagnosis,
        side: int = 1,
        where: str | None = None,
        referee: str | None = None,
        error_map: ErrorMap | None = None,
    ) -> None:
        own, other, outcome = (
            self._place(region, side, diagnosis.node),
            self._place(region, 1 - side),
            self.outcome,
        )
        is_loss = self._is_loss(region, diagnosis.node)
        finding = Finding(
            side=self.runs[side].name,
            phase="gradient" if outcome.is_gradient else "loss" if is_loss else "forward",
            tensor=LOSS if is_loss else own.tensor,
            lines=own.lines,
            node=own.node,
            cause=cause,
            confirmed=diagnosis.confirmed,
            fix=diagnosis.fix,
            summary=diagnosis.summary,
            reference_tensor=LOSS if is_loss else other.tensor,
            reference_lines=other.lines,
            error=outcome.error if outcome.error < math.inf else None,
            rounding=outcome.rounding,
            fixed_error=diagnosis.fixed_error,
            probe=outcome.probe.words,
            where=where,
            referee=referee,
            error_map=error_map,
        )
        self.tally.findings.append((finding, self.segment))

    def _is_loss(self, region: Segment, node: int | None) -> bool:
        """The port's last op decides; if it only passes a tensor on, the reference's."""
        if node is not None:
            return self.runs[1].graph.nodes[node].outside
        sides = zip(self.runs, region.nodes, strict=True)
        ops = [run.graph.nodes[at] for run, nodes in sides for at in nodes if run.graph.computes(at)]
        return bool(ops) and ops[-1].outside

    def _doubt(self, words: str) -> None:
        self.tally.doubts.append(f"{self} {words}")

    def _unknown(self, region: Segment) -> Diagnosis:
        graphs = [run.graph for run in self.runs]
        if self.outcome.is_gradient:
            summary = f"the outputs agree, and {self._quantity()} does not"
        elif region.is_closed or any(
            any(map(g.computes, n)) for g, n in zip(graphs, region.nodes, strict=True)
        ):
            theirs, ours = (self._place(region, side).ops for side in (0, 1))
            summary = f"the port computes {ours} where the reference computes {theirs}"
            summary += "" if region.is_closed else ", from other tensors"
        else:
            makers = (
                graph.producer.get(graph.root(end)) for graph, end in zip(graphs, region.ends, strict=True)
            )
            theirs, ours = (
                "its input" if at is None else f"the result of {place_of(graph, [at], -1).tensor}"
                for graph, at in zip(graphs, makers, strict=True)
            )
            summary = f"the port reads the wrong tensor: {ours}, where the reference reads {theirs}"
        node = None if self.outcome.is_gradient else first_astray(self.pair, region)
        return Diagnosis(summary=summary, fix=None, confirmed=False, node=node)

    def _quantity(self) -> str:
        return f"the gradient for {self.outcome.quantity}" if self.outcome.is_gradient else "its output"

    def _referee(self, trials: Trials, request: Request) -> str | None:
        is_right = finite_differences(trials, self.outcome.quantity, request)
        if is_right is None:
            return None
        if is_right[0] == is_right[1]:
            return "finite differences agree with neither side's gradient"
        right, wrong = (run.name for run in (self.runs if is_right[0] else self.runs[::-1]))
        return f"finite differences agree with the gradient of {right}, and not with that of {wrong}"

    def _may_be_unreachable(self) -> bool:
        """A baseline cannot run the longer segment that would tell. What grows with its input is free."""
        if not (self.pair.reference.is_stored and any(Clearer(self.judged).with_makers(self.segment))):
            return False
        if self.outcome.probe.gain <= 1 and self.outcome.probe.scale != LARGE.scale:
            return not self.outcome.probe.changes_weights
        for maker in filter(None, map(self.judged.made_by.get, self.segment.inputs)):
            trials = Trials(self.pair, maker)
            asked = [trials.replays(Request(), trials.inputs(probe))[1] for probe in (REAL, LARGE)]
            sizes = [norm(x) for result in self.pair.port.side.replay(asked) for x in result.values]
            if len(sizes) < 2 or sizes[1] < 4 * sizes[0]:
                return True
        return False

    def _escape(self) -> str | None:
        """A value that went through Python is frozen in the tape, so replays on other inputs are wrong."""
        for run, nodes, end in zip(self.runs, self.segment.nodes, self.segment.ends, strict=True):
            for count, tensor, line in run.graph.tape.escapes:
                if nodes and count <= max(nodes) and tensor in run.graph.data and tensor != end:
                    return line
        return None

    def _place(self, region: Segment, side: int, node: int | None = None) -> Place:
        around = [self.segment, *self.judged.readers.get(self.segment.output, ())]
        readers = [at for segment in around for at in segment.nodes[side]]
        return place_of(self.runs[side].graph, region.nodes[side], region.ends[side], node, readers)
