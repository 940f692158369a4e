"""Steps that hand their optimizers different gradients, and yet train alike.

One side may have its L2 decay in the loss, or a factor of its rate. That is worked out from the first step
and undone at the boundary, so that every later check is as strict as for any other port.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from xcheck.engine.measure import FAINT, norm
from xcheck.tape.data import Array
from xcheck.training.lockstep import Arrays, Lockstep
from xcheck.training.runs import gradient_gaps
from xcheck.training.steps import Stepped


def rewritten(first: Stepped, graded: tuple[Collection[str], Collection[str]]) -> Lockstep | None:
    """With the rewrite undone, if the port's gradient is `factor * (the reference's + decay * weight)`."""
    lockstep, bridge = first.lockstep, first.lockstep.bridge
    theirs, ours = first.wide_gradients(graded)
    theirs = {name: x for name, x in bridge.gradients(theirs).items() if name in ours}
    weights = {name: x.astype(float) for name, x in bridge.values(bridge.start, theirs).items()}
    if not (factor := _factor(theirs, ours, weights)):
        return None
    extras = {name: ours[name] / factor - x for name, x in theirs.items()}
    decays = {
        name: float(f"{_along(extra, weights[name]):.4g}")
        for name, extra in extras.items()
        if norm(extra) > FAINT * norm(theirs[name]) and abs(_along(extra, weights[name])) > 1e-9
    }
    left = {name: ours[name] / factor - decays.get(name, 0) * weights[name] for name in theirs}
    if (factor == 1 and not decays) or not all(gap < FAINT for gap in gradient_gaps(theirs, left).values()):
        return None
    penalties = (
        {source: -x for name, x in decays.items() if x < 0 for source in bridge.map.sources(name)},
        {name: x for name, x in decays.items() if x > 0},
    )
    return replace(lockstep, scale=lockstep.scale * factor, penalties=penalties)


def _factor(theirs: Arrays, ours: Arrays, weights: Mapping[str, Array]) -> float | None:
    """From the parts of the gradients that no decay could give."""
    rests = {name: x - _along(x, weights[name]) * weights[name] for name, x in theirs.items()}
    size = sum(float(np.vdot(rest, rest)) for rest in rests.values())
    factor = sum(float(np.vdot(rest, ours[name])) for name, rest in rests.items()) / size if size else 0.0
    return None if not np.isfinite(factor) else 1.0 if abs(factor - 1) < FAINT else factor


def _along(array: Array, weight: Array) -> float:
    """The multiple of `weight` that is nearest to `array`."""
    return float(np.vdot(array, weight) / size) if (size := np.vdot(weight, weight)) else 0.0
