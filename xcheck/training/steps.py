"""Recording one step of both sides, and judging its forward pass, loss, gradient and buffers."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from xcheck.causes.learning import COMPILED_STEP
from xcheck.engine.graph import Graph
from xcheck.engine.judging import Judgement
from xcheck.engine.masks import with_nothing_dropped, with_same_masks
from xcheck.engine.measure import FAINT, FAULT_SCORE, ratio, relative
from xcheck.engine.pair import Pair
from xcheck.engine.runs import both
from xcheck.engine.tally import Tally
from xcheck.report.data import Finding, Phase
from xcheck.tape.data import Array
from xcheck.tape.protocol import Replay
from xcheck.tape.training import LOSS
from xcheck.training.idle import Names, without_idle_gradients
from xcheck.training.lockstep import Lockstep, Moment
from xcheck.training.runs import gradient_gaps, step_gradient_gaps
from xcheck.training.state import judge_buffers
from xcheck.training.taped import Taped, judge_step

_JITTER = 1e-6
_LEAST = 1e-4


@dataclass(frozen=True)
class Stepped:
    lockstep: Lockstep
    step: int
    tapes: tuple[Taped, Taped]
    moments: tuple[Moment, Moment] | None
    """The same step, untouched."""

    @property
    def has_losses(self) -> bool:
        return all(LOSS in taped.step.tape.outputs for taped in self.tapes) or self._port_raised

    @property
    def is_masked(self) -> bool:
        return any(taped.is_random for taped in self.tapes)

    @property
    def _port_raised(self) -> bool:
        return LOSS in self.tapes[0].step.tape.outputs and bool(self.tapes[1].step.tape.failure)

    @cached_property
    def _pair(self) -> Pair:
        return Pair(self.tapes[0].run, self.tapes[1].run, self.lockstep.bridge.map)

    def extends_bridge(self) -> bool:
        return self.lockstep.bridge.extend(self._pair, (self.tapes[0].state, self.tapes[1].state))

    def loss_ratio(self) -> float | None:
        """What the port differentiates over what the reference does, if that is positive."""
        if self._port_raised:
            return None
        pair = with_same_masks(self._pair).pair
        theirs, ours = (
            float(run.graph.values[run.graph.ends[0]].sum()) for run in (pair.reference, pair.port)
        )
        return found if 0 < (found := ratio(ours, theirs)) < np.inf else None

    @cached_property
    def _judgement(self) -> Judgement:
        return judge_step(*self.tapes, self.lockstep.bridge.map, self.lockstep.images)

    def tally(self, trained: Names) -> Tally:
        """`trained` are each side's weights that get a gradient."""
        judged, told = self._judgement.judged, Tally()
        self._judgement.tell(told, {})
        told = without_idle_gradients(told, judged.pair, trained, cache(partial(self._trains_alike, trained)))
        is_tainted = bool(told.doubts) or any(finding.phase == "forward" for finding, _ in told.findings)
        buffers = judge_buffers(judged, *self.tapes, is_tainted=is_tainted)
        unseen = [
            f"{t.run.name}: {words} could not be followed" for t in self.tapes for words in t.step.tape.unseen
        ]
        return replace(
            told,
            findings=[(self._dated(finding), None) for finding, _ in (*told.findings, *buffers.findings)],
            doubts=[*told.doubts, *buffers.doubts, *unseen],
        )

    def wide_gradients(self, names: Names) -> list[dict[str, Array]]:
        """Each side's, in float64 and with the same masks, for these of its weights."""
        pair, found = self._judgement.judged.pair, []
        for run, own in zip((pair.reference, pair.port), names, strict=True):
            result = run.replay(replace(_backward(run.graph, own), wide=True))
            found.append(dict(zip(own, result.gradients or (), strict=False)))
        return found

    def _trains_alike(self, trained: Names) -> bool:
        theirs, ours = self.wide_gradients(trained)
        gaps = gradient_gaps(self.lockstep.bridge.gradients(theirs), ours)
        return bool(gaps) and all(gap < FAINT for gap in gaps.values())

    def _dated(self, finding: Finding) -> Finding:
        """A reduction does not change in mid-run; a coefficient that does may match two counts by chance."""
        is_doubtful = finding.cause == "loss-reduction" and self.step > 1
        return replace(finding, step=self.step, confirmed=finding.confirmed and not is_doubtful)

    def later_tally(self, trained: Names) -> Tally:
        """The untouched results lie apart. If the recordings agree, one does not speak for its step."""
        if not self.has_losses:
            return Tally(doubts=[f"step {self.step} could not be recorded"])
        tally = self.tally(trained)
        if tally.findings or tally.doubts:
            return tally
        if self.is_masked and not all(self.lockstep.draws):
            return Tally(
                doubts=[f"dropout begins in step {self.step}, so its untouched results cannot be compared"]
            )
        theirs, ours = (replace(taped, run=with_nothing_dropped(taped.run)) for taped in self.tapes)
        kept = replace(self, tapes=(theirs, ours))
        found = kept._other_loss() or kept._other_gradient() or kept._other_buffer()
        return Tally([(found, None)] if found else [])

    def _other_loss(self) -> Finding | None:
        assert self.moments
        theirs, ours = (moment.turned.loss or 0.0 for moment in self.moments)
        recorded = [taped.loss for taped in self.tapes]
        allowed = max(_LEAST * max(abs(theirs), abs(ours)), 2 * FAULT_SCORE * abs(recorded[0] - recorded[1]))
        if abs(theirs - ours) <= allowed < np.inf:
            return None
        side = int(abs(ours - recorded[1]) >= abs(theirs - recorded[0]))
        summary = f"the port's step returns {ours:.6g} and the reference's {theirs:.6g}"
        summary += ", though the losses that they differentiate agree when their ops run one by one"
        cause = COMPILED_STEP if self.step else None
        return replace(
            self._finding(side, "loss", LOSS, cause, summary), error=ratio(abs(ours - theirs), abs(theirs))
        )

    def _other_gradient(self) -> Finding | None:
        assert self.moments
        across = step_gradient_gaps(self.lockstep, *self.moments)
        (theirs, first), (ours, second) = map(self._against_own_tape, (0, 1))
        noise = max(first, second)
        if max(across.values(), default=0) <= 2 * FAULT_SCORE * noise < np.inf:
            return None
        name = max(across, key=across.__getitem__)
        if max(theirs, ours) > across[name] / 10:
            summary = "the gradient that the step takes is not that of its loss with the ops run one by one"
            finding = self._finding(int(ours >= theirs), "gradient", name, COMPILED_STEP, summary)
        else:
            finding = self._finding(1, "gradient", name, None, "the losses agree, and this gradient does not")
        return replace(finding, error=across[name], rounding=noise)

    def _other_buffer(self) -> Finding | None:
        assert self.moments
        bridge, (theirs, ours) = self.lockstep.bridge, self.moments
        recorded = [{n: taped.run.graph.values[t] for n, t in taped.state.items()} for taped in self.tapes]
        for name in (name for name in recorded[1] if recorded[0].keys() & bridge.map.sources(name)):
            new = {n: x.reshape(theirs.before[n].shape) for n, x in recorded[0].items()}
            [wanted], [taped] = (bridge.values(x, [name]).values() for x in (theirs.turned.weights, new))
            error = relative(wanted, ours.turned.weights[name])
            # The recordings show the rounding only of a buffer that was judged in float64.
            is_judged = len(bridge.map.sources(name)) == 1
            rounding = relative(taped, recorded[1][name].reshape(taped.shape)) if is_judged else 0.0
            if not error <= max(_LEAST, 2 * FAULT_SCORE * rounding) < np.inf:
                summary = "the step stores another value when it runs as a whole"
                finding = self._finding(1, "state", name, COMPILED_STEP if self.step else None, summary)
                return replace(finding, error=error, rounding=rounding)
        return None

    def _against_own_tape(self, side: int) -> tuple[float, float]:
        """How far the step's gradient is from its recording's, and how far rounding could move it.

        Moving the weights a little both ways flips every kink that rounding could have flipped.
        """
        assert self.moments
        graph, own = self.tapes[side].run.graph, self.moments[side].turned.gradients
        asked = _backward(graph, own)
        draw = np.random.default_rng(0).uniform
        steps = {t: graph.values[t] * draw(-_JITTER, _JITTER, graph.values[t].shape) for t in asked.wrt}
        feeds = ({t: graph.values[t] + sign * step for t, step in steps.items()} for sign in (0, 1, -1))
        results = self.tapes[side].run.side.replay([replace(asked, feeds=fed) for fed in feeds])
        plain, *moved = (dict(zip(own, result.gradients or (), strict=False)) for result in results)
        noise = max(gap for other in moved for gap in (_LEAST, *gradient_gaps(plain, other).values()))
        return max(gradient_gaps(plain, own).values(), default=0.0), noise

    def _finding(self, side: int, phase: Phase, tensor: str, cause: str | None, summary: str) -> Finding:
        taped = self.tapes[side]
        lines = taped.step.crossings[:1]
        return Finding(
            side=taped.run.name,
            phase=phase,
            step=self.step,
            tensor=tensor,
            lines=lines,
            cause=cause,
            summary=summary,
        )


def _backward(graph: Graph, names: Collection[str]) -> Replay:
    """The gradient of a step's loss for these weights."""
    seed, wrt = np.ones_like(graph.values[graph.ends[0]]), tuple(graph.tape.weights[name] for name in names)
    return Replay(graph.live, {}, graph.ends, cotangents=(seed,), wrt=wrt)


def record_step(plain: Pair, lockstep: Lockstep, step: int, *, turns: bool = False) -> Stepped:
    """From the reference's weights at that step. With `turns`, the step is also run untouched."""
    moments = deque(lockstep.steps(step + 1), 1).pop() if turns else None
    earlier = deque(lockstep.steps(step), 1)
    weights = earlier[0][0].turned.weights if earlier else lockstep.bridge.start
    batch = lockstep.course.batch(step)

    def record(side: int) -> Taped:
        run, trainer = (plain.reference, plain.port)[side], lockstep.trainers[side]
        given = lockstep.images.for_port(batch) if side else batch
        written = lockstep.bridge.values(weights) if side else weights
        recorded = trainer.record(given, written, 1 / lockstep.scale if side else 1.0)
        taped = Taped.of(run, trainer, given, lockstep.course.inputs, recorded)
        return taped.without_penalties() if any(lockstep.penalties) else taped

    return Stepped(
        lockstep, step, both(partial(record, 0), partial(record, 1), at_once=lockstep.is_remote), moments
    )
