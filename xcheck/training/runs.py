"""The three runs of a training comparison: the real one, the probe, and the port's free one."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from xcheck.engine.measure import distance, norm, ratio
from xcheck.progress import counted
from xcheck.report.data import Drift
from xcheck.tape.data import Array, Failure
from xcheck.tape.training import Turn
from xcheck.training.lockstep import Arrays, Lockstep, Moment, folded
from xcheck.training.updates import Updates, joint_norm

SMALL_SHARE = 1e-3
"""A gradient that is truly zero is all rounding, so none counts as smaller than this share of the whole."""


@dataclass(frozen=True)
class Row:
    """How far apart the sides' own float32 results are in one step."""

    losses: tuple[float, float]
    gradient: float
    state: float


@dataclass
class RealRun:
    updates: Updates
    rows: list[Row] = field(default_factory=list)
    crossings: tuple[int, int] = (0, 0)
    """In the first step."""
    first_gradients: Arrays = field(default_factory=dict)
    """The port's own."""
    carried: list[int | None] = field(default_factory=lambda: [None, None])
    """For each side, the first step that added to an earlier gradient."""
    is_stale: list[bool] = field(default_factory=lambda: [False, False])
    """It added to a gradient that an update had used already."""
    path: list[Array] = field(default_factory=list)
    """A sample of the reference's parameters after each step, in the port's tensors."""
    ending: tuple[int, Failure | str] | None = None
    """The side that cut the run short, with its exception, or with what is wrong."""


NO_LOSS, NO_GRADIENT, NOT_FINITE = "no loss", "no gradient", "not finite"


def real_run(lockstep: Lockstep, state: Collection[str], steps: int | None = None) -> RealRun:
    """`state` are the port's buffers that come from the batch."""
    run, moved = RealRun(Updates(lockstep.bridge)), [set[str](), set[str]()]
    for step, moments in enumerate(lockstep.steps(steps or lockstep.course.steps)):
        theirs, ours = moments
        run.ending = next(((at, x) for at, moment in enumerate(moments) if (x := _ending(moment, at))), None)
        if run.ending:
            break
        if not step:
            run.crossings, run.first_gradients = (
                (theirs.turned.crossings, ours.turned.crossings),
                ours.turned.gradients,
            )
        for side, moment in enumerate(moments):
            if moment.turned.carried:
                run.carried[side] = run.carried[side] or step
                run.is_stale[side] |= not moved[side].isdisjoint(moment.turned.carried)
            moved[side] = {n for n in moment.given if (moment.before[n] != moment.turned.weights[n]).any()}
        run.rows.append(_row(lockstep, theirs, ours, state))
        run.updates.add(theirs, ours, state)
        tracer = run.updates.tracers[1]
        run.path.append(tracer.sample(ours.before) + tracer.sample(run.updates.expected))
    return run


def _ending(moment: Moment, side: int) -> Failure | str | None:
    turned = moment.turned
    if turned.failure:
        return turned.failure
    if turned.loss is None:
        return NO_LOSS
    if not turned.crossings:
        return NO_GRADIENT
    # The port's NaN is a difference like any other, since it goes on from the reference's weights.
    arrays = (*turned.gradients.values(), *(turned.weights[name] for name in turned.gradients))
    is_finite = side or (math.isfinite(turned.loss) and all(np.isfinite(x).all() for x in arrays))
    return None if is_finite else NOT_FINITE


def _row(lockstep: Lockstep, theirs: Moment, ours: Moment, state: Collection[str]) -> Row:
    assert theirs.turned.loss is not None and ours.turned.loss is not None
    stored = lockstep.bridge.values(theirs.turned.weights, state)
    gaps = [ratio(distance(x, ours.turned.weights[name]), norm(x)) for name, x in stored.items()]
    gradient = max(step_gradient_gaps(lockstep, theirs, ours).values(), default=0.0)
    return Row((theirs.turned.loss, ours.turned.loss), gradient, max(gaps, default=0.0))


def step_gradient_gaps(lockstep: Lockstep, theirs: Moment, ours: Moment) -> dict[str, float]:
    """Without untied copies of a weight, each of which has only a part of its gradient."""
    untied = set(lockstep.bridge.untied(theirs.given, ours.given))
    return gradient_gaps({n: x for n, x in ours.given.items() if n not in untied}, ours.turned.gradients)


def gradient_gaps(expected: Arrays, actual: Arrays) -> dict[str, float]:
    names = [name for name in expected if name in actual]
    least = SMALL_SHARE * joint_norm(expected[name] for name in names)
    return {n: ratio(distance(expected[n], actual[n]), max(norm(expected[n]), least)) for n in names}


def free_run(lockstep: Lockstep, real: RealRun, side: str) -> Drift | None:
    """The reference ran freely in the real run, so only the port has to."""
    trainer, tracer, expected = lockstep.trainers[1], real.updates.tracers[1], real.path
    trainer.begin(lockstep.bridge.values(lockstep.bridge.start))
    losses, gaps = [], []
    for step in counted(range(len(expected)), "free run", len(expected)):
        turned = trainer.turn(
            Turn(lockstep.images.for_port(lockstep.course.batch(step)), draws=lockstep.draws[1])
        )
        if turned.failure or turned.loss is None:
            break
        losses.append(turned.loss)
        reached = tracer.sample(folded(turned.weights, lockstep.doubles))
        gaps.append(ratio(distance(expected[step], reached), norm(expected[step])))
    theirs = tuple(row.losses[0] for row in real.rows)
    return (
        Drift(side=side, reference_losses=theirs, losses=tuple(losses), weights=tuple(gaps)) if gaps else None
    )
