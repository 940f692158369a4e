"""The one place where a segment's failure is cleared.

A segment that fails alone may be right in its context. A failure is one quantity on one probe, and a rule
clears it only by running that same probe again, in a wider context, and seeing it pass. Each of a segment's
failures is cleared on its own, and NaN or infinity against a finite value never reaches a rule.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from xcheck.engine.judge import Outcome, judge, outcomes
from xcheck.engine.measure import FAINT, FAULT_SCORE, gaps, relative, typical
from xcheck.engine.probes import REAL, Probe
from xcheck.engine.runs import Run
from xcheck.engine.segments import Segment, is_affine
from xcheck.engine.trials import OUTPUT, Request, Trials
from xcheck.tape.data import Array
from xcheck.tape.protocol import Replay
from xcheck.weights.perturbing import is_constant, varied

if TYPE_CHECKING:
    from xcheck.engine.settling import Judged

Reason: TypeAlias = Literal["undone", "unread", "unreachable", "tie", "cancels", "hooked"]

REACH = 3
"""How many neighbours are joined to a segment, one after the other."""
_VANISHED = 1e-2
"""An error that only shrinks to more than this share of itself was diluted, and not undone."""
_SOME = 0.1
_NO_EFFECT = 1e-13


@dataclass(frozen=True)
class Clearing:
    reason: Reason
    segment: Segment


class Clearer:
    def __init__(self, judged: "Judged") -> None:
        self.judged, self.pair = judged, judged.pair
        self.cleared: list[Clearing] = []

    def settle(self, segment: Segment, ignored: Array | None = None) -> dict[Segment, Outcome]:
        """The segment's first failure that stands. If none does, also the readers whose failures undid it."""
        trials, reasons, readers = Trials(self.pair, segment, ignored), list[Reason](), list[Segment]()
        for outcome in self.judged.outcomes_of(trials):
            if outcome.state not in ("differs", "float32"):
                break
            witness = trials.witness(outcome.probe)
            if (undoing := self._undone(segment, outcome, witness, REACH)) is not None:
                reasons.append("undone")
                readers += undoing
                if outcome.probe is REAL and not outcome.is_gradient:
                    outcome = Outcome("agrees")  # The cut was no cut, and the longer segment had every probe.
                    break
            elif ignored is None and (unread := self._unread(trials, outcome)) is not None:
                if (found := self.settle(segment, unread))[segment].state == "agrees":
                    self.cleared.append(Clearing("unread", segment))
                    return found
                return found if found[segment].state == "differs" else {segment: outcome}
            elif reason := self._reason(trials, outcome, reasons):
                reasons.append(reason)
            else:
                break
        if outcome.state != "agrees":
            return {segment: outcome}
        self.cleared += [Clearing(reason, segment) for reason in dict.fromkeys(reasons)]
        return {**dict.fromkeys(readers, Outcome("agrees")), segment: outcome}

    def _reason(self, trials: Trials, failure: Outcome, earlier: Sequence[Reason]) -> Reason | None:
        if failure.state != "differs" or (failure.probe is REAL and not failure.is_gradient):
            return None
        if self._is_unreachable(trials.segment, failure):
            return "unreachable"
        if not failure.is_gradient:
            return None
        if self._is_tie(trials, failure):
            return "tie"
        # The whole model cannot give a segment a probe's values, so it clears what the real input shows.
        if (failure.probe is REAL or "cancels" in earlier) and self._cancels(failure):
            return "cancels"
        is_hooked = (
            failure.probe is REAL and failure.error > _VANISHED and self.judged.backward.overrules_tapes
        )
        return "hooked" if is_hooked or "hooked" in earlier else None

    def _passes(self, longer: Segment, failure: Outcome, probe: Probe) -> Outcome:
        """The longer segment's outcome on its own probes, and on the one that failed."""
        found, trials = self.judged.judge(longer), Trials(self.pair, longer)

        def first_of(every: Iterator[Outcome]) -> Outcome:
            return next(o for o in every if not (o.state == "differs" and self._is_tie(trials, o)))

        if found.state == "differs" and found.is_gradient:
            found = first_of(self.judged.outcomes_of(trials))
        if found.state == "agrees" and probe is not REAL:
            again = first_of(outcomes(trials, lambda: [probe]))
            found = replace(again, error=max(found.error, again.error))
        is_blind = failure.is_gradient and found.lacks_gradients
        return Outcome("skipped") if found.state == "agrees" and is_blind else found

    def _undone(self, segment: Segment, failure: Outcome, witness: Probe, reach: int) -> list[Segment] | None:
        """The cut may have been at two tensors that only look alike. Returns the readers that this clears."""
        judged = self.judged
        readers = judged.readers.get(segment.output)
        if not readers or segment.output.how == "declared" or not reach or failure.state != "differs":
            return None
        cleared = []
        for reader in readers:
            longer = judged.joined(segment, reader)
            # A segment that had to reach further back no longer takes the witness's values.
            probe = witness if set(segment.inputs) <= set(longer.inputs) else failure.probe
            outcome, own = self._passes(longer, failure, probe), judged.outcomes[reader]
            is_failing = own.state == "differs"
            # A gradient may be made good some ops later, as that of a stopped mean is by the variance's sum.
            goes_on = is_failing or (own.state == "agrees" and outcome.is_gradient)
            if outcome.state == "agrees" and (
                is_failing or outcome.error < _VANISHED * min(failure.error, 1e-4)
            ):
                cleared.append(reader)
            elif goes_on and (further := self._undone(longer, failure, probe, reach - 1)) is not None:
                cleared += [reader, *further]
            else:
                return None
        return [reader for reader in cleared if judged.outcomes[reader].state == "differs"]

    def _unread(self, trials: Trials, failure: Outcome) -> Array | None:
        """The elements that differ, if no output depends on them at all, as on padded positions."""
        segment = trials.segment
        if failure.is_gradient or failure.state != "differs" or segment.output.how == "declared":
            return None
        if trials.is_sketched(failure.probe, OUTPUT):
            return None
        theirs, ours = (result.of(OUTPUT) for result in trials.run(Request(failure.probe))[0])
        if theirs.shape != ours.shape:
            return None
        sizes = np.maximum(np.abs(theirs), typical(theirs))
        is_same = gaps(theirs, ours) <= FAULT_SCORE**2 * trials.unit * sizes
        if is_same.all() or np.mean(is_same & (theirs != 0)) < _SOME:
            return None
        # An element that a probe changes must be unread as a position, whatever it holds.
        recorded = trials.recorded.astype(theirs.dtype)
        both = (
            recorded,
            np.where(is_same, recorded, ours if failure.probe is REAL else 16 * typical(recorded)),
        )
        if not self.pair.reference.is_stored:
            if _is_read(self.pair.reference, segment.output.reference, both):
                return None
            # If only the port reads them, as through a missing mask, a later segment has that fault.
            for other, outcome in self.judged.failing().items():
                if (
                    other.output.port > segment.output.port
                    and outcome.probe is REAL
                    and not outcome.is_gradient
                ):
                    return np.asarray(~is_same)
        ported = [segment.output.layout.to_port(x) for x in both]
        return None if _is_read(self.pair.port, segment.output.port, ported) else np.asarray(~is_same)

    def _is_unreachable(self, segment: Segment, failure: Outcome) -> bool:
        """After a sigmoid or a softmax, a probe leaves the range on which the sides need to agree."""
        return any(
            self._passes(x, failure, failure.probe).state == "agrees" for x in self.with_makers(segment)
        )

    def with_makers(self, segment: Segment) -> Iterator[Segment]:
        """The segment with ever more of the formulas that may bound its inputs."""
        graphs, judged = (self.pair.reference.graph, self.pair.port.graph), self.judged
        longer = segment
        for _ in range(REACH + 1):
            makers = (judged.made_by[link] for link in longer.inputs if link.how == "matched")
            if not (formulas := [maker for maker in makers if not graphs[0].weights_of(maker.reference)]):
                return
            for maker in formulas:
                longer = judged.joined(maker, longer)
            if not all(
                is_affine(*side) for maker in formulas for side in zip(graphs, maker.nodes, strict=True)
            ):
                yield longer

    def _is_tie(self, trials: Trials, failure: Outcome) -> bool:
        """Whether the gradients differ only exactly at a kink."""
        if not (failure.is_gradient and trials.segment.inputs and FAINT < failure.error < np.inf):
            return False
        if self.pair.reference.is_stored:
            return _jumps(trials, failure)
        beside = judge(trials, [failure.probe.jittered()])
        return beside.state == "agrees" and not beside.lacks_gradients

    def _cancels(self, failure: Outcome) -> bool:
        """The sides may stop one gradient at two places."""
        if not all(outcome.is_gradient for outcome in self.judged.failing().values()):
            return False
        whole = self.judged.whole(failure.probe)
        least = min(FAINT, failure.error / 100)
        return bool(whole and whole.state == "agrees" and not whole.lacks_gradients and whole.error < least)


def _jumps(trials: Trials, failure: Outcome) -> bool:
    """Whether a little noise moves the port's own gradient about as far as it is from the baseline's."""
    real, noisy = trials.inputs(failure.probe), trials.inputs(failure.probe.jittered())
    inputs = real, noisy, [2.0 * x - y for x, y in zip(real, noisy, strict=True)]
    results = trials.run_on([(Request(failure.probe, gradients=True), each) for each in inputs])
    at, *beside = (ours.gradients.get(failure.quantity) for _, ours in results)
    return at is not None and any(x is not None and relative(at, x) > failure.error / 4 for x in beside)


def _is_read(run: Run, tensor: int, values: Sequence[Array]) -> bool:
    """Whether the outputs differ between two values of a tensor. A gate that starts at zero is opened."""
    graph = run.graph
    later = tuple(graph.after([tensor], graph.live))
    learned = {name: run.weight(name) for name in graph.weights_of(later) if run.own[name].trainable}
    gates = varied({name: value for name, value in learned.items() if is_constant(value)})
    feeds = {graph.tape.weights[name]: value for name, value in gates.items()}
    first, second = run.side.replay(
        [Replay(later, feeds | {tensor: x}, graph.ends, wide=True) for x in values]
    )
    return bool(first.error or second.error) or max(map(relative, first.values, second.values)) > _NO_EFFECT
