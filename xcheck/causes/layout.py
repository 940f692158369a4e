"""The right values in the wrong order."""

from itertools import permutations

import numpy as np

from xcheck.causes.evidence import Evidence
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
    if seen.real is None or seen.reference.output(seen.real).size != seen.port.output(seen.real).size:
        return None
    if relative(*(view.output(seen.real) for view in seen.sides)) < FAINT:
        return None
    # Repeated values, as after a ReLU, could be a permutation by chance; random ones cannot.
    draw = np.random.default_rng(3).standard_normal
    for ask in (lambda: seen.real, lambda: seen.ask(*(x + x.std() * draw(x.shape) for x in seen.inputs))):
        sample = ask()
        if (
            sample is None
            or not relative(*(np.sort(v.output(sample), axis=None) for v in seen.sides)) < FAINT / 10
        ):
            return None
    moves = [at for at in seen.port.of_kind("move")]
    order = _transposition(seen)
    code = (
        f"transpose its input to the axes {order} before reshaping"
        if order
        else "reorder it as the reference does"
    )
    return Diagnosis(
        summary="the port has the reference's values in another order",
        fix=f"{code}, or permute the next layer's weight in the converter",
        node=moves[-1] if moves and moves[-1] == seen.port.positions[-1] else None,
    )


def _transposition(seen: Evidence) -> tuple[int, ...] | None:
    if (
        seen.real is None
        or len(seen.inputs) != 1
        or seen.inputs[0].size != seen.reference.output(seen.real).size
    ):
        return None
    start = seen.region.inputs[0].layout.to_port(seen.real.inputs[0])
    wanted = seen.region.output.layout.to_port(seen.reference.output(seen.real)).reshape(-1)
    orders = permutations(range(start.ndim)) if start.ndim <= _MOST_AXES else ()
    return next(
        (order for order in orders if np.array_equal(start.transpose(order).reshape(-1), wanted)), None
    )
