"""A step may scale its loss for the gradient's sake, and undo that after the boundary."""

import math

from xcheck.training.steps import Stepped

_CLOSE = 2e-5


def loss_scale(first: Stepped) -> float | None:
    """How many times the reference's loss the port differentiates, beyond what their returned losses say."""
    if not (taken := first.loss_ratio()) or math.isclose(taken, 1, rel_tol=_CLOSE):
        return None
    [(theirs, ours)] = first.lockstep.steps(1)
    if not (
        theirs.turned.loss and ours.turned.loss and (returned := ours.turned.loss / theirs.turned.loss) > 0
    ):
        return None
    if not first.is_masked or all(first.lockstep.draws):
        return _as_whole(taken / returned)
    # Each side drew its own masks, so the returned losses are only roughly comparable.
    return _as_whole(taken) if abs(math.log(returned)) < abs(math.log(returned / taken)) else None


def _as_whole(factor: float) -> float | None:
    """If it, or its inverse, is a whole number above 1."""
    whole = round(larger := max(factor, 1 / factor))
    return whole ** (1.0 if factor > 1 else -1.0) if whole > 1 and abs(larger / whole - 1) < _CLOSE else None
