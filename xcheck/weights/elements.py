"""Some elements of a flat array: a strided view while that is possible, else their indices."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from xcheck.tape.data import Array, Shape


@dataclass(frozen=True)
class Strided:
    """Costs nothing to hold, where indices would be as large as the model."""

    start: int
    shape: Shape
    strides: Shape

    @classmethod
    def whole(cls, start: int, shape: Shape) -> "Strided":
        return cls(start, shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, flat: Array) -> Array:
        return as_strided(flat[self.start :], self.shape, [stride * flat.itemsize for stride in self.strides])


Places: TypeAlias = Strided | Array


def indices(places: Places) -> Array:
    if not isinstance(places, Strided):
        return places
    steps = np.ix_(
        *(np.arange(size) * stride for size, stride in zip(places.shape, places.strides, strict=True))
    )
    return sum(steps, np.asarray(places.start))


def rearranged(places: Places, how: Callable[[Array], Array]) -> Places:
    """Apply any NumPy rearrangement. It is first tried on untouched memory, to see if it gives a view."""
    if isinstance(places, Strided):
        reach = [(size - 1) * stride for size, stride in zip(places.shape, places.strides, strict=True)]
        low = sum(step for step in reach if step < 0)
        blank = np.empty(sum(map(abs, reach)) + 1, np.uint8)
        moved = how(replace(places, start=-low).view(blank))
        if np.may_share_memory(moved, blank):
            return Strided(
                places.start + low + moved.ctypes.data - blank.ctypes.data, moved.shape, moved.strides
            )
    return how(indices(places))


def read(places: Places, array: Array) -> Array:
    flat = np.ravel(array)
    return places.view(flat) if isinstance(places, Strided) else flat[places]


def add(places: Places, array: Array, values: Array) -> None:
    """`array` is contiguous, and `values` are in the order of the places."""
    if isinstance(places, Strided):
        view = places.view(array.reshape(-1))
        view += values.reshape(places.shape)
    else:
        array.reshape(-1)[places] += values.reshape(places.shape)
