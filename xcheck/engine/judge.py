"""Rounding or fault: float64 twins are compared in units of measured float32 rounding."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from xcheck.engine.measure import (
    FAINT,
    FAULT_SCORE,
    ROUNDING_CREDIT,
    UNIT,
    broken,
    distance,
    is_broken,
    norm,
    ratio,
    relative,
)
from xcheck.engine.probes import REAL, Probe
from xcheck.engine.probing import is_identical
from xcheck.engine.scoring import Scoring, sensitivity, tipping
from xcheck.engine.trials import OUTPUT, Request, Result, Trials
from xcheck.report.profile import Figures
from xcheck.tape.data import Array, is_inexact

_CLEAR = 1e-4
_KERNEL_CREDIT = 1e-4
"""No other order of summation moves a float32 result this far; TF32 does."""
FLIP_CREDIT = 5e-2
"""Where rounding may tip an element over a kink, and so switch its gradient on or off."""


@dataclass(frozen=True)
class Outcome:
    state: Literal["agrees", "differs", "float32", "broken", "unreplayable", "skipped"]
    """`float32`: the twins agree and the float32 results do not. `broken`: NaN or infinity appears."""
    quantity: str = OUTPUT
    probe: Probe = REAL
    error: float = 0.0
    rounding: float = UNIT
    is_local: bool = False
    """The error is that of a few elements, which the whole tensor would hide."""
    culprits: tuple[int, ...] = ()
    """For `float32` and `broken`: 0 for the reference, 1 for the port, or both."""
    words: str = ""
    lacks_gradients: bool = False
    refused: tuple[Probe, ...] = ()
    """The probes whose values an op does not take, as a Cholesky factorisation takes no negated matrix."""
    clearest: Probe = REAL
    peak: float = 0.0
    """The error on `clearest`, the input that shows the difference best."""
    forward: Figures | None = None
    backward: Figures | None = None
    """The error and rounding of the worst output and gradient that agreed, for the page."""

    @property
    def is_gradient(self) -> bool:
        return self.quantity != OUTPUT


def judge(trials: Trials, probes: Sequence[Probe]) -> Outcome:
    return next(outcomes(trials, lambda: probes))


def outcomes(trials: Trials, choose: Callable[[], Sequence[Probe]]) -> Iterator[Outcome]:
    """Each thing that differs: outputs before gradients, the real input before the probes.

    The last outcome is not `differs`. It holds for a caller that has cleared all those before it.
    """
    pair, segment = trials.pair, trials.segment
    recorded = pair.reference.graph.values[segment.output.reference]
    if any(map(is_broken, trials.inputs(REAL))) and not pair.has_missing_values:
        yield Outcome("skipped")  # The segment that made the NaN has a finding or a doubt.
        return
    fits = pair.port.graph.values[segment.output.port].shape == segment.output.layout.port
    is_same = is_identical(trials) and (not pair.reference.is_stored or _repeats(trials))
    if is_same and (pair.has_missing_values or not is_broken(recorded)):
        yield Outcome("agrees")
        return
    probes = choose()
    wide = [Request(probe, gradients=fits and probe.has_gradients) for probe in probes]
    (_, narrow), *results = trials.run(Request(wide=False), *wide)
    if stop := _why_not_comparable(trials, narrow, results[0]):
        yield stop
        return
    twins = {p: pair for p, pair in zip(probes, results, strict=True) if all(r.has(OUTPUT) for r in pair)}
    worst: dict[bool, Figures] = {}
    doubtful: list[Outcome] = []
    for is_gradient in (False, True):
        for probe, (theirs, ours) in twins.items():
            for name in [name for name in theirs.gradients if ours.has(name)] if is_gradient else [OUTPUT]:
                outcome = _compared(trials, probe, name, (theirs, ours))
                if outcome.state == "agrees":
                    figures = outcome.error, outcome.rounding
                    worst[is_gradient] = max(figures, worst.get(is_gradient, figures))
                elif probe.is_speculative:
                    doubtful.append(outcome)  # It must not stand in the way of a certain failure.
                else:
                    yield _with_peak(replace(outcome, forward=worst.get(False)), twins)
        if not is_gradient and (loss := _float32_loss(trials, narrow.of(OUTPUT))):
            yield loss
            return
    yield from (_with_peak(outcome, twins) for outcome in doubtful)
    failed = {p: pair for p, pair in zip(probes, results, strict=True) if p not in twins}
    if cut_short := [r.error for pair in failed.values() for r in pair if r.error and not r.is_refused]:
        yield Outcome("unreplayable", words=cut_short[0])
    elif pair.is_upgrade and fits and probes[0] is REAL and (changed := _float32_change(trials, results[0])):
        yield changed
    else:
        yield Outcome(
            "agrees",
            error=max(worst.values(), default=(0.0,))[0],
            lacks_gradients=wide[0].gradients and _lacks_gradients(trials, results[0]),
            refused=tuple(failed),
            forward=worst.get(False),
            backward=worst.get(True),
        )


def _why_not_comparable(trials: Trials, narrow: Result, twins: tuple[Result, Result]) -> Outcome | None:
    """`narrow` is the port's float32 result on the real input."""
    if not narrow.has(OUTPUT):
        return Outcome("unreplayable", words=str(narrow.error))
    own = trials.recorded, narrow.of(OUTPUT)
    if culprits := _sides(*map(is_broken, own)):
        lost = [broken(value) for value in own]
        if trials.pair.has_missing_values and lost[0].shape == lost[1].shape:
            culprits = _sides((lost[0] & ~lost[1]).any(), (lost[1] & ~lost[0]).any())
        elif len(culprits) == 2 and not any(np.isnan(value).any() for value in own):
            # Infinity is a fill if it is there in float64 too, and an overflow if not.
            [real] = trials.run(Request())
            is_fill = all(r.has(OUTPUT) and np.array_equal(broken(r.of(OUTPUT)), lost[0]) for r in real)
            culprits = () if is_fill and np.array_equal(lost[0], lost[1]) and not lost[0].all() else culprits
    if culprits:
        return Outcome("broken", culprits=culprits, error=relative(*own))
    if error := twins[0].error or twins[1].error:
        return Outcome("unreplayable", error=relative(*own), words=error)
    return None


def _compared(trials: Trials, probe: Probe, name: str, twins: tuple[Result, Result]) -> Outcome:
    score = Scoring(trials, probe, name, twins).score()
    outcome = Outcome("agrees", name, probe, score.error, score.rounding, score.is_local)
    if name != OUTPUT and probe is REAL:
        lost = [~np.isfinite(twin.of(name)) for twin in twins]
        if any(each.any() for each in lost) and not np.array_equal(lost[0], lost[1]):
            return replace(outcome, state="broken", culprits=_sides(*(each.any() for each in lost)))
    return replace(outcome, state="differs") if score.differs else outcome


def _float32_loss(trials: Trials, narrow: Array) -> Outcome | None:
    """The twins agree, and the results in the sides' own precision must too."""
    own = trials.recorded, narrow
    if not is_inexact(own[0]) and not is_inexact(narrow):
        if not (wrong := np.asarray(own[0] != narrow)).any() or not (wrong := wrong & ~tipping(trials)).any():
            return None
        own, gap = (own[0][wrong], narrow[wrong]), math.sqrt(np.mean(wrong))
    elif (gap := relative(*own)) <= (FAINT * trials.fineness if trials.is_double else ROUNDING_CREDIT):
        return None
    elif distance(*own) <= FAULT_SCORE * sensitivity(trials):
        return None  # The result cancels to nothing. If that matters, the model's output shows it.
    else:
        wrong = np.asarray(True)
    [twins] = trials.run(Request())
    if not all(twin.has(OUTPUT) for twin in twins):
        return Outcome("unreplayable", error=gap, words=str(twins[0].error or twins[1].error))
    errors = [
        max(relative(twin.of(OUTPUT)[wrong].reshape(got.shape), got), twin.rounding)
        for twin, got in zip(twins, own, strict=True)
    ]
    return Outcome("float32", error=gap, rounding=max(min(errors), trials.unit), culprits=_culprits(errors))


def _lacks_gradients(trials: Trials, results: tuple[Result, Result]) -> bool:
    has_any = trials.pair.has_gradients and is_inexact(trials.recorded)
    has_any = has_any and bool(trials.segment.inputs or trials.shared_parameters[0])
    return has_any and not all(result.gradients for result in results)


def _repeats(trials: Trials) -> bool:
    """Float32 gives what the baseline holds, to the last bits, so no twin is needed."""
    [(theirs, ours)] = trials.run(Request(wide=False, gradients=True))
    names = OUTPUT, *theirs.gradients
    if _lacks_gradients(trials, (theirs, ours)) or not all(r.has(n) for r in (theirs, ours) for n in names):
        return False
    return all(relative(theirs.of(name), ours.of(name)) <= FAULT_SCORE * trials.unit for name in names)


def _float32_change(trials: Trials, twins: tuple[Result, Result]) -> Outcome | None:
    """The twins agree, so a result that only one version gets wrong in float32 is its kernel's fault."""
    pair, graph = trials.pair, trials.pair.port.graph
    if not graph.tape.narrow.keys().isdisjoint(graph.made_by(trials.segment.port)):
        return None  # A last bit can tip a cast to 16 bits.
    [narrow] = trials.run(Request(wide=False, gradients=True))
    largest = max(map(norm, twins[0].gradients.values()), default=0.0)
    is_same_device = pair.reference.about.device == pair.port.about.device
    for name in (n for n in (OUTPUT, *twins[0].gradients) if all(r.has(n) for r in (*twins, *narrow))):
        # A result that cancels to nothing is all rounding.
        beside = max(map(norm, trials.inputs(REAL)), default=0.0) if name == OUTPUT else largest
        size = max(norm(twins[0].of(name)), beside / 10 if name != OUTPUT else beside / 100)
        own = [ratio(distance(a.of(name), b.of(name)), size) for a, b in zip(twins, narrow, strict=True)]
        own[0] = max(own[0], twins[0].rounding if name == OUTPUT else UNIT)
        culprits = _culprits(own)
        credit = _KERNEL_CREDIT if is_same_device and culprits == (1,) else ROUNDING_CREDIT
        gap = ratio(distance(*(result.of(name) for result in narrow)), size)
        if len(culprits) == 1 and gap > (FLIP_CREDIT if name != OUTPUT and _may_flip(trials) else credit):
            return Outcome("float32", name, error=gap, rounding=max(min(own), UNIT), culprits=culprits)
    return None


def _may_flip(trials: Trials) -> bool:
    """Whether an op that may have a kink reads a sum, whose last bit depends on the kernel."""
    graph, nodes = trials.pair.port.graph, trials.segment.port
    kinds = {at: graph.nodes[at].kind for at in nodes}
    sums = [at for at in nodes if kinds[at] in ("matmul", "conv", "sum", "norm", "softmax", "attention")]
    later = graph.after(graph.made_by(sums), nodes)
    return "opaque" in kinds.values() or any(kinds[at] in ("other", "pool") for at in later)


def _with_peak(outcome: Outcome, twins: dict[Probe, tuple[Result, Result]]) -> Outcome:
    errors = {outcome.probe: outcome.error}
    for probe, results in twins.items() if outcome.error < _CLEAR else ():
        if all(result.has(outcome.quantity) for result in results):
            error = relative(*(result.of(outcome.quantity) for result in results))
            errors[probe] = max(errors.get(probe, 0.0), error if error < math.inf else 0.0)
    clearest = max(errors, key=errors.__getitem__)
    return replace(outcome, clearest=clearest, peak=errors[clearest])


def _culprits(errors: Sequence[float]) -> tuple[int, ...]:
    """The sides whose own error is not far below the other's."""
    return _sides(*(error >= max(errors) / 30 for error in errors))


def _sides(reference: object, port: object) -> tuple[int, ...]:
    return (0,) * bool(reference) + (1,) * bool(port)
