"""How one tensor's elements are arranged on the two sides."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, combinations, permutations
from operator import mul

import numpy as np

from xcheck.tape.data import Array, Shape

_MOST_AXES = 6
_SAMPLE = 96


@dataclass(frozen=True)
class Layout:
    """The port's tensor is `reference.reshape(split).transpose(order).reshape(port)`."""

    reference: Shape
    port: Shape
    split: Shape
    order: tuple[int, ...]

    @classmethod
    def transposing(cls, shape: Shape, order: tuple[int, ...]) -> "Layout":
        return cls(shape, tuple(shape[axis] for axis in order), shape, order)

    @classmethod
    def same(cls, shape: Shape) -> "Layout":
        return cls.transposing(shape, tuple(range(len(shape))))

    @property
    def is_same(self) -> bool:
        return self.reference == self.port and self.order == tuple(range(len(self.order)))

    def to_port(self, array: Array) -> Array:
        return array.reshape(self.split).transpose(self.order).reshape(self.port)

    def to_reference(self, array: Array) -> Array:
        """A port's tensor of the wrong shape keeps its size, so that it can still be diagnosed."""
        back = tuple(np.argsort(self.order))
        if array.shape != self.port:
            return array.transpose(back) if array.ndim == len(back) else array
        return (
            array.reshape([self.split[axis] for axis in self.order]).transpose(back).reshape(self.reference)
        )

    @cached_property
    def sample(self) -> tuple[Array, Array]:
        """A few flat positions in the reference, and where the port has them."""
        size = math.prod(self.split)
        here = np.arange(size) if size <= _SAMPLE else np.random.default_rng(0).integers(0, size, _SAMPLE)
        if not self.split:
            return here, here
        digits = np.unravel_index(here, self.split)
        moved = [digits[axis] for axis in self.order], [self.split[axis] for axis in self.order]
        return here, np.asarray(np.ravel_multi_index(*moved))


def channel_orders(rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The transpositions to channels-first and to channels-last."""
    return (0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)


@lru_cache(maxsize=4096)
def layouts(reference: Shape, port: Shape) -> tuple[Layout, ...]:
    """Every way to get one shape from the other by moving and merging axes, the likeliest first."""
    if math.prod(reference) != math.prod(port):
        return ()
    found = []
    if len(reference) == len(port):
        usual = (tuple(range(len(port))), *(channel_orders(len(port)) if len(port) > 2 else ()))
        found += [layout for order in usual if (layout := Layout.transposing(reference, order)).port == port]
    left, right = (tuple(size for size in shape if size != 1) for shape in (reference, port))
    if len(left) >= len(right):
        found += [Layout(reference, port, left, order) for order in _merging(left, right)]
    else:
        for order in _merging(right, left):
            split = tuple(right[axis] for axis in order)
            found.append(Layout(reference, port, split, tuple(map(order.index, range(len(order))))))
    found.append(Layout(reference, port, (math.prod(port),), (0,)))
    distinct: dict[bytes, Layout] = {}
    for layout in found:
        distinct.setdefault(layout.sample[1].tobytes(), layout)
    return tuple(distinct.values())


def _merging(fine: Shape, coarse: Shape) -> list[tuple[int, ...]]:
    """The orders of the axes of `fine` in which neighbours merge into `coarse`."""
    if len(fine) > _MOST_AXES:
        return []
    wanted = set(accumulate(coarse, mul))
    orders = [
        o for o in permutations(range(len(fine))) if wanted <= set(accumulate((fine[a] for a in o), mul))
    ]
    return sorted(orders, key=lambda order: sum(a > b for a, b in combinations(order, 2)))
