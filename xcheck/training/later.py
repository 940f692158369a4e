"""The steps after the first. All run untouched; recording one repeats all before it, so few are recorded."""

from dataclasses import replace

import numpy as np

from xcheck.engine.masks import drops_twice, has_unique_masks, repeated_finding
from xcheck.engine.pair import Pair
from xcheck.engine.tally import Tally, listed
from xcheck.tape.training import Turn
from xcheck.training.lockstep import Lockstep
from xcheck.training.runs import RealRun
from xcheck.training.steps import Stepped, record_step

_MOST_LOOKS = 3
_MOST_MASKED = 16
"""How many steps are recorded of a loss that compares two masks."""
_USUAL_GAPS = 2e-5, 3e-4, 2e-5
"""Of the float32 loss, gradient and buffers."""
_MARGIN = 8


def judge_later_steps(plain: Pair, lockstep: Lockstep, real: RealRun, first: Stepped) -> Tally:
    if not first.is_masked:
        return _untouched(plain, lockstep, real)
    if not all(lockstep.draws):
        found = _with_masks(plain, lockstep, real, first, 0)
        words = "the steps' own losses and gradients, since their masks cannot be made the same"
        if plain.reference.is_stored:
            found.not_compared.append(words)
        elif not found.findings:
            found.doubts.append(f"not compared: {words}")
        return found
    early = _MOST_MASKED if drops_twice(first.tapes[0].run) else 0
    found = _untouched(plain, lockstep, real)
    if found.findings or found.doubts:
        return found
    return replace(_with_masks(plain, lockstep, real, first, early), notes=found.notes)


def _untouched(plain: Pair, lockstep: Lockstep, real: RealRun) -> Tally:
    suspects, notes = _suspects(real), []
    for step in suspects[:_MOST_LOOKS]:
        found = record_step(plain, lockstep, step, turns=True).later_tally(real.updates.graded)
        if found.findings or found.doubts:
            return Tally(found.findings, doubts=found.doubts)
        notes.append(f"the float32 results of step {step} lie apart by rounding, and agree in float64")
    if not (unseen := suspects[_MOST_LOOKS:]):
        return Tally(notes=notes)
    steps = f"step{'s' if unseen[1:] else ''} {listed(map(str, unseen))}"
    why = f"no more than {_MOST_LOOKS} later steps are recorded"
    return Tally(doubts=[f"the float32 results lie apart in {steps}, perhaps by rounding alone; {why}"])


def _suspects(real: RealRun) -> list[int]:
    """Float32 results only raise a suspicion. A step that is looked at, and is right, shows what is usual."""
    typical = float(np.median([abs(row.losses[0]) for row in real.rows]))
    limits, found = np.array(_USUAL_GAPS), list[int]()
    for step, row in enumerate(real.rows):
        loss = abs(row.losses[0] - row.losses[1]) / (max(abs(row.losses[0]), typical / 10) or 1)
        gaps = np.array([loss, row.gradient, row.state])
        if not (gaps <= limits).all():
            found.append(step)
            if len(found) <= _MOST_LOOKS:
                limits = np.maximum(limits, _MARGIN * np.nan_to_num(gaps, posinf=0))
    return found


def _with_masks(plain: Pair, lockstep: Lockstep, real: RealRun, first: Stepped, early: int) -> Tally:
    """What shows only when something is dropped: in the `early` steps, and in the last.

    If the last one differs, the first that does is sought.
    """
    low, high, found = 0, len(real.rows), None
    is_unique = has_unique_masks(first.tapes[0].run.graph)
    while low + 1 < high:
        step = low + 1 if low < early else (low + high) // 2 if found else high - 1
        later = record_step(plain, lockstep, step)
        tally = later.tally(real.updates.graded)
        is_unique |= any(now.draws == then.draws for now, then in zip(later.tapes, first.tapes, strict=True))
        low, high, found = (low, step, tally) if tally.findings or tally.doubts else (step, high, found)
    if found:
        return Tally(found.findings, doubts=found.doubts)
    found = _repeated_masks(lockstep, first) if is_unique else Tally()
    if 0 < early < high - 2:
        found.not_compared.append(
            f"what differs between two masks of one tensor, in steps {early + 1} to {high - 2}"
        )
    return found


def _repeated_masks(lockstep: Lockstep, first: Stepped) -> Tally:
    """If a side draws the same numbers in every step, the same step twice gives the same loss."""
    batch, start = lockstep.course.batch(0), lockstep.bridge.start
    turns = Turn(batch, start), Turn(lockstep.images.for_port(batch), lockstep.begin(start))
    results = [(t.turn(turn), t.turn(turn)) for t, turn in zip(lockstep.trainers, turns, strict=True)]
    repeats = [not again.failure and once.loss == again.loss for once, again in results]
    if sum(repeats) != 1:
        return Tally()
    run = first.tapes[repeats.index(True)].run
    return Tally([(repeated_finding(run, run.graph.random_nodes()[0], "in every step", step=1), None)])
