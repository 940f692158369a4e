"""The right values in the wrong order."""

from itertools import permutations

import numpy as np

from xcheck.causes.evidence import Evidence, Sample
from xcheck.causes.registry import Diagnosis, cause
from xcheck.engine.measure import FAINT, relative

_MOST_AXES = 6


@cause("tensor-layout", "structure")
def reordered(seen: Evidence) -> Diagnosis | None:
    """The port has the right values in another order or shape.

    PyTorch flattens an image as channels, height, width; Keras and Flax as height, width, channels. A
    reshape in place of a transpose, and heads that are merged without being transposed back, do the same.
    Either transpose in the port's code, or permute the next layer's weight in the converter.
    """
    if any(view.of_kind("pad") for view in seen.sides) or not _is_permuted(seen, seen.real):
        return None
    # Repeated values, as after a ReLU, could be a permutation by chance; random ones cannot.
    draw = np.random.default_rng(3).standard_normal
    if not _is_permuted(seen, seen.ask(*(x + x.std() * draw(x.shape) for x in seen.inputs))):
        return None
    last = seen.port.positions[-1:]
    order = _transposition(seen)
    code = f"transpose its input to the axes {order} first" if order else "reorder it as the reference does"
    return Diagnosis(
        summary="the port has the reference's values in another order",
        fix=f"{code}, or permute the next layer's weight in the converter",
        node=next((at for at in last if at in seen.port.of_kind("move")), None),
    )


def _is_permuted(seen: Evidence, sample: Sample | None) -> bool:
    if sample is None:
        return False
    theirs, ours = (view.output(sample) for view in seen.sides)
    if theirs.size != ours.size or relative(theirs, ours) < FAINT:
        return False
    return relative(np.sort(theirs, axis=None), np.sort(ours, axis=None)) < FAINT / 10


def _transposition(seen: Evidence) -> tuple[int, ...] | None:
    if (
        seen.real is None
        or len(seen.inputs) != 1
        or seen.inputs[0].size != seen.reference.output(seen.real).size
    ):
        return None
    start = seen.region.inputs[0].layout.to_port(seen.real.inputs[0])
    wanted = seen.region.output.layout.to_port(seen.reference.output(seen.real)).reshape(-1)
    orders = list(permutations(range(start.ndim)))[1:] if start.ndim <= _MOST_AXES else ()
    return next(
        (order for order in orders if np.array_equal(start.transpose(order).reshape(-1), wanted)), None
    )
