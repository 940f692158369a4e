"""Judging every segment of a pair, and settling which failures stand."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from xcheck.engine.backward import OwnBackward
from xcheck.engine.clearing import REACH, Clearer
from xcheck.engine.judge import Outcome, judge, outcomes
from xcheck.engine.links import Link
from xcheck.engine.measure import is_broken
from xcheck.engine.pair import Pair
from xcheck.engine.probes import REAL, VARIED, Probe, Witness, redrawn
from xcheck.engine.probing import probes_for
from xcheck.engine.segments import Cutter, Segment, is_affine
from xcheck.engine.trials import Trials
from xcheck.progress import counted


class Judged:
    """Every segment's outcome, after clearing. What `earlier` has judged is not run again."""

    def __init__(
        self,
        pair: Pair,
        cutter: Cutter,
        outputs: Sequence[Link],
        earlier: "Judged | None" = None,
        *,
        is_spec: bool = False,
    ) -> None:
        """A spec's inputs are random draws already, and its code has no hooks."""
        self.pair, self.cutter, self.outputs, self._is_spec = pair, cutter, outputs, is_spec
        self._known: dict[object, Outcome] = earlier._known if earlier else {}
        starts = [link for link in cutter.links if link.how == "input"]
        self._uncut = Cutter(pair.reference.graph, pair.port.graph, starts)
        self.backward: OwnBackward = (
            earlier.backward if earlier else OwnBackward(pair, starts, () if is_spec else outputs)
        )
        segments = cutter.segments()
        self.outcomes = {each: self.judge(each) for each in counted(segments, "segments", len(segments))}
        self.made_by = {segment.output: segment for segment in segments}
        self.readers: dict[Link, list[Segment]] = defaultdict(list)
        for segment in segments:
            for link in segment.inputs:
                self.readers[link].append(segment)
        clearer = Clearer(self)
        for segment in segments:
            if self.outcomes[segment].state == "differs":
                self.outcomes |= clearer.settle(segment)
        self.cleared = clearer.cleared
        for segment in segments:
            if self.outcomes[segment].refused:
                self.outcomes |= self._probed_from_before(segment)
        self._drop_inherited()

    def judge(self, segment: Segment) -> Outcome:
        key = segment.output, segment.inputs, segment.reference, segment.port
        if key not in self._known:
            self._known[key] = next(self.outcomes_of(Trials(self.pair, segment)))
        return self._known[key]

    def outcomes_of(self, trials: Trials) -> Iterator[Outcome]:
        return outcomes(trials, partial(self._probes, trials))

    def _probes(self, trials: Trials) -> list[Probe]:
        segment, graphs = trials.segment, (self.pair.reference.graph, self.pair.port.graph)
        # A side that lacks an input may have frozen it in its tape.
        is_idle = (
            all(map(is_affine, graphs, segment.nodes))
            if segment.is_closed
            else any(g.tape.escapes or g.tape.unseen for g in graphs)
        )
        other = None if is_idle or not segment.inputs else self._redrawn
        is_taken = other and all(k in other.inputs and not is_broken(other.inputs[k]) for k in segment.inputs)
        return [*probes_for(trials), *([other] if other and is_taken else [])]

    def _probed_from_before(self, segment: Segment) -> dict[Segment, Outcome]:
        """An op refused a probe, as for an index out of range. The ops before it may keep it in range."""
        clearer, outcome = Clearer(self), self.outcomes[segment]
        for longer in clearer.with_makers(segment):
            if (found := self.judge(longer)).state == "differs":
                found = clearer.settle(longer)[longer]
            if found.state == "differs":
                return {longer: found}
            if found.state == "agrees" and not found.refused:
                outcome = replace(outcome, refused=())
        self.cleared += [replace(each, segment=segment) for each in clearer.cleared]
        return {segment: outcome}

    @cached_property
    def _redrawn(self) -> Witness | None:
        is_live = not (self._is_spec or self.pair.reference.is_stored)
        return redrawn(self.pair.reference, self.cutter.links) if is_live else None

    def whole(self, probe: Probe = REAL) -> Outcome | None:
        """The worst outcome of the outputs, each judged end to end."""

        def of(link: Link) -> Outcome:
            if (link, probe) not in self._known:
                trials = Trials(self.pair, replace(self._uncut.cut(link), is_closed=True))
                opened = [replace(VARIED, has_gradients=True)] if VARIED in probes_for(trials) else []
                self._known[link, probe] = judge(trials, [probe, *opened])
            return self._known[link, probe]

        found = map(of, self.outputs)
        return max(found, key=lambda o: (o.state != "agrees", o.lacks_gradients, o.error), default=None)

    def failing(self) -> dict[Segment, Outcome]:
        return {
            s: outcome for s, outcome in self.outcomes.items() if outcome.state not in ("agrees", "skipped")
        }

    def joined(self, first: Segment, second: Segment) -> Segment:
        return self.cutter.cut(second.output, first.dropped | second.dropped | {first.output})

    def _drop_inherited(self) -> None:
        """Leave out what would only report a neighbour's fault again."""
        failing = self.failing()
        forward = {segment for segment, outcome in failing.items() if not outcome.is_gradient}
        for segment, outcome in failing.items():
            # It had to reach back across a faulty segment.
            inside = {self.made_by.get(link) for link in segment.dropped} - {segment}
            is_repeat = not inside.isdisjoint(failing if outcome.is_gradient else forward)
            # Gradients inside a formula may differ and cancel, which a fault in that formula hides.
            if is_repeat or (outcome.is_gradient and not forward.isdisjoint(self._formula_after(segment))):
                self.outcomes[segment] = Outcome("skipped")

    def _formula_after(self, segment: Segment) -> list[Segment]:
        graph, reached = self.pair.reference.graph, [segment]
        for _ in range(REACH):
            later = (reader for earlier in reached for reader in self.readers.get(earlier.output, ()))
            reached += [s for s in later if not graph.any_kernel(s.reference)]
        return [other for other in self.outcomes if other in reached or segment.output in other.dropped]
