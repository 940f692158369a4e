"""What may happen to a gradient between the boundary and the optimizer.

If the updates differ, the run is tried again with each such detour undone.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from xcheck.causes import learning
from xcheck.causes.registry import Diagnosis
from xcheck.engine.measure import FAULT_SCORE, UNIT, distance, norm, ratio
from xcheck.training.lockstep import Lockstep
from xcheck.training.runs import SMALL_SHARE, RealRun, real_run
from xcheck.training.updates import joint_norm

ALIKE = 2e-4
"""Two updates from each side's own float32 gradient."""


@dataclass(frozen=True)
class Detour:
    step: int
    cause: str | None
    diagnosis: Diagnosis
    lockstep: Lockstep | None
    """With the detour undone; None if it cannot be."""


def find_detour(lockstep: Lockstep, real: RealRun, state: Collection[str]) -> Detour | None:
    gap = real.updates.first(real.updates.graded[1])
    if gap is None:
        return None

    def repairs(other: Lockstep) -> bool:
        again = real_run(other, state, min(gap.step + 2, len(real.rows)))
        return not again.ending and not again.updates.first(again.updates.graded[1])

    if sum(real.is_stale) == 1 and not lockstep.drops_carried:
        side = real.is_stale.index(True)
        cleared = replace(lockstep, drops_carried=True)
        return Detour(
            real.carried[side] or 0, learning.STALE, learning.stale(("reference", "port")[side]), cleared
        )
    if (scale := lockstep.scale) != 1 and not gap.step and repairs(unscaled := replace(lockstep, scale=1.0)):
        summary = f"the port's optimizer gets {scale:g} times the gradient of the loss that it returns"
        return Detour(
            0, "loss-reduction", Diagnosis(summary=summary, fix=f"divide it by {scale:g}"), unscaled
        )
    if real.crossings[1] > 1:
        if gap.step == 1 and repairs(increments := replace(lockstep, gives="increments")):
            return Detour(1, learning.STALE, learning.stale("port"), increments)
        if not gap.step and _ignores_substitute(lockstep):
            summary = f"of the {real.crossings[1]} gradients that the port takes in a step, the first is lost"
            return Detour(0, None, Diagnosis(summary=summary, fix="add them up", confirmed=False), None)
    return None


def _ignores_substitute(lockstep: Lockstep) -> bool:
    both_ways = (replace(lockstep, scale=sign * lockstep.scale) for sign in (1, -1))
    [(_, first)], [(_, second)] = (list(each.steps(1)) for each in both_ways)
    return all(np.array_equal(first.turned.weights[n], second.turned.weights[n]) for n in first.given)


def own_update_error(lockstep: Lockstep, steps: int, others: Collection[str] = ()) -> float:
    """The worst distance of the sides' updates, and losses, when each goes by its own gradient.

    `others` are tensors of the port that count even if the reference takes no gradient for them. Adam makes
    whole steps of a gradient that is all rounding, so such elements are left out.
    """
    errors = [0.0]
    for theirs, ours in replace(lockstep, gives="own").steps(steps):
        if not (theirs.turned.loss and ours.turned.loss):
            return np.inf
        gradients, changes = lockstep.bridge.gradients(theirs.given), ours.changes()
        least = (
            SMALL_SHARE * joint_norm(gradients.values()) / np.sqrt(sum(g.size for g in gradients.values()))
        )
        errors.append(abs(ours.turned.loss / theirs.turned.loss - 1))
        for name, wanted in lockstep.bridge.values(theirs.changes(), {*gradients, *others}).items():
            gradient = gradients.get(name, np.zeros_like(wanted))
            is_clear = (abs(gradient) > least) | (gradient == 0)
            stored = FAULT_SCORE * UNIT * norm(ours.before[name][is_clear])
            gap = max(distance(wanted[is_clear], changes[name][is_clear]) - stored, 0)
            errors.append(ratio(gap, norm(wanted[is_clear])))
    return float(np.nan_to_num(errors, nan=np.inf).max())


def agree_as_a_whole(lockstep: Lockstep, differing: Collection[str]) -> bool:
    """`differing` are the port's tensors that changed otherwise when it got the reference's gradient."""
    return own_update_error(lockstep, lockstep.course.steps, differing) < ALIKE
