"""Running both optimizers on made-up weights and gradients."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from xcheck.engine.measure import UNIT
from xcheck.engine.tally import Tally, listed
from xcheck.tape.data import Shape, Tape, Weight
from xcheck.training.ladder import Ladder, Probe
from xcheck.training.lockstep import Lockstep, Moment
from xcheck.training.runs import RealRun
from xcheck.training.updates import Updates
from xcheck.training.warmup import WarmUp

_JITTER = 8 * UNIT

Probed = tuple[Updates | None, Tally]
"""The updates, unless not one step was taken; and what else there is to say."""


def ladder_run(
    lockstep: Lockstep, real: RealRun, own: Mapping[str, Weight], state: Collection[str]
) -> Probed:
    """`own` are the port's weights, and `state` those that come from the batch."""
    ladder = Ladder(_shapes(lockstep, real), lockstep.course.steps)
    # An average of the weights is judged; statistics of made-up activations, and their averages, are not.
    statistics = [name for name, weight in own.items() if not weight.parameter and weight.value.ndim < 2]
    return _run(lockstep, ladder, ladder.steps, {*state, *statistics} - real.updates.graded[1])


def warm_up_run(lockstep: Lockstep, real: RealRun, tape: Tape) -> Probed:
    """`tape` is that of one step."""
    others = lockstep.bridge.shapes.keys() - real.updates.graded[1]
    make = partial(WarmUp, _shapes(lockstep, real), lockstep.course.steps, tape)
    probe = make(resets=True)
    updates, told = _run(lockstep, probe, probe.most, others, probe.goes_on)
    if probe.is_overwritten:
        probe = make(resets=False)
        updates, told = _run(lockstep, probe, probe.most, others, probe.goes_on)
    if not told.doubts and (unfinished := probe.unfinished()):
        count, needed = unfinished
        if needed:
            words = f"after {count} steps the warm-up's rate is still too small to show a weight decay"
            told.doubts.append(f"{words}; give the case `steps: {needed}`, or shorten the warm-up")
        else:
            told.not_compared.append(f"the warm-up after its first {count} steps")
    return updates, told


def _shapes(lockstep: Lockstep, real: RealRun) -> dict[str, Shape]:
    return {name: x.shape for name, x in lockstep.bridge.start.items() if name in real.updates.graded[0]}


def _run(
    lockstep: Lockstep,
    probe: Probe,
    steps: int,
    skipped: Collection[str],
    goes_on: Callable[[Moment, Moment], bool] | None = None,
) -> Probed:
    """With `goes_on`, the run ends when that says so, or at the first gap."""
    updates, told = Updates(lockstep.bridge, by_element=True), Tally()
    for moments in lockstep.steps(steps, probe):
        if why := _obstacle(moments):
            words = f"on made-up weights and gradients, step {updates.count} of the {why}"
            told.doubts.append(f"{words}, so the optimizers are not probed from there on")
            break
        updates.add(*moments, skipped)
        if goes_on and (not goes_on(*moments) or updates.gaps):
            break
    if updates.outliers and not updates.gaps:
        _settle_outliers(lockstep, probe, updates, told)
    return updates if updates.count else None, told


def _obstacle(moments: tuple[Moment, Moment]) -> str | None:
    sides = list(zip(("reference", "port"), moments, strict=True))
    for who, moment in sides:
        if failure := moment.turned.failure:
            return f"{who} raises {failure.message}" + "".join(f" ({line})" for line in failure.lines[:1])
        if not moment.turned.crossings:
            return f"{who} takes no gradient"
    # A step may rightly skip its update after a NaN loss, which the made-up weights brought about.
    if not all(math.isfinite(moment.turned.loss or 0) for moment in moments):
        for who, moment in sides:
            if not any(x.any() for name, x in moment.changes().items() if name in moment.given):
                return f"{who} has no finite loss, and changes nothing"
    if all(not any(np.isfinite(m.turned.weights[name]).all() for name in m.given) for m in moments):
        return "reference and of the port give NaN or infinity"
    return None


def _settle_outliers(lockstep: Lockstep, probe: Probe, updates: Updates, told: Tally) -> None:
    """The same steps again show how far rounding can move those very elements."""
    rounded = set[int]()
    again = replace(lockstep, jitter=_JITTER).steps(updates.outliers[-1].gap.step + 1, probe)
    for step, (_, ours) in enumerate(again):
        changes = ours.changes()
        rounded.update(
            at
            for at, each in enumerate(updates.outliers)
            if each.gap.step == step
            and each.gap.name in changes
            and each.are_rounding(changes[each.gap.name])
        )
    for at, each in enumerate(updates.outliers):
        if at not in rounded:
            updates.gaps.setdefault(each.gap.name, each.gap)
    if not updates.gaps:
        names = listed(each.gap.name for each in updates.outliers)
        told.notes.append(
            f"on made-up gradients, a few elements of {names} differ by no more than rounding moves them"
        )
