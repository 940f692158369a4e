"""Counting a spec's elements against the limits, before any is allocated."""

import math

from xcheck.case import limits
from xcheck.case.place import Place
from xcheck.tape.data import Shape

_HELP = "use a smaller batch or width: a small model shows the same differences"


class Budget:
    def __init__(self) -> None:
        self.total = 0

    def spend(self, shape: Shape, what: str, place: Place) -> None:
        if len(shape) > limits.RANK:
            raise place.error("too-large", f"{what} has {len(shape):,} axes, over the limit of {limits.RANK}")
        size = math.prod(shape)
        self.total += size
        if size == 0:
            raise place.error("empty-tensor", f"{what} has shape {list(shape)}", "at least one element")
        if size > limits.TENSOR_ELEMENTS:
            message = f"{what} has shape {list(shape)}, over the limit of {limits.TENSOR_ELEMENTS:,} elements"
            raise place.error("too-large", message, help=_HELP)
        if self.total > limits.TOTAL_ELEMENTS:
            message = f"with {what}, the spec is over the limit of {limits.TOTAL_ELEMENTS:,} elements in all"
            raise place.error("too-large", message, help=_HELP)
